"""The processor time of `wtv study`, stage by stage, on one thread.

python -m scripts.bench.study FOLDER [--checkout OTHER] [--same-as FOLDER] -- INPUT [OPTIONS]

--checkout runs another checkout of wtv, and --same-as compares the places with an earlier run's.
It reads the time from /proc, so it needs Linux.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd

from scripts.bench.analysis import ROOT


def processor_seconds(pid):
    """Of a process and of its children that have ended."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def places(folder):
    return pd.read_json(folder / "places.jsonl", lines=True).set_index("problem")["place"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--checkout", type=lambda text: Path(text).resolve(), default=ROOT)
    parser.add_argument("--same-as", type=Path)
    parser.add_argument("study", nargs="+", help="the study's input and options")
    options = parser.parse_args()
    command = [sys.executable, "-P", "-m", "wtv", "study", *options.study, "--out", options.folder]
    environment = os.environ | {"PYTHONPATH": str(options.checkout), "OMP_NUM_THREADS": "1"}
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)
    for line in process.stderr:
        print(f"{processor_seconds(process.pid):6.1f}  {line}", end="", flush=True)
    _, status, usage = os.wait4(process.pid, 0)
    print(f"{usage.ru_utime + usage.ru_stime:6.1f}  processor seconds in all, status {status}")
    if options.same_as:
        print(pd.crosstab(places(options.same_as).rename("before"), places(options.folder)))


if __name__ == "__main__":
    main()

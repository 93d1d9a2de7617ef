"""Every analysis as a whole command, beside a scikit-learn script, on dumps of width 4,096.

python -m scripts.bench.analysis FOLDER [--problems 2000 20000] [--layers 1] [--only map probe]
    [--tools wtv plain before] [--before CHECKOUT] [--cap SECONDS] [--runs 1]

The dumps are written into FOLDER, and a second run reuses them. With --before, the same commands
also run from another checkout of wtv. The scripts in plain.py take one layer; wtv takes all.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from threading import Timer

from wtv.cli.common import emit

ROOT = Path(__file__).parents[2]
# Each job's command, and its function in plain.py.
JOBS = {
    "pca": ("pca -k 50 --out {out}.npz", "pca"),
    "map": ("map --out {out}.csv", "map_by_pca"),
    "dim": ("dim", "dim"),
    "cluster-6": ("cluster -k 6", "cluster"),
    "cluster": ("cluster", None),
    "isotropy": ("isotropy", "isotropy"),
    "topology": ("topology", "topology"),
    "compare": ("compare", "compare"),
    "probe": ("probe --target domain", "probe"),
    "probe-untuned": (None, "probe_untuned"),
    "recall": ("recall --target correct --pool mean", None),
    "report": ("report --out {out}.html", None),
    "tsne": ("map --method tsne --out {out}.csv", "tsne"),
    "umap": ("map --method umap --out {out}.csv", "umap"),
}


def run(arguments, checkout=ROOT, cap=3600):
    """Seconds, or None past the cap, and peak resident gigabytes of a Python process."""
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(
            command, stdout=output, stderr=output, cwd=checkout, env=environment
        )
        timer = Timer(cap, process.kill)
        timer.start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        timer.cancel()
        process.returncode = os.waitstatus_to_exitcode(status)
        is_capped = process.returncode == -signal.SIGKILL and seconds >= cap
        if process.returncode and not is_capped:
            output.seek(0)
            raise SystemExit(f"Failed: {command}\n{output.read()[-2000:]}")
    return None if is_capped else round(seconds, 2), round(usage.ru_maxrss * 1024 / 1e9, 2)


def dump_of(folder, problems, layers):
    path = folder / f"{problems}x{layers}.h5"
    if not path.exists():  # in a process of its own: a child inherits its parent's peak memory
        run(["-m", "scripts.bench.synthetic", path, problems, layers])
    with path.open("rb") as file:  # so that every tool finds it in the page cache
        while file.read(1 << 24):
            pass
    return path


def run_job(job, tool, dump, options):
    command, plain = JOBS[job]
    if tool == "plain":
        return run(["-m", "scripts.bench.plain", plain, dump, 0], ROOT, options.cap)
    with tempfile.TemporaryDirectory() as scratch:
        words = [word.format(out=Path(scratch, "out")) for word in command.split()]
        checkout = options.before if tool == "before" else ROOT
        return run(["-m", "wtv", *words, dump, "--device", "cpu"], checkout, options.cap)


def timed(job, dump, options):
    """Each tool's median time and largest memory. The tools run by turns."""
    command, plain = JOBS[job]
    runs = {tool: [] for tool in options.tools if (plain if tool == "plain" else command)}
    for _ in range(options.runs):
        for tool, own in runs.items():
            own.append(run_job(job, tool, dump, options))
    record = {}
    for tool, own in runs.items():
        seconds, gigabytes = zip(*own, strict=True)
        record[f"{tool}_s"] = f"over {options.cap:g}" if None in seconds else median(seconds)
        record[f"{tool}_gb"] = max(gigabytes)
    return record


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--problems", type=int, nargs="+", default=[2000, 20_000])
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--tools", nargs="+", choices=["wtv", "plain", "before"])
    parser.add_argument("--before", type=lambda text: Path(text).resolve(), metavar="CHECKOUT")
    parser.add_argument("--cap", type=float, default=300, help="seconds after which a run is ended")
    parser.add_argument("--runs", type=int, default=1, help="of each command, for a median")
    options, records = parser.parse_args(), []
    if options.tools is None:
        options.tools = ["wtv", "plain", "before"] if options.before else ["wtv", "plain"]
    if "before" in options.tools and not options.before:
        parser.error("Name the other checkout with --before.")
    options.folder.mkdir(parents=True, exist_ok=True)
    for problems in options.problems:
        dump = dump_of(options.folder, problems, options.layers)
        for job in options.only:
            records.append({"job": job, "problems": problems} | timed(job, dump, options))
            print(records[-1], file=sys.stderr, flush=True)
    emit(sorted(records, key=lambda record: options.only.index(record["job"])), as_json=False)


if __name__ == "__main__":
    main()

"""The speed and the memory of `wtv overlap` on chat data, beside other tools.

    python -m scripts.bench.overlap ../shared/data FOLDER [--megabytes 1000] [--peers PYTHON]

FOLDER gets files of real problems, each with its published solution as the reply. They repeat,
in a new order each time. The benchmarks' own problems are left out. PYTHON runs
scripts/experiments/overlap/peers.py, and a peer gets only the first part of the data.
A time is in core-seconds, summed over a tool's processes and threads.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import psutil

from scripts.experiments.overlap import sets

SHARD = 25_000_000  # bytes
BENCHMARKS = ("gsm8k-test", "math500")
PEERS = {"plain": 100, "lm_eval": 50, "decon": 50, "datatrove": 2}  # megabytes


def write_shards(rows: list, folder: Path, megabytes: int, layout=sets.as_chat) -> list[Path]:
    size, draw = min(SHARD, megabytes * 500_000), random.Random(0)
    paths = [folder / f"{n:03}.jsonl" for n in range(megabytes * 10**6 // size)]
    lines = [json.dumps(layout(row)) + "\n" for row in rows]
    stream = (line for _ in count() for line in draw.sample(lines, len(lines)))
    folder.mkdir(parents=True, exist_ok=True)
    for path in (path for path in paths if not path.exists()):
        with path.open("w") as file:
            written = 0
            while written < size:
                written += file.write(next(stream))
    return paths


def rate(megabytes: float, seconds: float) -> str:
    return (
        f"{megabytes:,.0f} MB in {seconds:.1f} core-seconds, {megabytes / seconds:.1f} MB/s a core"
    )


def timed(benchmark: Path, paths: list[Path]) -> str:
    """The whole command, with its start. The memory is the sum over its processes."""
    command = [sys.executable, "-m", "wtv", "overlap", benchmark, *paths]
    start, most, seconds = time.perf_counter(), 0, {}
    run = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while run.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes = [run, *run.children(True)]
            most = max(most, sum(each.memory_info().rss for each in processes))
            seconds |= {each.pid: sum(each.cpu_times()[:2]) for each in processes}
        time.sleep(0.1)
    assert run.returncode == 0
    speed = rate(sum(path.stat().st_size for path in paths) / 1e6, sum(seconds.values()))
    return (
        f"{speed}; {time.perf_counter() - start:.1f} s by the clock; {most / 1e6:.0f} MB of memory"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--peers", metavar="PYTHON")
    options = parser.parse_args()
    sources = sets.sources(options.data)
    rows = [row for name in sources if name not in BENCHMARKS for row in sources[name]]
    rows = [row for row in rows if row.solution]
    paths = write_shards(rows, options.folder / "chat", options.megabytes)
    files = {name: options.data / "problems" / f"{name}.jsonl" for name in BENCHMARKS}
    for part in (4, 2, 1):
        print("wtv, GSM8K:", timed(files["gsm8k-test"], paths[: len(paths) // part]), flush=True)
    print("wtv, MATH-500:", timed(files["math500"], paths[: len(paths) // 4]), flush=True)
    documents = write_shards(rows, options.folder / "decon", PEERS["decon"], sets.as_document)
    print("wtv, GSM8K, rows as documents:", timed(files["gsm8k-test"], documents), flush=True)
    for tool, megabytes in PEERS.items() if options.peers else ():
        layout = sets.as_document if tool == "decon" else sets.as_chat
        write_shards(rows, options.folder / tool, megabytes, layout)
        found = sets.run_peer(options.peers, tool, sources["gsm8k-test"], options.folder / tool)
        print(f"{tool}:", rate(megabytes, found["seconds"]), flush=True)


if __name__ == "__main__":
    main()

"""`wtv dim` as a user runs it, start-up included, beside h5py with scikit-learn's PCA.

python -m scripts.bench.dim DUMP [--pool tokens]    time and peak memory on a dump
python -m scripts.bench.dim FOLDER --scale 1 5 10   the same on synthetic dumps of these GB
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from wtv.cli.common import emit

WIDTH, WINDOW = 768, 500
PEER = """
import sys, h5py
from sklearn.decomposition import PCA
with h5py.File(sys.argv[1]) as file:
    print([int(PCA(0.8).fit(x[()]).n_components_) for x in file["states"][sys.argv[2]].values()])
"""
MAKE = "import sys, scripts.bench.dim as d; d.synthetic(sys.argv[1], int(sys.argv[2]))"


def run(*arguments):
    """Seconds, peak resident gigabytes and the output of a Python process."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {command}")
    seconds = round(time.perf_counter() - start, 2)
    return {"seconds": seconds, "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2)}, output


def synthetic(path, rows):
    """One layer of float32 token states, with an offset and a sink at each window's start."""
    import numpy as np
    import pandas as pd

    from wtv.problems.table import Problems
    from wtv.problems.tokens import Tokens
    from wtv.store.whole import write_dump

    bank = np.random.default_rng(0).standard_normal((20_011, WIDTH), np.float32)
    bank = bank / np.arange(1, WIDTH + 1, dtype=np.float32) ** 0.5 + 100
    sinks = np.arange(rows) % WINDOW == 0

    class States:
        shape, dtype = (rows, WIDTH), bank.dtype

        def __getitem__(self, part):
            states = bank[np.arange(part.start, part.stop) % len(bank)]
            states[sinks[part], 0] += 3000
            return states

    count = rows // WINDOW
    problems = Problems(pd.DataFrame({"problem": map(str, range(count))}), {"problem": "problem"})
    tokens = Tokens.join([np.zeros(WINDOW, np.int32)] * count)
    extras = {"tokens": tokens, "vocabulary": {0: "x"}, "sinks": {"0": sinks}}
    write_dump(path, problems, {"tokens": {"0": States()}}, model="synthetic", **extras)


def scale(folder, sizes):
    for size in sizes:
        rows = int(size * 1e9 / (4 * WIDTH)) // WINDOW * WINDOW
        path = folder / f"synthetic-{rows}.h5"
        if not path.exists():  # in a process of its own: a child inherits its parent's peak
            run("-c", MAKE, path, rows)
        cost, output = run("-m", "wtv", "dim", path, "--device", "cpu", "--json")
        rate = {"seconds_per_million_rows": round(cost["seconds"] / rows * 1e6, 2)}
        dimension = json.loads(output)[0]["dim_without_sinks"]
        yield {"gb": size, "rows": rows} | cost | rate | {"dim_without_sinks": dimension}


def beside_peer(path, pool):
    ours = ("-m", "wtv", "dim", path, "--pool", pool, "--device", "cpu", "--json")
    run(*ours)  # so that both find the file in the page cache
    cost, output = run(*ours)
    dimensions = sorted(record["dim"] for record in json.loads(output))
    yield {"method": "wtv dim"} | cost | {"sorted_dimensions": dimensions}
    cost, output = run("-c", PEER, path, pool)
    yield {"method": "h5py, PCA(0.8)"} | cost | {"sorted_dimensions": sorted(json.loads(output))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=lambda text: Path(text).resolve())
    parser.add_argument("--pool", default="tokens")
    parser.add_argument("--scale", type=float, nargs="+", metavar="GB")
    options = parser.parse_args()
    if options.scale:
        emit(list(scale(options.path, options.scale)), as_json=False)
    else:
        emit(list(beside_peer(options.path, options.pool)), as_json=False)


if __name__ == "__main__":
    main()

"""Time and peak memory of `wtv dim` on token dumps of rising size, start-up included.

python -m scripts.bench.streaming FOLDER [--gigabytes 1 3 10]
"""

import argparse
from pathlib import Path

from scripts.bench.analysis import run
from wtv.cli.common import emit

WIDTH, WINDOW = 768, 500
MAKE = "import sys, scripts.bench.streaming as s; s.synthetic(sys.argv[1], int(sys.argv[2]))"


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
            run(["-c", MAKE, path, rows])
        seconds, gigabytes = run(["-m", "wtv", "dim", path, "--device", "cpu"])
        yield {"gb": size, "rows": rows, "seconds": seconds, "peak_gb": gigabytes}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[1, 3, 10])
    options = parser.parse_args()
    emit(list(scale(options.folder, options.gigabytes)), as_json=False)


if __name__ == "__main__":
    main()

"""k-means and `wtv map` while other processes keep every core busy, beside scikit-learn.

python -m scripts.bench.shared_cores [--map FOLDER [--before CHECKOUT]]

With --map, it times whole commands on a dump of 20,000 x 4,096, which it writes into FOLDER.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from scripts.bench import analysis

SETTINGS = {
    "scikit-learn": ("plain", {}),
    "scikit-learn, passive waiting": ("plain", {"OMP_WAIT_POLICY": "passive"}),
    "scikit-learn, one thread": ("plain", {"OMP_NUM_THREADS": "1"}),
    "wtv": ("wtv", {}),
}
SPIN = "import time\nend = time.time() + 120\nwhile time.time() < end: pass"


@contextmanager
def busy_cores():
    busy = [subprocess.Popen([sys.executable, "-S", "-c", SPIN]) for _ in range(os.cpu_count())]
    try:
        time.sleep(0.05)  # until they have started
        yield
    finally:
        for process in busy:
            process.kill()


def seconds_of_k_means(tool):
    import numpy as np
    from sklearn.cluster import KMeans

    from wtv.geometry.clusters import k_means

    points = np.random.default_rng(0).standard_normal((2000, 512)) / np.arange(1, 513) ** 0.5
    points = points.astype(np.float32)

    def job():
        return (
            k_means(points, 6)
            if tool == "wtv"
            else KMeans(6, n_init=10, random_state=0).fit(points)
        )

    job()
    with busy_cores():
        start = time.perf_counter()
        job()
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tool", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("--map", type=lambda text: Path(text).resolve(), metavar="FOLDER")
    parser.add_argument("--before", type=lambda text: Path(text).resolve(), metavar="CHECKOUT")
    options = parser.parse_args(namespace=argparse.Namespace(cap=100, runs=1))
    if options.map:
        dump = analysis.dump_of(options.map, 20_000, 1)
        options.tools = ["wtv", "plain", *["before"] * bool(options.before)]
        print("Idle:", analysis.timed("map", dump, options))
        with busy_cores():
            print("Busy:", analysis.timed("map", dump, options))
    elif options.tool:
        print(f"{seconds_of_k_means(options.tool):.2f} s")
    else:
        for name, (tool, variables) in SETTINGS.items():  # OpenMP reads them when a process starts
            print(f"{name}: ", end="", flush=True)
            command = [sys.executable, "-m", __spec__.name, tool]
            subprocess.run(command, env=os.environ | variables, check=True)


if __name__ == "__main__":
    main()

"""k-means while other processes keep every core busy: wtv's beside scikit-learn's.

python -m scripts.bench.shared_cores
"""

import os
import subprocess
import sys
import time

SETTINGS = {
    "scikit-learn": ("plain", {}),
    "scikit-learn, passive waiting": ("plain", {"OMP_WAIT_POLICY": "passive"}),
    "scikit-learn, one thread": ("plain", {"OMP_NUM_THREADS": "1"}),
    "wtv": ("wtv", {}),
}
SPIN = "import time\nend = time.time() + 60\nwhile time.time() < end: pass"


def seconds_beside_busy_processes(tool):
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
    busy = [subprocess.Popen([sys.executable, "-S", "-c", SPIN]) for _ in range(os.cpu_count())]
    try:
        time.sleep(0.05)  # until they have started
        start = time.perf_counter()
        job()
        return time.perf_counter() - start
    finally:
        for process in busy:
            process.kill()


def main():
    if len(sys.argv) > 1:
        print(f"{seconds_beside_busy_processes(sys.argv[1]):.2f} s")
        return
    for name, (tool, variables) in SETTINGS.items():  # OpenMP reads them when a process starts
        print(f"{name}: ", end="", flush=True)
        command = [sys.executable, "-m", __spec__.name, tool]
        subprocess.run(command, env=os.environ | variables, check=True)


if __name__ == "__main__":
    main()

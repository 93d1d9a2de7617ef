"""d(0.8) and 50 components on the CPU, beside scikit-learn and torch in the same run.

python -m scripts.bench.kernels [--rows 200000] [--wide 6000 8192] [--only dim|tall|wide]
"""

import argparse
import time

import numpy as np
import scipy.fft
import torch
from sklearn.decomposition import PCA
from sklearn.utils.extmath import randomized_svd

import wtv
from wtv.cli.common import emit

K = 50


def planted(rows, width):
    """A dense float32 matrix whose singular values are 1/sqrt(i), and whose columns sum to 0."""
    rng, side = np.random.default_rng(0), min(rows - 1, width)
    values = np.arange(1, side + 1) ** -0.5
    matrix = np.zeros((rows, width), np.float32)
    matrix[1 + rng.permutation(rows - 1)[:side], rng.permutation(width)[:side]] = values
    matrix = scipy.fft.idctn(matrix, norm="ortho", overwrite_x=True, workers=-1)
    return matrix[rng.permutation(rows)], values


def timed(job):
    """The best of three runs, or the only one if it is long, and its result."""
    times = []
    while len(times) < 3 and sum(times) < 5:
        start = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - start)
    return min(times), result


def compare(task, matrix, jobs, judge):
    shape, ours = "{:,} x {:,}".format(*matrix.shape), None
    for name, job in jobs.items():
        seconds, result = timed(job)
        ours = ours or seconds
        record = {"task": task, "matrix": shape, "method": name, "seconds": round(seconds, 2)}
        yield record | {"times_wtv": round(seconds / ours, 1), "result": judge(result)}


def dimension(matrix, values):
    def count(shares):
        return int(np.searchsorted(np.cumsum(shares), 0.8)) + 1

    jobs = {
        "wtv": lambda: wtv.effective_dimension(matrix, device="cpu"),
        "PCA's default, covariance_eigh": lambda: PCA(0.8).fit(matrix).n_components_,
        "PCA(svd_solver='full')": lambda: PCA(0.8, svd_solver="full").fit(matrix).n_components_,
    }
    truth = count(values**2 / (values**2).sum())
    return compare("d(0.8)", matrix, jobs, lambda found: f"{found} (true: {truth})")


def components(matrix, values):
    tensor = torch.from_numpy(matrix)
    jobs = {
        "wtv": lambda: wtv.randomized_svd(matrix, K, device="cpu")[1],
        "wtv, sketch forced": lambda: wtv.randomized_svd(
            matrix, K, method="randomized", device="cpu"
        )[1],
        "sklearn randomized_svd": lambda: randomized_svd(matrix, K, random_state=0)[1],
        "svd_lowrank(q=60, niter=7)": lambda: torch.svd_lowrank(tensor, K + 10, 7)[1].numpy(),
        "svd_lowrank(q=60, niter=2)": lambda: torch.svd_lowrank(tensor, K + 10, 2)[1].numpy(),
    }

    def error(found):
        return f"error {abs(found[:K] / values[:K] - 1).max():.0e}"

    return compare(f"{K} components", matrix, jobs, error)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--wide", type=int, nargs=2, default=(6000, 8192))
    parser.add_argument("--only", choices=["dim", "tall", "wide"])
    options, records = parser.parse_args(), []
    torch.manual_seed(0)
    if options.only in (None, "dim"):
        records += dimension(*planted(options.rows, 768))
    if options.only in (None, "tall"):
        records += components(*planted(options.rows, 768))
    if options.only in (None, "wide"):
        records += components(*planted(*options.wide))
    emit(records, as_json=False)


if __name__ == "__main__":
    main()

"""Checks and benchmarks of the kernels on a GPU, beside plain torch. gpu_check.py calls `rows`.

python -m scripts.gpu.kernels [--device cuda|cpu] [--tiny]

Speed targets count only on a GPU at full size, 1,000,000 x 4,096 bfloat16. That needs 50 GB.
"""

import argparse
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

import wtv
from scripts.support.checks import guarded, row
from wtv.analysis.probe.cross_validation import Probe
from wtv.analysis.probe.features import Standardised
from wtv.analysis.probe.ridge import by_iterating
from wtv.cli.common import emit
from wtv.geometry.clusters import k_means
from wtv.kernels.backend import CPU
from wtv.kernels.device import select_backend
from wtv.kernels.moments import moments
from wtv.kernels.neighbours import TILE, nearest
from wtv.kernels.rows import BLOCK_ROWS, as_rows
from wtv.kernels.spectrum import measure

K = 50
ROOT = Path(__file__).parents[2]


def seconds(job, device):
    """The best of three runs after a warm-up, and the result."""
    times = []
    for _ in range(4):
        result = None  # frees the last one first
        start = time.perf_counter()
        result = job()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:]), result


def activations(rows, width, device, dtype, offset=0.1):
    """Variances fall as 1/i along random axes."""
    options = {"device": device, "generator": torch.Generator(device).manual_seed(0)}
    axes = torch.linalg.qr(torch.randn(width, width, **options))[0]
    axes /= torch.arange(1, width + 1, device=device)[:, None] ** 0.5
    matrix = torch.empty(rows, width, dtype=dtype, device=device)
    for part in matrix.split(1 << 16):
        part.copy_(torch.randn(part.shape, **options) @ axes + offset)
    return matrix


def true_eigenvalues(matrix, centre):
    """Of the scatter matrix, in float64, falling."""
    parts = matrix.split(1 << 16)
    mean = sum(part.double().sum(0) for part in parts) / len(matrix) if centre else 0
    scatter = sum(part.T @ part for part in (part.double() - mean for part in parts))
    return torch.linalg.eigvalsh(scatter).flip(0).cpu().numpy()


def dimension(values):
    return int(np.searchsorted(np.cumsum(values) / np.sum(values), 0.8)) + 1


def correctness(backend, device):
    """Every kernel on odd shapes, from the device and from the host, against float64."""
    sketches = [backend.to_host(backend.sketch(301, 5, 13, 7)), CPU.sketch(301, 5, 13, 7)]
    differing = int((sketches[0] != sketches[1]).sum())
    yield row("sketch: entries unlike the CPU's", differing, "0", differing == 0)
    for dtype, offset in ((torch.bfloat16, 0.1), (torch.float16, 5), (torch.float32, 10_000)):
        for width in (131, 264):
            matrix = activations(2 * BLOCK_ROWS + 77, width, device, dtype, offset)
            name, sinks = f"{dtype} x {width}", np.arange(len(matrix)) % 100 == 0
            truths = [true_eigenvalues(part, True) for part in (matrix, matrix[~sinks])]
            wanted = [dimension(truth) for truth in truths] * 2
            places = [replace(as_rows(each), sinks=sinks) for each in (matrix, matrix.cpu())]
            found = [s.dimensions[0] for pair in measure(places, [0.8], backend) for s in pair]
            yield row(f"d(0.8), {name}", found, str(wanted), found == wanted)
            values = wtv.randomized_svd(matrix, 3, method="randomized", device=backend)[1]
            values = values.get() if hasattr(values, "get") else values
            error = float(abs(values / true_eigenvalues(matrix, False)[:3] ** 0.5 - 1).max())
            yield row(f"singular values' error, {name}", error, "< 1e-3", error < 1e-3)


def fused_pass(matrix, backend, device, judged):
    rows, out = as_rows(matrix), torch.empty_like(matrix)
    copy = 4 * matrix.numel() / seconds(lambda: out.copy_(matrix), device)[0]
    yield row("copy, GB/s read and written", copy / 1e9)
    products, shift = backend.products(False), backend.xp.ones(rows.width, np.float32)
    for name, size in (("in one launch", len(rows)), (f"in blocks of {BLOCK_ROWS}", BLOCK_ROWS)):

        def job(size=size):
            for raw in backend.blocks(rows, size):
                products.prepare(raw, shift)

        share = 6 * matrix.numel() / seconds(job, device)[0] / copy
        ok = share >= 0.8 if judged and size == len(rows) else None
        yield row(f"fused pass {name}: share of copy bandwidth", share, ">= 0.8", ok)


def race(task, jobs, error, device, judged):
    (ours, found), (theirs, plain) = (seconds(job, device) for job in jobs)
    yield row(f"{task}: wtv, seconds", ours)
    yield row(f"{task}: torch, seconds", theirs)
    yield row(f"{task}: speed-up", theirs / ours, ">= 3", theirs >= 3 * ours if judged else None)
    errors = error(found), error(plain.cpu().numpy())
    ok = errors[0] <= errors[1] if judged else None
    yield row(f"{task}: largest relative error", errors[0], f"<= torch's {errors[1]:.2e}", ok)


def spectrum(matrix, backend, device, judged):
    truth = true_eigenvalues(matrix, True) / (len(matrix) - 1)

    def ours():
        found = measure([as_rows(matrix)], [0.8], backend)[0][0]
        return found.shares * found.variance

    def plain():
        centred = matrix.float()
        centred -= centred.mean(0)
        return torch.linalg.eigvalsh(centred.T @ centred / (len(matrix) - 1)).flip(0)

    yield from race("d(0.8)", (ours, plain), lambda v: abs(v / truth - 1).max(), device, judged)
    found, wanted = wtv.effective_dimension(matrix, device=backend), dimension(truth)
    yield row("d(0.8): value", found, str(wanted), found == wanted)
    scatter = moments(as_rows(matrix), backend)[0].scatter
    values = backend.to_host(backend.xp.linalg.eigvalsh(scatter))[::-1]
    error = abs(values.cumsum() / values.sum() - truth.cumsum() / truth.sum()).max()
    # With less room, other data might pass the bound that decides when to repeat in float64.
    room = backend.doubt / 4
    yield row("error of a share", error, f"< {room:.1e}", error < room)


def components(matrix, backend, device, judged):
    truth = true_eigenvalues(matrix, False)[:K] ** 0.5

    def ours():
        values = wtv.randomized_svd(matrix, K, device=backend)[1]
        return values.get() if hasattr(values, "get") else values

    jobs = (ours, lambda: torch.svd_lowrank(matrix.float(), K + 10, niter=7)[1][:K])
    yield from race(f"{K} components", jobs, lambda v: abs(v / truth - 1).max(), device, judged)


def from_host(matrix, backend, device, judged):
    host = as_rows(matrix[: len(matrix) // 4].cpu())
    taken = seconds(lambda: moments(host, backend)[0].trace, device)[0]
    yield row("moments of rows in host memory, GB/s", host.source.nbytes / taken / 1e9)


def probes(backend):
    """The iterative probe, k-means and the neighbour search, beside the CPU's results."""
    rng = np.random.default_rng(0)
    classes = np.arange(300) % 3
    points = (rng.standard_normal((300, 260)) + 6 * np.eye(260)[classes]).astype(np.float32)
    design = Probe(classes, np.arange(300), "accuracy").design()
    ours, plain = (
        by_iterating(Standardised(points, on), [design], [200])[0] for on in (backend, CPU)
    )
    error = float(abs(ours - plain).max() / abs(plain).max())
    yield row("probe: predictions' error", error, "< 1e-2", error < 1e-2)
    ours, plain = (k_means(points, 3, 100, backend=on).labels for on in (backend, CPU))
    differing = int((ours != plain).sum())
    yield row("k-means: points in another cluster", differing, "0", differing == 0)
    cloud = rng.standard_normal((2 * TILE + 50, 32)).astype(np.float32)
    ours, plain = (nearest(cloud, 10, backend=on)[0] for on in (backend, CPU))
    error = float(abs(ours / plain - 1).max())
    yield row("neighbours: distances' error", error, "< 1e-3", error < 1e-3)


def exercise(backend):
    """Launch each of our kernels on shapes that end inside a tile, for the sanitizer to watch.

    Nothing here may call cuBLAS: racecheck ends in an internal error at such a call, and reports
    it as a hardware exception.
    """
    rng, products, xp = np.random.default_rng(0), backend.products(False), backend.xp
    for dtype in (np.uint16, np.float16, np.float32):
        for width in (131, 264):
            raw = backend.asarray(rng.integers(0, 100, (133, width)).astype(dtype))
            shift, skip = xp.ones(width, np.float32), backend.asarray(rng.random(133) < 0.1)
            products.prepare(raw, shift, skip)
            products.split(raw)
            products.split(backend.sketch(width, 0, 13, 0))
            for layers in (1, 2):
                sums = xp.ones((layers * 16, 8 * -(-width // 8)), np.float32)
                products.accumulate(xp.zeros((13, width)), sums, layers)
    return backend.count_components(rng.random((3, 700)), rng.random((3, 300)) * 400)


def sanitizer(device):
    program = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    if device != "cuda" or not program:
        yield row("compute-sanitizer", "not run: it needs a GPU and the CUDA toolkit")
        return
    names = ("prepare_", "accumulate", "sketch", "count_components")
    only = [word for name in names for word in ("--kernel-name", f"kernel_substring={name}")]
    for tool in ("memcheck", "racecheck", "synccheck"):
        command = [program, "--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
        command += [*only, sys.executable, "-m", __spec__.name, "--exercise"]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=35, cwd=ROOT)
        except subprocess.TimeoutExpired:
            yield row(f"compute-sanitizer {tool}", "no end within 35 s", "no errors", False)
            continue
        output = done.stderr + done.stdout
        ok = None if "Device not supported" in output else done.returncode == 0
        summary = output.strip().splitlines()[-1:] if ok else output[-600:]
        yield row(f"compute-sanitizer {tool}", "".join(summary), "no errors", ok)


def rows(device: str, tiny: bool) -> Iterator[dict]:
    backend, judged = select_backend(device), device == "cuda" and not tiny
    yield from guarded("kernels", partial(correctness, backend, device))
    yield from guarded("probes", partial(probes, backend))
    matrix = activations(*((3000, 128) if tiny else (1_000_000, 4096)), device, torch.bfloat16)
    for part in (fused_pass, spectrum, components, from_host):
        yield from guarded(part.__name__, partial(part, matrix, backend, device, judged))
        if device == "cuda":  # each library keeps freed memory to itself
            torch.cuda.empty_cache()
            backend.xp.get_default_memory_pool().free_all_blocks()
    del matrix
    yield from sanitizer(device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--exercise", action="store_true", help="only launch each kernel")
    options = parser.parse_args()
    if options.exercise:
        from wtv.errors import require_cupy
        from wtv.kernels.gpu import CudaBackend

        backend = CudaBackend(require_cupy())
        # Without the pool, each array is an allocation of its own, whose bounds are checked.
        backend.xp.cuda.set_allocator(None)
        exercise(backend)
        return 0
    records = list(rows(options.device, options.tiny))
    emit(records, as_json=False)
    return int(any(each["ok"] is False for each in records))


if __name__ == "__main__":
    sys.exit(main())

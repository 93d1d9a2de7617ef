import logging
import sys
from dataclasses import replace
from threading import get_ident

import numpy as np
import pytest
from cuda_emulation.cupy import emulated_backend, emulated_cupy
from spectra import activations, singular_values, to_bfloat16, true_dimension

import wtv
from wtv.kernels import spectrum
from wtv.kernels.backend import CPU
from wtv.kernels.moments import covariance, moments
from wtv.kernels.rows import BFLOAT16, Rows, as_rows

pytestmark = pytest.mark.usefixtures("small_blocks")


def outlier(matrix):
    matrix[:, 3] *= 1000
    return matrix


def drifting(matrix):
    matrix[:50] += 300
    return matrix


CASES = {
    "plain": lambda: activations(1500, 67),
    "offset": lambda: activations(1500, 67) + 10_000,
    "outlier": lambda: outlier(activations(1500, 67)),
    "both": lambda: outlier(activations(1500, 67)) + 10_000,
    "wide": lambda: outlier(activations(45, 301)) + 10_000,
    "drifting": lambda: drifting(activations(1500, 67)),
    "huge": lambda: activations(500, 21) * np.float32(1e25),
    "minute": lambda: activations(500, 21) * np.float32(1e-25),
    "float16": lambda: activations(1500, 67, dtype=np.float16) + 3,
    "float64": lambda: activations(1500, 67, dtype=np.float64) + 1e9,
    "uint16": lambda: (activations(1500, 67) * 100 + 30_000).astype(np.uint16),
    "big-endian columns": lambda: np.asfortranarray(activations(500, 21).astype(">f4")),
}
EPS = [0.1, 0.5, 0.8, 0.99, 0.99999]


@pytest.mark.parametrize("case", CASES)
def test_equals_a_float64_svd(backend, case):
    matrix = CASES[case]()
    wanted = [true_dimension(matrix, eps) for eps in EPS]
    assert wtv.effective_dimension(matrix, EPS, device=backend) == wanted


@pytest.mark.parametrize("case", ["offset", "outlier", "both", "drifting"])
def test_float32_products_alone_are_within_the_doubt(backend, case):
    matrix = CASES[case]()
    (found,) = moments(as_rows(matrix), backend)
    assert not found.precise
    values = np.linalg.eigvalsh(backend.to_host(found.scatter))[::-1]
    wanted = singular_values(matrix) ** 2
    error = abs(values.cumsum() / values.sum() - wanted.cumsum() / wanted.sum()).max()
    assert error < backend.doubt / 4


def test_the_offset_defeats_the_usual_float32_covariance():
    from sklearn.decomposition import PCA

    matrix = CASES["offset"]()
    usual = PCA(0.8, svd_solver="covariance_eigh").fit(matrix).n_components_
    assert usual != true_dimension(matrix, 0.8) == wtv.effective_dimension(matrix)


def test_covariance(backend):
    matrix = CASES["both"]()
    mean, found = covariance(matrix, backend)
    wanted = np.cov(matrix.T.astype(np.float64))
    scale = np.sqrt(wanted.diagonal())
    assert abs((found - wanted) / np.outer(scale, scale)).max() < 3e-6
    assert abs((mean - matrix.mean(axis=0, dtype=np.float64)) / scale).max() < 1e-6


@pytest.mark.parametrize("shape", [(1500, 40), (30, 40)])
@pytest.mark.parametrize("share", [0.01, 0.7])
def test_one_pass_gives_the_spectrum_with_and_without_sinks(backend, shape, share):
    sinks = np.random.default_rng(0).random(shape[0]) < share
    sinks[0] = True
    sinks[193:386] = True  # a whole block
    bits, values = to_bfloat16(activations(*shape) + 2 + 3000 * sinks[:, None])
    (found,) = spectrum.measure([Rows(bits, BFLOAT16, sinks=sinks)], [0.8], backend)
    for result, rows in zip(found, (values, values[~sinks]), strict=True):
        wanted = singular_values(rows) ** 2
        assert (result.count, *result.dimensions) == (len(rows), true_dimension(rows, 0.8))
        assert result.variance == pytest.approx(wanted.sum() / (len(rows) - 1), rel=2e-6)
        ratio = wanted.sum() ** 2 / (wanted**2).sum()
        assert result.participation_ratio == pytest.approx(ratio, rel=1e-5)


def test_a_share_within_rounding_of_eps_is_settled_in_float64(backend):
    matrix = activations(1500, 67)
    variances = singular_values(matrix) ** 2
    share = variances[:20].sum() / variances.sum()
    assert wtv.effective_dimension(matrix, [share - 1e-10, share + 1e-10], device=backend) == [
        20,
        21,
    ]


@pytest.mark.parametrize("case", ["plain", "outlier", "sinks"])
def test_only_the_doubtful_share_is_settled(backend, case, monkeypatch):
    matrix = activations(4000, 67) + 100
    sinks = np.arange(4000) % 50 == 0 if case == "sinks" else None
    matrix[:, 3] *= 10 if case == "outlier" else 1
    variances = singular_values(matrix if sinks is None else matrix[~sinks]) ** 2
    sums, passes = variances.cumsum() / variances.sum(), []

    def watched(*args, **options):
        passes.append(options["precise"])
        return moments(*args, **options)

    monkeypatch.setattr(spectrum, "moments", watched)
    rows, near = replace(as_rows(matrix), sinks=sinks), backend.doubt / 20
    found = spectrum.measure([rows], [sums[9] - near, sums[9] + near], backend)[0][-1]
    assert (found.dimensions, passes) == ((10, 11), [False])
    left = abs(found.shares.cumsum() - sums)[:11].max()
    assert left < spectrum.SETTLED_DOUBT * backend.doubt / 100
    # Nearer than that doubt, all products are made again.
    found = spectrum.measure([rows], [sums[9] - 1e-10, sums[9] + 1e-10], backend)[0][-1]
    assert (found.dimensions, passes) == ((10, 11), [False, False, True])


def test_defined_answers(backend):
    def dimension(matrix, eps=0.8):
        return wtv.effective_dimension(matrix, eps, device=backend)

    rng = np.random.default_rng(0)
    low_rank = (rng.normal(size=(400, 5)) @ rng.normal(size=(5, 30))).astype(np.float32)
    assert dimension(low_rank, 1) == dimension(low_rank.T, 1.0) == 5
    assert dimension(np.r_[np.eye(10), -np.eye(10)].astype(np.float32)) == 8  # an exact tie
    assert dimension([[0, 1], [2, 5]]) == dimension(activations(9, 1)) == 1
    assert type(dimension(low_rank)) is int
    for shape in ((500, 3), (3, 500)):
        for dtype in (np.float32, np.float64):
            assert dimension(np.full(shape, 0.1, dtype), [0.8, 1]) == [0, 0]


@pytest.mark.parametrize("method", ["exact", "randomized"])
@pytest.mark.parametrize("shape", [(700, 9), (600, 700)])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_names_the_row_that_is_not_finite(backend, method, shape, value):
    matrix = np.random.default_rng(0).random(shape, np.float32)
    matrix[512, 4] = value
    rows = as_rows(matrix).where(np.arange(len(matrix)) % 7 > 0)
    with pytest.raises(wtv.WtvError, match="Row 512 .* NaN or infinity"):
        wtv.effective_dimension(rows, method=method, device=backend)


@pytest.mark.parametrize(
    ("matrix", "options", "message"),
    [
        (np.ones((1, 4)), {}, "one row"),
        (np.ones((0, 4)), {}, "shape"),
        (np.ones(4), {}, "shape"),
        (np.eye(3) * 1j, {}, "real numbers"),
        (np.eye(3) * 1e200, {}, "overflow"),
        (np.ma.masked_equal(np.eye(3), 1), {}, "masked"),
        *((np.eye(3), {"eps": eps}, "eps is a share") for eps in (0, 80, np.nan, "0.8", [], None)),
        (np.eye(3), {"method": "fast"}, "auto, exact, randomized"),
        (np.eye(3), {"device": "tpu"}, "auto, cpu or cuda"),
    ],
)
def test_refusals(matrix, options, message):
    with pytest.raises(wtv.WtvError, match=message):
        wtv.effective_dimension(matrix, **options)


def test_the_sketch_grows_to_the_share_and_says_that_it_is_a_bound(backend, caplog):
    matrix = activations(700, 400) + 100
    wanted = true_dimension(matrix, 0.8)
    assert wanted > spectrum.FIRST_RANK
    with caplog.at_level(logging.WARNING):
        assert wtv.effective_dimension(matrix, method="randomized", device=backend) == wanted
    assert "upper bound" in caplog.text


def test_auto_sketches_only_what_is_too_large_to_factor():
    def sketches(rows, width):
        matrix = np.broadcast_to(np.float32(0), (rows, width))
        return spectrum._sketches(as_rows(matrix), CPU, "auto")

    assert not sketches(10**7, 8192) and not sketches(6000, 10**5)
    assert sketches(10**5, 10**5)


def test_torch_tensors_pass_without_a_copy():
    import torch

    tensor = torch.from_numpy(activations(300, 20)).bfloat16().requires_grad_()
    assert as_rows(tensor).source.ctypes.data == tensor.data_ptr()
    assert wtv.effective_dimension(tensor) == true_dimension(tensor.detach().float(), 0.8)


def test_arrays_on_the_gpu_pass_without_a_copy(monkeypatch):
    cuda = emulated_backend()
    monkeypatch.setitem(sys.modules, "cupy", emulated_cupy())
    matrix = activations(500, 20)
    there = cuda.asarray(matrix)
    assert next(cuda.blocks(as_rows(there), 100)).data.ptr == there.data.ptr
    for device in (cuda, CPU):
        assert wtv.effective_dimension(there, device=device) == true_dimension(matrix, 0.8)
    assert type(wtv.randomized_svd(there, 2, device=cuda)[0]) is type(there)


class File:
    """Counts the rows that are read."""

    def __init__(self, matrix):
        self.matrix, self.shape, self.rows_read = matrix, matrix.shape, 0

    def read(self, start, stop, out):
        self.rows_read += stop - start
        out[:] = self.matrix[start:stop]


def test_a_selection_from_a_file_reads_little_else(backend):
    matrix = activations(5000, 12)
    keep = (np.arange(5000) % 1000 < 300) & (np.random.default_rng(0).random(5000) < 0.8)
    rows = replace(as_rows(matrix), source=File(matrix)).where(keep)
    wanted = np.cov(matrix[keep].T.astype(np.float64))
    np.testing.assert_allclose(covariance(rows, backend)[1], wanted, atol=1e-6)
    assert rows.source.rows_read <= 1500


def test_a_matrix_for_each_core_gives_the_same_and_stops_at_an_error():
    from threadpoolctl import threadpool_limits

    matrices = [activations(900, 30, seed, decay=seed / 4) for seed in range(5)]
    rows, threads = [as_rows(matrix) for matrix in matrices], set()
    with threadpool_limits(2):
        found = spectrum.measure(rows, [0.8], CPU, advance=lambda _: threads.add(get_ident()))
        assert [each.dimensions[0] for (each,) in found] == [
            true_dimension(m, 0.8) for m in matrices
        ]
        assert threads and get_ident() not in threads
        matrices[1][7] = np.nan
        with pytest.raises(wtv.WtvError, match="Row 7"):
            spectrum.measure(rows, [0.8], CPU)


def test_the_rows_of_one_matrix_are_shared_among_the_cores():
    from threadpoolctl import threadpool_limits

    matrix, sinks, threads = CASES["both"](), np.arange(1500) < 5, set()  # all in the first half
    rows = replace(as_rows(matrix), source=File(matrix), sinks=sinks)
    with threadpool_limits(2):
        found = moments(rows, CPU, advance=lambda _: threads.add(get_ident()))
    assert threads and get_ident() not in threads
    for part, wanted in zip(found, (matrix, matrix[5:]), strict=True):
        wanted = np.cov(wanted.T.astype(np.float64))
        scale = np.sqrt(np.outer(wanted.diagonal(), wanted.diagonal()))
        assert abs((part.scatter / (part.count - 1) - wanted) / scale).max() < 3e-6

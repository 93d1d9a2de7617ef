import numpy as np
import pytest
from scipy.spatial.distance import cdist
from spectra import activations, singular_values, to_bfloat16
from threadpoolctl import ThreadpoolController

import wtv
from wtv.kernels import neighbours
from wtv.kernels.backend import CPU
from wtv.kernels.cost import sketch_is_cheaper
from wtv.kernels.products import Products
from wtv.kernels.rows import BFLOAT16, Rows, as_rows
from wtv.kernels.svd import decompose, pca

pytestmark = pytest.mark.usefixtures("small_blocks")
METHODS = ["exact", "randomized"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("centre", [False, True])
@pytest.mark.parametrize("offset", [0.5, 10_000])
@pytest.mark.parametrize("shape", [(700, 131), (90, 203)])
def test_equals_a_float64_svd(backend, method, centre, offset, shape):
    matrix = activations(*shape, decay=1) + np.float32(offset)
    found = decompose(matrix, 5, centre=centre, method=method, device=backend)
    exact = matrix.astype(np.float64) - centre * matrix.mean(axis=0, dtype=np.float64)
    _, S, Vt = np.linalg.svd(exact, full_matrices=False)
    np.testing.assert_allclose(found.S, S[:5], rtol=2e-5)
    np.testing.assert_allclose(abs((found.Vt * Vt[:5]).sum(axis=1)), 1, atol=1e-4)
    np.testing.assert_allclose(found.U.T @ found.U, np.eye(5), atol=1e-5)
    np.testing.assert_allclose(found.scores, exact @ found.Vt.T, atol=1e-4 + 1e-5 * offset)
    np.testing.assert_allclose(found.shares, S[:5] ** 2 / (S**2).sum(), rtol=5e-5)
    assert (found.Vt.max(axis=1) > -found.Vt.min(axis=1)).all()


@pytest.mark.parametrize("method", METHODS)
def test_small_components_beside_a_huge_one(backend, method):
    matrix = activations(700, 131, decay=1)
    matrix += 3000 * activations(700, 1, seed=1) * activations(1, 131, seed=2)
    found = pca(matrix, 5, method=method, device=backend)
    np.testing.assert_allclose(found.S, singular_values(matrix)[:5], rtol=1e-3)


def test_bfloat16(backend):
    bits, values = to_bfloat16(activations(700, 136, decay=1))
    S = wtv.randomized_svd(Rows(bits, BFLOAT16), 5, method="randomized", device=backend)[1]
    np.testing.assert_allclose(S, singular_values(values, centre=False)[:5], rtol=1e-5)


def test_the_residual_is_true_and_falls_with_the_steps():
    matrix = activations(900, 600, decay=0.1)
    residuals = []
    for steps in (1, 4, 12):
        options = {"method": "randomized", "steps": steps, "return_residual": True}
        U, S, Vt, residual = wtv.randomized_svd(matrix, 10, **options)
        wanted = (np.linalg.norm(matrix.T @ U - Vt.T * S, axis=0) / S).max()
        assert residual == pytest.approx(wanted, rel=1e-2, abs=1e-6)
        residuals.append(residual)
    assert residuals[0] > 3 * residuals[1] > 30 * residuals[2]


@pytest.mark.parametrize("decay", [0, 0.25, 0.5, 1])
def test_no_larger_error_than_scikit_learn(decay):
    from sklearn.utils.extmath import randomized_svd

    matrix = activations(700, 900, decay=decay)
    wanted = singular_values(matrix, centre=False)[:30]
    ours = wtv.randomized_svd(matrix, 30, method="randomized")[1]
    theirs = randomized_svd(matrix, 30, random_state=0)[1]
    assert abs(ours / wanted - 1).max() <= abs(theirs / wanted - 1).max()


def test_the_seed_fixes_the_result_on_both_devices(cuda):
    matrix = activations(300, 200, decay=0)

    def run(seed, device):
        return pca(matrix, 3, method="randomized", steps=1, seed=seed, device=device).Vt

    np.testing.assert_array_equal(run(1, CPU), run(1, CPU))
    np.testing.assert_allclose(run(1, cuda), run(1, CPU), atol=1e-3)
    assert abs(run(2, CPU) - run(1, CPU)).max() > 0.05


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "matrix",
    [np.zeros((40, 50)), np.ones((50, 40)), np.eye(50)[:, :4], np.diag(np.r_[3.0, 2, [0] * 60])],
    ids=["zeros", "ones", "full k", "rank 2"],
)
def test_more_components_than_the_rank(backend, method, matrix):
    U, S, Vt = wtv.randomized_svd(matrix.astype(np.float32), 4, method=method, device=backend)
    np.testing.assert_allclose((U * S) @ Vt, matrix, atol=1e-5)
    np.testing.assert_allclose(U.T @ U, np.eye(4), atol=1e-5)
    np.testing.assert_allclose(Vt @ Vt.T, np.eye(4), atol=1e-5)


def test_one_row_has_an_svd_and_no_pca():
    assert wtv.randomized_svd([[3.0, 4.0]], 1)[1] == pytest.approx([5])
    with pytest.raises(wtv.WtvError, match="one row"):
        pca([[3.0, 4.0]], 1)


@pytest.mark.parametrize("k", [0, 4, 1.5, None])
def test_refuses_an_impossible_k(k):
    with pytest.raises(wtv.WtvError, match="k must be an integer from 1 to 3"):
        wtv.randomized_svd(np.eye(3), k)


def test_auto_chooses_by_cost():
    def sketches(*shape):
        return sketch_is_cheaper(as_rows(np.broadcast_to(np.float32(0), shape)), CPU, 64, 4)

    assert sketches(6000, 8192) and sketches(10**6, 4096)
    assert not sketches(200_000, 768) and not sketches(100, 8192)


def test_a_map_makes_its_products_on_one_thread_for_each_core(monkeypatch):
    """A threaded BLAS would wait, in each of hundreds of products, for a core that others use."""
    matrix, blas_threads = activations(3000, 40) + 50, set()
    queries, others = np.arange(400), np.arange(1, 401)[:, None]

    def watch(owner, name):
        step = getattr(owner, name)

        def watched(*args):
            blas_threads.update(pool["num_threads"] for pool in blas.info())
            return step(*args)

        monkeypatch.setattr(owner, name, watched)

    blas = ThreadpoolController().select(user_api="blas")
    watch(Products, "times")
    watch(neighbours, "_ranks")
    with blas.limit(limits=2):
        found = decompose(matrix, 3, centre=True, method="randomized", device="cpu")
        ranks = neighbours.neighbour_ranks(matrix, queries, others)
    assert blas_threads == {1}
    np.testing.assert_allclose(found.S, singular_values(matrix)[:3], rtol=1e-5)
    np.testing.assert_allclose(found.scores, (matrix - found.mean) @ found.Vt.T, atol=1e-4)
    gaps = cdist(matrix[queries], matrix)
    assert (
        ranks == (gaps < np.take_along_axis(gaps, others, 1)).sum(1, keepdims=True)
    ).mean() > 0.98

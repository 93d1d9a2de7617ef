"""The steps that run on the GPU, on the kernels' stand-in for CuPy. This is not a GPU run."""

import numpy as np
import pytest
from cuda_emulation.cupy import emulated_backend
from scipy import sparse

from wtv.analysis.probe.ridge import ridge_predictions
from wtv.geometry.cka import signature
from wtv.kernels.backend import CPU
from wtv.kernels.neighbours import distances, nearest, neighbour_ranks

RANDOM = np.random.default_rng(0)
POINTS = RANDOM.standard_normal((40, 50)).astype(np.float32)
TIGHT = POINTS * 0.01 + np.float32(3000) * (np.arange(40) % 2 == 0)[:, None]
TARGETS, GROUPS = RANDOM.standard_normal((30, 2, 3)), np.r_[:10, np.arange(20) // 2 + 10]


def ridge(features):
    return lambda on: ridge_predictions(features[:30], TARGETS, GROUPS, features[30:], on)


STEPS = {
    "distances": lambda on: distances(POINTS, on),
    "nearest": lambda on: nearest(TIGHT, 3, np.arange(9), on)[0],
    "ranks": lambda on: neighbour_ranks(POINTS, np.arange(2), np.array([[5, 6], [7, 8]]), on),
    "cka": lambda on: signature(POINTS, on),
    "tall ridge": ridge(POINTS[:, :5]),
    "wide ridge": ridge(POINTS),
    "sparse ridge": ridge(sparse.csr_array(POINTS.astype(float))),
}


@pytest.mark.parametrize("name", STEPS)
def test_the_gpu_path_gives_the_cpus_result(name):
    found = STEPS[name](emulated_backend())
    assert type(found) is np.ndarray
    np.testing.assert_allclose(found, STEPS[name](CPU), rtol=1e-5)

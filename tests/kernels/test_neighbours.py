import numpy as np
import pytest
from scipy.spatial.distance import cdist

from wtv.errors import WtvError
from wtv.kernels import neighbours
from wtv.kernels.neighbours import distances, nearest, neighbour_ranks


def clouds():
    random = np.random.default_rng(0)
    plain = random.standard_normal((203, 37))
    yield "plain", plain
    yield "offset", plain + 10_000
    yield "far tight clusters", plain * 0.01 + 3000 * (np.arange(203) % 2)[:, None]
    yield "duplicates", plain[random.integers(0, 40, 203)]


@pytest.mark.parametrize("points", [pytest.param(c.astype("f4"), id=n) for n, c in clouds()])
@pytest.mark.parametrize("queries", [np.arange(0, 203, 2), np.arange(203), np.arange(203)[::-1]])
@pytest.mark.parametrize("tile", [16, 1024])
def test_neighbours_equal_float64_differences(points, queries, tile, monkeypatch):
    monkeypatch.setattr(neighbours, "TILE", tile)
    true = cdist(points, points)
    np.testing.assert_allclose(distances(points), true, rtol=1e-4, atol=1e-6)
    np.fill_diagonal(true, np.inf)
    found, rows = nearest(points, 9, queries)
    np.testing.assert_allclose(found, np.sort(true[queries])[:, :9], rtol=1e-5)
    np.testing.assert_allclose(found, np.take_along_axis(true[queries], rows, 1), rtol=1e-5)


def test_ranks_count_from_the_nearest(monkeypatch):
    monkeypatch.setattr(neighbours, "BLOCK", 1000)
    monkeypatch.setattr(neighbours, "TILE", 16)
    points = np.random.default_rng(1).standard_normal((50, 4))
    order = np.argsort(cdist(points, points))
    ranks = neighbour_ranks(points, np.arange(50), order[:, [1, 7, 49]])
    assert (ranks == [1, 7, 49]).all()


def test_too_many_neighbours_are_refused():
    with pytest.raises(WtvError, match="more than 3 points"):
        nearest(np.eye(3), 3)

"""Each method on data whose answer is known, or beside an independent implementation."""

import itertools

import numpy as np
import pytest
from scipy.spatial.distance import cosine, pdist, squareform
from scipy.stats import spearmanr
from sklearn.datasets import make_swiss_roll
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE, trustworthiness
from sklearn.metrics import adjusted_rand_score

from wtv.geometry import clusters, cosines
from wtv.geometry.cka import cka, signature
from wtv.geometry.intrinsic import intrinsic_dimension
from wtv.geometry.maps import faithfulness, make_map
from wtv.geometry.sampling import distinct_rows
from wtv.geometry.spaces import distance_matrix
from wtv.geometry.topology import gaussian_clouds, persistence


@pytest.fixture
def random():
    return np.random.default_rng(0)


def embedded(points, random, width=40):
    """The same shape, turned into a wider space and moved far from its origin."""
    frame = np.linalg.qr(random.standard_normal((width, points.shape[1])))[0]
    return (points @ frame.T + 20).astype(np.float32)


def sphere(count, dimension, random):
    points = random.standard_normal((count, dimension + 1))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def blobs(random, count=4, each=40):
    truth = np.repeat(np.arange(count), each)
    return embedded(random.standard_normal((len(truth), 8)) + 15 * np.eye(8)[truth], random), truth


def pair_by_pair(points, types):
    of = {t: points[types == t] for t in np.unique(types)}
    inter = [
        np.mean([1 - cosine(a, b) for a in of[s] for b in of[t]])
        for s, t in itertools.combinations(of, 2)
    ]
    intra = [np.mean(1 - pdist(rows, "cosine")) for rows in of.values() if len(rows) > 1]
    return np.mean(inter), np.mean(intra)


def test_cosines_equal_the_mean_over_all_pairs(random, monkeypatch):
    monkeypatch.setattr(cosines, "BLOCK_VALUES", 35)
    types = np.r_[random.integers(0, 6, 59), 99]
    points = random.standard_normal((60, 5)) + random.standard_normal((100, 5))[types] + 2
    half = np.arange(60) % 2
    parts = [(points[half == h] - points[half == h].mean(0), types[half == h]) for h in (0, 1)]
    sizes = np.array([[(np.bincount(t) > least).sum() for least in (0, 1)] for _, t in parts])
    for found, wanted in [
        (cosines.type_cosines(points, types), pair_by_pair(points, types)),
        (
            cosines.type_cosines(points, types, centre=True),
            pair_by_pair(points - points.mean(0), types),
        ),
        (
            cosines.cluster_cosines(points, types, half),
            (np.array([pair_by_pair(*part) for part in parts]) * sizes).sum(0) / sizes.sum(0),
        ),
    ]:
        assert (found.inter, found.intra) == pytest.approx(tuple(wanted))


@pytest.mark.parametrize("dimension", [2, 6])
def test_dimension_of_a_sphere_is_right_and_agrees_with_scikit_dimension(dimension, random):
    import skdim

    points = embedded(sphere(2000, dimension, random), random)
    found = intrinsic_dimension(points)
    assert (found.lid, found.twonn) == pytest.approx((dimension, dimension), rel=0.15)
    wide = points.astype(float) - 20
    assert found.lid == pytest.approx(skdim.id.MLE().fit(wide, n_neighbors=100).dimension_, 1e-3)
    assert found.twonn == pytest.approx(skdim.id.TwoNN().fit(wide).dimension_, 1e-3)


@pytest.mark.parametrize("rounding", [0, 1e-6])
def test_duplicates_leave_the_dimension_as_it_was(rounding, random):
    points = embedded(sphere(600, 3, random), random) - 19
    copies = points[np.r_[np.zeros(300, int), random.integers(0, 600, 600)]]
    copies = copies * (1 + rounding * random.standard_normal(copies.shape))
    clean, found = intrinsic_dimension(points), intrinsic_dimension(np.r_[points, copies])
    assert found.distinct == 600
    assert (found.lid, found.twonn) == pytest.approx((clean.lid, clean.twonn), rel=1e-3)


def test_one_point_many_times_has_no_dimension():
    assert len(distinct_rows(np.ones((50, 4)))) == 1
    assert np.isnan(intrinsic_dimension(np.ones((50, 4))).lid)


def test_planted_clusters_are_found_by_each_method(random):
    points, truth = blobs(random)
    gaps = distance_matrix(points, "euclidean")
    for found in (
        clusters.k_means(points),
        clusters.k_means(points, sample=60),
        clusters.ward(gaps),
        clusters.ward(distance_matrix(points, "geodesic")),
        clusters.hdbscan(gaps, 10),
    ):
        assert adjusted_rand_score(truth, found.labels) == 1
        assert found.silhouette > 0.7


def test_variance_explained_is_zero_by_chance_however_many_clusters(random):
    values = random.standard_normal(2000)
    assert abs(clusters.rank_variance_explained(values, np.arange(2000) % 400)) < 0.05
    assert clusters.rank_variance_explained(values, np.argsort(np.argsort(values)) // 100) > 0.99


def test_a_circle_has_one_long_loop_and_one_component(random):
    circle = sphere(120, 1, random) + 0.03 * random.standard_normal((120, 2))
    (components, loops), _ = persistence(embedded(circle, random))
    assert (components.long, loops.long, loops.p_value) == (0, 1, 0.05)


@pytest.mark.parametrize("width", [2, 10, 300])
def test_a_gaussian_has_no_long_loop(width, random):
    (_, loops), _ = persistence(
        random.standard_normal((80, width)) / np.arange(1, width + 1) ** 0.5
    )
    assert len(loops.bars) > 0 and loops.long == 0


def test_four_clusters_have_three_long_gaps(random):
    (components, _), _ = persistence(blobs(random, each=30)[0], nulls=9)
    assert (np.diff(components.bars) > components.null_longest.max()).sum() == 3


def test_the_null_has_the_same_covariance(random):
    points = random.standard_normal((30, 50)) * np.arange(1, 51)
    (null,) = gaussian_clouds(points, 1, 0)
    ours, theirs = (np.linalg.eigvalsh(np.cov(x.T))[-29:] for x in (points, null))
    np.testing.assert_allclose(ours, theirs)


def test_cka_is_near_zero_on_independent_noise_and_one_on_a_rotation(random):
    one, other = random.standard_normal((2, 200, 4096))
    small = one[:, :20]
    found = cka(
        [signature(one), signature(small)],
        [signature(other), signature(3 * embedded(small, random))],
    )
    assert abs(found[0, 0]) < 0.03
    assert found[1, 1] == pytest.approx(1, abs=1e-5)


def test_cka_equals_the_formula_of_song_et_al(random):
    def hsic(x, y):
        k, m = (a @ a.T - np.diag((a * a).sum(1)) for a in (x, y))
        n = len(x)
        return np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)

    x = random.standard_normal((30, 7)) + 1
    y = np.c_[x[:, :3], random.standard_normal((30, 9))]
    wanted = hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y))
    assert cka([signature(x)], [signature(y)])[0, 0] == pytest.approx(wanted, abs=1e-6)


def test_pca_and_trustworthiness_equal_scikit_learns(random):
    points = random.standard_normal((200, 10)) * np.arange(10, 0, -1)
    found, theirs = make_map(points, dimensions=3), PCA(3, svd_solver="full")
    np.testing.assert_allclose(found.coordinates, theirs.fit_transform(points), atol=1e-8)
    np.testing.assert_allclose(found.shares, theirs.explained_variance_ratio_)
    wanted = trustworthiness(points, found.coordinates, n_neighbors=10)
    assert found.trustworthiness == pytest.approx(wanted)
    assert faithfulness(points, points) == (1, 1)
    assert faithfulness(points, random.standard_normal((200, 2)))[0] < 0.1


def test_the_distances_equal_scipys(random):
    points = random.standard_normal((100, 6)) @ random.standard_normal((6, 6)) + 3
    chords, whitened = (squareform(distance_matrix(points, d)) for d in ("cosine", "whitened"))
    np.testing.assert_allclose(chords**2 / 2, pdist(points, "cosine"))
    np.testing.assert_allclose(whitened, pdist(points, "mahalanobis"))


@pytest.mark.parametrize("options", [("isomap", "euclidean"), ("pca", "geodesic")])
def test_geodesics_unroll_a_swiss_roll(options):
    points, along = make_swiss_roll(600, random_state=0)
    unrolled = make_map(points, *options, neighbours=7)
    assert abs(spearmanr(unrolled.coordinates[:, 0], along)[0]) > 0.99
    assert abs(spearmanr(make_map(points).coordinates[:, 0], along)[0]) < 0.6


@pytest.mark.parametrize("distance", ["whitened", "geodesic"])
@pytest.mark.slow
def test_tsne_keeps_clusters_apart_and_is_seeded(distance, random):
    points, truth = blobs(random, each=15)
    one, two = (make_map(points, "tsne", distance, neighbours=5, seed=3) for _ in range(2))
    assert np.array_equal(one.coordinates, two.coordinates)
    gaps = squareform(pdist(one.coordinates)) + np.diag(np.full(60, np.inf))
    assert (truth[gaps.argmin(axis=1)] == truth).mean() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scale", "dimensions", "fft_points"), [(1e-8, 2, 1000), (1e8, 2, 1000), (1, 2, 0), (1, 3, 0)]
)
def test_tsne_is_as_faithful_as_scikit_learns(scale, dimensions, fft_points, random, monkeypatch):
    monkeypatch.setattr("wtv.geometry.maps.FFT_POINTS", fft_points)
    points, _ = blobs(random, each=50)
    ours = make_map(scale * points, "tsne", dimensions=dimensions).coordinates
    theirs = TSNE(dimensions, random_state=0).fit_transform(points)
    assert trustworthiness(points, ours) > trustworthiness(points, theirs) - 0.01

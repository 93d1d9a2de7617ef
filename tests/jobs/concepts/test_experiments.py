"""The causal inner product and the experiments, on arrays."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

from wtv.errors import WtvError
from wtv.geometry.concepts import CausalSpace, auroc
from wtv.jobs.concepts.experiments import ConceptStudy
from wtv.kernels.rows import as_rows

WIDTH, TOKENS = 40, 3000
TOKEN_OF = {str(n): n for n in range(TOKENS)}
PAIRS = {
    name: [(str(start + 2 * n), str(start + 2 * n + 1)) for n in range(20)]
    for name, start in {"a": 0, "b": 40, "noise": 80}.items()
}


def planted(seed=0):
    """A white unembedding. The pairs of `a` differ on axis 0, and those of `b` on axis 1."""
    rng = np.random.default_rng(seed)
    gamma = rng.normal(size=(TOKENS, WIDTH))
    for axis, start in enumerate((0, 40)):
        firsts = gamma[start : start + 40 : 2]
        gamma[start + 1 : start + 40 : 2] = firsts + 0.3 * rng.normal(size=firsts.shape)
        gamma[start + 1 : start + 40 : 2, axis] += 5
    return gamma


def change_of_basis(seed):
    """Invertible, with a condition number of up to 10,000."""
    rng = np.random.default_rng(seed)
    one, other = np.linalg.qr(rng.normal(size=(2, WIDTH, WIDTH)))[0]
    return one * 10 ** rng.uniform(-2, 2, WIDTH) @ other


def study_of(gamma, **options):
    return ConceptStudy(as_rows(gamma), PAIRS, TOKEN_OF, **options)


@pytest.mark.parametrize("seed", range(12))
def test_any_change_of_basis_leaves_the_causal_results_as_they_were(seed):
    gamma, change = planted(seed), change_of_basis(seed)
    states = np.random.default_rng(seed).normal(size=(5, WIDTH))
    moved_states = states @ np.linalg.inv(change).T
    before, after = study_of(gamma), study_of(gamma @ change + 7)

    assert_allclose(after.cosines["causal"], before.cosines["causal"], atol=1e-6)
    assert abs(after.cosines["euclidean"] - before.cosines["euclidean"]).max(axis=None) > 0.02
    assert_allclose(after.projections("a")[1], before.projections("a")[1], atol=1e-6)
    assert_allclose(moved_states @ after.probes.T, states @ before.probes.T, atol=1e-6)
    assert_allclose(after.token_scores["causal"], before.token_scores["causal"], atol=1e-6)
    points = [before.space.colour(states), after.space.colour(moved_states)]
    assert_allclose(*np.linalg.norm(points, axis=2), rtol=1e-6)


def test_the_definitions():
    gamma = planted() @ change_of_basis(0)
    study, inverse = study_of(gamma), np.linalg.inv(np.cov(gamma.T))
    steps = gamma[1:40:2] - gamma[0:40:2]
    a, b = steps.mean(axis=0), (gamma[41:80:2] - gamma[40:80:2]).mean(axis=0)

    def unit(u):
        return u / np.sqrt(u @ inverse @ u)

    cosine = unit(a) @ inverse @ unit(b)
    assert study.cosines["causal"].at["a", "b"] == pytest.approx(cosine, abs=1e-7)
    assert_allclose(study.vectors[0], inverse @ unit(a), rtol=1e-5)
    left_out = [
        step @ inverse @ unit(np.delete(steps, n, 0).mean(0)) for n, step in enumerate(steps)
    ]
    assert_allclose(study.projections("a")[1], left_out, rtol=1e-6)
    states = np.random.default_rng(1).normal(size=(3, WIDTH))
    logits = study.space.colour(states) @ study.space.whiten(gamma).T
    assert_allclose(logits, states @ gamma.T, atol=1e-8)

    row = study.independence_table().iloc[0]
    assert row["correlation_causal"] == pytest.approx(cosine, abs=1e-7)
    assert row["correlation_euclidean"] == pytest.approx(np.corrcoef(gamma @ a, gamma @ b)[0, 1])


def test_planted_concepts_are_found_and_noise_is_not():
    study = study_of(planted() @ change_of_basis(1))
    table = study.direction_table().set_index("concept")
    assert table.loc[["a", "b"], "loo_auroc"].min() > 0.98
    assert 0.25 < table.at["noise", "loo_auroc"] < 0.75
    assert abs(study.cosines["causal"].at["a", "b"]) < 0.1


def test_measurement_against_scikit_learn():
    study, rng = study_of(planted()), np.random.default_rng(2)
    sides = [rng.normal(size=(200, WIDTH)) + 3 * side * np.eye(WIDTH)[0] for side in (0, 1)]
    (row,) = study.measurement_table([study.measure("texts", "a", sides)]).to_dict("records")
    wanted = roc_auc_score([0] * 200 + [1] * 200, np.concatenate(sides) @ study.probes[0])
    assert row["auroc"] == pytest.approx(wanted) and wanted > 0.95 and row["rank"] == 1
    assert abs(row["auroc_unrelated"] - 0.5) < 0.1
    tied = roc_auc_score([0, 0, 0, 1, 1], [0, 1, 1, 1, 2])
    assert auroc(np.array([0, 1, 1]), np.array([1, 2])) == pytest.approx(tied)


def test_a_singular_covariance_gives_the_answer_of_its_own_subspace(caplog):
    gamma = planted()
    wider = (gamma @ np.random.default_rng(3).normal(size=(WIDTH, WIDTH + 5))).astype(np.float32)
    study = study_of(wider)
    assert "does not vary along 5 axes" in caplog.text
    assert_allclose(study.cosines["causal"], study_of(gamma).cosines["causal"], atol=1e-5)
    with pytest.raises(WtvError, match="no directions"):
        CausalSpace.of(np.zeros((3, 3)))


def test_pairs_that_are_repeated_split_or_too_few():
    pairs = PAIRS | {"few": [("1", "2"), ("one", "2"), ("3", "3"), ("4", "unknown"), ("5", "6")]}
    study = ConceptStudy(as_rows(planted()), pairs, TOKEN_OF | {"one": 1})
    row = study.direction_table().iloc[-1]
    assert (row["pairs"], row["left_out"]) == (2, 3) and np.isnan(row["loo_auroc"])
    assert study.names == list(PAIRS)
    with pytest.raises(WtvError, match="No concept has 21 pairs"):
        study_of(planted(), fewest=21)


def test_a_chain_of_pairs_is_judged_without_its_neighbours():
    chain = {"chain": [(str(n), str(n + 1)) for n in range(200, 260)]}
    gamma = planted()
    study = ConceptStudy(as_rows(gamma), chain, TOKEN_OF)
    steps, found = (
        study.space.whiten(np.diff(gamma[200:261], axis=0)),
        study.projections("chain")[1],
    )
    others = np.delete(steps, [9, 10, 11], axis=0).mean(axis=0)
    assert found[10] == pytest.approx(steps[10] @ others / np.linalg.norm(others))
    assert 0.3 < (found > 0).mean() < 0.7  # chance, as these tokens are noise

"""The probe that iterates on wide states, beside scikit-learn and the probe that factors."""

from dataclasses import replace

import numpy as np
import pytest
from cuda_emulation.cupy import emulated_backend
from planted import words
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler
from spectra import activations

from wtv.analysis.probe import ridge
from wtv.analysis.probe.cross_validation import Probe
from wtv.analysis.probe.features import TOKEN, Standardised, tf_idf
from wtv.analysis.probe.ridge import FALLING, by_factoring, by_iterating, held_out_predictions
from wtv.kernels.backend import CPU

COUNT = 200


def labelled(width, seed=0):
    """States with an offset and a constant column, and three classes that they partly tell."""
    states = activations(COUNT, width, seed, dtype=np.float64)
    noisy = states[:, :3] + 0.5 * states.std() * np.random.default_rng(seed).normal(size=(COUNT, 3))
    states[:, -1] = 0
    return (states + 30).astype(np.float32), noisy.argmax(axis=1)


def design_of(truth, folds=5):
    return Probe(truth, np.arange(len(truth)) // 2, "accuracy", folds).design()


def iterated(features, design):
    return by_iterating(features, [design], [400])[0]


def assert_is_a_ridge_fit(found, design, split):
    """Each fold's predictions are scikit-learn's, from the other folds, for one penalty."""
    for fold in np.unique(design.folds):
        train, test = design.folds != fold, design.folds == fold
        seen, unseen = split(train, test)
        targets = design.targets[train, 0]
        mean_eigenvalue = seen.var(axis=0).sum() * len(seen) / min(len(seen) - 1, seen.any(0).sum())
        fits = [Ridge(each * mean_eigenvalue).fit(seen, targets) for each in FALLING[5:13]]
        errors = [abs(fit.predict(unseen) - targets.mean(0) - found[test, 0]).max() for fit in fits]
        assert min(errors) < 0.01 < np.median(errors)


@pytest.mark.parametrize(("width", "folds"), [(40, 5), (300, 5), (300, 4), (60, 10)])
def test_predictions_are_scikit_learns(width, folds):
    states, truth = labelled(width)
    design = design_of(truth, folds)

    def split(train, test):
        scaler = StandardScaler().fit(states[train].astype(float))
        return scaler.transform(states[train].astype(float)), scaler.transform(states[test])

    assert_is_a_ridge_fit(iterated(Standardised(states), design), design, split)


def test_tf_idf_is_scikit_learns():
    random, truth = np.random.default_rng(0), np.arange(COUNT) % 3
    cues = [f"cue{'xyz'[n]}" if random.random() < 0.7 else "" for n in truth]
    texts = np.array([f"{words(random)} {cue} {cue}" for cue in cues])
    design, features = design_of(truth), tf_idf(texts)

    def split(train, test):
        model = TfidfVectorizer(token_pattern=TOKEN, sublinear_tf=True).fit(texts[train])
        return model.transform(texts[train]).toarray(), model.transform(texts[test]).toarray()

    train, test = np.arange(150), np.arange(150, COUNT)
    for ours, theirs in zip(features.split(train, test), split(train, test), strict=True):
        np.testing.assert_allclose(ours.toarray(), theirs, atol=1e-12)
    assert_is_a_ridge_fit(iterated(features, design), design, split)


@pytest.mark.parametrize("folds", [5, 7])
def test_nothing_of_a_fold_reaches_its_own_probe(folds):
    """Not its labels, through the penalty, and not its states, through the scaling."""
    states, truth = labelled(300)
    design, random = design_of(truth, folds), np.random.default_rng(1)
    watched, *others = np.flatnonzero(design.folds == 0)
    moved, targets = states.copy(), design.targets.copy()
    moved[others] += 3 * states.std(axis=0) * random.normal(size=(len(others), 300))
    targets[design.folds == 0] = 5 * random.normal(size=(len(others) + 1, *targets.shape[1:]))
    before = iterated(Standardised(states), design)
    after = iterated(Standardised(moved), replace(design, targets=targets))
    np.testing.assert_allclose(after[watched], before[watched], atol=2e-3)
    assert abs(after - before)[design.folds == 1].max() > 0.1


def test_a_signal_behind_large_components_is_found():
    """The error first rises as the penalty falls, while the large components are fitted."""
    random, truth = np.random.default_rng(0), np.arange(COUNT) % 2
    loud = random.normal(size=(COUNT, 12)) @ random.normal(size=(12, 200))
    quiet = 0.1 * np.outer(truth, random.normal(size=200)) + 0.1 * random.normal(size=loud.shape)
    probe = Probe(truth, np.arange(COUNT), "auroc")
    assert probe.scored(iterated(Standardised(loud + quiet), probe.design())).score.value > 0.99


def test_rough_solutions_save_steps_and_choose_the_same_penalties(monkeypatch):
    states, truth = labelled(300)
    features = Standardised(states)

    def searched():
        search = ridge.Search(ridge.Fits(features, design_of(truth)), 0, 400)
        ridge._iterate(features, [search])
        return search

    quick = searched()
    monkeypatch.setattr(ridge, "ROUGH_TOLERANCE", 0)
    thorough = searched()
    assert quick.lanczos.steps < thorough.lanczos.steps
    np.testing.assert_allclose(quick.result(), thorough.result(), atol=1e-5)


def test_classes_that_outnumber_the_features_exhaust_their_space_safely():
    states, _ = labelled(6)
    design = design_of(np.digitize(states[:, 0], np.quantile(states[:, 0], np.arange(1, 9) / 9)))

    def split(train, test):
        scaler = StandardScaler().fit(states[train].astype(float))
        return scaler.transform(states[train].astype(float)), scaler.transform(states[test])

    assert_is_a_ridge_fit(iterated(Standardised(states), design), design, split)


def test_targets_that_share_their_passes_get_what_each_gets_alone():
    states, truth = labelled(100)
    some = np.flatnonzero(np.arange(COUNT) % 5)
    whole = design_of(truth)
    part = Probe(states[some, 5].astype(float), some, "spearman").design(some)
    together = by_iterating(Standardised(states), [whole, part], [400, 400])
    alone = iterated(Standardised(states[some]), replace(part, rows=np.arange(len(some))))
    np.testing.assert_allclose(together[0], iterated(Standardised(states), whole), atol=1e-4)
    np.testing.assert_allclose(together[1], alone, atol=1e-3 * abs(alone).max())


def test_constant_states_predict_nothing():
    found = iterated(Standardised(np.full((COUNT, 9), 0.1, "f4")), design_of(np.arange(COUNT) % 3))
    assert not found.any()


def test_a_search_that_runs_out_of_steps_is_factored_instead(monkeypatch):
    states, truth = labelled(100)
    features, design = Standardised(states), design_of(truth)
    monkeypatch.setattr(ridge, "USUAL_STEPS", 1)
    monkeypatch.setattr(ridge, "affordable_steps", lambda *_: 2)
    (found,) = held_out_predictions(features, [design], CPU)
    np.testing.assert_array_equal(found, by_factoring(features.split, design, CPU))


def test_the_emulated_gpu_gives_the_cpus_predictions():
    states, truth = labelled(60)
    found = iterated(Standardised(states, emulated_backend()), design_of(truth))
    assert type(found) is np.ndarray
    np.testing.assert_allclose(found, iterated(Standardised(states), design_of(truth)), atol=1e-4)

"""Cross-validated linear probes. All features of one `Probe` meet the same folds and resamples."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.stats import rankdata

from wtv.geometry.ridge import ridge_predictions
from wtv.geometry.sampling import TooLittleData
from wtv.geometry.scores import NUMBER_METRICS, bootstrap_weights, weighted_score
from wtv.kernels.backend import CPU, Backend

SHUFFLES = 3
RESAMPLES = 1000


@dataclass(frozen=True)
class Score:
    value: float
    resampled: np.ndarray  # (RESAMPLES,)
    shuffled: float  # the same probe, trained and scored on shuffled labels
    groups: int
    least: float  # of the values possible
    most: float = 1.0

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% interval: the bootstrap's, widened by √2.

        Each problem is scored once and also trains the other folds' probes. Resampling the
        predictions misses that second part of the variance, which on noise equals the first.
        A flawless score has no spread, so there the rule of three sets the width.
        """
        ends = np.nanquantile(self.resampled, [0.025, 0.975]) - self.value
        down, up = np.maximum(2**0.5 * ends * [-1, 1], 3 / self.groups)
        return float(max(self.value - down, self.least)), float(min(self.value + up, self.most))

    def __sub__(self, other: "Score") -> "Score":
        """The paired difference: both were scored on the same resamples."""
        gains, span = self.resampled - other.resampled, self.most - self.least
        return Score(self.value - other.value, gains, np.nan, self.groups, -span, span)


class Probe:
    """Predicts `truth` (n,), class numbers from 0 or values, never splitting one of `groups`."""

    def __init__(
        self,
        truth: np.ndarray,
        groups: np.ndarray,
        metric: str,
        folds: int = 5,
        seed: int = 0,
        backend: Backend = CPU,
    ) -> None:
        self.groups, self.metric, self.backend = groups, metric, backend
        if (count := len(np.unique(groups))) < 2 * folds:
            raise TooLittleData(
                f"{folds} folds need {2 * folds} unrelated problems or more, and there are {count}."
            )
        is_number = metric in NUMBER_METRICS
        ranks = rankdata(truth)  # a number is fitted by rank, so that one outlier cannot steer it
        strata = (ranks * 5 // (len(truth) + 1)).astype(int) if is_number else truth
        self.folds = assign_folds(strata, groups, folds, seed)
        random = np.random.default_rng([seed, 2])
        shuffles = [_even_shuffle(truth, self.folds, random) for _ in range(SHUFFLES)]
        orders = [np.arange(len(truth)), *shuffles]
        self.truths = [truth[order] for order in orders]
        encoded = ranks[:, None] if is_number else np.eye(truth.max() + 1)[truth]
        self.targets = np.stack([encoded[order] for order in orders], axis=1)
        self.weights = bootstrap_weights(groups, RESAMPLES, seed)

    def score(self, features: Any) -> Score:
        """`features` is (n, width), or a function from training and test rows to both sides."""
        outputs = np.empty(self.targets.shape)
        for fold in np.unique(self.folds):
            train, test = np.flatnonzero(self.folds != fold), np.flatnonzero(self.folds == fold)
            if callable(features):
                seen, unseen = features(train, test)
            else:
                seen, unseen = standardised(features[train], features[test])
            targets = self.targets[train]
            found = ridge_predictions(seen, targets, self.groups[train], unseen, self.backend)
            outputs[test] = self._for_pooling(found, targets)
        once = np.ones((1, len(outputs)), np.float32)
        plain = [
            float(weighted_score(self.metric, truth, outputs[:, task], once)[0])
            for task, truth in enumerate(self.truths)
        ]
        resampled = weighted_score(self.metric, self.truths[0], outputs[:, 0], self.weights)
        least = -1.0 if self.metric in NUMBER_METRICS else 0.0
        return Score(plain[0], resampled, float(np.mean(plain[1:])), len(set(self.groups)), least)

    def _for_pooling(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """One fold's predictions (m, tasks, outputs), fit to be scored with the other folds'."""
        if self.metric == "accuracy":
            return predictions + targets.mean(axis=0)
        if self.metric == "balanced":
            return predictions / np.maximum(targets.mean(axis=0), 1 / len(targets))
        # A fold's intercept and scale come from the other folds, and so run against its own
        # labels. Ranked together as they are, predictions of noise would score below chance.
        size = np.sqrt((predictions**2).mean(axis=(0, 2), keepdims=True))
        return predictions / np.where(size > 0, size, 1)


def _even_shuffle(truth: np.ndarray, folds: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A random order of the rows that gives every fold the same mix of labels.

    With an uneven mix, a class is rare in training just where it is common in the test, and
    shuffled labels would score below chance.
    """
    places = np.empty(len(truth))
    for fold in np.unique(folds):
        size = int((folds == fold).sum())
        places[folds == fold] = (random.permutation(size) + random.random()) / size
    return np.argsort(truth, kind="stable")[np.argsort(np.argsort(places))]


def standardised(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both sides in units of the training rows' deviation. Constant columns become zero."""
    mean = train.mean(axis=0, dtype=np.float64)
    train = train - mean
    spread = np.sqrt(np.einsum("ij,ij->j", train, train) / len(train))
    scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-6 * np.abs(mean))
    train *= scale
    return train, (test - mean) * scale


def assign_folds(strata: np.ndarray, groups: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """(n,): each row's fold. Whole groups are dealt out, evenly by their commonest stratum."""
    codes = np.unique(groups, return_inverse=True)[1]
    commonest = sparse.csr_array((np.ones(len(codes)), (codes, strata))).argmax(axis=1)
    shuffled = np.random.default_rng([seed, 3]).permutation(len(commonest))
    dealt = np.empty(len(commonest), int)
    dealt[shuffled[np.argsort(commonest[shuffled], kind="stable")]] = np.arange(len(dealt)) % folds
    return dealt[codes]

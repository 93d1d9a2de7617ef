"""Cross-validated linear probes. All features of one `Probe` meet the same folds and resamples."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from wtv.analysis.probe.features import Features, Standardised
from wtv.analysis.probe.ridge import Design, Split, by_factoring, held_out_predictions
from wtv.geometry.sampling import TooLittleData
from wtv.geometry.scores import NUMBER_METRICS, bootstrap_weights, ranks, weighted_score
from wtv.kernels.backend import CPU, Backend

SHUFFLES = 3
RESAMPLES = 1000
STRATA = 5  # of a number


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
        low, high = np.nanquantile(self.resampled, [0.025, 0.975])
        down = max(2**0.5 * (self.value - low), 3 / self.groups)
        up = max(2**0.5 * (high - self.value), 3 / self.groups)
        return float(max(self.value - down, self.least)), float(min(self.value + up, self.most))

    def __sub__(self, other: "Score") -> "Score":
        """The paired difference: both were scored on the same resamples."""
        gains, span = self.resampled - other.resampled, self.most - self.least
        return Score(self.value - other.value, gains, np.nan, self.groups, -span, span)


def joint_margin(scores: Sequence[Score]) -> float:
    """A half-width that covers all of `scores` at once, so that the best of them is no luck.

    It is widened as `Score.interval` is, and for the same reasons.
    """
    errors = np.abs([score.resampled - score.value for score in scores])
    return float(max(2**0.5 * np.nanquantile(errors.max(axis=0), 0.95), 3 / scores[0].groups))


class Probe:
    """Predicts `truth` (n,), class numbers from 0 or values, never splitting one of `groups`.

    `folds` is their number, or each row's fold where several probes are to share them.
    """

    def __init__(
        self,
        truth: np.ndarray,
        groups: np.ndarray,
        metric: str,
        folds: int | np.ndarray = 5,
        seed: int = 0,
        backend: Backend = CPU,
    ) -> None:
        self.groups, self.metric, self.seed, self.backend = groups, metric, seed, backend
        if not isinstance(folds, np.ndarray):
            folds = assign_folds(truth, groups, metric, folds, seed)
        self.folds = folds
        random = np.random.default_rng([seed, 2])
        shuffles = [_even_shuffle(truth, self.folds, random) for _ in range(SHUFFLES)]
        orders = [np.arange(len(truth)), *shuffles]
        self.truths = [truth[order] for order in orders]
        if metric in NUMBER_METRICS:  # fitted by rank, so that one outlier cannot steer it
            encoded, self._axes = ranks(truth)[:, None], np.ones((1, 1))
        else:  # one-hot classes sum to 1, so one output fewer holds them
            encoded, self._axes = np.eye(truth.max() + 1)[truth], _contrasts(truth.max() + 1)
        self.targets = np.stack([encoded[order] for order in orders], axis=1)

    @cached_property
    def weights(self) -> np.ndarray:
        """(RESAMPLES, n): how often each resample draws each row."""
        return bootstrap_weights(self.groups, RESAMPLES, self.seed)

    def paired(self, truth: np.ndarray, positions: np.ndarray) -> "Probe":
        """A probe of other rows, each with the group, fold and resamples of one of these."""
        groups, folds = self.groups[positions], self.folds[positions]
        other = Probe(truth, groups, self.metric, folds, self.seed, self.backend)
        other.weights = self.weights.take(positions, axis=1)
        return other

    def design(self, rows: np.ndarray | None = None) -> Design:
        """`rows` are this probe's rows of the features, where those hold others too."""
        rows = np.arange(len(self.groups)) if rows is None else rows
        return Design(rows, self.folds, self.groups, self.targets @ self._axes)

    def predict(self, features: np.ndarray | Features | Split) -> np.ndarray:
        """`features` is (n, width), `Features`, or a function from a fold's rows to both sides."""
        if callable(features):
            return by_factoring(features, self.design(), self.backend)
        if isinstance(features, np.ndarray):
            features = Standardised(features, self.backend)
        return held_out_predictions(features, [self.design()], self.backend)[0]

    def score(self, features: np.ndarray | Features | Split) -> Score:
        return self.score_of(self.predict(features))

    def score_of(self, predictions: np.ndarray) -> Score:
        """The score of held-out predictions of this probe's design."""
        outputs = self._pooled(predictions)
        once = np.ones((1, len(outputs)))
        value, *shuffled = (
            float(weighted_score(self.metric, truth, outputs[:, task], once)[0])
            for task, truth in enumerate(self.truths)
        )
        resampled = weighted_score(self.metric, self.truths[0], outputs[:, 0], self.weights)
        least = -1.0 if self.metric in NUMBER_METRICS else 0.0
        return Score(value, resampled, float(np.mean(shuffled)), len(np.unique(self.groups)), least)

    def score_within(self, predictions: np.ndarray, problems: Sequence[np.ndarray]) -> Score:
        """For two classes: the mean AUROC among the rows of each of `problems`, which has both."""
        outputs, truth = self._pooled(predictions)[:, 0], self.truths[0]
        each = np.array(
            [
                weighted_score("auroc", truth[rows], outputs[rows], np.ones((1, len(rows))))[0]
                for rows in problems
            ]
        )
        first_rows = [rows[0] for rows in problems]
        weights = self.weights[:, first_rows]
        with np.errstate(invalid="ignore"):
            resampled = weights @ each / weights.sum(axis=1)
        return Score(float(each.mean()), resampled, np.nan, len(set(self.groups[first_rows])), 0.0)

    def _pooled(self, predictions: np.ndarray) -> np.ndarray:
        """(n, tasks, classes or 1): each fold's predictions, fit to be scored with the others'."""
        outputs = predictions @ self._axes.T
        for fold in np.unique(self.folds):
            test = self.folds == fold
            means = self.targets[~test].mean(axis=0)
            if self.metric == "accuracy":
                outputs[test] += means
            elif self.metric == "balanced":
                outputs[test] /= np.maximum(means, 1 / np.count_nonzero(~test))
            else:
                # A fold's intercept and scale come from the other folds, and so run against its
                # own labels. Ranked together as they are, predictions of noise would score below
                # chance.
                size = np.sqrt((outputs[test] ** 2).mean(axis=(0, 2), keepdims=True))
                outputs[test] /= np.where(size > 0, size, 1)
        return outputs


def _contrasts(classes: int) -> np.ndarray:
    """(classes, classes - 1): orthonormal columns that each sum to zero."""
    return np.linalg.qr(np.eye(classes) - 1 / classes)[0][:, :-1]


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


def assign_folds(
    truth: np.ndarray, groups: np.ndarray, metric: str, folds: int, seed: int
) -> np.ndarray:
    """(n,): each row's fold. Whole groups are dealt out, evenly by their commonest stratum."""
    names, codes = np.unique(groups, return_inverse=True)
    if len(names) < 2 * folds:
        raise TooLittleData(
            f"{folds} folds need {2 * folds} unrelated problems or more, "
            f"and there are {len(names)}."
        )
    strata = truth
    if metric in NUMBER_METRICS:
        strata = (ranks(truth) * STRATA // (len(truth) + 1)).astype(int)
    commonest = sparse.csr_array((np.ones(len(codes)), (codes, strata))).argmax(axis=1)
    shuffled = np.random.default_rng([seed, 3]).permutation(len(commonest))
    by_stratum = shuffled[np.argsort(commonest[shuffled], kind="stable")]
    dealt = np.empty(len(commonest), int)
    dealt[by_stratum] = np.arange(len(dealt)) % folds
    return dealt[codes]

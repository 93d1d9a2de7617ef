"""Cross-validated linear probes. All features of one `Probe` meet the same folds and resamples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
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
_BY_ORDER = ("auroc", *NUMBER_METRICS)
UNRELATED = -1  # the fold of another dump's row that has no relative among the probe's rows


@dataclass(frozen=True)
class Score:
    value: float
    resampled: np.ndarray  # (RESAMPLES,)
    shuffled: float  # the same probe, trained and scored on shuffled labels
    groups: int
    least: float  # of the values possible
    most: float = 1.0
    widening: float = 2**0.5

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% interval: the bootstrap's, widened by √2 for a cross-validated score.

        Each problem is scored once and also trains the other folds' probes. Resampling the
        predictions misses that second part of the variance, which on noise equals the first.
        A flawless score has no spread, so there the rule of three sets the width.
        """
        low, high = np.nanquantile(self.resampled, [0.025, 0.975])
        down = max(self.widening * (self.value - low), 3 / self.groups)
        up = max(self.widening * (high - self.value), 3 / self.groups)
        return float(max(self.value - down, self.least)), float(min(self.value + up, self.most))

    def __sub__(self, other: "Score") -> "Score":
        """The difference is paired: both were scored on the same resamples."""
        gains, span = self.resampled - other.resampled, self.most - self.least
        return replace(
            self, value=self.value - other.value, resampled=gains, least=-span, most=span
        )


def joint_margin(scores: Sequence[Score]) -> float:
    """A half-width that covers all of `scores` at once, so that the best of them is no luck.

    It is widened as `Score.interval` is, and for the same reasons.
    """
    errors = np.abs([score.resampled - score.value for score in scores])
    return float(max(2**0.5 * np.nanquantile(errors.max(axis=0), 0.95), 3 / scores[0].groups))


@dataclass(frozen=True)
class Prediction:
    """How well one set of features predicts the target, and what it predicts for each row."""

    score: Score
    outputs: np.ndarray  # (rows, classes or 1), as they were scored
    estimates: np.ndarray  # (rows, classes or 1): of each class's 0 or 1, or of a number's rank


@dataclass(frozen=True)
class OtherRows:
    """Rows of another dump. Each array is (rows,)."""

    truth: np.ndarray
    groups: np.ndarray
    folds: np.ndarray  # the fold that holds each row's family out, or UNRELATED

    def take(self, rows: np.ndarray) -> "OtherRows":
        return OtherRows(self.truth[rows], self.groups[rows], self.folds[rows])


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

    def design(self, rows: np.ndarray | None = None, others: np.ndarray | None = None) -> Design:
        """`rows` are this probe's rows of the features. `others` are predicted as well."""
        rows = np.arange(len(self.groups)) if rows is None else rows
        others = np.zeros(0, int) if others is None else others
        return Design(rows, self.folds, self.groups, self.targets @ self._axes, others)

    def predict(self, features: np.ndarray | Features | Split) -> np.ndarray:
        """`features` is (n, width), `Features`, or a function from a fold's rows to both sides."""
        if callable(features):
            return by_factoring(features, self.design(), self.backend)
        if isinstance(features, np.ndarray):
            features = Standardised(features, self.backend)
        return held_out_predictions(features, [self.design()], self.backend)[0]

    def score(self, features: np.ndarray | Features | Split) -> Score:
        return self.scored(self.predict(features)).score

    def scored(self, predictions: np.ndarray) -> Prediction:
        """Score this probe's rows, given the predictions of its design."""
        plain = predictions[: len(self.folds)] @ self._axes.T
        shifts, sizes = self._pooling(plain)
        outputs = (plain + shifts[self._fold_codes]) / sizes[self._fold_codes]
        once = np.ones((1, len(outputs)))
        shuffled = [
            weighted_score(self.metric, truth, outputs[:, task], once)[0]
            for task, truth in enumerate(self.truths[1:], 1)
        ]
        score = self._score(self.truths[0], outputs[:, 0], self.groups, self.weights)
        estimates = plain[:, 0] + self._intercepts[self._fold_codes, 0]
        return Prediction(
            replace(score, shuffled=float(np.mean(shuffled))), outputs[:, 0], estimates
        )

    def scored_others(self, predictions: np.ndarray, rows: OtherRows) -> Prediction:
        """Score the design's other rows. One with a relative here meets only the probe that held
        its family out. The rest meet the mean of the folds' probes, which is what `fit` gives.
        """
        plain = self._of_others(predictions)
        trained = predictions[: len(self.folds)] @ self._axes.T
        shifts, sizes = (each[:, :1] for each in self._pooling(trained))
        # Where only the order counts: another dump's mean state shifts each fold's probe otherwise.
        centred = plain - plain.mean(axis=1, keepdims=True) * (self.metric in _BY_ORDER)

        def chosen(by_fold: np.ndarray) -> np.ndarray:
            by_fold = np.broadcast_to(by_fold, plain.shape)
            held_out = by_fold[rows.folds, np.arange(len(rows.folds))]
            return np.where(rows.folds[:, None] == UNRELATED, by_fold.mean(axis=0), held_out)

        outputs = chosen(centred + shifts) / chosen(sizes)
        weights = bootstrap_weights(rows.groups, RESAMPLES, self.seed)
        score = self._score(rows.truth, outputs, rows.groups, weights)
        if (rows.folds == UNRELATED).all():  # none of them has trained any probe
            score = replace(score, widening=1.0)
        return Prediction(score, outputs, chosen(plain + self._intercepts[:, :1]))

    def fit(self, states: np.ndarray) -> np.ndarray:
        """(classes or 1, width): the weights of the states, as the mean of the folds' probes.

        A probe is linear, so they are what a step along each axis adds to its prediction.
        """
        count, spread = len(states), states.std(axis=0)
        spread[spread <= 1e-6 * np.abs(states).max(axis=0)] = 0  # only rounding
        centred = (states - states.mean(axis=0)) * (spread > 0)
        stacked = np.vstack([centred, np.zeros_like(spread), np.diag(spread)])
        design = self.design(others=np.arange(count, len(stacked)))
        features = Standardised(stacked, self.backend, count)
        [predictions] = held_out_predictions(features, [design], self.backend)
        at_rest, *moved = self._of_others(predictions).mean(axis=0)
        return (moved - at_rest).T / np.where(spread > 0, spread, np.inf)

    def score_within(self, prediction: Prediction, problems: Sequence[np.ndarray]) -> Score:
        """For two classes: the mean AUROC among the rows of each of `problems`, which has both."""
        outputs, truth = prediction.outputs, self.truths[0]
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

    def _score(
        self, truth: np.ndarray, outputs: np.ndarray, groups: np.ndarray, weights: np.ndarray
    ) -> Score:
        value = weighted_score(self.metric, truth, outputs, np.ones((1, len(truth))))[0]
        resampled = weighted_score(self.metric, truth, outputs, weights)
        least = -1.0 if self.metric in NUMBER_METRICS else 0.0
        return Score(float(value), resampled, np.nan, len(np.unique(groups)), least)

    def _of_others(self, predictions: np.ndarray) -> np.ndarray:
        """(folds, other rows, classes or 1), for the true labels."""
        outputs = predictions[len(self.folds) :, 0] @ self._axes.T
        return outputs.reshape(len(self._intercepts), -1, len(self._axes))

    @cached_property
    def _fold_codes(self) -> np.ndarray:
        return np.unique(self.folds, return_inverse=True)[1]

    @cached_property
    def _intercepts(self) -> np.ndarray:
        """(folds, tasks, classes or 1): the mean target of each fold's training rows."""
        return np.array([self.targets[self.folds != f].mean(axis=0) for f in np.unique(self.folds)])

    def _pooling(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shift and the scale of each fold's outputs that let all folds be scored as one."""
        means = self._intercepts
        if self.metric == "accuracy":
            return means, np.ones_like(means)
        if self.metric == "balanced":
            training = len(self.folds) - np.bincount(self._fold_codes)
            return np.zeros_like(means), np.maximum(means, 1 / training[:, None, None])
        # A fold's intercept and scale come from the other folds, and so run against its own
        # labels. Ranked together as they are, predictions of noise would score below chance.
        squares = [(outputs[self.folds == f] ** 2).mean(axis=(0, 2)) for f in np.unique(self.folds)]
        sizes = np.sqrt(squares)[:, :, None]
        return np.zeros_like(means), np.where(sizes > 0, sizes, 1)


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

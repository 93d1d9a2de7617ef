"""Scores of predictions under many weightings of the rows at once, for the bootstrap."""

import numpy as np

CLASS_METRICS = ("accuracy", "balanced", "auroc")
NUMBER_METRICS = ("spearman",)
METRIC_NAMES = {
    "accuracy": "accuracy",
    "balanced": "balanced accuracy",
    "auroc": "AUROC",
    "spearman": "rank correlation",
}
CACHED_WEIGHTS = 1 << 16  # so many entries, and the ranks made from them, stay in the cache


def ranks(values: np.ndarray) -> np.ndarray:
    """Ranks from 1, with equal values at their mean.

    Importing scipy.stats for this would double the start-up time of `wtv map`.
    """
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[codes]


def rank_correlation(one: np.ndarray, other: np.ndarray) -> float:
    """Spearman's, or NaN where one side is constant."""
    if np.ptp(one) == 0 or np.ptp(other) == 0:
        return np.nan
    return float(np.corrcoef(ranks(one), ranks(other))[0, 1])


def bootstrap_weights(groups: np.ndarray, draws: int, seed: int) -> np.ndarray:
    """(draws, n): how often each row is drawn when whole groups are drawn with replacement."""
    names, codes = np.unique(groups, return_inverse=True)
    chances = np.full(len(names), 1 / len(names))
    drawn = np.random.default_rng(seed).multinomial(len(names), chances, size=draws)
    return drawn.astype(np.float32).take(codes, axis=1)


@np.errstate(invalid="ignore", divide="ignore")
def weighted_score(
    metric: str, truth: np.ndarray, outputs: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """(weightings,) for `weights` (weightings, n). NaN where a weighting leaves it undefined.

    `truth` (n,) holds class numbers or values, `outputs` (n, classes or 1) the predictions.
    """
    parts = np.array_split(weights, min(len(weights), 1 + weights.size // CACHED_WEIGHTS))
    if metric == "spearman":
        rankings = _Ranking(truth), _Ranking(outputs[:, 0])
        return np.concatenate([_spearman(*rankings, part) for part in parts])
    if metric == "auroc":
        ranking = _Ranking(outputs[:, 1] - outputs[:, 0])
        return np.concatenate([_auroc(truth, ranking, part) for part in parts])
    members = np.eye(outputs.shape[1], dtype=weights.dtype)[truth]
    is_hit = outputs.argmax(axis=1) == truth
    sizes, hits = weights @ members, weights[:, is_hit] @ members[is_hit]
    if metric == "accuracy":
        return np.divide(hits.sum(axis=1), sizes.sum(axis=1), dtype=np.float64)
    return np.asarray(np.nanmean(hits / sizes, axis=1, dtype=np.float64))


class _Ranking:
    def __init__(self, values: np.ndarray) -> None:
        self._order = np.argsort(values, kind="stable")
        _, self._codes, counts = np.unique(values, return_inverse=True, return_counts=True)
        self._last_of_each = np.cumsum(counts) - 1

    def centred(self, weights: np.ndarray) -> np.ndarray:
        """(weightings, n): each row's mid-rank less the mean rank, were rows repeated by weight."""
        through = weights.take(self._order, axis=1).cumsum(axis=1).take(self._last_of_each, axis=1)
        tied = np.diff(through, axis=1, prepend=np.float32(0))
        return (through - (tied + through[:, -1:]) / 2).take(self._codes, axis=1)


def _spearman(truth: _Ranking, predicted: _Ranking, weights: np.ndarray) -> np.ndarray:
    one, other = truth.centred(weights), predicted.centred(weights)
    across, within_one, within_other = (
        np.vecdot(weights * a, b).astype(np.float64)
        for a, b in ((one, other), (one, one), (other, other))
    )
    # Equal predictions say nothing about the order: they score 0.
    return across / np.sqrt(within_one * np.maximum(within_other, 1e-9))


def _auroc(truth: np.ndarray, predicted: _Ranking, weights: np.ndarray) -> np.ndarray:
    positive = weights * (truth == 1)
    positives = positive.sum(axis=1, dtype=np.float64)
    negatives = weights.sum(axis=1, dtype=np.float64) - positives
    above = (positive * predicted.centred(weights)).sum(axis=1, dtype=np.float64)
    return 0.5 + above / (positives * negatives)

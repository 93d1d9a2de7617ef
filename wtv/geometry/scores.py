"""Scores of predictions under many weightings of the rows at once, for the bootstrap."""

import numpy as np

CLASS_METRICS = ("accuracy", "balanced", "auroc")
NUMBER_METRICS = ("spearman",)


def bootstrap_weights(groups: np.ndarray, draws: int, seed: int) -> np.ndarray:
    """(draws, n): how often each row is drawn when whole groups are drawn with replacement."""
    names, codes = np.unique(groups, return_inverse=True)
    chances = np.full(len(names), 1 / len(names))
    drawn = np.random.default_rng(seed).multinomial(len(names), chances, size=draws)
    return drawn.astype(np.float32)[:, codes]


def weighted_score(
    metric: str, truth: np.ndarray, outputs: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """(weightings,) for `weights` (weightings, n). NaN where a weighting leaves it undefined.

    `truth` (n,) holds class numbers or values, `outputs` (n, classes or 1) the predictions.
    """
    with np.errstate(invalid="ignore", divide="ignore"):
        if metric == "spearman":
            one, other = (_centred_ranks(side, weights) for side in (truth, outputs[:, 0]))
            dots = [
                np.einsum("wn,wn,wn->w", weights, a, b, dtype=np.float64)
                for a, b in ((one, other), (one, one), (other, other))
            ]
            # Equal predictions say nothing about the order.
            return np.where(dots[2] > 0, dots[0], 0) / np.sqrt(dots[1] * np.maximum(dots[2], 1e-9))
        if metric == "auroc":
            ranks = _centred_ranks(outputs[:, 1] - outputs[:, 0], weights)
            positives, negatives = weights @ (truth == 1), weights @ (truth == 0)
            above = (weights * ranks)[:, truth == 1].sum(axis=1, dtype=np.float64)
            return 0.5 + above / (positives * negatives)
        hits = (outputs.argmax(axis=1) == truth).astype(np.float64)
        if metric == "accuracy":
            return weights @ hits / weights.sum(axis=1, dtype=np.float64)
        members = np.eye(outputs.shape[1])[truth]
        sizes = weights @ members
        recalls = weights @ (members * hits[:, None]) / np.maximum(sizes, 1e-9)
        return recalls.sum(axis=1) / (sizes > 0).sum(axis=1)


def _centred_ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(weightings, n): each row's mid-rank less the mean rank, were rows repeated by weight."""
    order = np.argsort(values, kind="stable")
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    through = np.cumsum(weights[:, order], axis=1)[:, np.cumsum(counts) - 1]
    tied = np.diff(through, axis=1, prepend=np.float32(0))
    return (through - (tied + through[:, -1:]) / 2)[:, codes]

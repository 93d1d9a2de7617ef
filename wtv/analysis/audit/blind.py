"""Judges that see only the text. What they can tell apart is no evidence of training."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import sparse, stats
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict

from wtv.analysis.audit.ranks import Ranks

# A language model tells styles apart better than these judges do. Past this AUROC, allowing for
# what they see is no longer enough.
UNLIKE_AUROC = 0.7
FOLDS = 5
# One split of a small set moves the AUROC by 0.1, so the scores of several splits are averaged.
MOST_SPLITS, TEXTS_FOR_ONE_SPLIT = 8, 3000
TOKEN_LEVEL = 0.001  # the chance that some token tells two like sets apart
MOST_NAMED = 3
UNLIKE_LENGTH = 1.25


@dataclass(frozen=True)
class Likeness:
    """How well the text alone tells the problems from the control."""

    ranks: Ranks
    difference: str  # in words, or empty if no token and no length marks a set

    @property
    def is_unlike(self) -> bool:
        return self.ranks.auroc >= UNLIKE_AUROC


def likeness(texts: Sequence[list[str]], is_input: np.ndarray, families: np.ndarray) -> Likeness:
    """The better of two judges: a classifier, and the one token that differs most.

    `texts` are the model's own tokens, so the judges see every space that the model sees. A family
    counts once in each set.
    """
    rows = np.unique(2 * families + is_input, return_index=True)[1]
    texts, is_input = [texts[row] for row in rows], is_input[rows]
    vectorizer = TfidfVectorizer(analyzer=_tokens_and_pairs, sublinear_tf=True)
    weights = vectorizer.fit_transform(texts)
    lengths = np.array([len(tokens) for tokens in texts])
    judges = [_classified(weights, lengths, is_input, families[rows])]

    present, names = (weights > 0).astype(float).tocsc(), vectorizer.get_feature_names_out()
    own, other = (np.asarray(present[side].mean(axis=0))[0] for side in (is_input, ~is_input))
    telling = _telling(own, other, is_input)
    if telling:
        has_it = present[:, telling[0]].toarray()[:, 0]
        judges.append(has_it * np.sign(own - other)[telling[0]])
    told = [
        f"{names[at]!r} is in {own[at]:.0%} of the problems and {other[at]:.0%} of the control"
        for at in telling[:MOST_NAMED]
    ]
    ours, theirs = np.median(lengths[is_input]), np.median(lengths[~is_input])
    if max(ours, theirs) > UNLIKE_LENGTH * min(ours, theirs):
        told.append(f"a typical problem has {ours:.0f} tokens and one of the control {theirs:.0f}")
    ranks = [Ranks(scores[is_input], scores[~is_input]) for scores in judges]
    return Likeness(max(ranks, key=lambda each: each.auroc), "; ".join(told))


def _tokens_and_pairs(tokens: list[str]) -> list[str]:
    return [*tokens, *(first + second for first, second in pairwise(tokens))]


def _classified(
    weights: sparse.csr_matrix, lengths: np.ndarray, is_input: np.ndarray, families: np.ndarray
) -> np.ndarray:
    """(texts,): how much each looks like the input, to a classifier that saw none of its family."""
    size = np.log1p(lengths)
    features = sparse.hstack([weights, (size - size.mean())[:, None]], format="csr")
    classifier = LogisticRegression(C=10, class_weight="balanced", solver="liblinear")
    scores = [
        cross_val_predict(
            classifier,
            features,
            is_input,
            groups=families,
            cv=StratifiedGroupKFold(FOLDS, shuffle=True, random_state=seed),
            method="decision_function",
        )
        for seed in range(np.clip(TEXTS_FOR_ONE_SPLIT // len(lengths), 1, MOST_SPLITS))
    ]
    return np.mean(scores, axis=0)


def _telling(own: np.ndarray, other: np.ndarray, is_input: np.ndarray) -> list[int]:
    """The features whose shares of the two sets differ beyond chance, the largest gap first."""
    m, n = is_input.sum(), (~is_input).sum()
    both, gap = (m * own + n * other) / (m + n), np.abs(own - other)
    spread = np.sqrt(np.maximum(both * (1 - both), 1e-12) * (1 / m + 1 / n))
    is_beyond = gap / spread > stats.norm.isf(TOKEN_LEVEL / 2 / len(gap))
    return [int(at) for at in np.argsort(-gap, kind="stable") if is_beyond[at]]

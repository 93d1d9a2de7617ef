"""The features of a probe or a baseline: a matrix, which each fit scales by its training rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from scipy import sparse

from wtv.geometry.scores import ranks
from wtv.kernels.backend import CPU, Backend
from wtv.kernels.rows import Array
from wtv.labels.load import Labels
from wtv.labels.variables import Variable
from wtv.problems.tokens import PROBLEM, RESPONSE, TEMPLATE
from wtv.store.reader import Dump

# Words, LaTeX commands, numbers and each other sign, so that `\angle` and `!` count as words.
TOKEN = r"[\u3040-\u9fff]|\\?[^\W\d_]+|\d+|\S"
MOST_CLASSES = 100  # a column with more holds names or texts
SPARSE_SLOWDOWN = 60  # a stored entry of a sparse product takes as long as this many dense ones


@dataclass(frozen=True)
class Scaling:
    """For each of several fits, the factors that turn a matrix into that fit's features."""

    rows: np.ndarray  # (fits, n)
    columns: np.ndarray  # (fits, width); 0 for a column that the fit cannot use
    variance: np.ndarray  # (fits,) of the features of the training rows, summed over the columns


class Features(ABC):
    backend: Backend  # where `matrix` lies
    shape: tuple[int, int]

    @property
    @abstractmethod
    def matrix(self) -> Array:
        """(n, width) float32, unscaled."""

    @property
    @abstractmethod
    def entries(self) -> int:
        """The size of a dense matrix whose products take as long."""

    @abstractmethod
    def scaling(self, training: np.ndarray) -> Scaling:
        """The scaling of each fit, given the flags (fits, n) of its training rows."""

    @abstractmethod
    def split(self, train: np.ndarray, test: np.ndarray) -> tuple[Any, Any]:
        """The features of one fit's training rows and test rows, written out in float64."""


class Standardised(Features):
    """Columns in units of the training rows' deviation. Constant columns become zero."""

    def __init__(
        self, values: np.ndarray, backend: Backend = CPU, trainable: int | None = None
    ) -> None:
        """Only the first `trainable` rows ever train. The others may lie far from them."""
        self.values, self.backend, self._trainable = values, backend, trainable
        self.shape = values.shape

    @cached_property
    def _offset(self) -> np.ndarray:
        return self.values[: self._trainable].mean(axis=0)

    @cached_property
    def matrix(self) -> Array:
        # The shift only saves digits: each fit takes off its own mean, which undoes it.
        return self.backend.asarray(self.values - self._offset, np.float32)

    @property
    def entries(self) -> int:
        return self.values.size

    def scaling(self, training: np.ndarray) -> Scaling:
        weights = self.backend.asarray(training / training.sum(axis=1, keepdims=True), np.float32)
        means = self.backend.to_host(weights @ self.matrix)
        squares = self.backend.to_host(weights @ self._squares)
        variances = squares - means**2
        rounding = np.maximum(1e-5 * squares, 1e-12 * (self._offset + means) ** 2)
        varies = variances > rounding
        columns = np.zeros_like(variances)
        columns[varies] = variances[varies] ** -0.5
        return Scaling(np.ones(training.shape), columns, varies.sum(axis=1))

    @cached_property
    def _squares(self) -> Array:
        return self.matrix * self.matrix

    def split(self, train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = self.values[train].mean(axis=0, dtype=np.float64)
        seen = self.values[train] - mean
        spread = np.sqrt(np.einsum("ij,ij->j", seen, seen) / len(seen))
        scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-6 * np.abs(mean))
        seen *= scale
        return seen, (self.values[test] - mean) * scale


class TfIdf(Features):
    """Sublinear TF-IDF at unit length. The vocabulary and its weights are the training rows'."""

    backend = CPU

    def __init__(self, counts: sparse.csr_array) -> None:
        self.shape = counts.shape
        self._frequencies = counts.astype(np.float64)
        self._frequencies.data = 1 + np.log(self._frequencies.data)

    @cached_property
    def matrix(self) -> sparse.csr_array:
        return self._frequencies.astype(np.float32)

    @property
    def entries(self) -> int:
        return SPARSE_SLOWDOWN * self._frequencies.nnz

    def scaling(self, training: np.ndarray) -> Scaling:
        sizes = training.sum(axis=1, keepdims=True)
        documents = training.astype(np.float64) @ self._frequencies.sign()
        columns = np.where(documents > 0, 1 + np.log((1 + sizes) / (1 + documents)), 0)
        lengths = np.sqrt(columns**2 @ self._frequencies.power(2).T)
        rows = np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)
        means = (rows * training / sizes) @ self._frequencies * columns
        mean_squares = (training & (lengths > 0)).sum(axis=1) / sizes[:, 0]
        return Scaling(rows, columns, mean_squares - (means**2).sum(axis=1))

    def split(self, train: np.ndarray, test: np.ndarray) -> tuple[Any, Any]:
        scaling = self.scaling(np.isin(np.arange(self.shape[0]), train)[None])
        known = np.flatnonzero(scaling.columns[0])
        weighted = self._frequencies[:, known] @ sparse.diags_array(scaling.columns[0, known])
        features = sparse.csr_array(sparse.diags_array(scaling.rows[0]) @ weighted)
        return features[train], features[test]


def word_counts(texts: Sequence[str]) -> sparse.csr_array:
    """(texts, words): how often each word occurs."""
    from sklearn.feature_extraction.text import CountVectorizer  # it takes a second to import

    if not any(text.strip() for text in texts):
        return sparse.csr_array((len(texts), 1))
    return sparse.csr_array(CountVectorizer(token_pattern=TOKEN).fit_transform(texts))


def tf_idf(texts: Sequence[str]) -> TfIdf:
    return TfIdf(word_counts(texts))


def texts_seen(dump: Dump, labels: Labels, pool: str) -> tuple[list[str], np.ndarray]:
    """Each problem's text as far as the pool's states have seen it, and the length they pool."""
    texts, lengths = labels.behind(pool)
    if not len(dump.ids):
        return texts, lengths
    if pool.startswith("response") and (dump.roles == RESPONSE).any():
        # The tokens also hold the reasoning, which the response's own column may lack.
        rows, roles = np.arange(len(dump)), [PROBLEM, RESPONSE]
    else:
        is_cut = [bool(cut) for cut in labels.problems.cells("truncated")]
        rows, roles = np.flatnonzero(is_cut), [PROBLEM]
    texts = list(texts)
    for row in rows:
        tokens = slice(dump.offsets[row], dump.offsets[row + 1])
        texts[row] = _spelled(dump, tokens, np.isin(dump.roles[tokens], roles))
    return texts, lengths


def pieces_between(dump: Dump, problems: np.ndarray, lengths: np.ndarray) -> list[list[str]]:
    """For each row of `lengths` (steps, problems), the text since the row before, in tokens."""
    ends = dump.offsets[problems] + np.vstack([np.zeros_like(lengths[0]), lengths])
    return [
        [_spelled(dump, tokens, dump.roles[tokens] != TEMPLATE) for tokens in map(slice, *step)]
        for step in pairwise(ends)
    ]


def words_so_far(pieces: Sequence[Sequence[str]]) -> list[sparse.csr_array]:
    """For each step, the word counts of each text's pieces so far. Each piece is read once."""
    counts, size = word_counts([piece for step in pieces for piece in step]), len(pieces[0])
    return list(accumulate(counts[at : at + size] for at in range(0, counts.shape[0], size)))


def with_square(values: np.ndarray) -> np.ndarray:
    """(n, 2): a number and its square, so that a baseline need not be a straight line."""
    return np.c_[values, values**2]


def column_features(variable: Variable) -> list[np.ndarray | Features]:
    """The ways to encode a column: a number's ranks, a flag for each class, or a text's words.

    Numbers that recur may be codes for classes, so they are encoded in both ways.
    """
    if variable.classes is None:
        values = np.asarray(variable.numbers)
        is_known = np.isfinite(values)
        usual = np.median(values[is_known]) if is_known.any() else 0
        by_rank = np.c_[with_square(ranks(np.where(is_known, values, usual))), is_known]
        if len(np.unique(values)) > min(len(values) / 2, MOST_CLASSES):
            return [by_rank]
        return [by_rank, (values[:, None] == np.unique(values)).astype(float)]
    names = list(variable.counts)
    if not 0 < len(names) <= MOST_CLASSES:
        return [tf_idf([" ".join(classes) for classes in variable.classes])]
    return [np.array([[name in classes for name in names] for classes in variable.classes], float)]


def _spelled(dump: Dump, tokens: slice, is_kept: np.ndarray) -> str:
    """The text of the kept tokens, with a space for each of the others."""
    return "".join(np.where(is_kept, dump.vocabulary[dump.ids[tokens]], " "))

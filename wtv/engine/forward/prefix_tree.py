"""The prefix tree: rows that begin alike, arranged so that each beginning is computed once.

The tree needs no nodes. Rows are put in depth-first order, and then it is enough to know how
many tokens each row takes from the row before it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np

from wtv.problems.tokens import ranges

# Rows that agree in fewer tokens than this, past what all of them share, do so by chance.
# Sharing those would save less than it costs in attention calls and scattered writes.
LEAST_SHARED = 16


def common_length(sequences: Sequence[np.ndarray]) -> int:
    """The number of tokens that all the sequences begin with."""
    first = sequences[0]
    length = min(map(len, sequences))
    for other in sequences[1:]:
        differences = np.flatnonzero(first[:length] != other[:length])
        if len(differences):
            length = int(differences[0])
    return length


def depth_first(sequences: Sequence[np.ndarray]) -> np.ndarray:
    """An order in which sequences that begin alike are neighbours, and others keep their place."""
    order: list[int] = []
    pending = [list(range(len(sequences)))]
    while pending:
        members = pending.pop()
        branches: dict[bytes, list[int]] = {}
        if len(members) > 2:
            fork = common_length([sequences[member] for member in members])
            for member in members:
                way_on = sequences[member][fork : fork + LEAST_SHARED]
                branches.setdefault(way_on.tobytes(), []).append(member)
        if len(branches) > 1:
            pending.extend(reversed(branches.values()))
        else:
            order.extend(members)
    return np.array(order, dtype=np.int64)


def shared_lengths(sequences: Sequence[np.ndarray]) -> np.ndarray:
    """How many tokens each sequence takes from the one before it."""
    shared = np.zeros(len(sequences), np.int64)
    if len(sequences) > 1:
        pairs = zip(sequences, sequences[1:], strict=False)
        agreeing = np.array([common_length(pair) for pair in pairs])
        by_all = agreeing.min()
        shared[1:] = np.where(agreeing >= by_all + LEAST_SHARED, agreeing, by_all)
    return shared


@dataclass(frozen=True)
class Tree:
    """One batch. Its distinct tokens are those kept from an earlier batch, then the computed."""

    lengths: np.ndarray  # (rows,), of the whole rows
    shared: np.ndarray  # (rows,), taken from the row before; the first row takes the kept tokens

    @property
    def kept(self) -> int:
        return int(self.shared[0])

    @cached_property
    def own(self) -> np.ndarray:
        """(rows,): the tokens that each row computes. A repeated row has none."""
        return self.lengths - self.shared

    @cached_property
    def computed(self) -> int:
        return int(self.own.sum())

    @cached_property
    def longest(self) -> int:
        return int(self.lengths.max())

    @cached_property
    def spans(self) -> list[slice]:
        """Where each row's own tokens lie among the computed."""
        ends = np.cumsum(self.own).tolist()
        return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]

    @cached_property
    def token_indices(self) -> np.ndarray:
        """For every token of every row in turn, its index among the distinct tokens."""
        starts = np.cumsum(self.lengths) - self.lengths
        token_indices = np.empty(self.lengths.sum(), np.int64)
        token_indices[: self.kept] = np.arange(self.kept)
        token_indices[ranges(starts + self.shared, self.own)] = self.kept + np.arange(self.computed)
        for before, start, count in zip(starts, starts[1:], self.shared[1:], strict=False):
            token_indices[start : start + count] = token_indices[before : before + count]
        return token_indices

    @cached_property
    def views_of_kept(self) -> list[tuple[slice, slice]]:
        """Pairs of computed tokens and the kept tokens that all of them attend to."""
        return list(self._views(first_reader=0, start=0, index=0))

    @cached_property
    def views_of_computed(self) -> list[tuple[slice, slice]]:
        """Pairs of computed tokens and those of an earlier row that all of them attend to."""
        return [
            view
            for row, span in enumerate(self.spans)
            for view in self._views(row + 1, int(self.shared[row]), span.start)
        ]

    def _views(self, first_reader: int, start: int, index: int) -> Iterator[tuple[slice, slice]]:
        """Who attends to the segment that begins at position `start` and lies at `index`."""
        # A row can take from the segment only what every row between them has taken too.
        taken = np.minimum.accumulate(self.shared[first_reader:]) - start
        reader = first_reader
        for count, readers in groupby(taken[taken > 0].tolist()):
            end = reader + len(list(readers))
            queries = slice(self.spans[reader].start, self.spans[end - 1].stop)
            if queries.start < queries.stop:
                yield queries, slice(index, index + count)
            reader = end

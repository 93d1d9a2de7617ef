"""Tokenized problems, as the engine reads them and the dump stores them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

ROLE_NAMES = ("template", "problem", "response")
TEMPLATE, PROBLEM, RESPONSE = range(3)
# The bits of `Tokens.marks`: for each pool that stores chosen tokens, and for reasoning.
MARKS = {"steps": 1, "answer": 2, "marked": 4}
REASONING = 8


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """arange(start, start + count) for each pair, end to end."""
    before = np.cumsum(counts) - counts
    return np.repeat(starts - before, counts) + np.arange(counts.sum(), dtype=np.int64)


@dataclass(frozen=True)
class Tokens:
    """Sequences end to end: problem i is `offsets[i]:offsets[i + 1]`."""

    ids: np.ndarray  # (tokens,) int32
    role: np.ndarray  # (tokens,) uint8, an index into ROLE_NAMES
    offsets: np.ndarray  # (problems + 1,) int64
    marks: np.ndarray | None = None  # (tokens,) uint8

    @classmethod
    def join(
        cls,
        ids: Sequence[Sequence[int] | np.ndarray],
        roles: Sequence[Sequence[int] | np.ndarray] | None = None,
    ) -> "Tokens":
        """From one sequence a problem. Without `roles`, every token is the problem's own."""
        flat = np.concatenate(ids).astype(np.int32)
        role = np.full(len(flat), PROBLEM) if roles is None else np.concatenate(roles)
        return cls(flat, role.astype(np.uint8), np.cumsum([0, *map(len, ids)], dtype=np.int64))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, problem: int) -> np.ndarray:
        return self.ids[self.offsets[problem] : self.offsets[problem + 1]]

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def take(self, problems: np.ndarray) -> "Tokens":
        lengths = self.lengths[problems]
        where = ranges(self.offsets[problems], lengths)
        return self.select(where, lengths)

    def select(self, where: np.ndarray, lengths: np.ndarray) -> "Tokens":
        """The tokens that an index or a mask chooses, as sequences of these lengths."""
        marks = None if self.marks is None else self.marks[where]
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        return Tokens(self.ids[where], self.role[where], offsets, marks)

    def marked(self, bit: int) -> np.ndarray:
        """The index of each token that has this mark."""
        return np.flatnonzero([] if self.marks is None else self.marks & bit)

    def row_offsets(self, pool: str) -> np.ndarray:
        """(problems + 1,): the first row of each problem in a pool, and the number of rows."""
        if pool == "tokens":
            return self.offsets
        if pool in MARKS:
            return np.searchsorted(self.marked(MARKS[pool]), self.offsets)
        return np.arange(len(self) + 1)

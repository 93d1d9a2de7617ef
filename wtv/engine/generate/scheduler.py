"""The scheduler: which sequences run, and which pages they hold. No tensor is touched here.

A sequence has a block table, which lists its pages, for each group of layers. Under a sliding
window the table is a ring: new tokens overwrite the page that the window has left behind.
"""

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from wtv.engine.forward.packed import MOST_SHARING
from wtv.engine.forward.prefix_tree import common_length
from wtv.engine.generate.sequence import Sequence

PAGE = 64  # tokens; also the attention kernel's tile


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def pages_held(tokens: int, windows: tuple[int, ...], steps: int) -> list[int]:
    """The length of each block table. A ring has room to take its last `steps` steps again."""
    return [pages_for(min(tokens, window + steps) if window else tokens) for window in windows]


def slots_of(block_table: list[int], positions: np.ndarray) -> np.ndarray:
    """Where these positions of a sequence lie in the cache."""
    pages = np.array(block_table, np.int64)[positions // PAGE % max(1, len(block_table))]
    return pages * PAGE + positions % PAGE


class BlockAllocator:
    """Counts the holders of each page. Page 0 takes the writes of a graph's spare rows."""

    def __init__(self, count: int) -> None:
        self._free = list(range(count - 1, 0, -1))  # reusing the same few leaves the rest untouched
        self._holders = [0] * count

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        return self.share([self._free.pop() for _ in range(count)])

    def share(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._holders[page] += 1
        return pages

    def give_back(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)


@dataclass(frozen=True)
class Piece:
    """A row's share of a prefill, which puts the keys of its first `stop` tokens in its pages."""

    sequence: Sequence
    stop: int
    stored: int  # tokens that are in its pages already, in the layers without a window
    known: int  # tokens that need no computing, since the row before it begins with them too
    source: list[list[int]]  # the block tables that hold those
    source_stop: int  # the tokens that went into them. A ring still has its window's worth.


class Scheduler:
    """Rows start in order. When pages run out, the youngest waits, and is prefilled again later."""

    def __init__(
        self,
        waiting: deque[Sequence],
        pages: int,
        steps: int,
        ceiling: int,
        windows: tuple[int, ...] = (0,),
    ) -> None:
        """Rows take `steps` steps between two plans. The model sees at most `ceiling` tokens.

        `windows` has the sliding window of each group of layers, or 0 where it has none.
        """
        self.waiting = waiting
        self.running: list[Sequence] = []
        self.too_long: list[Sequence] = []  # for this cache or this ceiling
        self.evictions = 0
        self.steps = steps
        self.windows = windows
        self._narrowest = min(filter(None, windows), default=0)
        self._pages = BlockAllocator(pages)
        self._ceiling = bisect_right(
            range(1, ceiling + 1),
            self._pages.free,
            key=lambda tokens: sum(pages_held(tokens, windows, steps)),
        )
        self._spare = self._pages.free // 8  # left to the running rows, to grow into
        self._unfilled: deque[Piece] = deque()

    def steps_left(self, sequence: Sequence) -> int:
        """How many of the coming steps are of use to this row."""
        return min(self.steps, min(sequence.end, self._ceiling + 1) - len(sequence.ids))

    def plan(self, most_rows: int) -> None:
        """Give each running row the pages for its next steps, and start the rows that fit."""
        while len(self.running) > most_rows:
            self._evict()
        grown = 0
        while grown < len(self.running):
            sequence = self.running[grown]
            missing = self._missing(sequence, sequence.block_tables)
            if sum(missing) > self._pages.free:
                self._evict()
            else:
                self._grow(sequence, missing)
                grown += 1
        # Rows start in groups, so that a prefill fills the tensor cores.
        few_rows = len(self.running) <= most_rows * 15 // 16
        if few_rows and (self._pages.free > self._spare * 5 // 4 or not self.running):
            self._admit(most_rows)

    def retire(self) -> list[Sequence]:
        """Take out the rows that can go no further, and return those that have finished."""
        finished, running = [], []
        for sequence in self.running:
            if sequence.finish_reason:
                self._release(sequence)
                finished.append(sequence)
            elif self.steps_left(sequence) < 1:
                self._release(sequence)
                self.too_long.append(sequence)
            else:
                running.append(sequence)
        self.running = running
        return finished

    def next_prefill(self, budget: int) -> list[Piece]:
        """The pieces of one pass that computes at most `budget` tokens. None, if all are filled."""
        pieces: list[Piece] = []
        computed = spelled_out = 0
        for piece in self._unfilled:
            if not pieces:
                # A pass must compute something, and only its first row may be cut short.
                known = min(piece.known, piece.stop - 1) if self._holds(piece, piece.known) else 0
                if piece.stop - known > budget:
                    return [replace(piece, known=known, stop=known + budget)]
                piece = replace(piece, known=known)
            elif pieces[0].known and not self._holds(pieces[0], piece.known):
                break
            computed += piece.stop - piece.known
            spelled_out += piece.stop
            if pieces and max(computed, spelled_out // MOST_SHARING) > budget:
                break
            pieces.append(piece)
        return pieces

    def filled(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            whole = self._unfilled.popleft()
            if piece.stop < whole.stop:
                done, sequence = piece.stop, piece.sequence
                stored = max(done, whole.stored)
                rest = Piece(sequence, whole.stop, stored, done, sequence.block_tables, done)
                self._unfilled.appendleft(rest)

    def prefill_failed(self) -> None:
        """Its first layers may have overwritten the rings that it read, so its row starts anew."""
        if self._narrowest:
            self._unfilled[0] = replace(self._unfilled[0], known=0)

    def _holds(self, piece: Piece, position: int) -> bool:
        """Whether the piece's source still has all that a token at this position attends to."""
        has_dropped = 0 < self._narrowest < piece.source_stop
        return not has_dropped or position >= piece.source_stop

    def _admit(self, most_rows: int) -> None:
        while self.waiting and len(self.running) < most_rows:
            sequence = self.waiting[0]
            if self.steps_left(sequence) < 1:
                self.too_long.append(self.waiting.popleft())
                continue
            piece = self._first_piece(sequence)
            shared = [
                [] if window else table[: piece.stored // PAGE]  # a ring's pages get overwritten
                for window, table in zip(self.windows, piece.source, strict=True)
            ]
            missing = self._missing(sequence, shared)
            if self.running and sum(missing) > self._pages.free - self._spare:
                return
            sequence.block_tables = [self._pages.share(table) for table in shared]
            self._grow(sequence, missing)
            self.running.append(self.waiting.popleft())
            if piece.stop > (0 if self._narrowest else piece.stored):
                self._unfilled.append(piece)

    def _first_piece(self, sequence: Sequence) -> Piece:
        """All but the row's last token, which the next step takes.

        Of what it has in common with the row before it, whole pages are shared. The rest is
        copied, since both rows go on writing into that page.
        """
        stop = len(sequence.ids) - 1
        if not self.running:
            return Piece(sequence, stop, 0, 0, [[] for _ in self.windows], 0)
        before = self.running[-1]
        known = common_length([np.array(before.ids[:-1]), np.array(sequence.ids[:-1])])
        stored = known // PAGE * PAGE
        return Piece(sequence, stop, stored, known, before.block_tables, len(before.ids) - 1)

    def _missing(self, sequence: Sequence, block_tables: list[list[int]]) -> list[int]:
        """The pages that each of these tables lacks for the row's next steps."""
        tokens = len(sequence.ids) - 1 + self.steps_left(sequence)
        needed = pages_held(tokens, self.windows, self.steps)
        return [count - len(table) for count, table in zip(needed, block_tables, strict=True)]

    def _grow(self, sequence: Sequence, missing: list[int]) -> None:
        for table, count in zip(sequence.block_tables, missing, strict=True):
            if count:
                table += self._pages.take(count)

    def _evict(self) -> None:
        youngest = self.running.pop()
        self._release(youngest)
        self.waiting.appendleft(youngest)
        self.evictions += 1

    def _release(self, sequence: Sequence) -> None:
        for table in sequence.block_tables:
            self._pages.give_back(table)
        sequence.block_tables = []

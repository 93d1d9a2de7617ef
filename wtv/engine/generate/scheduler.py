"""The scheduler: which sequences run, and which pages they hold. No tensor is touched here."""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from wtv.engine.forward.packed import MOST_SHARING
from wtv.engine.forward.prefix_tree import common_length
from wtv.engine.generate.sequence import Sequence

PAGE = 64  # tokens; also the attention kernel's tile


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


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
    stored: int  # tokens that are in its pages already
    known: int  # tokens that need no computing, since the row before it begins with them too
    source: list[int]  # the pages that hold those


class Scheduler:
    """Rows start in order. When pages run out, the youngest waits, and is prefilled again later."""

    def __init__(self, waiting: deque[Sequence], pages: int, steps: int, ceiling: int) -> None:
        """Rows take `steps` steps between two plans. The model sees at most `ceiling` tokens."""
        self.waiting = waiting
        self.running: list[Sequence] = []
        self.too_long: list[Sequence] = []  # for this cache or this ceiling
        self.evictions = 0
        self.steps = steps
        self._pages = BlockAllocator(pages)
        self._ceiling = min(ceiling, self._pages.free * PAGE)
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
            missing = self._pages_needed(sequence) - len(sequence.pages)
            if missing > self._pages.free:
                self._evict()
            else:
                sequence.pages += self._pages.take(missing)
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
                known = min(piece.known, piece.stop - 1)
                if piece.stop - known > budget:
                    return [replace(piece, known=known, stop=known + budget)]
                piece = replace(piece, known=known)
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
                self._unfilled.appendleft(Piece(sequence, whole.stop, done, done, sequence.pages))

    def _admit(self, most_rows: int) -> None:
        while self.waiting and len(self.running) < most_rows:
            sequence = self.waiting[0]
            if self.steps_left(sequence) < 1:
                self.too_long.append(self.waiting.popleft())
                continue
            piece = self._first_piece(sequence)
            shared = piece.source[: piece.stored // PAGE]
            missing = self._pages_needed(sequence) - len(shared)
            if self.running and missing > self._pages.free - self._spare:
                return
            sequence.pages = self._pages.share(shared) + self._pages.take(missing)
            self.running.append(self.waiting.popleft())
            if piece.stored < piece.stop:
                self._unfilled.append(piece)

    def _first_piece(self, sequence: Sequence) -> Piece:
        """All but the row's last token, which the next step takes.

        Of what it has in common with the row before it, whole pages are shared. The rest is
        copied, since both rows go on writing into that page.
        """
        known, source = 0, []
        if self.running:
            before = self.running[-1]
            known = common_length([np.array(before.ids[:-1]), np.array(sequence.ids[:-1])])
            source = before.pages
        return Piece(sequence, len(sequence.ids) - 1, known // PAGE * PAGE, known, source)

    def _pages_needed(self, sequence: Sequence) -> int:
        return pages_for(len(sequence.ids) - 1 + self.steps_left(sequence))

    def _evict(self) -> None:
        youngest = self.running.pop()
        self._release(youngest)
        self.waiting.appendleft(youngest)
        self.evictions += 1

    def _release(self, sequence: Sequence) -> None:
        self._pages.give_back(sequence.pages)
        sequence.pages = []

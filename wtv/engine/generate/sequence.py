"""A sequence, which is an answer while it is being generated, and the rules for where it ends."""

from bisect import bisect_left
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from wtv.errors import WtvError
from wtv.progress import count_tokens

NOT_FINITE = -1  # takes the place of a token that was drawn from NaN or infinity
# A growing text is searched for its end after this many new tokens, or after this share of its
# length if that is more. So all searches together take time in proportion to the length.
SEARCH_TOKENS = 16
SEARCH_SHARE = 1 / 16
LEAD_TOKENS = 4  # decoded with the answer, whose first token could otherwise lose its space


@dataclass(frozen=True)
class Generation:
    index: int  # of the prompt
    ids: list[int]  # without the end token; if the text was cut, the fewest that cover it
    text: str  # without the stop text
    finish_reason: str  # "stop" or "length"


@dataclass(eq=False)
class Sequence:
    index: int
    ids: list[int]  # the prompt, then the answer so far
    start: int  # the prompt's length
    end: int  # the length at which it stops at the latest
    seed: int
    finish_reason: str = ""
    searched: int = 0  # the answer's length at the last search for its end
    # The pages that hold its keys and values, for each group of layers.
    block_tables: list[list[int]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"Row {self.index + 1} ({len(self.ids):,} tokens)"


@dataclass(frozen=True)
class Ending:
    """An answer ends on an end token, before a stop text, where `ends_at` says, or at its limit."""

    tokenizer: Any
    end_ids: frozenset[int]
    stop: abc.Sequence[str] = ()
    ends_at: Callable[[int, str], int | None] | None = None  # takes a row's index and its text

    def extend(self, sequence: Sequence, tokens: abc.Sequence[int]) -> None:
        """Add the tokens that come before the sequence's end."""
        for token in tokens:
            if sequence.finish_reason:
                return
            if token == NOT_FINITE:
                raise WtvError(
                    "The model's logits are not finite. Try --dtype bfloat16 or float32."
                )
            if token in self.end_ids:
                sequence.finish_reason = "stop"
                return
            sequence.ids.append(token)
            count_tokens(1)
            if len(sequence.ids) == sequence.end:
                sequence.finish_reason = "length"

    def search(self, sequence: Sequence) -> None:
        """Now and then, see whether the text has ended. `result` drops what came too late."""
        length = len(sequence.ids) - sequence.start
        due = length - sequence.searched >= max(SEARCH_TOKENS, SEARCH_SHARE * length)
        if due and (self.stop or self.ends_at):
            sequence.searched = length
            if self._cut(sequence, self._text(sequence, length)) is not None:
                sequence.finish_reason = "stop"

    def result(self, sequence: Sequence) -> Generation:
        ids = sequence.ids[sequence.start :]
        text = self._text(sequence, len(ids))
        cut = self._cut(sequence, text)
        if cut is None:
            return Generation(sequence.index, ids, text, sequence.finish_reason)
        kept = text[:cut]

        def covers(count: int) -> bool:
            return self._text(sequence, count).startswith(kept)

        fewest = bisect_left(range(len(ids)), True, key=covers)
        return Generation(sequence.index, ids[:fewest], kept, "stop")

    def _cut(self, sequence: Sequence, text: str) -> int | None:
        """The offset at which the answer ends, if that is inside this text."""
        offsets = [text.find(stop) for stop in self.stop if stop in text]
        if self.ends_at and (offset := self.ends_at(sequence.index, text)) is not None:
            offsets.append(offset)
        return min(offsets, default=None)

    def _text(self, sequence: Sequence, count: int) -> str:
        """The text of the answer's first tokens."""
        lead = sequence.ids[max(0, sequence.start - LEAD_TOKENS) : sequence.start]
        answer = sequence.ids[sequence.start : sequence.start + count]
        before = self._decode(lead)
        whole = self._decode(lead + answer)
        return whole.removeprefix(before) if whole.startswith(before) else self._decode(answer)

    def _decode(self, ids: list[int]) -> str:
        # Special tokens stay, since some models mark their reasoning with them.
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

"""Prompts and responses as a model saw and wrote them, and the places where a cue can follow."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from wtv.answers import columns
from wtv.engine.text import reasoning
from wtv.engine.text.cue import Cue
from wtv.engine.text.prompts import Prompt, PromptStyle
from wtv.engine.text.spelling import spell
from wtv.grading.closing import is_unfinished, sentence_starts
from wtv.grading.final import Final, find_final
from wtv.jobs.forcing.scores import Forced
from wtv.jobs.forcing.spellings import Spellings, reference_spellings, spellings
from wtv.jobs.sequences import Sequences, answered, problem_sequences
from wtv.problems.table import Problems
from wtv.problems.tokens import RESPONSE

_MARKERS = {*(markers.begin for markers in reasoning.KNOWN), *reasoning.ENDS}
MARKER = re.compile("|".join(map(re.escape, sorted(_MARKERS, key=len, reverse=True))))
LONGEST_SENTENCE = 128  # tokens. Text that runs on for longer is cut wherever the share ends.


@dataclass(frozen=True)
class Response:
    """One response with its prompt. A cut is named by the number of tokens that it keeps."""

    prompt: Prompt
    ids: np.ndarray  # of the prompt and the response
    text: str  # of the response, reasoning included
    offsets: np.ndarray  # (tokens + 1,): where each cut falls in `text`
    is_cut_off: bool = False

    @classmethod
    def of(cls, prompt: Prompt, ids: np.ndarray, pieces: list[str], is_cut_off: bool) -> "Response":
        """`pieces` has the text of each of the response's tokens."""
        return cls(prompt, ids, "".join(pieces), np.cumsum([0, *map(len, pieces)]), is_cut_off)

    @property
    def start(self) -> int:
        """The position of the response's first token."""
        return len(self.ids) - len(self.offsets) + 1

    @property
    def problem(self) -> str:
        return self.prompt.text[slice(*self.prompt.span)]

    @cached_property
    def final(self) -> Final | None:
        return find_final(self.text, self.prompt.text, self.is_cut_off, self.problem)

    @property
    def own_answer(self) -> Spellings:
        """The spellings of its final answer, if it states one. The first is the response's."""
        if self.final is None:
            return ()
        as_written = self.text[self.final.start : self.final.end]
        return tuple(dict.fromkeys([*spellings(as_written, self.problem), self.final.text]))

    @cached_property
    def reasoning_tokens(self) -> int:
        """The cut before the statement of the final answer, or at the end if there is none.

        Behind the statement, a model would only copy its answer, or see no reason to repeat it.
        """
        if self.final is None:
            return self._whole(len(self.offsets) - 1)
        statement = len(self.text) - len(self.text[self.final.statement :].lstrip())
        return self._whole(self._cut_before(statement))

    def cuts(self, number: int) -> list[int]:
        """The cuts at even shares of the reasoning. Each keeps the whole sentences within it.

        Behind half a sentence, or half a number, a cue would follow text that no model writes.
        """
        everything = self.reasoning_tokens
        shares = everything * np.arange(number - 1) // (number - 1)
        ends = np.array([0, *self._sentence_ends(everything)])
        finished = ends[np.searchsorted(ends, shares, side="right") - 1]
        cuts = np.where(shares - finished <= LONGEST_SENTENCE, finished, shares)
        return [*map(self._whole, cuts.tolist()), everything]

    def _sentence_ends(self, count: int) -> Iterator[int]:
        """The cuts behind the sentences of so many tokens."""
        starts = sentence_starts(self.text, 0, int(self.offsets[count]))
        for start, following in pairwise([0, *starts]):
            if not is_unfinished(self.text[start:following]):
                yield self._cut_before(following)

    def _cut_before(self, start: int) -> int:
        """The cut before the text that begins at `start`, and before any space ahead of it."""
        end = start
        while end and self.text[end - 1].isspace():
            end -= 1
        count = int(self.offsets.searchsorted(end))
        return count - int(self.offsets[count] > start)

    @cached_property
    def _marker_spans(self) -> list[tuple[int, int]]:
        return [found.span() for found in MARKER.finditer(self.text)]

    def _whole(self, count: int) -> int:
        """The cut, moved back out of a character or a marker that has several tokens."""
        while count and (
            self.offsets[count] == self.offsets[count - 1]
            or any(start < self.offsets[count] < end for start, end in self._marker_spans)
        ):
            count -= 1
        return count

    def forced(self, cue: Cue, count: int, answer: Spellings) -> Forced:
        lead = cue.lead(self.prompt, self.text[: self.offsets[count]])
        return Forced(self.ids[: self.start + count], lead, answer, cue.after)


def responses_of(sequences: Sequences, tokenizer: Any) -> list[Response]:
    tokens = sequences.tokens
    found = []
    rows = zip(sequences.prompts, spell(tokenizer, tokens), sequences.cut_off, strict=True)
    for row, (prompt, pieces, is_cut_off) in enumerate(rows):
        roles = tokens.role[tokens.offsets[row] : tokens.offsets[row + 1]]
        start = int((roles != RESPONSE).sum())
        found.append(Response.of(prompt, tokens[row], pieces[start:], is_cut_off))
    return found


@dataclass(frozen=True)
class Asked:
    """Each problem once, in the prompt that an answers file records, and with no response."""

    sequences: Sequences
    references: list[Spellings]

    @classmethod
    def of(cls, problems: Problems, tokenizer: Any, style: PromptStyle) -> "Asked":
        if "response" not in problems.roles:
            return cls(problem_sequences(problems, tokenizer, style), reference_spellings(problems))
        problems = answered(problems)
        references = reference_spellings(problems)
        # Some files give each sample an id of its own. A variant may equal another problem.
        keys = pd.DataFrame({"text": problems.texts, "original": problems.cells("original")})
        rows = keys.drop_duplicates().index.tolist()
        distinct = problems.take(rows)
        table = distinct.table.drop(columns=[columns.REASONING, columns.TOKEN_IDS], errors="ignore")
        table[problems.roles["response"]] = ""
        found = problem_sequences(replace(distinct, table=table), tokenizer, style)
        in_prompt = found.tokens.role != RESPONSE  # an empty response may still get its markers
        lengths = np.add.reduceat(in_prompt, found.tokens.offsets[:-1], dtype=int)
        sequences = replace(found, tokens=found.tokens.select(in_prompt, lengths))
        return cls(sequences, [references[row] for row in rows])

    def forced(self, cue: Cue) -> dict[int, Forced]:
        """Each reference as an answer that follows its prompt at once, by row."""
        tokens, prompts = self.sequences.tokens, self.sequences.prompts
        return {
            row: Forced(tokens[row], cue.lead(prompts[row]), reference, cue.after)
            for row, reference in enumerate(self.references)
            if reference
        }

"""One answer of a model to a problem, and its outcome."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any

from wtv.answers import columns
from wtv.engine.text.reasoning import THINK
from wtv.grading.final import Final, find_final
from wtv.grading.rules import FAILED, Attempt
from wtv.problems.derive import unwrapped
from wtv.problems.fields import answer_text, is_missing

Record = dict[str, Any]  # a row of an answers file, by column

_AT_THE_LIMIT = ("length", "max_tokens", "max_output_tokens", "model_length")
_AT_THE_END = ("", "stop", "eos", "eos_token", "end_turn", "stop_sequence", "completed", "unknown")


class Outcome(StrEnum):
    """What became of an answer. Each has exactly one."""

    RIGHT = "right"
    WRONG = "wrong"
    UNDECIDED = "undecided"  # no grader has given a verdict
    CUT_OFF = "cut off"  # it ran into the token limit before it was right
    FAILED = "failed"  # its request brought no response
    MISSING = "missing"  # the run was stopped before it
    NO_REFERENCE = "no reference"  # there is nothing to compare it with

    @property
    def is_attempt(self) -> bool:
        """Whether the model answered a problem that can be graded."""
        return self not in (Outcome.FAILED, Outcome.MISSING, Outcome.NO_REFERENCE)

    @property
    def is_open(self) -> bool:
        """Whether a judge, a higher token limit or a resumed run could still make it right."""
        return self in (Outcome.UNDECIDED, Outcome.CUT_OFF, Outcome.FAILED, Outcome.MISSING)


@dataclass(frozen=True)
class Answer:
    """A row of an answers file, with its meaning. `Answer(record)` serves for an ungraded row."""

    record: Mapping[str, Any]
    reference: str | None = None
    verdict: bool | None = None
    key: str = ""  # equal for the samples of one problem
    is_missing: bool = False  # it was planned, and the file has no row for it
    needs_reference: bool = False  # the file has references, so a row without one lacks it
    needs_generation: bool = True  # some files hold verdicts alone

    @cached_property
    def problem(self) -> str:
        return self._text(columns.PROBLEM) or ""

    @cached_property
    def model(self) -> str | None:
        return self._text(columns.MODEL)

    @property
    def generation(self) -> str | None:
        """None if the request failed. An empty text is an answer."""
        generation = self.record.get(columns.GENERATION)
        return generation if isinstance(generation, str) else None

    @property
    def prompt(self) -> str | None:
        """The text that the generation continues, where the file tells what it ends with."""
        if self._text(columns.REASONING):  # a server has taken the reasoning out
            return ""
        prompt = self.record.get(columns.PROMPT) or self.record.get(columns.LOGGED_PROMPT)
        return prompt if isinstance(prompt, str) else None

    @cached_property
    def is_cut_off(self) -> bool:
        """Whether it ran into the token limit, whatever its verdict."""
        return self._finish_reason in _AT_THE_LIMIT

    @cached_property
    def _finish_reason(self) -> str:
        return (self._text(columns.FINISH_REASON) or "").strip().lower()

    @property
    def _whole_turn(self) -> str:
        """The generation. Where a server has put all of it under reasoning, it is that."""
        thought = self._text(columns.REASONING)
        if thought and not (self.generation or "").strip():
            return THINK.begin + thought
        return self.generation or ""

    @property
    def has_failed(self) -> bool:
        if self._finish_reason.startswith("content_filter"):  # all or some of it was withheld
            return True
        if not self._whole_turn and self._finish_reason not in (*_AT_THE_END, *_AT_THE_LIMIT):
            return True
        if self.generation is not None or self.is_missing:
            return False
        # A table that was saved as CSV cannot tell an empty generation from a missing one.
        has_no_verdict = self.needs_generation and self.verdict is None
        return has_no_verdict or self._text(columns.ERROR) is not None

    @property
    def final(self) -> Final | None:
        """Its final answer, found anew in the generation."""
        return find_final(self.generation or "", self.prompt, self.is_cut_off, self.problem)

    @property
    def final_text(self) -> str | None:
        """The final answer that `wtv grade` has stored, or else the generation's."""
        stored = answer_text(self.record.get(columns.FINAL_ANSWER))
        if columns.GRADED_BY in self.record or self.generation is None:
            return stored
        return final.text if (final := self.final) else None

    @property
    def options(self) -> list[str]:
        """Those of a multiple-choice problem, without their letters."""
        options = self.record.get(columns.OPTIONS)
        return list(map(str, options)) if isinstance(options, list) else []

    @property
    def attempt(self) -> Attempt:
        """What the rules need to grade it."""
        return Attempt(
            reference=self.reference,
            generation=None if self.has_failed or self.generation is None else self._whole_turn,
            problem=self.problem,
            prompt=self.prompt,
            cut_off=self.is_cut_off,
            options=self.options,
            listed=_kind_of_list(self.record.get(columns.REFERENCE)),
        )

    @cached_property
    def outcome(self) -> Outcome:
        if self.is_missing:
            return Outcome.MISSING
        if self.has_failed or self.record.get(columns.GRADE_REASON) == FAILED:
            return Outcome.FAILED
        if self.verdict is None and self.needs_reference and not self.reference:
            return Outcome.NO_REFERENCE
        if self.verdict:
            return Outcome.RIGHT
        if self.is_cut_off:
            return Outcome.CUT_OFF
        return Outcome.UNDECIDED if self.verdict is None else Outcome.WRONG

    def _text(self, column: str) -> str | None:
        cell = self.record.get(column)
        return None if is_missing(cell) else str(cell)


def _kind_of_list(cell: Any) -> str:
    cell = unwrapped(cell)
    if not isinstance(cell, list):
        return ""
    return "texts" if any(isinstance(item, str) for item in cell) else "numbers"

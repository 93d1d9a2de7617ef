"""What one run of `wtv solve` asks for, whoever answers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from wtv.answers import columns
from wtv.answers.answer import Record
from wtv.answers.writer import AnswersWriter, Slot
from wtv.engine.text.prompts import Messages, PromptStyle
from wtv.io.identity import digest
from wtv.io.lock import Lock
from wtv.jobs.asking import recorded_settings
from wtv.options import Sampling


@dataclass(frozen=True)
class Run:
    """A problem is known by its position in the input."""

    problems: dict[int, Record]  # the columns that each answer repeats
    systems: dict[int, str | None]  # the system message that a problem's row brings with it
    style: PromptStyle
    samples: int
    sampling: Sampling
    seed: int
    out: Path
    overwrite: bool

    @contextmanager
    def open_sheet(self) -> Iterator[AnswersWriter]:
        with Lock(self.out):
            yield AnswersWriter(self.out, self.problems, self.samples, self.overwrite)

    def text(self, problem: int) -> str:
        return self.problems[problem][columns.PROBLEM]

    def style_of(self, problem: int) -> PromptStyle:
        if self.style.system is not None:
            return self.style
        return replace(self.style, system=self.systems[problem])

    def messages(self, problem: int) -> Messages:
        return self.style_of(problem).messages(self.text(problem))

    def seed_of(self, slot: Slot) -> int:
        """Its own for each sample, and unrelated to the seeds of a run with the next --seed."""
        hashed = digest([self.seed, slot.problem, slot.sample])
        return int(hashed[:8], 16) >> 1  # some servers take 31 bits only

    @property
    def settings(self) -> dict[str, Any]:
        return recorded_settings(self.sampling, self.style.template_args) | {"seed": self.seed}

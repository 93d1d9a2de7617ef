"""One run of `wtv solve`, whoever answers: a problem's way from the input to an answer."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from wtv.answers.answer import Record
from wtv.answers.records import problem_records
from wtv.answers.writer import AnswersWriter, Plan, Slot
from wtv.engine.text.prompts import PromptStyle
from wtv.io.identity import digest
from wtv.io.lock import Lock
from wtv.jobs.asking import recorded_settings
from wtv.options import Sampling
from wtv.problems.read import chosen_positions, read_problems
from wtv.problems.table import Problems

log = logging.getLogger(__name__)


def answer_problems(run: "Run", solver: "Solver") -> Record:
    """Store an answer for each problem and sample that lacks one. Returns the counts."""
    with Lock(run.out):
        # The chosen rows of the input, each with a slot for each sample. The file may fill some.
        writer = AnswersWriter(run.out, run.selection.records(), run.samples, run.overwrite)
        # Each problem becomes a prompt. So does every other that the file answers already.
        problems = run.selection.posed(also={slot.problem for slot in writer.answers})
        plan = solver.plan(run, problems, writer)
        # Stored answers must have these very problems and prompts, this model and these settings.
        writer.begin(plan, {position: own.text for position, own in problems.items()})
        missing = writer.missing()
        if stored := len(writer.slots) - len(missing):
            log.info(f"{stored:,} of {len(writer.slots):,} answers are stored already.")
        # The engine or a server answers the rest, in any order. Each goes to the disk at once.
        solver.answer(missing, writer)
        writer.finish()
        solver.after(writer)
    return writer.summary()


class Problem(NamedTuple):
    text: str
    system: Any  # the system prompt that its row brings with it, or None


Posed = dict[int, Problem]  # by position in the whole input


class Solver(ABC):
    """A local model, an endpoint or the Batch API."""

    @abstractmethod
    def plan(self, run: "Run", problems: Posed, writer: AnswersWriter) -> Plan:
        """Make the prompts, and settle the sampling."""

    @abstractmethod
    def answer(self, slots: list[Slot], writer: AnswersWriter) -> None: ...

    def after(self, writer: AnswersWriter) -> None:  # noqa: B027
        """Called once the file is finished, under its lock."""


@dataclass(frozen=True)
class Selection:
    """The problems that --limit takes. A larger limit leaves their positions alone."""

    problems: Problems
    positions: Sequence[int]
    input: Any  # whole, and read again only for stored answers that lie outside the selection
    column: Sequence[str] | Mapping[str, str]

    @classmethod
    def read(
        cls,
        input: Any,
        column: Sequence[str] | Mapping[str, str],
        limit: int | None,
        shuffle: int | None,
    ) -> "Selection":
        if isinstance(input, Iterator):
            input = list(islice(input, limit if shuffle is None else None))
        if shuffle is None:
            problems = read_problems(input, column=column, limit=limit)
            return cls(problems, range(len(problems)), input, column)
        whole = read_problems(input, column=column)
        problems = read_problems(whole, limit=limit, shuffle=shuffle)
        return cls(problems, chosen_positions(len(whole), limit, shuffle), whole, ())

    def records(self) -> dict[int, Record]:
        """The columns that each answer repeats."""
        return dict(zip(self.positions, problem_records(self.problems), strict=True))

    def posed(self, also: Collection[int] = ()) -> Posed:
        """The chosen problems, and those at the positions `also` that the input has."""
        posed = _posed(self.problems, self.positions)
        if outside := [position for position in also if position not in posed]:
            rest = read_problems(self.input, column=self.column, limit=max(outside) + 1)
            whole = _posed(rest, range(len(rest)))
            posed |= {position: whole[position] for position in outside if position in whole}
        return posed


def _posed(problems: Problems, positions: Sequence[int]) -> Posed:
    return dict(zip(positions, map(Problem, problems.texts, problems.cells("system")), strict=True))


@dataclass(frozen=True)
class Run:
    """The options that hold whoever answers."""

    selection: Selection
    style: PromptStyle
    samples: int
    sampling: Sampling
    seed: int
    out: Path
    overwrite: bool

    def seed_of(self, slot: Slot) -> int:
        """Its own for each sample, and unrelated to the seeds of a run with the next --seed."""
        hashed = digest([self.seed, slot.problem, slot.sample])
        return int(hashed[:8], 16) >> 1  # some servers take 31 bits only

    @property
    def settings(self) -> dict[str, Any]:
        return recorded_settings(self.sampling, self.style.template_args) | {"seed": self.seed}

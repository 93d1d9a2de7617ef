"""What a run of `wtv solve` was asked to do: its problems and its options."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from wtv.answers.answer import Record
from wtv.answers.records import problem_records
from wtv.answers.writer import AnswersWriter, Slot
from wtv.engine.text.prompts import PromptStyle
from wtv.io.identity import digest
from wtv.jobs.intervention import Intervention
from wtv.options import Sampling
from wtv.problems.read import chosen_positions, read_problems
from wtv.problems.selection import LEFT_OUT_LINES, Where, parse_where, selected_rows
from wtv.problems.table import Problems


class Problem(NamedTuple):
    text: str
    system: Any  # the system prompt that its row brings with it, or None


Posed = dict[int, Problem]  # by position in the whole input


@dataclass(frozen=True)
class Selection:
    """The problems that --where and --limit take. Their positions are those in the whole input."""

    problems: Problems
    positions: Sequence[int]
    input: Any  # whole, and read again only for stored answers that lie outside the selection
    column: Sequence[str] | Mapping[str, str]

    @classmethod
    def read(
        cls,
        input: Any,
        column: Sequence[str] | Mapping[str, str],
        where: Where,
        limit: int | None,
        shuffle: int | None,
    ) -> "Selection":
        if shuffle is None and not where:  # only the first rows are read
            input = list(islice(input, limit)) if isinstance(input, Iterator) else input
            problems = read_problems(input, column=column, where=(), limit=limit)
            return cls(problems, range(len(problems)), input, column)
        conditions = parse_where(where)
        damaged = [f"line!={line}" for line in conditions.pop(LEFT_OUT_LINES, [])]
        whole = read_problems(input, column=column, where=damaged)
        rows = selected_rows(whole, conditions) if conditions else list(range(len(whole)))
        problems = read_problems(whole.take(rows), limit=limit, shuffle=shuffle)
        positions = [rows[at] for at in chosen_positions(len(rows), limit, shuffle)]
        return cls(problems, positions, whole, ())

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
class SolveOptions:
    selection: Selection
    style: PromptStyle
    samples: int
    sampling: Sampling
    seed: int
    out: Path
    overwrite: bool
    intervention: Intervention | None = None
    states: Path | None = None  # the dump of --states

    def open_answers(self) -> AnswersWriter:
        """The caller holds the lock."""
        return AnswersWriter(self.out, self.selection.records(), self.samples, self.overwrite)

    def seed_of(self, slot: Slot) -> int:
        """Each sample has a seed that is unrelated to those of a run with the next --seed."""
        hashed = digest([self.seed, slot.problem, slot.sample])
        return int(hashed[:8], 16) >> 1  # some servers take 31 bits only

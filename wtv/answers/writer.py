"""The answers file of one run: which answers it has, which it lacks, and whether it is ours."""

import json
import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from wtv.answers import columns
from wtv.answers.answer import Answer, Record
from wtv.answers.plan import LIMIT, is_cut_short, settings_of
from wtv.errors import WtvError
from wtv.io.identity import Identity, digest
from wtv.io.journal import Journal
from wtv.messages import log

# These make up nearly all of a file, and stay on the disk. Memory holds the generation's digest.
_LONG = (columns.TOKEN_IDS, columns.PROMPT_TOKEN_IDS, columns.REASONING, columns.MESSAGES)


class Slot(NamedTuple):
    """The place of one answer."""

    problem: int  # its position in the input
    sample: int


@dataclass(frozen=True)
class Plan:
    """What a run records with each answer, and what the stored answers must agree with."""

    model: str
    identity: Identity
    prompts: Mapping[int, Record]  # the prompt's columns, by the problem's position
    day: str | None = None  # the date that a chat template prints
    steering_source: Mapping[str, Any] | None = None


class AnswersWriter:
    """An answer that is stored stays stored, also under a smaller --limit or fewer --samples.

    Only a higher limit on tokens replaces one, and only one that the earlier limit cut off.
    `problems` holds each chosen problem's columns by its position. The caller holds the lock.
    """

    def __init__(
        self, path: Path, problems: Mapping[int, Record], samples: int, overwrite: bool
    ) -> None:
        self.path = path
        self.slots = [Slot(index, sample) for index in problems for sample in range(samples)]
        self._problems = problems
        self._journal = Journal(path)
        self._briefs: dict[Slot, Record] = {}  # see `_brief`
        self._offsets: dict[Slot, int] = {}
        self._lines: list[Slot] = []  # in the file's order
        self._limit: int | None = None
        self._errors: dict[Slot, str] = {}  # of failed attempts to finish a cut-off answer
        for offset, record in () if overwrite else self._journal.read():
            self._take_up(offset, record)
        planned = [*self.slots, *self.answers]
        self._size = {
            columns.PLANNED_PROBLEMS: len({slot.problem for slot in planned}),
            columns.PLANNED_SAMPLES: len({slot.sample for slot in planned}),
        }

    def _take_up(self, offset: int, record: Record) -> None:
        index, sample = record.get(columns.PROBLEM_INDEX), record.get(columns.SAMPLE)
        if type(index) is not int or type(sample) is not int or min(index, sample) < 0:
            raise self.refusal("it was not written by `wtv solve`")
        if columns.GRADED_BY in record:
            raise self.refusal("it is a graded file")
        slot, brief = Slot(index, sample), _brief(record)
        if self._is_finished(slot, settings_of(record).get(LIMIT)) and brief != self._briefs[slot]:
            raise self.refusal(f"it holds two answers for problem {index}, sample {sample}")
        self._briefs[slot], self._offsets[slot] = brief, offset
        self._lines.append(slot)

    def refusal(self, cause: str) -> WtvError:
        return WtvError(
            f"Cannot resume {self.path}: {cause}. Choose another --out, or replace the file with "
            "--overwrite."
        )

    def _is_answered(self, slot: Slot) -> bool:
        return self._briefs.get(slot, {}).get(columns.GENERATION) is not None

    def _is_finished(self, slot: Slot, limit: int | None) -> bool:
        """Whether the slot has an answer that this limit on tokens would leave as it is."""
        return self._is_answered(slot) and not is_cut_short(self._briefs[slot], limit)

    @property
    def answers(self) -> list[Slot]:
        """Those that are stored, without the failures."""
        return [slot for slot in self._briefs if self._is_answered(slot)]

    def holds(self, slot: Slot, generation: Any) -> bool:
        stored = self._briefs.get(slot, {}).get(columns.GENERATION)
        return isinstance(generation, str) and stored == digest(generation)

    def recorded(self, setting: str) -> Any:
        """A setting of the stored answers, or None if none of them has it."""
        values = (settings_of(self._briefs[slot]).get(setting) for slot in self.answers)
        return next((value for value in values if value is not None), None)

    def begin(self, plan: Plan, texts: Mapping[int, str]) -> None:
        """Refuse the answers of another run. `texts` has the input's problems by position."""
        wanted, stored = plan.identity.parts, [(slot, self._briefs[slot]) for slot in self.answers]
        for slot, record in stored:
            if texts.get(slot.problem) != record.get(columns.PROBLEM):
                fault = "is another problem than" if slot.problem in texts else "is missing, which"
                raise self.refusal(f"row {slot.problem + 1} of the input {fault} it answers")
            if (parts := _comparable(record, wanted)) != wanted:
                plan.identity.require_same(parts, self.path)
            prompt = record.get(columns.PROMPT)  # a user's wanted batch has none
            if prompt is not None and prompt != plan.prompts[slot.problem][columns.PROMPT]:
                raise self.refusal(
                    "its prompts differ (see --prompt, --system, --template, --instruction and "
                    "--tokenizer)"
                )
        # The same weights may lie in another folder now. A file has one name for its model.
        name = stored[0][1].get(columns.MODEL) if stored else plan.model
        settings = replace(plan.identity, served=None).with_settings(day=plan.day).parts
        self._plan, self._limit = plan, wanted.get(LIMIT)
        self._of_the_run = {columns.MODEL: name, columns.SETTINGS: settings}

    def missing(self, limit: int | None = None) -> list[Slot]:
        """The slots without a finished answer. Before `begin`, the run's `limit` must be given."""
        return [slot for slot in self.slots if not self._is_finished(slot, limit or self._limit)]

    def begun(self, slots: Iterable[Slot]) -> dict[Slot, Record]:
        """The whole rows of those of the slots that hold the beginning of an answer."""
        slots = [slot for slot in slots if self._is_answered(slot)]
        rows = self._journal.at([self._offsets[slot] for slot in slots]) if slots else ()
        return dict(zip(slots, rows, strict=True))

    def add(self, replies: Iterable[tuple[Slot, Record]]) -> None:
        """Store replies and failures, except where a slot has its answer."""
        slots, records = [], []
        for slot, reply in replies:
            if self._is_finished(slot, self._limit):
                continue
            if self._is_answered(slot) and reply[columns.GENERATION] is None:
                self._errors[slot] = reply[columns.ERROR]
            else:
                slots.append(slot)
                records.append(self._whole(slot, reply))
                self._briefs[slot] = _brief(records[-1])
        self._offsets.update(zip(slots, self._journal.extend(records), strict=True))
        self._lines += slots

    def _whole(self, slot: Slot, reply: Record) -> Record:
        return {
            **self._problems[slot.problem],
            columns.PROBLEM_INDEX: slot.problem,
            columns.SAMPLE: slot.sample,
            **self._size,
            **self._of_the_run,
            **self._plan.prompts[slot.problem],
            **self._source,
            **reply,
        }

    @property
    def _source(self) -> Record:
        source = self._plan.steering_source
        return {columns.STEERING_SOURCE: source} if source else {}

    def _fresh_columns(self, slot: Slot) -> Record:
        """The columns that follow the input and the run, as they are now."""
        problem = self._problems.get(slot.problem, {})
        fresh, settings = {**problem, **self._size, **self._source}, settings_of(self._briefs[slot])
        if LIMIT in settings and self._limit and self._is_finished(slot, self._limit):
            fresh[columns.SETTINGS] = settings | {LIMIT: self._limit}
        return fresh

    @property
    def has_stale_rows(self) -> bool:
        """Whether `finish` will change a stored row."""
        return not all(
            _holds(brief, self._fresh_columns(slot)) for slot, brief in self._briefs.items()
        )

    def finish(self) -> None:
        """Put the rows in input order, one a slot, with the input's columns as they are now."""
        slots = sorted(self._briefs)
        if self._lines == slots and not self.has_stale_rows:
            return
        stored = self._journal.at([self._offsets[slot] for slot in slots])
        rows = (row | self._fresh_columns(slot) for slot, row in zip(slots, stored, strict=True))
        self._offsets = dict(zip(slots, self._journal.rewrite(rows), strict=True))
        self._lines = slots

    def summary(self) -> Record:
        records = [self._briefs[slot] for slot in self.slots if slot in self._briefs]
        answers = [Answer(record) for record in records if record[columns.GENERATION] is not None]
        errors = [record[columns.ERROR] for record in records if record[columns.GENERATION] is None]
        errors += self._errors.values()
        if errors:
            log.warning(f"{len(errors):,} requests have failed, the first with: {errors[0]}")
        reasons = [record.get(columns.FINISH_REASON) for record in records]
        if filtered := reasons.count("content_filter"):
            log.warning(f"The server's filter has withheld {filtered:,} answers.")
        return {
            "problems": len(self._problems),
            "answers": len(answers),
            "failed": len(errors),
            "cut_off": sum(answer.is_cut_off for answer in answers),
            **{name: _total(records, name) for name in columns.TOKEN_COUNTS},
        }


def _brief(record: Record) -> Record:
    """A row in a size that does not grow with its answer. Samples share their problem's texts."""
    brief = {
        sys.intern(name): sys.intern(cell) if type(cell) is str else cell
        for name, cell in record.items()
        if name not in _LONG and name != columns.GENERATION
    }
    generation = record.get(columns.GENERATION)
    return brief | {columns.GENERATION: None if generation is None else digest(generation)}


def _comparable(record: Record, wanted: dict[str, Any]) -> dict[str, Any]:
    """The parts of a stored answer's identity. Where it cannot differ, it takes this run's."""
    stored = settings_of(record)
    stored.pop("day", None)
    if stored.get(LIMIT, math.inf) < wanted.get(LIMIT, 0):
        stored[LIMIT] = wanted[LIMIT]
    if "weights" not in stored:
        stored["served"] = record.get(columns.MODEL)
    # The Batch API has no server, and a server that names its checkpoint may move between nodes.
    unknown = [
        name for name in ("server", "checkpoint") if name not in stored or name not in wanted
    ]
    for name in unknown if "checkpoint" in unknown else ["server"]:
        stored[name] = wanted.get(name)
    if record.get(columns.PROMPT) is None:  # a user's wanted batch, whose request is unknown
        stored = wanted | stored
    return {name: value for name, value in stored.items() if value is not None}


def _holds(stored: Record, cells: Record) -> bool:
    """Whether a file's row has these cells. A date, for one, comes back from it as text."""
    return all(
        name in stored and (stored[name] == cell or stored[name] == _as_read(cell))
        for name, cell in cells.items()
    )


def _as_read(cell: Any) -> Any:
    return json.loads(json.dumps(cell, default=str))


def _total(records: list[Record], column: str) -> int | None:
    counts = [record[column] for record in records if record.get(column) is not None]
    return sum(counts) if counts else None

"""The answers file of one run: which answers it has, which it lacks, and whether it is ours."""

import json
import logging
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from wtv.answers import columns
from wtv.answers.answer import Answer, Record
from wtv.errors import WtvError
from wtv.io.identity import Identity
from wtv.io.journal import Journal

log = logging.getLogger(__name__)

# Parts of an identity that a row may not know: the Batch API has no server, and wtv 0.1
# recorded none of these.
_MAY_BE_UNKNOWN = ("server", "precision", "quantization")


class Slot(NamedTuple):
    """The place of one answer."""

    problem: int  # its position in the input
    sample: int


class AnswersWriter:
    """An answer that is stored stays stored, also under a smaller --limit or fewer --samples.

    `problems` holds each problem's columns by its position. The caller holds the file's lock.
    """

    def __init__(
        self, path: Path, problems: Mapping[int, Record], samples: int, overwrite: bool
    ) -> None:
        self.path = path
        self._problems = problems
        self._slots = [Slot(index, sample) for index in problems for sample in range(samples)]
        self._journal = Journal(path, overwrite)
        self._records: dict[Slot, Record] = {}
        self._prompts: Mapping[int, Record] = {}
        self._of_the_run: Record = {}
        self._adding = threading.Lock()
        self._unwritten: list[Record] = []
        self._next_write: Future[None] | None = None
        self._disk = ThreadPoolExecutor(1)
        for record in self._journal.rows:
            self._take_up(record)
        planned = [*self._slots, *self.answers]
        self._plan = {
            columns.PLANNED_PROBLEMS: len({slot.problem for slot in planned}),
            columns.PLANNED_SAMPLES: len({slot.sample for slot in planned}),
        }

    def _take_up(self, record: Record) -> None:
        index, sample = record.get(columns.PROBLEM_INDEX), record.get(columns.SAMPLE)
        if type(index) is not int or type(sample) is not int:
            raise self.refusal("it was not written by `wtv solve`")
        if columns.GRADED_BY in record:
            raise self.refusal("it is a graded file")
        slot = Slot(index, sample)
        if self._is_answered(slot) and record != self._records[slot]:
            raise self.refusal(f"it holds two answers for problem {index}, sample {sample}")
        self._records[slot] = record

    def refusal(self, cause: str) -> WtvError:
        return WtvError(
            f"Cannot resume {self.path}: {cause}. Choose another --out, or replace the file with "
            "--overwrite."
        )

    def _is_answered(self, slot: Slot) -> bool:
        return self._records.get(slot, {}).get(columns.GENERATION) is not None

    @property
    def answers(self) -> dict[Slot, Record]:
        """The stored answers, without the failures."""
        return {slot: record for slot, record in self._records.items() if self._is_answered(slot)}

    def recorded(self, setting: str) -> Any:
        """A setting of the stored answers, or None if none of them has it."""
        values = (_settings(record).get(setting) for record in self.answers.values())
        return next((value for value in values if value is not None), None)

    def begin(
        self, model: str, identity: Identity, prompts: Mapping[int, Record], day: str | None
    ) -> None:
        """Refuse the answers of another run. `prompts` holds each problem's prompt columns.

        `day` is the date that a chat template prints.
        """
        for slot, record in self.answers.items():
            self._require_same(slot, record, identity, prompts.get(slot.problem))
        # The same weights may lie in another folder now. A file has one name for its model.
        names = (record[columns.MODEL] for record in self.answers.values())
        settings = replace(identity, served=None).with_settings(day=day).parts
        self._of_the_run = {columns.MODEL: next(names, model), columns.SETTINGS: settings}
        self._prompts = prompts

    def _require_same(
        self, slot: Slot, record: Record, identity: Identity, prompt: Record | None
    ) -> None:
        stored = _settings(record)
        stored.pop("day", None)
        if "weights" not in stored:
            stored["served"] = record.get(columns.MODEL)
        own = identity.parts
        for name in _MAY_BE_UNKNOWN:
            if name not in stored or name not in own:
                stored[name] = own.get(name)
        knows_request = record.get(columns.PROMPT) is not None  # a user's own batch does not
        if not knows_request:
            stored = own | stored
        identity.require_same(stored, self.path)
        if prompt is None:  # it lies beyond --limit
            return
        if record.get(columns.PROBLEM) != self._problems[slot.problem][columns.PROBLEM]:
            raise self.refusal(
                f"row {slot.problem + 1} of the input is another problem than it answers"
            )
        if knows_request and record[columns.PROMPT] != prompt[columns.PROMPT]:
            raise self.refusal(
                "its prompts differ (see --prompt, --system, --template and --instruction)"
            )

    def missing(self) -> list[Slot]:
        return [slot for slot in self._slots if not self._is_answered(slot)]

    def to_do(self) -> list[Slot]:
        """The missing slots. Tells the user how many are not."""
        missing = self.missing()
        if stored := len(self._slots) - len(missing):
            log.info(f"{stored:,} of {len(self._slots):,} answers are stored already.")
        return missing

    def add(self, replies: Iterable[tuple[Slot, Record]]) -> None:
        """Store replies and failures, except where a slot has its answer. Any thread may call it.

        It returns when they are on the disk. Threads that arrive together wait for it only once.
        """
        with self._adding:
            for slot, reply in replies:
                if not self._is_answered(slot):
                    self._records[slot] = self._whole(slot, reply)
                    self._unwritten.append(self._records[slot])
            if self._next_write is None:
                self._next_write = self._disk.submit(self._write)
            write = self._next_write
        write.result()

    def _write(self) -> None:
        with self._adding:
            records, self._unwritten = self._unwritten, []
            self._next_write = None
        self._journal.extend(records)

    def _whole(self, slot: Slot, reply: Record) -> Record:
        return {
            **self._problems[slot.problem],
            columns.PROBLEM_INDEX: slot.problem,
            columns.SAMPLE: slot.sample,
            **self._plan,
            **self._of_the_run,
            **self._prompts[slot.problem],
            **reply,
        }

    def finish(self, steering_source: Mapping[str, Any] | None = None) -> None:
        """Put the rows in input order, one a slot, with the input's columns as they are now."""
        records = []
        for slot in sorted(self._records):
            record = self._records[slot]
            ours = {name: cell for name, cell in record.items() if name in columns.SOLVE_COLUMNS}
            record = record | self._problems.get(slot.problem, {}) | ours
            if columns.PLANNED_PROBLEMS in record:
                record |= self._plan
            if steering_source:
                record[columns.STEERING_SOURCE] = steering_source
            records.append(record)
        if not _read_the_same(records, self._journal.rows):
            self._journal.rewrite(records)

    def summary(self) -> Record:
        records = [self._records[slot] for slot in self._slots if slot in self._records]
        answers = [Answer(record) for record in records if record[columns.GENERATION] is not None]
        errors = [record[columns.ERROR] for record in records if record[columns.GENERATION] is None]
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


def _settings(record: Record) -> dict[str, Any]:
    settings = dict(record.get(columns.SETTINGS) or {})
    if "dtype" in settings:  # the name under which wtv 0.1 recorded a chosen precision
        settings["precision"] = settings.pop("dtype")
    return settings


def _read_the_same(records: list[Record], stored: list[Record]) -> bool:
    """Whether a file would hold the same. A date, for one, comes back from it as text."""
    return len(records) == len(stored) and all(
        new == old or json.loads(json.dumps(new, default=str)) == old
        for new, old in zip(records, stored, strict=True)
    )


def _total(records: list[Record], column: str) -> int | None:
    counts = [record[column] for record in records if record.get(column) is not None]
    return sum(counts) if counts else None

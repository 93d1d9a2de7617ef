"""The ANSWERS file of one run: which answers it has, which it lacks, and whether it is ours."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wtv.answers.read import SOLVE_COLUMNS, TOKEN_COUNTS, Row, is_cut_off
from wtv.errors import WtvError
from wtv.io.journal import Journal

log = logging.getLogger(__name__)

Slot = tuple[int, int]  # a problem's position in the input, and the sample's number


class AnswerSheet:
    """An answer that is stored stays stored, also under a smaller --limit or fewer --samples."""

    def __init__(self, path: Path, problems: list[Row], samples: int, overwrite: bool) -> None:
        self.problems = problems
        self.slots = [(index, n) for index in range(len(problems)) for n in range(samples)]
        self._journal = Journal(path, overwrite)
        self._rows: dict[Slot, Row] = {}
        self._heads: list[Row] = []
        for row in self._journal.rows:
            if not type(row.get("problem_index")) is type(row.get("sample")) is int:
                raise self._refusal("it was not written by `wtv solve`")
            if "graded_by" in row:
                raise self._refusal("it is a graded file")
            slot = row["problem_index"], row["sample"]
            if self._is_answered(slot) and row != self._rows[slot]:
                raise self._refusal(f"it holds two answers for problem {slot[0]}, sample {slot[1]}")
            self._rows[slot] = row

    def _refusal(self, cause: str) -> WtvError:
        return WtvError(
            f"Cannot resume {self._journal.path}: {cause}. Choose another --out, or replace the "
            "file with --overwrite."
        )

    def _is_answered(self, slot: Slot) -> bool:
        return self._rows.get(slot, {}).get("model_generation") is not None

    def recorded(self, setting: str) -> Any:
        """A setting of the stored answers, if there are any."""
        rows = (row for slot, row in self._rows.items() if self._is_answered(slot))
        return (next(rows, {}).get("settings") or {}).get(setting)

    def begin(self, model: str, settings: Row, prompts: Sequence[Row]) -> None:
        """Refuse answers from another run. `prompts` holds each problem's prompt columns."""
        self._heads = [{"model": model, "settings": settings, **prompt} for prompt in prompts]
        for slot, row in self._rows.items():
            if self._is_answered(slot):
                self._check(row, model, settings)

    def _check(self, row: Row, model: str, settings: Row) -> None:
        index, known = row["problem_index"], row.get("model_prompt") is not None
        then, now = {"model": row.get("model")}, {"model": model}
        if known:
            then, now = then | (row.get("settings") or {}), now | settings
        for name in then | now:
            if then.get(name) != now.get(name):
                raise self._refusal(f"its {name} is {then.get(name)}, not {now.get(name)}")
        if index >= len(self.problems):
            return
        if row.get("problem") != self.problems[index]["problem"]:
            raise self._refusal(f"row {index + 1} of the input is another problem than it answers")
        if known and row["model_prompt"] != self._heads[index]["model_prompt"]:
            raise self._refusal(
                "its prompts differ (see --prompt, --system, --template and --instruction)"
            )

    def missing(self) -> list[Slot]:
        return [slot for slot in self.slots if not self._is_answered(slot)]

    def add(self, slot: Slot, reply: Row, prompt_known: bool = True) -> None:
        """Store a reply or a failure, unless the slot has its answer. Any thread may call it."""
        if not self._is_answered(slot):
            place = {"problem_index": slot[0], "sample": slot[1]}
            row = self.problems[slot[0]] | place | self._heads[slot[0]] | reply
            if not prompt_known:
                row = {name: row[name] for name in row if name not in ("model_prompt", "settings")}
            self._journal.append(row)
            self._rows[slot] = row

    def finish(self) -> None:
        """Put the rows in input order, one a slot, with the input's columns as they are now."""
        rows = []
        for (index, _), row in sorted(self._rows.items()):
            if index < len(self.problems):
                ours = {name: cell for name, cell in row.items() if name in SOLVE_COLUMNS}
                row = row | self.problems[index] | ours
            rows.append(row)
        if rows and rows != self._journal.rows:
            self._journal.rewrite(rows)

    def summary(self) -> Row:
        rows = [self._rows[slot] for slot in self.slots if slot in self._rows]
        answered = [row for row in rows if row["model_generation"] is not None]
        counts = {name: [r[name] for r in rows if r.get(name) is not None] for name in TOKEN_COUNTS}
        errors = [row["error"] for row in rows if row["model_generation"] is None]
        if errors:
            log.warning(f"{len(errors):,} requests have failed, the first with: {errors[0]}")
        return {
            "problems": len(self.problems),
            "answers": len(answered),
            "failed": len(errors),
            "cut_off": sum(map(is_cut_off, answered)),
            **{name: sum(found) if found else None for name, found in counts.items()},
        }

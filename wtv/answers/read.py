"""Answer files: the columns that wtv writes, and the files of other tools as such rows."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from wtv.answers.columns import GRADE_COLUMNS, REPORT, SOLVE_COLUMNS
from wtv.answers.columns import PROBLEM_FIELDS as OMNI_FIELDS
from wtv.answers.columns import TOKEN_COUNTS as TOKEN_COUNTS
from wtv.errors import WtvError, listing
from wtv.grading.judge import parse_report
from wtv.io.export import plain
from wtv.io.formats import Source, load
from wtv.io.raw import RawTable
from wtv.problems.derive import nested_columns, unwrapped
from wtv.problems.fields import hashed_answer, is_missing
from wtv.problems.names import ROLES, key, same
from wtv.problems.roles import Choice, assign_roles
from wtv.problems.table import Problems

log = logging.getLogger(__name__)

Row = dict[str, Any]

SCORES = ("correctness", "is_correct", "score", "exact_match")  # other graders' verdicts
_WORDS = {"true": True, "1": True, "1.0": True, "yes": True}
_WORDS |= {"false": False, "0": False, "0.0": False, "no": False}
_OPEN = {"", "null", "none", "na", "n/a", "nan", "undecided"}


@dataclass(frozen=True)
class Answers:
    """One row a generation, under Omni-MATH's field names beside the file's own."""

    source: str
    rows: list[Row]
    references: list[str | None]
    columns: tuple[str, ...]  # as the file names them
    has_generations: bool

    def verdicts(self) -> tuple[str, list[bool | None]] | None:
        """The verdicts that the file holds, and their column. None if it is not graded."""
        if "correct" in self.rows[0]:
            cells = [row["correct"] for row in self.rows]
            if unknown := {_word(cell) for cell in cells} - _WORDS.keys() - _OPEN:
                raise WtvError(
                    f"{self.source}: `correct` must be true, false or empty, not "
                    f"{listing(sorted(unknown), 3)}. Mend those rows, or rename the column."
                )
            return "correct", [as_verdict(cell) for cell in cells]
        if any(row.get(REPORT) for row in self.rows):
            return REPORT, [report_verdict(row) for row in self.rows]
        for name in SCORES if "model_prompt" not in self.rows[0] else ():
            words = {_word(row.get(name)) for row in self.rows} - _OPEN
            if words and words <= _WORDS.keys():
                return name, [as_verdict(row.get(name)) for row in self.rows]
        return None

    def require_gradable(self) -> None:
        for role, there in (("response", self.has_generations), ("answer", any(self.references))):
            if not there:
                what = "generations" if role == "response" else "reference answers"
                bare = " (for bare final answers, model_answer=NAME)" if role == "response" else ""
                raise WtvError(
                    f"{self.source} has no column of {what} with a known name. Its columns are "
                    f"{listing(self.columns, 30)}. Name it with --column {role}=NAME{bare}."
                )


def _word(cell: Any) -> str:
    cell = unwrapped(cell)
    return "" if is_missing(cell) else str(cell).strip().lower()


def as_verdict(cell: Any) -> bool | None:
    return _WORDS.get(_word(cell))


def report_verdict(row: Row) -> bool | None:
    report = row.get(REPORT)
    return parse_report(report, row["model_generation"] or "") if isinstance(report, str) else None


def is_cut_off(row: Row) -> bool:
    return _word(row.get("finish_reason")) in ("length", "max_tokens", "max_output_tokens")


def problem_keys(rows: Sequence[Row]) -> list[tuple]:
    """Equal for the samples of one problem. Omni-MATH repeats a few texts: those stay apart
    where the file numbers its problems."""
    keys = []
    for position, row in enumerate(rows):
        text = row.get("problem")
        # Beside a sample's number, an id may name the row and not the problem.
        names = ("problem_index", *(() if text and "sample" in row else ROLES["id"]))
        number = next((row[name] for name in names if not is_missing(row.get(name))), None)
        named = text or number is not None
        keys.append((str(number), str(text), str(row.get("answer"))) if named else (position,))
    return keys


def problem_rows(problems: Problems) -> list[Row]:
    """Each problem's columns, ready for an answer's. Those of an earlier answer step aside."""
    columns = {str(name): plain(cells.tolist()) for name, cells in problems.table.items()}
    fields = {role: columns[name] for role, name in problems.roles.items() if role in OMNI_FIELDS}
    for name in list(columns):
        if any(same(name, ours) for ours in (*SOLVE_COLUMNS, *GRADE_COLUMNS, REPORT)):
            _step_aside(columns, name)
    return _records(_with_fields(columns, fields))


def _step_aside(columns: dict[str, list[Any]], name: str) -> None:
    free = f"input_{name}"
    while free in columns:
        free = f"input_{free}"
    columns[free] = columns.pop(name)


def _with_fields(
    columns: dict[str, list[Any]], fields: Mapping[str, list[Any]]
) -> dict[str, list[Any]]:
    for field, values in fields.items():
        for name in [name for name in columns if same(name, field)]:
            # GSM8K's `answer` is a solution that ends in the answer, and reads the same again.
            worked = field == "answer" and values == [
                (isinstance(cell, str) and hashed_answer(cell)) or cell for cell in columns[name]
            ]
            if worked:
                values = columns[name]
            elif columns[name] != values:
                _step_aside(columns, name)
        columns[field] = values
    return columns


def _records(columns: Mapping[str, list[Any]]) -> list[Row]:
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def read_answers(source: Source, column: Sequence[str] | Mapping[str, str] = ()) -> Answers:
    """Read wtv's own files, Omni-MATH's, omni-math-rule's, lm-evaluation-harness's or any table."""
    given = _given(column)
    raw = load(source, [name for name in given.values() if name])
    names = tuple(raw.columns)
    raw = replace(raw, columns=_unpacked(raw))
    if bare := given.pop("model_answer", None):
        given["response"] = bare
    elif own := next((name for name in ("model_generation", "resps") if name in raw.columns), None):
        given.setdefault("response", own)
    chosen = _roles(raw, given)
    response = chosen.pop("response", None)
    generations = [unwrapped(cell) for cell in response.values] if response else [None] * len(raw)
    if bare:
        generations = [
            None if cell is None else rf"\boxed{{{_text(cell)}}}" for cell in generations
        ]
    fields = {role: choice.values for role, choice in chosen.items() if role in OMNI_FIELDS}
    columns = _with_fields(dict(raw.columns), fields | {"model_generation": generations})
    references = [_text(cell) for cell in fields.get("answer", [None] * len(raw))]
    pairs = [
        (sample, reference)
        for row, reference in zip(_records(columns), references, strict=True)
        for sample in _samples(row)
    ]
    file = raw.source if isinstance(source, str | os.PathLike) else None
    kept = _current([row for row, _ in pairs], file)
    used = {role: chosen[role] for role in ("answer",) if role in chosen} | {"response": response}
    described = [f"{role}={choice.origin}" for role, choice in used.items() if choice]
    if file:
        log.info(f"{raw.source}: {'; '.join([f'{len(kept):,} rows', *described])}")
    rows, golds = [pairs[at][0] for at in kept], [pairs[at][1] for at in kept]
    return Answers(raw.source, rows, golds, names, response is not None)


def _given(column: Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    items = [column] if isinstance(column, str) else column
    pairs = items.items() if isinstance(items, Mapping) else (i.partition("=")[::2] for i in items)
    given = {key(role): name.strip() for role, name in pairs}
    for alias in given.keys() & {"generation", "model_generation"}:
        given["response"] = given.pop(alias)
    if unknown := given.keys() - {*ROLES, "model_answer"}:
        roles = listing([*OMNI_FIELDS, "id", "response", "model_answer"])
        raise WtvError(f"--column {listing(unknown)}: write ROLE=NAME. The roles are {roles}.")
    return given


def _roles(raw: RawTable, given: dict[str, str]) -> dict[str, Choice]:
    try:
        return assign_roles(raw, given)
    except WtvError:
        if "problem" in given:
            raise
    # Only a judge needs the problem's text. Any other fault is raised again here.
    stand_in = replace(raw, columns=raw.columns | {"\0": [None] * len(raw)})
    chosen = assign_roles(stand_in, given | {"problem": "\0"})
    del chosen["problem"]
    return chosen


def _unpacked(raw: RawTable) -> dict[str, list[Any]]:
    """The columns, with those that wtv knows under its own spelling."""
    known = (*SOLVE_COLUMNS, *GRADE_COLUMNS, REPORT)
    columns: dict[str, list[Any]] = {}
    for name, cells in raw.columns.items():
        name = next((ours for ours in known if same(name, ours)), name)
        before = columns.get(name, [None] * len(raw))  # omni-judge in some rows, omni_judge in some
        columns[name] = [b if a is None else a for a, b in zip(before, cells, strict=True)]
    if {"custom_id", "response"} <= columns.keys() and not any(
        isinstance(cell, str) for cell in columns["response"]
    ):
        raise WtvError(
            f"{raw.source} is Batch API output, which holds no problems or reference answers. "
            f"Join it to them first: wtv solve INPUT --model M --read-batch {raw.source} "
            "--out ANSWERS.jsonl"
        )
    if {"original_json", "gen"} <= columns.keys():
        # Omni-MATH's API judge: the answer is inside, and all else describes the judge's call.
        inner = nested_columns("", columns.pop("original_json"))
        outer = {REPORT if name == "gen" else f"judge_{name}": c for name, c in columns.items()}
        return {name[1:]: cells for name, cells in inner.items()} | outer
    return columns


def _text(cell: Any) -> str | None:
    cell = unwrapped(cell)
    if isinstance(cell, list):
        return ", ".join(_text(item) or "" for item in cell) or None
    if isinstance(cell, float) and not is_missing(cell):
        return format(Decimal(repr(cell)), "f").removesuffix(".0")
    return None if is_missing(cell) else str(cell)


def _samples(row: Row) -> list[Row]:
    """A row that holds a list of generations becomes one row for each."""
    generation = row["model_generation"]
    if not isinstance(generation, list):
        text = generation if isinstance(generation, str) else _text(generation)
        return [row | {"model_generation": text}]
    count = len(generation)
    if not all(isinstance(text, str | None) for text in generation):
        raise WtvError("A generation must be text or a list of texts. Use --column response=NAME.")
    parallel = [
        name
        for name, cell in row.items()
        if isinstance(cell, list) and len(cell) == count and name not in OMNI_FIELDS
    ]
    return [row | {name: row[name][n] for name in parallel} | {"sample": n} for n in range(count)]


def _current(rows: list[Row], file: str | None) -> list[int]:
    """The rows to use, in order: no repeats, and no failure that a later attempt made good."""
    if {"doc_id", "filter"} <= rows[0].keys():  # lm-evaluation-harness logs each filter apart
        return [at for at, row in enumerate(rows) if row["filter"] == rows[0]["filter"]]
    if not all(type(row.get("problem_index")) is type(row.get("sample")) is int for row in rows):
        return list(range(len(rows)))
    slots = [
        (str(row.get("model")), row["problem_index"], row["sample"], str(row.get("problem")))
        for row in rows
    ]
    answered = {
        s for s, row in zip(slots, rows, strict=True) if row["model_generation"] is not None
    }
    last = {slot: at for at, slot in enumerate(slots)}
    kept = [
        at
        for at, (slot, row) in enumerate(zip(slots, rows, strict=True))
        if row["model_generation"] is not None or (slot not in answered and last[slot] == at)
    ]
    models, indices, samples, _ = map(set, zip(*slots, strict=True))
    if (gaps := (max(indices) + 1) * len(samples) - len(last)) > 0 and len(models) == 1 and file:
        log.warning(f"{file} lacks {gaps:,} answers. If `wtv solve` was stopped, run it again.")
    order = {model: place for place, model in enumerate(dict.fromkeys(s[0] for s in slots))}
    return sorted(kept, key=lambda at: (order[slots[at][0]], *slots[at][1:3]))

"""Any tool's answers in wtv's own layout: one row a response, under wtv's column names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from wtv.answers import columns
from wtv.answers.answer import Record
from wtv.answers.harnesses import LAYOUTS, METRIC, SCORE, Layout, reply_fields
from wtv.answers.records import Columns, as_columns, own_spelling, step_aside, with_fields
from wtv.answers.stored import SCORES, are_verdicts, as_verdict
from wtv.errors import WtvError
from wtv.io.formats import Source
from wtv.io.raw import RawTable
from wtv.messages import log
from wtv.problems.derive import is_chat, nested_columns, unwrapped
from wtv.problems.names import ROLES, role_of, same
from wtv.problems.read import parse_columns, read_problems
from wtv.problems.selection import Where
from wtv.problems.table import Problems


@dataclass(frozen=True)
class Rearranged:
    table: RawTable
    tool: str | None = None  # whose layout the file has
    metric: str | None = None  # what `correct` was made from


def read_responses(
    input: Source | Problems,
    *,
    column: Sequence[str] | Mapping[str, str] = (),
    where: Where | None = None,
    limit: int | None = None,
    shuffle: int | None = None,
) -> Problems:
    """Like `read_problems`, and any tool's answers become problems with one response each."""
    response = parse_columns(column).get("response")
    return read_problems(
        input,
        column=column,
        where=where,
        limit=limit,
        shuffle=shuffle,
        adapt=lambda raw: rearrange(raw, response).table,
    )


def rearrange(raw: RawTable, response: str | None = None) -> Rearranged:
    """`response` is the column that the user has named, or "" to take the problems alone.

    A file of problems comes back as it is.
    """
    raw = _under_first_filter(_out_of_envelope(raw))
    layout = None if response else _layout_of(raw.columns)
    if layout:
        return _by_layout(raw, layout, first_only=response == "")
    names = [response] if response is not None else ROLES["response"]
    found = [name for wanted in names for name in raw.columns if same(name, wanted)]
    return Rearranged(one_response_a_row(raw, found[0]) if found else raw)


def is_another_tools(raw: RawTable) -> bool:
    return _is_enveloped(raw.columns) or _layout_of(raw.columns) is not None


def _is_enveloped(table: Columns) -> bool:
    return {"original_json", "gen"} <= table.keys()


def _layout_of(table: Columns) -> Layout | None:
    if any(same(name, columns.GENERATION) for name in table):  # wtv's own, or Omni-MATH's
        return None
    fitting = (layout for layout in LAYOUTS if table.keys() >= set(layout.marks))
    return next((layout for layout in fitting if layout.confirm(table)), None)


def _out_of_envelope(raw: RawTable) -> RawTable:
    """Omni-MATH's API judge has the answer inside, and all else describes the judge's call."""
    table = dict(raw.columns)
    is_batch = {"custom_id", "response"} <= table.keys()
    if is_batch and not any(isinstance(cell, str) for cell in table["response"]):
        raise WtvError(
            f"{raw.source} is Batch API output, which holds no problems or reference answers. "
            f"Join it to them first: `wtv solve INPUT --model M --read-batch {raw.source} "
            "--out ANSWERS.jsonl`"
        )
    if not _is_enveloped(table):
        return raw
    inner = nested_columns("", table.pop("original_json"))
    opened = {name.removeprefix("."): cells for name, cells in inner.items()}
    opened[columns.REPORT] = table.pop("gen")
    return replace(raw, columns=opened | {f"judge_{name}": table[name] for name in table})


def _under_first_filter(raw: RawTable) -> RawTable:
    """lm-evaluation-harness logs every reply once for each filter."""
    if not {"doc_id", "filter"} <= raw.columns.keys():
        return raw
    filters = raw.columns["filter"]
    return raw.take([row for row, name in enumerate(filters) if name == filters[0]])


def _by_layout(raw: RawTable, layout: Layout, first_only: bool) -> Rearranged:
    rows: list[int] = []
    found: list[Record] = []
    for row, record in enumerate(raw.records()):
        try:
            responses = list(layout.responses(record))[: 1 if first_only else None]
        except (TypeError, ValueError, AttributeError) as error:
            raise WtvError(
                f"{raw.source} has the columns of {layout.name}, but {raw.place(row)} is not as "
                f"that writes it ({error}). Name the responses with --column response=NAME."
            ) from error
        rows += [row] * len(responses)
        found += responses
    fields = as_columns(found)
    metric = next(filter(None, fields.pop(METRIC, [])), None)
    scores = fields.pop(SCORE, [])
    table = raw.take(rows)
    own = dict(table.columns)
    if "doc" in fields:
        own["doc"] = fields.pop("doc")
    for name in list(own):
        is_replaced = name in fields and role_of(name) == "solution"
        is_other_text = role_of(name) == "response" and columns.GENERATION not in fields
        if is_replaced or is_other_text:
            step_aside(own, name)
    is_graded = are_verdicts(scores) and not first_only
    if is_graded:
        fields[columns.CORRECT] = list(map(as_verdict, scores))
    else:
        _set_scores_aside(own)
    filled = {
        name: cells
        for name, cells in fields.items()
        if name == columns.GENERATION or any(cell is not None for cell in cells)
    }
    log.info(_describe(raw.source, layout.name, metric, scores))
    table = replace(table, columns=with_fields(own, filled))
    return Rearranged(table, layout.name, metric if is_graded else None)


def _describe(source: str, tool: str, metric: str | None, scores: list[Any]) -> str:
    opening = f"{source} has the layout of {tool}."
    if metric is None:
        return opening
    if are_verdicts(scores):
        return f"{opening} Its verdicts are those of {metric}."
    if any(score is not None for score in scores):
        return f"{opening} Its {metric} is not always 0 or 1, so it gives no verdicts."
    return f"{opening} Its {metric} is one score for several replies, so it gives no verdicts."


def _set_scores_aside(table: dict[str, Any]) -> None:
    """Keep later readers from taking a score for the verdict of a response that it is not about."""
    for name in list(table):
        if name in (columns.CORRECT, *SCORES):
            step_aside(table, name)


def one_response_a_row(raw: RawTable, name: str) -> RawTable:
    """A cell of `name` that holds several responses becomes a row for each, and messages a text."""
    if not any(isinstance(cell, list | Mapping) for cell in raw.columns[name]):
        return raw
    if any(isinstance(cell, Mapping) and "role" not in cell for cell in raw.columns[name]):
        return raw  # some other record, whose fields may have roles
    samples = [_samples(record, name) for record in raw.records()]
    places = [place for place, own in zip(raw.places, samples, strict=True) for _ in own]
    table = as_columns([record for own in samples for record in own])
    return replace(raw, columns=table, places=places)


def _samples(record: Record, name: str) -> list[Record]:
    cell = record[name]
    while isinstance(cell, list) and len(cell) == 1 and not is_chat(cell):
        cell = cell[0]
    if not isinstance(cell, list) or is_chat(cell) or not cell:
        return [record | _as_text(cell, name)]
    parallel = {
        other: cells
        for other, cells in record.items()
        if isinstance(cells, list) and len(cells) == len(cell) and not _is_the_problems(other)
    }
    shared = {other: value for other, value in record.items() if other not in parallel}
    _set_scores_aside(shared)
    return [
        shared
        | {other: cells[number] for other, cells in parallel.items()}
        | _as_text(unwrapped(reply) if not is_chat(reply) else reply, name)
        | {columns.SAMPLE: number}
        for number, reply in enumerate(cell)
    ]


def _is_the_problems(name: str) -> bool:
    return role_of(name) not in (None, "response")


def _as_text(reply: Any, name: str) -> Record:
    fields = reply_fields(reply)
    text = fields.pop(columns.GENERATION)
    return {name: text} | {field: cell for field, cell in fields.items() if cell}


def in_own_spelling(raw: RawTable) -> RawTable:
    """The columns that wtv knows under its own names. Rows may differ in how they spell one."""
    table: Columns = {}
    for name, cells in raw.columns.items():
        before = table.get(own_spelling(name), [None] * len(raw))
        pairs = zip(before, cells, strict=True)
        table[own_spelling(name)] = [new if old is None else old for old, new in pairs]
    return replace(raw, columns=table)

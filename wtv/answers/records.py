"""Rows of an answers file, from columns or from problems. No column of the input is lost."""

from collections.abc import Mapping
from typing import Any

from wtv.answers import columns
from wtv.answers.answer import Record
from wtv.io.export import plain
from wtv.problems.fields import hashed_answer
from wtv.problems.names import same
from wtv.problems.table import Problems

Columns = dict[str, list[Any]]


def problem_records(problems: Problems) -> list[Record]:
    """Each problem's columns, ready for an answer's. Those of an earlier answer step aside."""
    table = {str(name): plain(cells.tolist()) for name, cells in problems.table.items()}
    fields = {
        role: table[name] for role, name in problems.roles.items() if role in columns.PROBLEM_FIELDS
    }
    for name in list(table):
        if own_spelling(name) in columns.ADDED:
            step_aside(table, name)
    return as_records(with_fields(table, fields))


def own_spelling(name: str) -> str:
    """`omni_judge` for `Omni-Judge`, and any name that wtv does not write as it is."""
    return next((ours for ours in columns.ADDED if same(name, ours)), name)


def step_aside(table: dict[str, Any], name: str) -> None:
    """Rename a column to `input_NAME`, in a table or in one record."""
    free = f"input_{name}"
    while free in table:
        free = f"input_{free}"
    table[free] = table.pop(name)


def with_fields(table: Columns, fields: Mapping[str, list[Any]]) -> Columns:
    """The table with these columns. One of the same name and other cells steps aside."""
    table = dict(table)
    for field, values in fields.items():
        for name in [name for name in table if same(name, field)]:
            if field == columns.REFERENCE and _ends_in(table[name], values):
                values = table[name]
            elif table[name] != values:
                step_aside(table, name)
        table[field] = values
    return table


def _ends_in(cells: list[Any], answers: list[Any]) -> bool:
    """GSM8K's `answer` is a solution that ends in the answer, and reads the same again."""
    finals = [hashed_answer(cell) if isinstance(cell, str) else None for cell in cells]
    return answers == [final or cell for final, cell in zip(finals, cells, strict=True)]


def as_records(table: Mapping[str, list[Any]]) -> list[Record]:
    return [dict(zip(table, cells, strict=True)) for cells in zip(*table.values(), strict=True)]


def as_columns(records: list[Record]) -> Columns:
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}

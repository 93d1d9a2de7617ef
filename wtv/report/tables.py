"""A table as HTML."""

from collections.abc import Container
from html import escape
from typing import Any

import pandas as pd

from wtv.io.export import plain
from wtv.report.changes import changes
from wtv.report.dossiers import javascript_ranges

MOST_UNPAGED = 50  # every layer of a model fits; more rows get a filter and come in parts
MOST_UNPAGED_PROBLEMS = 20
MOST_OPEN = 12  # beside a figure, a longer table is folded
MOST_ROWS = 10_000
TYPESET = ("problem", "match")  # where a table has both, each is marked where they differ
LONG_CELL = 60  # characters, from which a column is kept wide
LONGEST_PROBLEM = 400  # characters that are shown; the filter and the saved table have all


def table_html(table: pd.DataFrame, has_figure: bool, openable: Container[str]) -> str:
    """An `id` that is among `openable` becomes a button that opens that problem.

    A cell that is shown rounded or shortened keeps its whole value for assets/js/tables.js.
    """
    shown = table.head(MOST_ROWS)
    has_cards = "problem" in table  # on a phone, where a cell then carries its own heading
    headings, columns = [], []
    for name, cells in shown.items():
        values = plain(cells.tolist())
        texts = _texts(cells, values)
        if name in TYPESET:
            texts = [_shortened(text) for text in texts]
        kind = _kind(name, cells, texts)
        heading = escape(str(name).replace("_", " "))
        headings.append(f'<th class="{kind}" data-value="{escape(str(name))}">{heading}</th>')
        attributes = f'class="{kind}"'
        if has_cards and name != "problem":
            attributes += f' data-heading="{heading}"'
        columns.append(
            [
                _cell(text, value, attributes + marks, name == "id" and text in openable)
                for text, value, marks in zip(texts, values, _marks(shown, name), strict=True)
            ]
        )
    rows = "".join(f"<tr>{''.join(row)}</tr>" for row in zip(*columns, strict=True))
    is_paged = len(table) > (MOST_UNPAGED_PROBLEMS if has_cards else MOST_UNPAGED)
    box = "table" + " paged" * is_paged + " cards" * has_cards
    html = (
        f'<div class="{box}"><table><thead><tr>{"".join(headings)}</tr></thead>'
        f"<tbody>{rows}</tbody></table></div>"
    )
    if len(table) > len(shown):
        html += f'<p class="note">These are the first {len(shown):,} of {len(table):,} rows.</p>'
    title = table.attrs.get("title")
    if title is None and has_figure and len(table) > MOST_OPEN:
        title = f"The table ({len(table):,} rows)"
    if title is None:
        return html
    return f"<details><summary>{escape(title)}</summary>{html}</details>"


def _kind(name: object, cells: pd.Series, texts: list[str]) -> str:
    if pd.api.types.is_numeric_dtype(cells) and not pd.api.types.is_bool_dtype(cells):
        return "number"
    if name in TYPESET:
        return "math"
    if pd.api.types.infer_dtype(cells) == "boolean":
        return "flag"
    return "text long" if max(map(len, texts)) > LONG_CELL else "text"


def _marks(table: pd.DataFrame, name: object) -> list[str]:
    """For each cell of a column, the attribute with the ranges that its partner lacks."""
    if name not in TYPESET or not set(TYPESET) <= set(table):
        return [""] * len(table)
    found = []
    for own, other in zip(table[name], table[TYPESET[name == TYPESET[0]]], strict=True):
        marks: list[tuple[int, int]] = []
        if isinstance(own, str) and isinstance(other, str):
            marks, _ = changes(other[: 2 * LONGEST_PROBLEM], own[:LONGEST_PROBLEM])
        found.append(f' data-marks="{javascript_ranges(str(own), marks)}"')
    return found


def _shortened(problem: str) -> str:
    return problem if len(problem) <= LONGEST_PROBLEM else f"{problem[:LONGEST_PROBLEM]} […]"


def _cell(text: str, value: Any, attributes: str, opens: bool) -> str:
    content = escape(text)
    whole = text if isinstance(value, list) else "" if value is None else str(value)
    if whole != text:
        attributes += f' data-value="{escape(whole)}"'
    if opens:
        content = f'<button type="button" data-open="{content}">{content}</button>'
    return f"<td {attributes}>{content}</td>"


def _texts(cells: pd.Series, values: list[Any]) -> list[str]:
    """A column of fractions gets the same decimals throughout, so that its digits line up."""
    if not pd.api.types.is_float_dtype(cells):
        return [_text(value) for value in values]
    known = [abs(value) for value in values if value is not None]
    largest = max(known, default=0)
    if 0 < largest < 0.01:
        return [_text(value) for value in values]
    if largest >= 1000 or all(value.is_integer() for value in known):
        decimals = 0
    else:
        decimals = 1 if largest >= 10 else 3
    return ["–" if value is None else f"{value:z,.{decimals}f}" for value in values]


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:z.3g}"
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    return "–" if value is None else str(value)

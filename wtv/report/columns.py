"""Which columns a page may publish, and how each is shown."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from wtv.labels.load import Labels
from wtv.labels.variables import Variable
from wtv.problems.fields import is_missing
from wtv.problems.names import role_of

LONGEST_CLASS = 80  # a column whose usual cell is longer is text to read, not a colour
DERIVED = ("domain", "subdomain", "difficulty", "correct", "verdict", "length", "response_length")
# What `wtv solve` and `wtv grade` add to the columns of their input.
OF_ANSWERS = ("model", "sample", "model_generation", "model_reasoning", "model_answer")
# The page shows these roles as the problem itself, or as derived columns.
SHOWN_OTHERWISE = ("id", "problem", "passage", "options", "domain", "difficulty")
COORDINATES = ("id", "layer", "x", "y")


def published_columns(labels: Labels, asked_for: Sequence[str]) -> list[str]:
    """The columns with a role, those that wtv computed, and those that the user named.

    To give a file of labels is not to name its columns: it may hold who labelled each row.
    """
    roles = labels.problems.roles
    with_role = {name for role, name in roles.items() if role not in SHOWN_OTHERWISE}
    wanted = {*with_role, *DERIVED, *OF_ANSWERS}
    for rows in labels.graded.values():
        added = [name for name in rows.columns if name not in labels.problems.table]
        wanted.update(name for name in added if role_of(name) == "response")
    # A column that clashes with another is renamed, as in `correct (its file)`.
    return [
        name
        for name in labels.table.columns
        if name in asked_for or re.sub(r" \(.*\)$", "", name) in wanted
    ]


def withheld_columns(labels: Labels, published: Sequence[str]) -> list[str]:
    shown = {*published, *labels.problems.roles.values()}
    return [name for name in labels.table.columns if name not in shown]


def variables_and_texts(
    labels: Labels, names: Sequence[str], colour: str
) -> tuple[list[Variable], dict[str, list[str]]]:
    """Each column as a variable to colour by or, if it holds prose, as text to read."""
    variables, texts = [], {}
    for name in names:
        cells = [_text(cell) for cell in labels.table[name]]
        if _is_prose(cells) and name != colour:
            texts[name] = cells
        elif is_answer(labels, name):  # shown as typed, never rounded as a number
            variables.append(Variable(name, classes=[[cell] if cell else [] for cell in cells]))
        else:
            variables.append(labels.variable(name))
    return variables, texts


def is_answer(labels: Labels, name: str) -> bool:
    roles = labels.problems.roles
    is_reference = name in (roles.get("answer"), roles.get("original_answer"))
    return is_reference or name.startswith("model_answer")


def heading(name: str) -> str:
    """A column's name beside the coordinates."""
    return f"{name}_label" if name in COORDINATES else name


def _text(cell: Any) -> str:
    if isinstance(cell, list):
        parts = [_text(item) for item in cell]
        are_long = any(len(part) > LONGEST_CLASS for part in parts)
        return ("\n\n———\n\n" if are_long else "; ").join(parts)
    if isinstance(cell, dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return "" if is_missing(cell) else str(cell)


def _is_prose(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    if not filled or np.mean([len(cell) for cell in filled]) <= LONGEST_CLASS:
        return False
    return len(set(filled)) > 0.3 * len(filled)

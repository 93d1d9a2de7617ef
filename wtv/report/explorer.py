"""The data behind the page's map: coordinates by layer, and each column as colours or as text."""

import base64
import json
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.colors import to_hex

from wtv.analysis.maps import LayerMap
from wtv.figures.colours import NO_VALUE, class_colours, is_skewed
from wtv.figures.style import GREY, SEQUENTIAL
from wtv.labels.load import Labels
from wtv.labels.variables import Variable
from wtv.problems.fields import is_missing

LONGEST_CLASS = 80  # a column whose usual cell is longer is text to read, not a colour
TEXT_BUDGET = 10_000_000  # bytes for all text but the problems, which are never cut


def explorer_data(
    maps: Sequence[LayerMap], labels: Labels, start: str, colour: str, more: Sequence[Variable] = ()
) -> dict[str, Any]:
    """What assets/map.js reads. `start` is the first layer shown, `more` are extra colourings."""
    rows, roles = maps[0].rows, labels.problems.roles
    heading = {roles["problem"], roles.get("id")} - {colour}
    names = [name for name in labels.table if name not in heading]
    cells = {name: [_text(cell) for cell in labels.table[name].iloc[rows]] for name in names}
    texts = {name: column for name, column in cells.items() if _is_prose(column) and name != colour}
    # An answer is shown as typed, never rounded as a number.
    kinds = {name: "category" if "answer" in name.lower() else "auto" for name in names}
    variables = [labels.variable(n, kind) for n, kind in kinds.items() if n not in texts] + [*more]
    ids, problems = labels.problems.ids, labels.problems.texts
    scale = mpl.colormaps[SEQUENTIAL](np.linspace(0, 1, 64))
    return {
        "ids": [str(ids[row]) for row in rows],
        "problems": [problems[row] for row in rows],
        "layers": [
            _layer(each, signs) for each, signs in zip(maps, _signs(maps, start), strict=True)
        ],
        "start": start,
        "colour": colour,
        "columns": [_column(variable.take(rows)) for variable in variables],
        "texts": _within_budget(texts),
        "inks": {"scale": [to_hex(each) for each in scale], "none": NO_VALUE, "other": GREY},
    }


def _text(cell: Any) -> str:
    if isinstance(cell, list):
        parts = [_text(item) for item in cell]
        return ("\n\n———\n\n" if any(len(p) > LONGEST_CLASS for p in parts) else "; ").join(parts)
    if isinstance(cell, dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return "" if is_missing(cell) else str(cell)


def _is_prose(column: list[str]) -> bool:
    filled = [cell for cell in column if cell]
    long = bool(filled) and np.mean([len(cell) for cell in filled]) > LONGEST_CLASS
    return bool(long and len(set(filled)) > 0.3 * len(filled))


def _signs(maps: Sequence[LayerMap], start: str) -> list[np.ndarray]:
    """An axis's sign is arbitrary. These keep the picture from flipping as the slider moves."""
    signs = [np.ones(2)]
    for before, after in zip(maps, maps[1:], strict=False):
        one, other = (
            each.map.coordinates - each.map.coordinates.mean(0) for each in (before, after)
        )
        signs.append(signs[-1] * np.where((one * other).sum(axis=0) < 0, -1, 1))
    first = next((own for own, each in zip(signs, maps, strict=True) if each.layer == start), 1)
    return [own * first for own in signs]  # the first map shown is that of `wtv map`


def _layer(drawn: LayerMap, signs: np.ndarray) -> dict[str, Any]:
    return {
        "name": drawn.layer,
        "xy": base64.b64encode(drawn.map.coordinates.astype("<f4").tobytes()).decode(),
        "signs": signs,
        "caption": f"{drawn.title}. {drawn.caption}.",
        "axes": drawn.axis_labels,
    }


def _column(variable: Variable) -> dict[str, Any]:
    if variable.numbers is not None:
        skewed = is_skewed(variable.numbers)
        return {"name": variable.name, "numbers": variable.numbers, "log": skewed}
    colours = class_colours(variable)
    codes = {name: code for code, name in enumerate(colours)}
    return {
        "name": variable.name,
        "classes": list(colours),
        "colours": list(colours.values()),
        "codes": [[codes[name] for name in names] for names in variable.classes or []],
    }


def _within_budget(texts: dict[str, list[str]]) -> list[dict[str, Any]]:
    """Cut the longest cells, as little as keeps the page small."""
    cells = [cell for column in texts.values() for cell in column]
    lengths = np.array([len(cell) for cell in cells])
    bytes_each = len(json.dumps(cells)) / max(lengths.sum(), 1)
    most = int(lengths.max(initial=0))
    while most > 100 and np.minimum(lengths, most).sum() * bytes_each > TEXT_BUDGET:
        most = int(most * 0.8)

    def cut(cell: str) -> str:  # in the middle, because a solution ends with its answer
        return cell if len(cell) <= most else f"{cell[: most // 2]}\n[…]\n{cell[-most // 2 :]}"

    return [{"name": name, "cells": list(map(cut, column))} for name, column in texts.items()]

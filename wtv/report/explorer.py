"""The data behind the page's map: coordinates by layer, and each column as colours or as text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.colors import to_hex

from wtv.analysis.map import LayerMap
from wtv.figures.colours import NO_VALUE, SEQUENTIAL, class_colours, is_skewed
from wtv.io.export import plain
from wtv.labels.load import Labels
from wtv.labels.variables import Variable
from wtv.report.budget import longest_allowed, without_middle
from wtv.report.bundle import as_base64
from wtv.report.columns import heading, is_answer

DIMMED = "#ECEEF1"  # of the dots that a search or the legend leaves out


@dataclass(frozen=True)
class Atlas:
    """The maps of all layers, which show the same problems, and what is known of those."""

    maps: Sequence[LayerMap]
    labels: Labels
    variables: Sequence[Variable]  # these and `texts` have a value for every problem of the dump
    texts: dict[str, list[str]]

    @property
    def rows(self) -> np.ndarray:
        return self.maps[0].rows

    def data(self, start: str, colour: str, notes: dict[str, str]) -> dict[str, Any]:
        """What assets/js/map-data.js reads.

        `start` and `colour` are the layer and the column shown first. `notes` has a sentence for
        the caption of some columns.
        """
        keys, problems = self.labels.problems.keys, self.labels.problems.texts
        layers = [each.layer for each in self.maps]
        scale = [to_hex(ink) for ink in mpl.colormaps[SEQUENTIAL](np.arange(256))]
        return {
            "ids": [keys[row] for row in self.rows],
            "problems": [problems[row] for row in self.rows],
            "layers": [_layer(each) for each in self.maps],
            "start": start if start in layers else layers[0],
            "colour": colour,
            "columns": [self._column(each, notes.get(each.name, "")) for each in self.variables],
            "texts": self._texts_within_budget(),
            "inks": {"scale": scale, "none": NO_VALUE, "dimmed": DIMMED},
        }

    def coordinates(self) -> pd.DataFrame:
        """One row a layer and problem, with its labels: the table that the page saves too."""
        columns = {heading(each.name): each.take(self.rows).values for each in self.variables}
        known = pd.DataFrame(columns)
        parts = []
        for each in self.maps:
            places = each.table(self.labels).assign(layer=each.layer)[["id", "layer", "x", "y"]]
            parts.append(pd.concat([places, known], axis=1))
        return pd.concat(parts, ignore_index=True)

    def _column(self, variable: Variable, note: str) -> dict[str, Any]:
        common = {
            "name": variable.name,
            "heading": heading(variable.name),
            "note": note,
            "is_answer": is_answer(self.labels, variable.name),
        }
        if variable.numbers is None:
            return common | _classes(variable, self.rows)
        return common | _numbers(variable.numbers, self.rows)

    def _texts_within_budget(self) -> list[dict[str, Any]]:
        shown = {name: [cells[row] for row in self.rows] for name, cells in self.texts.items()}
        most = longest_allowed([cell for cells in shown.values() for cell in cells])
        return [
            {"name": name, "cells": [without_middle(cell, most) for cell in cells]}
            for name, cells in shown.items()
        ]


def _layer(drawn: LayerMap) -> dict[str, Any]:
    xs_then_ys = drawn.map.coordinates.T.astype("<f4").tobytes()
    return {
        "name": drawn.layer,
        "xy": as_base64(xs_then_ys),
        "title": drawn.title,
        "findings": drawn.findings,
        "axes": drawn.axis_labels,
    }


def _numbers(numbers: np.ndarray, rows: np.ndarray) -> dict[str, Any]:
    known = numbers[np.isfinite(numbers)]
    return {
        "numbers": plain(numbers[rows]),
        "missing": int(np.isnan(numbers[rows]).sum()),
        "range": [float(known.min()), float(known.max())] if len(known) else None,
        "log": is_skewed(numbers),
    }


def _classes(variable: Variable, rows: np.ndarray) -> dict[str, Any]:
    shown = variable.take(rows)
    counts, classes = shown.counts, shown.classes or []
    inks = {name: ink for name, ink in class_colours(variable).items() if name in counts}
    codes = {name: code for code, name in enumerate(inks)}
    return {
        "classes": [
            {"name": name, "ink": ink, "count": counts[name]} for name, ink in inks.items()
        ],
        "codes": [[codes[name] for name in names] for names in classes],
        "missing": sum(not names for names in classes),
    }

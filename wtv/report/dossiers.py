"""What a page shows when a problem is opened. Every field is plain text or data."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wtv.figures.colours import colour
from wtv.io.export import plain
from wtv.report.budget import longest_allowed, without_middle

# This share of a chart's values lies on its lower edge, so that a few do not flatten the rest.
BELOW_THE_AXIS = 0.05


@dataclass(frozen=True)
class Reply:
    """One answer of the model."""

    text: str
    outcome: str  # such as "right", "wrong", "repeats" or "undecided"
    final: str = ""  # the final answer that was read from the text
    reasoning: str = ""


@dataclass(frozen=True)
class Passage:
    """A labelled text, such as a problem, a variant, a solution or a row of a training set."""

    name: str
    text: str  # its LaTeX is typeset
    marks: Sequence[tuple[int, int]] = ()  # `text[start:end]` is highlighted, in any order
    facts: Mapping[str, object] = field(default_factory=dict)  # listed below the text
    reference: str = ""  # the right answer
    replies: Sequence[Reply] = ()  # what the model wrote to this text
    folded: bool = False  # whether only the name shows at first


@dataclass(frozen=True)
class Curves:
    """A line chart. Each line has a value, or NaN, for each of `x`."""

    title: str
    caption: str  # how to read it
    x_label: str
    y_label: str
    x: Sequence[str]  # evenly spaced names, such as layers, or "0%" to "100%"
    lines: Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class Dossier:
    """All that is known of one problem. `id` is its key, as in the dump and in the tables."""

    id: str
    passages: Sequence[Passage]
    curves: Sequence[Curves] = ()
    facts: Mapping[str, object] = field(default_factory=dict)  # its scores, listed at the end
    lead: str = ""  # the conclusion, which stands first
    findings: Sequence[str] = ()  # further sentences below the lead


def dossier_data(dossiers: Sequence[Dossier]) -> dict[str, Any]:
    """What assets/js/dossiers.js reads."""
    passages = [passage for dossier in dossiers for passage in dossier.passages]
    replies = [reply for passage in passages for reply in passage.replies]
    most = longest_allowed([text for reply in replies for text in (reply.text, reply.reasoning)])
    axes = _Axes.of([curves for dossier in dossiers for curves in dossier.curves])
    return {"dossiers": [_dossier(dossier, most, axes) for dossier in dossiers]}


@dataclass(frozen=True)
class _Axes:
    """What all problems' charts share, so that they can be compared by eye."""

    inks: dict[str, str]  # by the line's name, in whichever chart
    ranges: dict[str, list[float]]  # by the chart's title

    @classmethod
    def of(cls, charts: Sequence[Curves]) -> "_Axes":
        names = dict.fromkeys(name for curves in charts for name in curves.lines)
        values: dict[str, list[float]] = defaultdict(list)
        for curves in charts:
            values[curves.title].extend(np.concatenate(list(curves.lines.values())))
        ranges = {
            title: plain(np.nanquantile(own, [BELOW_THE_AXIS, 1], method="lower"))
            for title, own in values.items()
        }
        return cls({name: colour(index) for index, name in enumerate(names)}, ranges)


def _dossier(dossier: Dossier, most: int, axes: _Axes) -> dict[str, Any]:
    return {
        "id": str(dossier.id),
        "lead": dossier.lead,
        "findings": list(dossier.findings),
        "facts": _facts(dossier.facts),
        "passages": [_passage(passage, most) for passage in dossier.passages],
        "curves": [_curves(curves, axes) for curves in dossier.curves],
    }


def _facts(facts: Mapping[str, object]) -> list[list[str]]:
    return [[name, _fact(value)] for name, value in plain(facts).items() if value not in (None, "")]


def _fact(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _passage(passage: Passage, most: int) -> dict[str, Any]:
    replies = [
        {
            "outcome": reply.outcome,
            "final": reply.final,
            "text": without_middle(reply.text, most),
            "reasoning": without_middle(reply.reasoning, most),
        }
        for reply in passage.replies
    ]
    marks = javascript_ranges(passage.text, passage.marks)
    return vars(passage) | {"replies": replies, "marks": marks, "facts": _facts(passage.facts)}


def javascript_ranges(text: str, marks: Sequence[tuple[int, int]]) -> list[list[int]]:
    """The marked ranges, ascending and merged, in the UTF-16 units that JavaScript counts."""
    if not len(marks):
        return []
    is_marked = np.zeros(len(text), bool)
    for start, end in marks:
        is_marked[start:end] = True
    edges = np.flatnonzero(np.diff(is_marked, prepend=False, append=False))
    units = np.cumsum([0, *(1 + (ord(character) > 0xFFFF) for character in text)])
    return units[edges].reshape(-1, 2).tolist()


def _curves(curves: Curves, axes: _Axes) -> dict[str, Any]:
    lines = [
        {
            "name": name,
            "ink": axes.inks[name],
            "values": [_rounded(value) for value in plain(values)],
        }
        for name, values in curves.lines.items()
    ]
    x = [str(name) for name in curves.x]
    return vars(curves) | {"x": x, "lines": lines, "y_range": axes.ranges[curves.title]}


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")

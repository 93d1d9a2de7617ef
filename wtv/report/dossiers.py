"""What a study's page shows when a problem is opened. Every field is plain text or data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from wtv.figures.colours import colour
from wtv.io.export import plain
from wtv.report.budget import longest_allowed, without_middle

Inks = dict[str, dict[str, str]]  # by the chart's title and the line's name


@dataclass(frozen=True)
class Reply:
    """One answer of the model."""

    text: str
    outcome: str  # such as "right", "wrong" or "undecided"
    final: str = ""  # the final answer that was read from the text
    reasoning: str = ""


@dataclass(frozen=True)
class Version:
    """The original of a problem, or one of its variants."""

    name: str  # "original", or the kind of change
    problem: str
    reference: str
    replies: Sequence[Reply] = ()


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
    versions: Sequence[Version]  # the original first
    curves: Sequence[Curves] = ()
    facts: Mapping[str, object] = field(default_factory=dict)  # such as its place and exposure


def dossier_data(dossiers: Sequence[Dossier]) -> dict[str, Any]:
    """What assets/js/dossiers.js reads."""
    versions = [version for dossier in dossiers for version in dossier.versions]
    replies = [reply for version in versions for reply in version.replies]
    most = longest_allowed([text for reply in replies for text in (reply.text, reply.reasoning)])
    inks = _line_inks([curves for dossier in dossiers for curves in dossier.curves])
    return {"dossiers": [_dossier(dossier, most, inks) for dossier in dossiers]}


def _line_inks(charts: Sequence[Curves]) -> Inks:
    """A line has the same colour for every problem, whichever other lines that problem has."""
    inks: Inks = {}
    for curves in charts:
        own = inks.setdefault(curves.title, {})
        for name in curves.lines:
            own.setdefault(name, colour(len(own)))
    return inks


def _dossier(dossier: Dossier, most: int, inks: Inks) -> dict[str, Any]:
    facts = {name: plain(value) for name, value in dossier.facts.items()}
    return {
        "id": str(dossier.id),
        "facts": [[name, _fact(value)] for name, value in facts.items() if value is not None],
        "versions": [_version(version, most) for version in dossier.versions],
        "curves": [_curves(curves, inks[curves.title]) for curves in dossier.curves],
    }


def _fact(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _version(version: Version, most: int) -> dict[str, Any]:
    replies = [
        {
            "outcome": reply.outcome,
            "final": reply.final,
            "text": without_middle(reply.text, most),
            "reasoning": without_middle(reply.reasoning, most),
        }
        for reply in version.replies
    ]
    return vars(version) | {"replies": replies}


def _curves(curves: Curves, inks: dict[str, str]) -> dict[str, Any]:
    lines = [
        {"name": name, "ink": inks[name], "values": [_rounded(value) for value in plain(values)]}
        for name, values in curves.lines.items()
    ]
    return vars(curves) | {"x": [str(name) for name in curves.x], "lines": lines}


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")

"""What a study's page shows when a problem is opened. Every field is plain text or data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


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

"""The target of a probe: the rows that have a value, with their classes or numbers."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from wtv.analysis.probe.features import MOST_CLASSES
from wtv.analysis.states import sample_problems
from wtv.errors import WtvError, listing
from wtv.geometry.sampling import TooLittleData
from wtv.geometry.scores import CLASS_METRICS, NUMBER_METRICS
from wtv.labels.variables import Variable

CORRECTNESS = ("correct", "verdict")


@dataclass(frozen=True)
class Target:
    name: str
    rows: np.ndarray  # of the dump's problems
    truth: np.ndarray  # (rows,) class numbers or values
    classes: list[str]  # empty for a number
    left_out: list[str]  # in words

    def where(self, keep: np.ndarray) -> "Target":
        return replace(self, rows=self.rows[keep], truth=self.truth[keep])

    def metric(self, wanted: str | None) -> str:
        """The metric asked for, if it fits, or else the usual one."""
        allowed: tuple[str, ...] = NUMBER_METRICS
        if len(self.classes) == 2:
            allowed = ("auroc", "accuracy", "balanced")
        elif self.classes:
            allowed = tuple(name for name in CLASS_METRICS if name != "auroc")
        if wanted not in (None, *allowed):
            raise WtvError(f"{wanted} does not fit {self.name}. Use --metric {listing(allowed)}.")
        return wanted or allowed[0]

    def chance(self, metric: str) -> float:
        """The best score of a guess that ignores the problem."""
        if metric == "accuracy":
            return float(np.bincount(self.truth).max() / len(self.truth))
        return 1 / len(np.unique(self.truth)) if self.classes else 0.0


def is_correctness(name: str) -> bool:
    """Whether a column holds verdicts: `correct`, `verdict`, or a second run's `correct (b)`."""
    return name.lower().partition(" (")[0] in CORRECTNESS


def has_value(variable: Variable) -> np.ndarray:
    """(problems,) bool: a number, or exactly one class."""
    if variable.classes is None:
        return np.isfinite(np.asarray(variable.numbers))
    return np.array([len(names) == 1 for names in variable.classes])


def target_of(
    variable: Variable, offered: np.ndarray, folds: int, sample: int, seed: int
) -> Target:
    """Take up to `sample` of the `offered` rows, and count those without a usable value."""
    usable = has_value(variable)
    several = sum(len(names) > 1 for names in variable.classes or [])
    lacking = {"no value": np.count_nonzero(~usable) - several, "several": several}
    left_out = [f"{count:,} with {what}" for what, count in lacking.items() if count]
    rows = sample_problems(np.flatnonzero(usable & offered), sample, seed)
    if variable.classes is not None:
        names = [variable.classes[row][0] for row in rows]
        return _of_classes(Target(variable.name, rows, np.array(names), [], left_out), folds)
    values = np.asarray(variable.numbers)[rows]
    if len(np.unique(values)) < 2:
        raise TooLittleData(f"{variable.name} has under two different values: nothing to predict.")
    return Target(variable.name, rows, values, [], left_out)


def _of_classes(named: Target, folds: int) -> Target:
    """Number the classes of a target that holds their names, and drop the rare ones."""
    counts = Counter(named.truth.tolist())
    classes = sorted(name for name, count in counts.items() if count >= folds)
    if len(classes) < 2:
        found = listing((f"{name[:30]} ({count})" for name, count in counts.most_common()), 5)
        raise TooLittleData(
            f"A probe needs two classes of {named.name} with {folds} problems each, "
            f"and has: {found or 'none'}."
        )
    if len(classes) > MOST_CLASSES:
        raise WtvError(
            f"{named.name} has {len(classes):,} classes. A probe takes up to {MOST_CLASSES}."
        )
    left_out = named.left_out
    if rare := [name[:30] for name in counts if name not in classes]:
        left_out = [*left_out, f"classes with under {folds} problems ({listing(rare, 5)})"]
    common = named.where(np.isin(named.truth, classes))
    truth = np.searchsorted(classes, common.truth)
    return Target(named.name, common.rows, truth, classes, left_out)

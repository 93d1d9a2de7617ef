"""The two groups of `--by`, and the 95% intervals of what differs between them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from wtv.analysis.probe.cross_validation import RESAMPLES, Score
from wtv.errors import WtvError, listing
from wtv.geometry.scores import bootstrap_weights, weighted_score
from wtv.intervals import Interval, average, gap
from wtv.labels.variables import as_variable
from wtv.problems.names import same
from wtv.problems.table import Problems

FEWEST = 5  # families in each group


def read_groups(
    problems: Problems, by: str, classes: Sequence[str] | None, families: np.ndarray
) -> pd.Series:
    """Each row's group, or None for a row that is in neither."""
    columns = list(problems.table.columns)
    found = [by] if by in columns else [name for name in columns if same(name, by)]
    if not found:
        raise WtvError(f"--by: there is no column {by!r}. The columns are {listing(columns, 40)}.")
    variable = as_variable(found[0], problems.table[found[0]], "category")
    known = {name.casefold(): name for name in variable.counts} | {n: n for n in variable.counts}
    wanted = [str(name) for name in classes or variable.counts]
    names = {known.get(name, known.get(name.casefold())) for name in wanted}
    if len(names) != 2 or None in names:
        raise WtvError(
            f"--by compares two groups, and {by} holds {listing(variable.counts, 30) or 'none'}. "
            "Name two of its values with --classes."
        )
    matches = [names.intersection(each) for each in variable.classes or []]
    groups = pd.Series(
        [each.pop() if len(each) == 1 else None for each in matches], name=by, dtype=object
    )
    if not _are_enough(groups, families):
        raise WtvError(f"Each group of --by {by} needs {FEWEST} unrelated problems or more.")
    return groups


def _are_enough(groups: pd.Series, families: np.ndarray) -> bool:
    sizes = pd.Series(families).groupby(groups).nunique()
    return len(sizes) == 2 and sizes.min() >= FEWEST


@dataclass(frozen=True)
class Groups:
    """`learnt` is the group whose loss fell more. Each method takes a value for every row."""

    learnt: str
    other: str
    names: pd.Series  # each row's group
    families: np.ndarray

    @classmethod
    def of(cls, change: pd.Series, names: pd.Series, families: np.ndarray) -> "Groups | None":
        """None if a group has too few rows with a `change` in their loss."""
        if not _are_enough(names.where(change.notna()), families):
            return None
        learnt, other = change.groupby(names).mean().sort_values(kind="stable").index
        return cls(learnt, other, names, families)

    def mean(self, values: pd.Series, name: str) -> Interval:
        return average(values.where(self.names == name), self.families)

    def gap(self, values: pd.Series) -> Interval:
        """The other group's mean less the learnt group's."""
        return gap(self.mean(values, self.other), self.mean(values, self.learnt))

    def share_of_gap(self, part: pd.Series, whole: pd.Series) -> Interval:
        """The ratio of two gaps, with its interval by the delta method."""
        size = self.gap(whole).value
        share = self.gap(part).value / size
        error = self.gap((part - share * whole) / size)
        return Interval(share, share + error.low, share + error.high, error.families)

    def p_value(self, values: pd.Series) -> float:
        """Of Welch's two-sided test, on the families' means."""
        means = values.groupby([self.names, self.families]).mean().dropna()
        if means.nunique() == 1:
            return 1.0
        return float(stats.ttest_ind(means[self.learnt], means[self.other], equal_var=False).pvalue)

    def auroc(self, values: pd.Series) -> Interval:
        """How often a learnt problem has the lower value, with whole families resampled."""
        rows = (values.notna() & self.names.notna()).to_numpy()
        truth, kept = (self.names == self.learnt).to_numpy(int)[rows], values.to_numpy()[rows]
        count = len(set(self.families[rows]))
        draws = np.vstack(
            [np.ones(len(kept)), bootstrap_weights(self.families[rows], RESAMPLES, 0)]
        )
        areas = weighted_score("auroc", truth, np.c_[kept, np.zeros(len(kept))], draws)
        score = Score(areas[0], areas[1:], np.nan, count, least=0.0, widening=1.0)
        return Interval(float(score.value), *score.interval, count)

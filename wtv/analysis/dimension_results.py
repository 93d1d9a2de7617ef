"""The table of `wtv dim` as sentences and as a figure."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from wtv.analysis.result import Result
from wtv.analysis.wording import span_by_layer
from wtv.errors import listing
from wtv.labels.variables import Variable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ROWS_PER_DIMENSION = 10  # with fewer, d(eps) is still rising with the number of rows
HEADINGS = {
    "first_share": "pc1_share",
    "first_share_without_sinks": "pc1_no_sinks",
    "participation_ratio": "participation",
    "participation_ratio_without_sinks": "part_no_sinks",
}


@dataclass(frozen=True, repr=False, eq=False)
class Dimensions(Result):
    """`table` has one row for each dump, layer, group and eps."""

    spectra: list[np.ndarray]  # for each row: the components' shares of the variance, without sinks
    groups: Variable | None  # the column of --by

    def summary(self) -> pd.DataFrame:
        """With shorter headings, and no column that has nothing to say."""
        table = self.table.assign(eps=self.table["eps"].map(str))  # in all its digits
        is_idle = {
            "pool": table["pool"].isna().all(),
            "distinct_rows": (table["distinct_rows"] == table["rows"]).all(),
            "capped": not table["capped"].any(),
            "exact": table["exact"].all(),
        }
        hidden = [name for name, idle in is_idle.items() if idle]
        return table.drop(columns=hidden).rename(columns=HEADINGS)

    def figure(self) -> "Figure":
        from wtv.figures.dimension import dimension_figure  # matplotlib is slow to import

        return dimension_figure(self.table, self.spectra, self.groups)


def findings_of(table: pd.DataFrame, width: int) -> list[str]:
    eps = table["eps"].iloc[0]
    part = table[table["eps"] == eps]
    column = "dim_without_sinks" if "dim_without_sinks" in table else "dim"
    name = f"d({eps:g})"
    findings = _comparisons(part, name) if "change" in table else []
    subjects = [key for key in ("dump", "group") if key in table]
    meaning = f"the number of principal components that hold {100 * eps:g}% of the variance"
    if subjects:
        spans = [
            f"{_span(own, column)} for {', '.join(key)}"
            for key, own in part.groupby(subjects, sort=False)
        ]
        main = f"At {part['rows'].iloc[0]:,} rows each, {name}, {meaning}, is {'; '.join(spans)}."
    else:
        rows = f"{part['rows'].iloc[0]:,} states of width {width:,}"
        main = f"Over {rows}, {name}, {meaning}, is {_span(part, column)}."
    findings.append(main)
    if column != "dim" and part["sinks"].any():
        findings.append(f"That is without the sinks. With them, {name} is {_span(part, 'dim')}.")
    return findings + _limits(table)


def _span(table: pd.DataFrame, column: str) -> str:
    """Constant layers have a sentence of their own."""
    return span_by_layer(table[table[column].fillna(0) > 0], column, "d") or "0"


def _comparisons(table: pd.DataFrame, name: str) -> list[str]:
    first, findings = table["dump"].iloc[0], []
    for dump, own in table[table["dump"] != first].groupby("dump", sort=False):
        own = own.dropna(subset="change")
        if own.empty:
            findings.append(f"{dump} and {first} have no layers at the same depth to compare.")
            continue
        largest = own.loc[own["change"].abs().idxmax()]
        unit = "layers and groups" if "group" in own else "layers"
        findings.append(
            f"On the same problems, {name} is higher in {dump} than in {first} at "
            f"{(own['change_low'] > 0).sum()} and lower at {(own['change_high'] < 0).sum()} of "
            f"{len(own)} {unit}, each by its own 95% interval. The largest change is "
            f"{largest['change']:+d} ({largest['change_low']:+d} to {largest['change_high']:+d}), "
            f"at layer {largest['layer']}."
        )
    return findings


def _limits(table: pd.DataFrame) -> list[str]:
    limits = []
    if len(constant := table.loc[table["dim"] == 0, "layer"].unique()):
        limits.append(f"Dimension 0 means that all rows are equal: layer {listing(constant)}.")
    capped = table[table["capped"] & (table["dim"] > 0)]
    if len(capped):
        rows, distinct = capped["rows"].iloc[0], capped["distinct_rows"].iloc[0]
        counted = f"{rows:,} rows" if distinct == rows else f"the {distinct:,} different rows"
        limits.append(
            f"The number of rows caps the result: {counted} span at most {distinct - 1:,} "
            f"dimensions, and d(eps) keeps rising until there are about {ROWS_PER_DIMENSION} rows "
            "for each. Compare it only at an equal number of rows."
        )
    if not table["exact"].all():
        limits.append("A sketch was used, so d(eps) is an upper bound.")
    return limits

"""The result of `wtv patch`: from which states the original's answer comes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from wtv.analysis.result import Result
from wtv.geometry.scores import bootstrap_weights

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WHERE = {
    "changed": "the changed tokens",
    "rest": "the rest of the problem",
    "last": "the last token",
    "all": "all tokens",
}
CLEAR_GAP = 1.0  # nats
RESAMPLES = 1000
FEWEST_FOR_INTERVAL = 5  # originals


@dataclass(frozen=True, repr=False, eq=False)
class Patching(Result):
    """`table` has a row for each variant, layer and place.

    `means` has one for each layer and place, with 95% intervals.
    """

    means: pd.DataFrame

    def summary(self) -> pd.DataFrame:
        columns = {}
        for where, rows in self.means.set_index("layer").groupby("where", sort=False):
            columns[f"{where}"] = rows["restored"]
            columns[f"{where}_control"] = rows["control"]
        return pd.DataFrame(columns).round(3).reset_index()

    def figure(self) -> "Figure":
        from wtv.figures.patch import patch_figure

        return patch_figure(self.means, WHERE)


def _averaged(table: pd.DataFrame) -> pd.DataFrame:
    """The rows behind the means: those of the variants that align exactly, if any does."""
    return table[table["aligned"]] if table["aligned"].any() else table


def mean_restored(table: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Each variant counts by the size of its gap, since a small gap makes its shares noise."""
    records = []
    resamples = None
    for (where, layer), rows in _averaged(table).groupby(["where", "layer"], sort=False):
        originals = rows["original_id"].astype(str).factorize()[0]
        if resamples is None and originals.max() + 1 >= FEWEST_FOR_INTERVAL:
            resamples = bootstrap_weights(originals, RESAMPLES, seed)
        record = {"layer": layer, "where": where}
        for name in ("restored", "control"):
            shares = rows[name].to_numpy(float)
            weights = np.where(np.isnan(shares), 0, rows["gap"].abs())
            moved = weights * np.nan_to_num(shares)
            low = high = np.nan
            with np.errstate(invalid="ignore"):
                record[name] = moved.sum() / weights.sum()
                if resamples is not None:
                    means = (resamples @ moved) / (resamples @ weights)
                    low, high = pd.Series(means).quantile([0.025, 0.975])
            record |= {f"{name}_low": low, f"{name}_high": high}
        records.append(record)
    return pd.DataFrame(records)


def patch_findings(table: pd.DataFrame, means: pd.DataFrame) -> list[str]:
    variants = table.drop_duplicates("id")
    averaged = _averaged(variants)
    findings = [
        _place_finding(str(where), rows) for where, rows in means.groupby("where", sort=False)
    ]
    clear = int((averaged["gap"] >= CLEAR_GAP).sum())
    gaps = (
        f"In {clear:,} of {len(averaged):,} variants, the original's answer leads by at least "
        f"{CLEAR_GAP:g} nat more behind the original than behind the variant."
    )
    if clear < len(averaged) / 2:
        doubt = (
            "The model's forced answer hardly follows the change, so little is there to restore."
        )
        findings.insert(0, f"{doubt} {gaps}")
    else:
        findings.append(gaps)
    if inexact := int((~variants["aligned"]).sum()):
        fate = "The means leave them out."
        if inexact == len(variants):
            fate = "So the shares fall short of what exact pairs would give."
        findings.append(
            f"The tokens of {inexact:,} variants do not pair one to one with their originals'. "
            f"{fate}"
        )
    if table["control"].isna().all():
        findings.append("There is no control: it needs a second problem, with a third answer.")
    return findings


def _place_finding(where: str, means: pd.DataFrame) -> str:
    known = means.dropna(subset="restored")
    if known.empty:
        return f"For {WHERE[where]}, there is no gap to restore."
    over_half = known[known["restored"] > 0.5]
    if over_half.empty:
        peak = known.loc[known["restored"].idxmax()]
        extent = f"at most {peak['restored']:.0%} of its answer, at layer {peak['layer']}"
        control = peak["control"]
    else:
        first, last = over_half["layer"].iloc[[0, -1]]
        span = f"at layer {first}" if first == last else f"first at layer {first}, last at {last}"
        extent = f"over half of its answer {span} ({over_half['restored'].mean():.0%} on average)"
        control = over_half["control"].mean()
    finding = f"The original's states at {WHERE[where]} restore {extent}."
    if np.isnan(control):
        return finding
    return f"{finding} An unrelated problem's restore {control:.0%} there."

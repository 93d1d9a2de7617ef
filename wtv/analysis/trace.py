"""The result of `wtv trace`: when, along its response, a model has an answer."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from wtv.analysis.result import Result
from wtv.errors import listing
from wtv.grading.statistics import proportion

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ANSWERS = ("reference", "own", "original")
RESPONSE = ["id", "sample"]  # the columns that name one


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Result):
    """`table` has a row for each response and cut."""

    def summary(self) -> pd.DataFrame:
        """One row for each curve and cut."""
        return curves(self.table)

    def figure(self) -> "Figure":
        from wtv.figures.trace import trace_figure

        return trace_figure(self.summary())


def _split(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows of the originals, and those of their twins: the variants with another answer."""
    if "is_twin" not in table:
        return table, table[:0]
    return table[table["original_id"].isna()], table[table["is_twin"]]


def curves(table: pd.DataFrame) -> pd.DataFrame:
    originals, twins = _split(table)
    lines = {
        "reference": (originals if len(originals) else table, "reference"),
        "own final answer": (originals if len(originals) else table, "own"),
        "twins: their reference": (twins if len(originals) else twins[:0], "reference"),
        "twins: the original's answer": (twins, "original"),
    }
    records = []
    for name, (rows, answer) in lines.items():
        if rows.empty:
            continue
        for kept, cut in rows.dropna(subset=f"logp_{answer}").groupby("kept"):
            share, low, high = _ranked_first(cut, answer)
            records.append(
                {
                    "answer": name,
                    "kept": kept,
                    "responses": len(cut),
                    "median_logp": cut[f"logp_{answer}"].median(),
                    "ranked_first": share,
                    "low": low,
                    "high": high,
                }
            )
    columns = ["answer", "kept", "responses", "median_logp", "ranked_first", "low", "high"]
    return pd.DataFrame(records, columns=columns)


def _ranked_first(cut: pd.DataFrame, answer: str) -> tuple[float, float, float]:
    """The share of responses, with an interval in which a problem's samples count together."""
    by_problem = (cut[f"rank_{answer}"] == 1).groupby(cut["id"].astype(str))
    return proportion(by_problem.sum().to_numpy(int), by_problem.size().to_numpy())


def trace_findings(table: pd.DataFrame) -> list[str]:
    findings = [*_reference_finding(table), *_twin_finding(table), *_own_finding(table)]
    start = table[table["kept"] == 0]
    if without := int(start["logp_own"].isna().sum()):
        findings.append(
            f"{without:,} of {len(start):,} responses state no final answer, so they have no "
            "logp_own."
        )
    if beyond_context := int(table.filter(like="logp_").isna().all(axis=1).sum()):
        findings.append(
            f"{beyond_context:,} cuts leave no room for the cue in the model's context, and have "
            "no scores."
        )
    return findings


def _reference_finding(table: pd.DataFrame) -> list[str]:
    points = curves(table).query("answer == 'reference'")
    if len(points) < 2:
        return []
    first, last = points.iloc[0], points.iloc[-1]
    return [
        f"With none of its response, the model ranks the reference first in "
        f"{first['ranked_first']:.0%} of {first['responses']:,} cases (95% interval "
        f"{first['low']:.0%} to {first['high']:.0%}). With {last['kept']:.0%} of it, the model "
        f"does so in {last['ranked_first']:.0%} ({last['low']:.0%} to {last['high']:.0%})."
    ]


def _twin_finding(table: pd.DataFrame) -> list[str]:
    originals, twins = _split(table[table["kept"] == 0].dropna(subset="logp_reference"))
    if twins.empty or originals.empty:
        return [
            "No problem is here with a twin, a variant with another answer. So an early answer "
            "may only mean that the problem is easy. `wtv perturb` makes twins."
        ]
    twin_of = twins["original_id"].astype(str)
    twins_known = (twins["rank_reference"] == 1).groupby(twin_of).mean()
    known = (originals["rank_reference"] == 1).groupby(originals["id"].astype(str)).mean() > 0.5
    paired = known[known.index.isin(twins_known.index)]
    unneeded = [key for key in paired.index[paired] if twins_known[key] < 0.5]
    named = f" ({listing(unneeded)})" if unneeded else ""
    return [
        f"Of {len(paired):,} problems with twins, {len(unneeded):,}{named} have their answer "
        "before any reasoning while most of their twins do not. Recall looks like that, and so "
        "does a lucky guess."
    ]


def _own_finding(table: pd.DataFrame) -> list[str]:
    scored = table.dropna(subset="rank_own").sort_values("kept", ascending=False, kind="stable")
    keys = [scored[name].astype(str) for name in RESPONSE]
    stays_first = (scored["rank_own"] == 1).groupby(keys).cummin()
    settled = scored["kept"].where(stays_first).groupby(keys).min()
    if settled.isna().all():
        return []
    return [
        f"In {settled.notna().sum():,} of {len(settled):,} responses, the model's own final answer "
        f"ranks first from some cut to the end. The median such cut keeps {settled.median():.0%} "
        "of the response."
    ]

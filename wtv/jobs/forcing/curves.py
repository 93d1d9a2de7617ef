"""What a trace's table says: its curves, its findings and its figure."""

from dataclasses import dataclass

import pandas as pd

from wtv.analysis.result import Result
from wtv.analysis.wording import counted
from wtv.errors import listing
from wtv.figures.colours import colour
from wtv.figures.style import Figure, marker, new_figure, styled
from wtv.intervals import Interval, share
from wtv.jobs.forcing import reporting
from wtv.jobs.forcing.cues import CheckedCue
from wtv.jobs.forcing.reporting import percent

CURVE_COLUMNS = ["answer", "kept", "responses", "median_logp", "ranked_first", "low", "high"]


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Result):
    """`table` has a row for each response and cut."""

    cue: CheckedCue | None = None

    @classmethod
    def of(cls, table: pd.DataFrame, cue: CheckedCue | None) -> "Trace":
        return cls(table, trace_findings(table, cue), cue)

    def summary(self) -> pd.DataFrame:
        """One row for each curve and cut."""
        return curves(self.table)

    def figure(self) -> Figure:
        is_drawn = self.table["kept"].isin([0, 1]) | (not _is_mostly_uncut(self.table))
        return trace_figure(curves(self.table[is_drawn]), self.cue)


def _is_mostly_uncut(table: pd.DataFrame) -> bool:
    """Reasoning is cut between sentences, so one sentence has no cut between none and all."""
    distinct = table.groupby([table["id"].astype(str), "sample"])["kept_tokens"].nunique()
    return table["kept"].nunique() > 2 and distinct.median() <= 2


def _split(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows of the originals, and those of their twins: the variants with another answer."""
    if "is_twin" not in table:
        return table, table[:0]
    return table[table["original_id"].isna()], table[table["is_twin"]]


def _main_rows(table: pd.DataFrame) -> pd.DataFrame:
    """The originals' rows, or all if the file holds only variants."""
    originals, _ = _split(table)
    return originals if len(originals) else table


def curves(table: pd.DataFrame) -> pd.DataFrame:
    originals, twins = _split(table)
    lines = {
        "reference": (_main_rows(table), "reference"),
        "own final answer": (_main_rows(table), "own"),
        "twins: their reference": (twins if len(originals) else twins[:0], "reference"),
        "twins: the original's answer": (twins, "original"),
    }
    records = []
    for name, (rows, answer) in lines.items():
        if rows.empty:
            continue
        for kept, cut in rows.dropna(subset=f"logp_{answer}").groupby("kept"):
            first = _ranked_first(cut, answer)
            records.append((name, kept, len(cut), cut[f"logp_{answer}"].median(), *first[:3]))
    return pd.DataFrame(records, columns=CURVE_COLUMNS)


def _ranked_first(cut: pd.DataFrame, answer: str) -> Interval:
    return share(cut[f"rank_{answer}"] == 1, cut["family"])


def trace_findings(table: pd.DataFrame, cue: CheckedCue | None = None) -> list[str]:
    main, start = _main_rows(table), table[table["kept"] == 0]
    findings = [*_reference_finding(main), *_twin_finding(start), *_own_finding(main)]
    if table["kept_tokens"].any() and _is_mostly_uncut(table):
        findings.append(
            "In most responses the reasoning is one sentence or none. So every cut below 100% is "
            "the cut at 0%, and the figure draws only these two."
        )
    if without := int(start["logp_own"].isna().sum()):
        findings.append(
            f"Of {counted(len(start), 'response')}, {without:,} state no final answer. Their cuts "
            "run over the whole response."
        )
    if beyond_context := int(table.filter(like="logp_").isna().all(axis=1).sum()):
        findings.append(
            "The model's context has no room for the cue, and so there is no score, at "
            f"{counted(beyond_context, 'cut')}."
        )
    return reporting.with_cue(findings, cue)


def _reference_finding(table: pd.DataFrame) -> list[str]:
    scored = table.dropna(subset="rank_reference")
    none, whole = (scored[scored["kept"] == kept] for kept in (0, 1))
    if none.empty:
        return []
    finding = (
        "With no reasoning, the model ranks the reference first for "
        f"{(none['rank_reference'] == 1).sum():,} of {counted(len(none), 'response')} "
        f"({percent(_ranked_first(none, 'reference'))})."
    )
    if not table["kept_tokens"].any():
        return [
            f"{finding} Its responses state their answer at once, so no reasoning is there to cut."
        ]
    if whole.empty:
        return [finding]
    return [
        f"{finding} With all of its reasoning, it does so for "
        f"{(whole['rank_reference'] == 1).sum():,} ({percent(_ranked_first(whole, 'reference'))})."
    ]


def _twin_finding(start: pd.DataFrame) -> list[str]:
    originals, twins = _split(start.dropna(subset="logp_reference"))
    if twins.empty or originals.empty:
        return [
            "No problem is here with a twin, a variant with another answer. So an early answer "
            "may only mean that the problem is easy. `wtv perturb` makes twins."
        ]
    ours, theirs = (
        (rows["rank_reference"] == 1).groupby(rows[key].astype(str)).mean()
        for rows, key in ((originals, "id"), (twins, "original_id"))
    )
    ours, theirs = ours.align(theirs, join="inner")
    early = ours.index[(ours > 0.5) & (theirs < 0.5)]
    named = f" The ids of the first group are {listing(early, 5)}." if len(early) else ""
    return [
        f"Of {counted(len(ours), 'problem')} with twins (variants with another answer), the model "
        f"has the answer before any reasoning for {len(early):,} and not for their twins. The "
        f"reverse holds for {((ours < 0.5) & (theirs > 0.5)).sum():,}. Recall would make the first "
        f"group the larger, and lucky guesses add to both alike.{named}"
    ]


def _own_finding(table: pd.DataFrame) -> list[str]:
    reasoned = table[(table["kept"] == 1) & (table["kept_tokens"] > 0)].dropna(subset="rank_own")
    settled = reasoned["settled"].dropna()
    if settled.empty:
        return []
    return [
        f"In {len(settled):,} of {counted(len(reasoned), 'response')} with reasoning, the model's "
        "own final answer ranks first from some cut on. Typically that cut keeps "
        f"{settled.median():.0%} of the reasoning."
    ]


@styled
def trace_figure(curves: pd.DataFrame, cue: CheckedCue | None) -> Figure:
    """`curves` has a row for each `answer` and share `kept`."""
    from matplotlib.ticker import PercentFormatter

    figure, (likelihood, first) = new_figure(1, 2, size=(3.5, 2.8))
    for index, (name, curve) in enumerate(curves.groupby("answer", sort=False)):
        look = {"color": colour(index), "marker": marker(index)}
        likelihood.plot(curve["kept"], curve["median_logp"], label=name, **look)
        first.plot(curve["kept"], curve["ranked_first"], **look)
        first.fill_between(
            curve["kept"], curve["low"], curve["high"], color=colour(index), alpha=0.15, linewidth=0
        )
    likelihood.set(ylabel="median log-probability")
    first.set(ylabel="ranked first, with 95% interval", ylim=(-0.02, 1.02))
    first.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (likelihood, first):
        axes.set(xlabel="share of the reasoning kept")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="y", alpha=0.25)
    figure.legend(*likelihood.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    reporting.mark_misfit(figure, cue)
    return figure

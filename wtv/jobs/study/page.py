"""The sections of `wtv study`, for a reader who has not met its terms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from wtv.analysis.brittleness import ALL, Brittleness
from wtv.analysis.places import MEANINGS, PLACES, UNTESTED
from wtv.analysis.recall import Recall
from wtv.answers.answer import Answer
from wtv.errors import listing
from wtv.figures.colours import BLACK
from wtv.figures.colours import MEANINGS as PLACE_COLOURS
from wtv.figures.style import new_figure, styled
from wtv.jobs.audit.exposure import exposure_findings
from wtv.jobs.lens import Lens, lens_findings
from wtv.jobs.study.problems import dossiers
from wtv.jobs.trace import Trace, trace_findings
from wtv.problems.variants import Variants
from wtv.report.section import Section, titled

if TYPE_CHECKING:
    from matplotlib.figure import Figure


# The columns of the places that the page publishes beside each problem.
SHOWN_COLUMNS = (
    *("place", "exposure", "false_positive_rate", "text_exposure", "answer_exposure"),
    *("brittleness", "answer_logp", "settled_depth"),
)
LONGEST_PROBLEM = 400

PANELS = {"text_exposure": "has it seen the text?", "answer_exposure": "does it know the answer?"}
MOST_VECTOR_DOTS = 2000


@dataclass(frozen=True)
class Evidence:
    """All that a study has measured."""

    made: Variants
    answers: list[Answer]
    brittleness: Brittleness
    places: pd.DataFrame  # one row an original, with its exposure and its settling depth
    lens: pd.DataFrame  # by original or variant, and layer
    depths: pd.DataFrame  # by original or variant
    trace: pd.DataFrame
    recall: Recall | str  # or why there is none


def study_sections(evidence: Evidence) -> list[Section]:
    return [
        _verdict(evidence),
        _problems(evidence),
        _changes(evidence),
        _exposure(evidence.places),
        _trace(evidence.trace),
        _lens(evidence),
        _recall(evidence.recall),
    ]


def place_counts(places: pd.DataFrame) -> pd.DataFrame:
    """One row a place. `places` has the columns `place` and `exposure`."""
    rows = []
    for name in PLACES:
        part = places[places["place"] == name]
        if len(part) or name != UNTESTED:
            median = part["exposure"].astype(float).dropna().median()
            rows.append({"place": name, "problems": len(part), "median_exposure": median})
    return pd.DataFrame(rows)


def _verdict(evidence: Evidence) -> Section:
    counts = place_counts(evidence.places)[["place", "problems"]]
    return Section(
        "Recall or method?",
        "The model answered each problem, and variants of it that need the same method. "
        "Each problem has one of these places.",
        counts.assign(meaning=counts["place"].map(MEANINGS)),
        findings=[*evidence.brittleness.findings, *evidence.made.findings],
    )


def _problems(evidence: Evidence) -> Section:
    places = evidence.places
    # Recall first, then what may be recall, then the methods, and the unsolved last.
    order = {name: at for at, name in enumerate([*PLACES[2:], *PLACES[1::-1]])}
    ranked = places.assign(order=places["place"].map(order))
    ranked = ranked.sort_values(["order", "exposure"], ascending=[True, False])

    def right_among(group: str) -> list[str | None]:
        pairs = zip(ranked[f"{group}_accuracy"], ranked[f"{group}_variants"], strict=True)
        return [_right_of(share, count) for share, count in pairs]

    table = ranked.filter(["id", "place", "exposure", "false_positive_rate"])
    table = table.rename(columns={"false_positive_rate": "false-positive rate"})
    table["original right"] = ranked["accuracy"].map(_percent)
    table["surface edits right"] = right_among("surface")
    table["changed answers right"] = right_among("changed")
    table["problem"] = ranked["problem"].map(_shortened)
    facts = places.filter(["id", *SHOWN_COLUMNS])
    return Section(
        "Each problem",
        "Within a place, the most exposed problems come first. places.jsonl holds this table.",
        table,
        findings=["Choose a problem to see its variants, the model's answers and its curves."],
        headline=False,
        dossiers=dossiers(evidence.made, evidence.answers, evidence.lens, evidence.trace, facts),
    )


def _percent(share: float) -> str:
    return "no verdict" if pd.isna(share) else f"{share:.0%}"


def _right_of(share: float, variants: int) -> str | None:
    if not variants:
        return None
    return _percent(share) if pd.isna(share) else f"{share:.0%} of {variants}"


def _shortened(problem: str) -> str:
    return problem if len(problem) <= LONGEST_PROBLEM else f"{problem[:LONGEST_PROBLEM]} […]"


def _changes(evidence: Evidence) -> Section:
    found, counts = evidence.brittleness, evidence.made.counts
    names = {"variant_accuracy": "on variants", "limem": "LiMem", "limem_null": "LiMem by chance"}
    table = found.summary().rename(columns=names)
    skipped = ", ".join(f"{row.kind} {row.skipped:,}" for row in counts.itertuples() if row.skipped)
    note = f"Problems skipped because a change was not possible or not safe: {skipped}."
    return Section(
        "What each change costs",
        "The drop is the accuracy on the originals less that on their variants, with a 95% "
        "interval. Where it holds 0, chance could explain the drop. LiMem is the share of all "
        "problems that are solved as they stand and lost under the change.",
        titled(table.rename(columns=lambda name: name.replace("_", " ")), "Each kind of change"),
        found.figure() if len(table) else None,
        note if skipped else "",
        findings=[_costliest(found.table)],
        headline=False,
    )


def _costliest(kinds: pd.DataFrame) -> str:
    if kinds.empty:
        return "No problem has a variant, so no change could be tried."
    costly = kinds[(kinds["kind"] != ALL) & (kinds["drop_low"] > 0)]
    if costly.empty:
        return "No kind of change is shown to lower the accuracy."
    return f"These changes lower the accuracy by more than chance would: {listing(costly['kind'])}."


def _exposure(places: pd.DataFrame) -> Section:
    return Section(
        "Exposure",
        "Text exposure is high where a problem's words and numbers do not surprise the model. "
        "Answer exposure is high where it expects the answer without any reasoning. Exposure is "
        "their sum. A dot is a problem, and a line the median. The measure is validated on "
        "fine-tuning of a small model, not on the pre-training of large ones.",
        figure=exposure_figure(places, PLACES),
        findings=exposure_findings(places),
        headline="false_positive_rate" in places,
    )


def _trace(table: pd.DataFrame) -> Section:
    found = Trace(table, trace_findings(table))
    return Section(
        "When does it have the answer?",
        "Each response is cut at rising shares, and the model is forced to state an answer there. "
        "An answer that ranks first is the one that it would write. A twin is a variant with "
        "another answer. A model that has a problem's answer at 0%, and not its twins', did not "
        "need its reasoning.",
        titled(found.summary(), "Each cut"),
        found.figure(),
        findings=found.findings,
    )


def _lens(evidence: Evidence) -> Section:
    originals = evidence.made.originals.keys
    table, depths = (
        rows[rows["id"].astype(str).isin(originals)] for rows in (evidence.lens, evidence.depths)
    )
    found = Lens(table, lens_findings(depths, len(originals) - len(depths)), depths)
    return Section(
        "Where does the answer appear?",
        "The model is forced to answer at once, and each layer is read through the model's own "
        "final norm and head. An answer settles at the layer from which its log-probability stays "
        "near the final one.",
        titled(found.summary(), "Each layer"),
        found.figure(),
        findings=found.findings,
        headline=False,
    )


def _recall(found: Recall | str) -> Section:
    title = "Can it be seen inside?"
    reading = (
        "Whether the hidden states tell two classes of solved problems apart: recall from method "
        "or, if those are too few, brittle problems from the others."
    )
    if isinstance(found, str):
        why = f"There are too few solved problems to tell. {found}"
        return Section(title, reading, findings=[why], headline=False)
    reading += (
        " AUROC is 0.5 for a guess and 1 for a perfect split. The states add something only if "
        "they beat the dashed line, the best that is achieved without them. The signals are how "
        "far a problem's variants lie from it, in how many directions it has neighbours, how much "
        "its path through the layers winds and turns, its place on the line between the two "
        "classes, and a linear probe."
    )
    table = titled(found.summary(), "Each signal at its best layer")
    return Section(title, reading, table, found.figure(), findings=found.findings)


@styled
def exposure_figure(places: pd.DataFrame, order: Sequence[str]) -> "Figure":
    """A dot for each problem, in a row for each `place`."""
    names = [name for name in order if (places["place"] == name).any()]
    columns = [column for column in PANELS if column in places]
    figure, panels = new_figure(1, len(columns), size=(7 / len(columns), 1 + 0.45 * len(names)))
    for axes, column in zip(panels, columns, strict=True):
        jitter = np.random.default_rng(0)
        for y, name in enumerate(names):
            x = places.loc[places["place"] == name, column].astype(float).dropna()
            axes.scatter(
                x,
                y + jitter.uniform(-0.25, 0.25, len(x)),
                s=12,
                color=PLACE_COLOURS.get(name, BLACK),
                alpha=0.7,
                linewidths=0,
                rasterized=len(x) > MOST_VECTOR_DOTS,
            )
            axes.vlines(x.median(), y - 0.38, y + 0.38, color=BLACK, linewidth=1.2)
        axes.set_yticks(range(len(names)), names)
        axes.tick_params(labelleft=axes is panels[0])
        label = column.replace("_", " ")
        axes.set(xlabel=label, title=PANELS[column].capitalize(), ylim=(-0.6, len(names) - 0.4))
    return figure

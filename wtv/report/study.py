"""The sections and figures of `wtv study`, for a reader who has not met its terms."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from wtv.analysis import brittleness as b
from wtv.analysis.exposure import RANKING
from wtv.analysis.recall import SIGNALS, Recall
from wtv.figures.style import (
    GREY,
    PALETTE,
    colour,
    layer_curves,
    layer_ticks,
    new_figure,
    short,
    styled,
)
from wtv.report.page import Section

MEANINGS = {
    b.UNSOLVED: "The model's answer is wrong or has no verdict, so there is nothing to explain.",
    b.UNTESTED: "Right, but it has no safe variant, or too many of their answers lack a verdict.",
    b.BRITTLE: "Right, but wrong on at least half of its surface edits (or, with none, of its "
    "other variants). Recall does that, and so does a lucky guess.",
    b.SURFACE: "Still right with other names, letters, spacing or an irrelevant sentence. A "
    "recalled answer would still fit, so this does not show a method.",
    b.CHANGED: "Still right when other numbers give another answer. Only this is evidence "
    "of a method.",
}
COLOURS = dict(zip(b.PLACES, (GREY, PALETTE[6], PALETTE[3], PALETTE[1], PALETTE[0]), strict=True))
LONGEST_PROBLEM = 400


def place_counts(places: pd.DataFrame) -> pd.DataFrame:
    """One row a place. `places` has the columns `place` and `exposure`."""
    rows = []
    for name in b.PLACES:
        part = places[places["place"] == name]
        if len(part) or name != b.UNTESTED:
            exposure = part["exposure"].astype(float).dropna()
            median = exposure.median() if len(exposure) else np.nan
            rows.append({"place": name, "problems": len(part), "median_exposure": median})
    return pd.DataFrame(rows)


def verdict_section(found: b.Brittleness, places: pd.DataFrame) -> Section:
    counts = place_counts(places)[["place", "problems"]]
    notes = found.caveats
    if not places["changed_variants"].any():
        notes.append(
            "No variant here has another answer, so no problem could show a method. That takes "
            "problems from `wtv problems`, or published pairs such as GSM-Symbolic."
        )
    return Section(
        "Recall or method?",
        "The model answered each problem, and variants of it that need the same method. "
        "Each problem has one of these places.",
        counts.assign(meaning=counts["place"].map(MEANINGS)),
        note=" ".join(notes),
    )


def exposure_section(places: pd.DataFrame, calibration: str) -> Section:
    if calibration == RANKING:
        note = (
            "These scores are not calibrated. They rank the problems, and do not say that any was "
            "seen: plain wording scores high too. --unseen or --reference-model calibrates them."
        )
    elif "false_positive_rate" in places:
        flagged = int((places["false_positive_rate"] <= 0.05).sum())
        note = (
            f"Calibrated by the {calibration}. {flagged:,} of {len(places):,} problems score above "
            f"95% of unseen ones; chance alone would give {0.05 * len(places):,.1f}."
        )
        if "unseen" not in calibration:
            note += (
                " With no unseen set, the lower half of these problems stands in for one. If half "
                "or more were seen, none is found."
            )
    else:
        note = f"Calibrated by the {calibration}, with too few problems for a false-positive rate."
    return Section(
        "Exposure",
        "Has the model seen this text? Exposure is high where even a problem's least expected "
        "words do not surprise the model (Min-K%++). It is measured apart from the answers. Recall "
        "would show as brittle problems lying to the right of the others. The measure is validated "
        "on fine-tuning of a small model, not on the pre-training of large ones.",
        figure=exposure_figure(places),
        note=note,
    )


def change_section(found: b.Brittleness, made: pd.DataFrame) -> Section:
    names = {"variant_accuracy": "on variants", "limem": "LiMem", "limem_null": "LiMem by chance"}
    table = found.kinds.rename(columns=names).rename(columns=lambda name: name.replace("_", " "))
    skipped = ", ".join(f"{row.kind} {row.skipped:,}" for row in made.itertuples() if row.skipped)
    return Section(
        "What each change costs",
        "The drop is the accuracy on the originals less that on their variants, with a 95% "
        "interval. Where it holds 0, chance could explain the drop. LiMem is the share of all "
        "problems that are solved as they stand and lost under the change.",
        table,
        drop_figure(found.kinds) if len(found.kinds) else None,
        f"Problems skipped because a change was not possible or not safe: {skipped}."
        if skipped
        else "",
    )


def geometry_section(recall: Recall | str) -> Section:
    """`recall` is the result, or why there is none."""
    title = "Can it be seen inside?"
    reading = (
        "Whether the hidden states tell brittle problems from those that survive. AUROC is 0.5 for "
        "a guess and 1 for a perfect split. The states add something only if they beat the dashed "
        "line, the best that length, words or likelihood achieve."
    )
    if isinstance(recall, str):
        return Section(title, reading, note=f"There are too few solved problems to tell. {recall}")
    reading += (
        " The signals: how far a problem's variants lie from it, in how many directions it has "
        "neighbours, how much its path through the layers winds and turns, its place on the line "
        "from robust to brittle problems, and a linear probe."
    )
    note = f"{recall.finding} {recall.caption}"
    return Section(title, reading, recall.table, recall_figure(recall), note)


def problems_section(places: pd.DataFrame) -> Section:
    order = places["place"].map(b.PLACES.index)
    ranked = places.assign(order=order).sort_values(["order", "exposure"], ascending=False)

    def evidence(group: str) -> list[str | None]:
        pairs = zip(ranked[f"{group}_accuracy"], ranked[f"{group}_variants"], strict=True)
        return [f"{share:.0%} of {count}" if count else None for share, count in pairs]

    table = ranked.filter(["id", "place", "exposure", "false_positive_rate"]).assign(
        **{"original right": ranked["accuracy"].map("{:.0%}".format)},
        **{
            "surface edits right": evidence("surface"),
            "changed answers right": evidence("changed"),
        },
        fails_on=ranked["fails_on"],
        problem=[
            t[:LONGEST_PROBLEM] + " […]" * (len(t) > LONGEST_PROBLEM) for t in ranked["problem"]
        ],
    )
    return Section(
        "Each problem",
        "The solved problems first, and within a place the most exposed first. places.jsonl holds "
        "this table, and graded.jsonl the answers behind it.",
        table.rename(columns=lambda name: name.replace("_", " ")),
    )


@styled
def exposure_figure(places: pd.DataFrame) -> Figure:
    names = [name for name in b.PLACES if (places["place"] == name).any()]
    figure, (axes,) = new_figure(size=(7, 1 + 0.6 * len(names)))
    jitter = np.random.default_rng(0)
    for y, name in enumerate(names):
        x = places.loc[places["place"] == name, "exposure"].astype(float).dropna()
        ys = y + jitter.uniform(-0.25, 0.25, len(x))
        axes.scatter(
            x, ys, s=14, color=COLOURS[name], alpha=0.7, linewidths=0, rasterized=len(x) > 2000
        )
        axes.vlines(x.median(), y - 0.38, y + 0.38, color="black", linewidth=1.2)
    axes.set_yticks(range(len(names)), names)
    axes.set(
        xlabel="exposure (a dot is a problem, a line the median)", ylim=(-0.6, len(names) - 0.4)
    )
    return figure


@styled
def drop_figure(kinds: pd.DataFrame) -> Figure:
    figure, (axes,) = new_figure(size=(7, 1 + 0.32 * len(kinds)))
    y = np.arange(len(kinds))
    axes.hlines(y, 100 * kinds["drop_low"], 100 * kinds["drop_high"], color=colour(0))
    axes.plot(100 * kinds["drop"], y, "o", color=colour(0), markersize=5)
    axes.axvline(0, color=GREY, linewidth=1)
    axes.set_yticks(y, [short(kind) for kind in kinds["kind"]])
    axes.set(xlabel="drop in accuracy, percentage points", ylim=(len(kinds) - 0.5, -0.5))
    return figure


@styled
def recall_figure(recall: Recall) -> Figure:
    inside = recall.table["layer"].notna()
    baseline = recall.table.loc[recall.table["auroc"][~inside].idxmax()]
    layers = pd.DataFrame({"layer": recall.table["layer"][inside].unique()})
    figure, panels = new_figure(2, 3, size=(3.1, 2.3), ylim=(0, 1.02))
    for axes, name in zip(panels, SIGNALS, strict=True):
        curve = layers.merge(recall.table[recall.table["signal"] == name], how="left")
        layer_curves(axes, curve, {"auroc": name}, "AUROC", bands={"auroc": ("low", "high")})
        axes.axhline(0.5, color=GREY, linewidth=1)
        line = axes.axhline(baseline["auroc"], color=colour(3), linestyle="--", linewidth=1)
        axes.set_title(name.replace("_", " "))
        layer_ticks(axes.xaxis, layers["layer"].tolist(), most=6)
    figure.legend([line], [f"best baseline: {baseline['signal']}"], loc="outside lower center")
    return figure

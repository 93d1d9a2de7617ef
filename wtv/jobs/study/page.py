"""The sections of `wtv study`, for a reader who has not met its terms."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

import numpy as np
import pandas as pd

from wtv.analysis.audit.verdict import NEXT
from wtv.analysis.brittleness import ALL
from wtv.analysis.places import MEANINGS, PLACES, RECALLED, UNTESTED
from wtv.analysis.recall import Recall
from wtv.analysis.wording import counted
from wtv.answers.answer import Record
from wtv.errors import listing
from wtv.figures.colours import BLACK
from wtv.figures.colours import MEANINGS as PLACE_COLOURS
from wtv.figures.style import Figure, new_figure, styled
from wtv.jobs.audit.page import verdict_section
from wtv.jobs.forcing.curves import Trace
from wtv.jobs.lens import Lens
from wtv.jobs.study import folder as files
from wtv.jobs.study.evidence import Evidence
from wtv.jobs.study.problems import dossiers, outcome
from wtv.jobs.study.summary import summary
from wtv.options import Device
from wtv.problems.table import KIND, ORIGINAL
from wtv.problems.variants import same_answer
from wtv.report.build import write_report
from wtv.report.page import write_page
from wtv.report.section import Section, titled

# The columns of the places that the page publishes beside each problem.
SHOWN_COLUMNS = (
    *("place", "exposure", "q_value", "text_exposure", "answer_exposure"),
    *("brittleness", "answer_logp", "settled_depth"),
)

PANELS = {"text_exposure": "has it seen the text?", "answer_exposure": "does it know the answer?"}
MOST_VECTOR_DOTS = 2000


def write_study_page(evidence: Evidence, device: Device) -> None:
    """With the problems' states, the report of that dump follows the study's own sections."""
    page, dump = evidence.folder / files.REPORT, evidence.folder / files.PROBLEM_STATES
    sections, first_screen = _sections(evidence), summary(evidence)
    title = f"{PurePath(evidence.answers[0].model or '').name} on {evidence.settings['data']}"
    if not dump.exists():
        write_page(page, title, sections, summary=first_screen, overwrite=True)
        return
    shown = evidence.places.filter(SHOWN_COLUMNS)
    write_report(
        dump,
        page,
        labels=shown.assign(problem=evidence.places["problem"]),
        colour="place",
        show=list(shown),
        title=title,
        before=[*sections, _recall(evidence.recall(device))],
        summary=first_screen,
        seed=evidence.settings["seed"],
        device=device,
        overwrite=True,
    )


def _sections(evidence: Evidence) -> list[Section]:
    sections = [_verdict(evidence), _problems(evidence), _changes(evidence)]
    if audit := evidence.audit:
        findings = [each for each in audit.findings if each != audit.screen.get(NEXT)]
        findings.append(f"{files.AUDIT}/report.html shows the evidence for each problem.")
        seen = replace(verdict_section(audit), title="Seen in training?", findings=findings)
        sections.append(seen)
    if evidence.places.columns.isin(list(PANELS)).any():
        sections.append(_exposure(evidence.places))
    if evidence.trace is not None:
        sections.append(_trace(Trace.of(evidence.trace, evidence.cue)))
    if evidence.lens:
        sections.append(_lens(evidence.lens))
    return sections


def place_counts(places: pd.DataFrame) -> pd.DataFrame:
    """One row a place, with the median of the column `exposure` where there is one."""
    rows = []
    for name in PLACES:
        part = places[places["place"] == name].reindex(columns=["exposure"])
        if len(part) or name != UNTESTED:
            median = part["exposure"].astype(float).dropna().median()
            rows.append({"place": name, "problems": len(part), "median_exposure": median})
    return pd.DataFrame(rows)


def _verdict(evidence: Evidence) -> Section:
    counts = place_counts(evidence.places)[["place", "problems"]]
    moved = (evidence.places["place"] != evidence.brittleness.places["place"]).sum()
    note = f"The table also has {counted(moved, 'problem')} that only a cut showed to be recalled."
    return Section(
        "Recall or method?",
        "The model answered each problem, and variants of it that need the same method. "
        "Each problem has one of these places.",
        counts.assign(meaning=counts["place"].map(MEANINGS)),
        note=note if moved else "",
        findings=evidence.brittleness.findings,
    )


def _problems(evidence: Evidence) -> Section:
    places = evidence.places
    # Recall first, then what may be recall, then the methods, and the unsolved last.
    order = {name: at for at, name in enumerate([*PLACES[2:], *PLACES[1::-1]])}
    ranked = places.assign(order=places["place"].map(order))
    if "exposure" in ranked:
        ranked = ranked.sort_values("exposure", ascending=False)
    ranked = ranked.sort_values("order", kind="stable")

    table = ranked.filter(["id", "place", "exposure", "q_value", "cut_recalled"])
    versions = [evidence.versions[str(key)] for key in table["id"]]
    table["original"] = [_outcomes(evidence, rows[:1]) for rows in versions]
    for name, keeps_answer in (("surface edits", True), ("changed answers", False)):
        groups = [[row for row in rows[1:] if _keeps(row) == keeps_answer] for rows in versions]
        table[name] = [_outcomes(evidence, rows) for rows in groups]
    table["problem"] = ranked["problem"]
    return Section(
        "Each problem",
        "A row gives the model's answers to the original, to the variants that keep its answer "
        "(surface edits) and to those with a changed answer. Within a place, the problems that "
        "the model finds most familiar come first: they have the highest exposure.",
        table.dropna(axis=1, how="all"),
        findings=["Choose a problem to see its variants, the model's answers and its curves."],
        dossiers=dossiers(evidence),
    )


def _keeps(variant: Record) -> bool:
    return same_answer(variant["answer"], variant["original_answer"])


def _outcomes(evidence: Evidence, rows: Sequence[Record]) -> str | None:
    """As in "right", "repeats 300" or "2 right, 1 cut off"."""
    replies = (outcome(own, evidence) for row in rows for own in evidence.answers_by_id[row["id"]])
    counts = Counter(f"{word} {final}" if word == "repeats" else word for word, final in replies)
    if counts.total() == 1:
        return next(iter(counts))
    return ", ".join(f"{count:,} {words}" for words, count in counts.most_common()) or None


def _changes(evidence: Evidence) -> Section:
    found, kinds = evidence.brittleness, evidence.variants.drop_duplicates([KIND, "original_id"])
    table = found.summary().rename(columns={"variant_accuracy": "on variants"})
    reached = Counter(kinds[KIND])
    lacking = {kind: reached[ORIGINAL] - count for kind, count in reached.items()}
    skipped = ", ".join(f"{kind} {count:,}" for kind, count in lacking.items() if count)
    note = f"Problems skipped because a change was not possible or not safe: {skipped}."
    return Section(
        "What each change costs",
        "The drop is the accuracy on the originals less that on their variants, with a 95% "
        "interval. Where it holds 0, chance could explain the drop. “Solved then lost” is the "
        "share of all problems that are solved as they stand, and not after the change.",
        titled(table.rename(columns=lambda name: name.replace("_", " ")), "Each kind of change"),
        found.figure() if len(table) else None,
        note if skipped else "",
        findings=[_costliest(found.table)],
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
        "Exposure by place",
        "Text exposure is high where a problem's words and numbers do not surprise the model. "
        "Answer exposure is high where it expects the answer without any reasoning. A dot is a "
        "problem, and a line the median. Training on replies alone leaves a question no likelier, "
        "and recited steps leave an answer no likelier without them. So a recalled problem need "
        "not lie to the right.",
        figure=exposure_figure(places, PLACES),
        findings=[where_recalled_lie(places, column) for column in PANELS if column in places],
    )


def where_recalled_lie(places: pd.DataFrame, column: str) -> str:
    from scipy.stats import mannwhitneyu  # it is slow to import

    values, name = places[column].astype(float).dropna(), column.replace("_", " ")
    is_recalled = places["place"][values.index] == RECALLED
    if is_recalled.all() or not is_recalled.any():
        return f"There are no recalled problems and others to compare in {name}."
    test = mannwhitneyu(values[is_recalled], values[~is_recalled])
    higher = test.statistic / is_recalled.sum() / (~is_recalled).sum()
    side = "further right than" if higher > 0.5 else "further left than"
    return (
        f"In {name}, the recalled problems lie {side if test.pvalue < 0.05 else 'among'} the "
        f"others: a recalled one is the higher in {higher:.0%} of pairs (p = {test.pvalue:.2g})."
    )


def _trace(found: Trace) -> Section:
    return Section(
        "When does it have the answer?",
        "Each response's reasoning is cut at rising shares, and a cue makes the model state an "
        "answer there. An answer that ranks first is the one that it would write. A twin is a "
        "variant with another answer. A model that has a problem's answer at 0%, and not its "
        "twins', did not need its reasoning. One that recites its steps needs them as much as one "
        "that works them out.",
        titled(found.summary(), "Each cut"),
        found.figure(),
        findings=found.findings,
    )


def _lens(found: Lens) -> Section:
    return Section(
        "Where does the answer appear?",
        "The model is forced to answer at once, and each layer is read through the model's own "
        "final norm and head. An answer settles at the layer from which it stays the likeliest.",
        titled(found.summary(), "Each layer"),
        found.figure(),
        findings=found.findings,
    )


def _recall(found: Recall | str) -> Section:
    title = "Can it be seen inside?"
    reading = (
        "Whether the hidden states tell two classes of solved problems apart: recall from method "
        "or, if those are too few, brittle problems from the others."
    )
    if isinstance(found, str):
        why = f"There are too few solved problems to tell. {found}"
        return Section(title, reading, findings=[why])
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
def exposure_figure(places: pd.DataFrame, order: Sequence[str]) -> Figure:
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

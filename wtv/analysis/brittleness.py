"""Graded originals and variants to the accuracy that a change costs, and each problem's place."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from wtv.answers.read import is_cut_off, read_answers
from wtv.errors import WtvError, listing
from wtv.grading.statistics import Z
from wtv.io.formats import Source
from wtv.labels.joining import text_key
from wtv.problems.read import read_problems
from wtv.problems.variants import ORIGINAL, kinds_of, same_answer

log = logging.getLogger(__name__)

UNSOLVED, UNTESTED, BRITTLE = "unsolved", "solved, but not tested", "brittle"
SURFACE, CHANGED = "survives surface edits", "survives a changed answer"
PLACES = (UNSOLVED, UNTESTED, BRITTLE, SURFACE, CHANGED)
ALL = "all with the same method"
# These kinds of GSM-Plus ask another question, so failing them says nothing about recall.
OTHER_METHOD = ("adding operation", "reversing operation", "critical thinking")
NO_ATTEMPT = ("failed request", "no reference")
FEWEST_SOLVED = 20


@dataclass(frozen=True)
class Brittleness:
    kinds: pd.DataFrame  # one row a kind of change, and first all of them together
    places: pd.DataFrame  # one row an original
    undecided: int  # answers that were counted as not right for want of a verdict
    cut_off: int  # answers that ran into the token limit before they were right

    @property
    def solved(self) -> int:
        """Originals that are solved and tested on variants: all that the places rest on."""
        return int(self.places["place"].isin([BRITTLE, SURFACE, CHANGED]).sum())

    @property
    def caveats(self) -> list[str]:
        notes = []
        if self.solved < FEWEST_SOLVED:
            notes.append(
                f"{self.solved} of the {len(self.places):,} problems are solved and tested on "
                f"variants. Under {FEWEST_SOLVED} are too few to conclude anything about recall or "
                "method: take more or easier problems, or a stronger model."
            )
        if self.undecided:
            notes.append(
                f"{self.undecided:,} answers have no verdict, for instance because they name no "
                "final answer. They count as not right, but make no problem brittle. Grading "
                "with --judge decides them."
            )
        if self.cut_off:
            notes.append(
                f"{self.cut_off:,} answers were cut off at the token limit. A higher "
                "--max-new-tokens may turn some of them right."
            )
        return notes


def brittleness(
    graded: Sequence[Source], column: Sequence[str] | Mapping[str, str] = ()
) -> Brittleness:
    """Pair variants with originals by the original's text, across any number of graded files."""
    rows = pd.concat([_graded_rows(source, column) for source in graded], ignore_index=True)
    if len(models := rows["model"].dropna().unique()) > 1:
        raise WtvError(f"The answers are of several models: {listing(models)}. Give one model's.")
    originals, variants = rows[rows["kind"] == ORIGINAL], rows[rows["kind"] != ORIGINAL]
    paired = variants["of"].isin(originals["of"])
    if originals.empty:
        raise WtvError(
            "There are no answers to the originals. Add their graded file, or solve the output "
            "of `wtv perturb`, which holds both."
        )
    if not paired.all():
        log.warning(f"{(~paired).sum():,} answers are to variants of no graded original: left out.")
    base = originals.groupby("of", sort=False).agg(
        id=("id", "first"),
        problem=("problem", "first"),
        answer=("answer", "first"),
        accuracy=("right", "mean"),
        samples=("right", "size"),
    )
    variants = variants[paired]
    kept = variants[~variants["kind"].str.lower().isin(OTHER_METHOD)]
    parts = [(ALL, kept), *variants.groupby("kind", sort=False)]
    kinds = pd.DataFrame([{"kind": kind, **_loss(base, part)} for kind, part in parts if len(part)])
    counts = pd.concat([originals, variants])[["undecided", "cut_off"]].sum()
    return Brittleness(kinds, _places(base, kept), *counts.tolist())


def _graded_rows(source: Source, column: Any) -> pd.DataFrame:
    answers = read_answers(source, column)
    if (found := answers.verdicts()) is None:
        raise WtvError(f"{answers.source} is not graded. Run `wtv grade` on it first.")
    problems, verdicts = read_problems(answers.rows, column=column), found[1]
    kinds = kinds_of(problems)
    sources = problems.table[problems.roles.get("original", problems.roles["problem"])]
    numbers = [row.get("problem_index", n) for n, row in enumerate(answers.rows)]
    rows = pd.DataFrame(
        {
            "id": pd.Series(problems.ids if "id" in problems.roles else numbers, dtype=object),
            "problem": problems.texts,
            "of": [
                text_key(text if kind == ORIGINAL else source)
                for kind, text, source in zip(kinds, problems.texts, sources, strict=True)
            ],
            "kind": kinds,
            "answer": answers.references,
            "right": [verdict is True for verdict in verdicts],
            "undecided": [verdict is None for verdict in verdicts],
            "cut_off": [
                is_cut_off(r) and not v for r, v in zip(answers.rows, verdicts, strict=True)
            ],
            "model": [row.get("model") for row in answers.rows],
        }
    )
    attempted = np.array([row.get("grade_reason") not in NO_ATTEMPT for row in answers.rows])
    if not attempted.all():
        log.warning(f"{(~attempted).sum():,} rows lack an answer or a reference: left out.")
    return rows[attempted]


def _loss(base: pd.DataFrame, variants: pd.DataFrame) -> dict[str, Any]:
    """Each original counts once, however many variants and samples it has."""
    after = variants.groupby("of")["right"].mean()
    before, samples = base.loc[after.index, "accuracy"], base.loc[after.index, "samples"]
    lost = before * (1 - after)
    record = {
        "problems": len(after),
        "accuracy": before.mean(),
        "variant_accuracy": after.mean(),
        **_with_interval("drop", before - after),
        "limem": lost.mean(),
    }
    if (samples > 1).all():
        # The chance that of two different samples of the original, the first is right and the
        # second wrong: what LiMem would be if the change changed nothing.
        flips = before * (1 - before) * samples / (samples - 1)
        record |= {"limem_null": flips.mean(), **_with_interval("limem_excess", lost - flips)}
    return record


def _with_interval(name: str, differences: pd.Series) -> dict[str, float]:
    """The mean of paired differences in [-1, 1], with Agresti and Min's 95% interval.

    It adds two problems' worth of differences, so that it has a width where all are equal.
    """
    count = len(differences) + 2
    centre = differences.sum() / count
    half = Z * np.sqrt((((differences**2).sum() + 1) / count - centre**2) / count)
    return {
        name: differences.mean(),
        f"{name}_low": max(-1.0, centre - half),
        f"{name}_high": min(1.0, centre + half),
    }


def _places(base: pd.DataFrame, variants: pd.DataFrame) -> pd.DataFrame:
    pairs = zip(variants["answer"], base.loc[variants["of"], "answer"], strict=True)
    keeps = np.array([same_answer(*pair) for pair in pairs], bool)
    table = base[["id", "accuracy", "samples"]].copy()
    at_most = []
    for name, part in (("surface", variants[keeps]), ("changed", variants[~keeps])):
        could_be_right = (part["right"] | part["undecided"]).groupby(part["of"]).mean()
        at_most.append(could_be_right.astype(float).reindex(base.index))
        table[f"{name}_accuracy"] = part.groupby("of")["right"].mean().astype(float)
        counts = part.groupby("of")["problem"].nunique()
        table[f"{name}_variants"] = counts.reindex(base.index, fill_value=0)
    found = map(place, table["accuracy"], table["surface_accuracy"], table["changed_accuracy"])
    best = map(place, table["accuracy"], *at_most)
    # "Brittle" points at recall, so it must not rest on answers that the grader could not read.
    sure = [UNTESTED if a == BRITTLE != b else a for a, b in zip(found, best, strict=True)]
    table.insert(1, "place", sure)
    tested = ~table["place"].isin([UNSOLVED, UNTESTED])
    table["brittle"] = (table["place"] == BRITTLE).astype(object).where(tested, None)
    table["brittleness"] = (1 - variants.groupby("of")["right"].mean().reindex(base.index)).where(
        tested
    )
    missed = variants[~variants["right"]].groupby("of")["kind"].unique().map(list).to_dict()
    table["fails_on"] = [missed.get(of, []) if ok else [] for of, ok in tested.items()]
    return table.join(base["problem"]).reset_index(drop=True)


def place(accuracy: float, surface: float, changed: float) -> str:
    """From the accuracy on the original and on the two groups of variants, NaN if it has none."""
    if accuracy < 0.5:
        return UNSOLVED
    if surface <= 0.5:
        return BRITTLE
    if changed > 0.5:
        return CHANGED
    if surface > 0.5:
        return SURFACE
    return UNTESTED if np.isnan(changed) else BRITTLE

"""Each original's place: what the answers to its variants say about how it was solved."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from wtv.analysis.tally import RIGHT_OR_OPEN, Scores, Tally, is_among, outcome_codes, ratio
from wtv.answers.answer import Answer, Outcome
from wtv.errors import WtvError
from wtv.grading.rules import Attempt, Rules
from wtv.labels.families import families
from wtv.labels.joining import match_texts
from wtv.problems.keys import text_key
from wtv.problems.options import LETTERS
from wtv.problems.read import read_problems
from wtv.problems.table import Problems
from wtv.problems.variants import ORIGINAL, kinds_of, same_answer

UNSOLVED = "unsolved"
UNTESTED = "solved, but not tested"
RECALLED = "recalled"
BRITTLE = "brittle"
FAILS_CHANGED = "fails a changed answer"
SURFACE = "survives surface edits"
CHANGED = "survives a changed answer"
MEANINGS = {
    UNSOLVED: "The model's answer is wrong or has no verdict, so there is nothing to explain.",
    UNTESTED: "Right, but it has no safe variant, or too many of their answers lack a verdict.",
    RECALLED: "Right, and the model gives this answer where it no longer follows: to most variants "
    "whose answer is another or, in a study, to a cut problem. This is the evidence of recall.",
    BRITTLE: "Right, but wrong on at least half of its surface edits. Recall does that, and so "
    "does a lucky guess.",
    FAILS_CHANGED: "Right, but wrong on at least half of the variants with another answer, and "
    "not seen to repeat the original's. That shows neither recall nor a method.",
    SURFACE: "Right, and also right on most of its surface edits, but no changed answer has a "
    "verdict. A recalled answer would still fit, so this shows no method.",
    CHANGED: "Right, and also right on most variants whose other numbers give another answer. "
    "Only this is evidence of a method.",
}
PLACES = tuple(MEANINGS)
FAILING = (RECALLED, BRITTLE, FAILS_CHANGED)
TESTED = (*FAILING, SURFACE, CHANGED)
MECHANISMS = {RECALLED: "recall", CHANGED: "method"}


@dataclass(frozen=True)
class Pairs:
    """One model's answers to originals and to their variants, without failed or missing ones."""

    originals: pd.DataFrame  # one row an original: id, problem
    original_tally: Tally
    variants: pd.DataFrame  # one row an answer to a variant: see `pair_up`
    families: np.ndarray  # (originals,)
    unpaired: int  # answers to variants of no graded original
    copies: int  # answers to variants that are one of the originals, and so test nothing

    def scores(self, variants: pd.DataFrame) -> Scores:
        """Each original's share of right answers among these rows of `variants`."""
        original, codes = variants["original"].to_numpy(int), variants["code"].to_numpy(int)
        return Tally.of(original, codes, len(self.originals)).scores()


def describe(answers: Sequence[Answer], given: Mapping[str, str]) -> pd.DataFrame:
    """Each answer of one file with its id, its kind of change and its original's text."""
    roles = {role: name for role, name in given.items() if role == "id" or "original" in role}
    problems = read_problems([answer.record for answer in answers], column=roles)
    described = {
        "answer": answers,
        "id": problems.ids,
        "problem": problems.texts,
        "kind": kinds_of(problems),
        "original_text": problems.cells("original"),
        "template": [answer.record.get("template") for answer in answers],
    }
    return pd.DataFrame({name: pd.Series(cells, dtype=object) for name, cells in described.items()})


def pair_up(rows: pd.DataFrame, rules: Rules) -> Pairs:
    """Variants find their originals by text. `rows` are those of `describe`.

    A row of `variants` has the number of its `original`, its outcome's `code`, whether it
    `keeps_value` (it is a surface edit), whether it `changes_answer`, and whether it `repeats` the
    original's answer: 1, 0 or NaN. Shuffled options keep the value and change the answer's letter.
    """
    asked = rows[rows["kind"] == ORIGINAL]
    if asked.empty:
        raise WtvError(
            "There are no answers to the originals. Add their graded file, or solve the output "
            "of `wtv perturb`, which holds both."
        )
    number, texts = pd.factorize(asked["problem"].map(str.strip))
    originals = asked.groupby(number).head(1).reset_index(drop=True)
    variants = rows[rows["kind"] != ORIGINAL]
    matches = match_texts(variants["original_text"], texts)
    variants = variants.assign(original=[found[0] if found else -1 for found in matches])
    is_paired, is_copy = variants["original"].to_numpy() >= 0, _copies(variants, list(texts))
    variants = variants[is_paired & ~is_copy]
    theirs, ours = list(variants["answer"]), [originals["answer"][n] for n in variants["original"]]
    changes = _changes_answer(ours, theirs, rules)
    keeps_option = np.array(list(map(_keeps_option, ours, theirs)), bool)
    variants = variants.assign(
        code=outcome_codes(theirs),
        keeps_value=keeps_option | ~changes,
        changes_answer=changes,
        repeats=_repeats(ours, theirs, changes, rules),
    )
    tally = Tally.of(number, outcome_codes(asked["answer"]), len(texts))
    both = pd.concat([originals, variants])[["problem", "original_text", "template"]]
    related = families(Problems(both, {"problem": "problem", "original": "original_text"}))
    return Pairs(
        originals=originals[["id", "problem"]],
        original_tally=tally,
        variants=variants,
        families=related[: len(originals)],
        unpaired=int((~is_paired).sum()),
        copies=int((is_paired & is_copy).sum()),
    )


def _copies(variants: pd.DataFrame, originals: list[str]) -> np.ndarray:
    """(variants,) bool: those that are their original or another, which a model may recall too.

    Other spacing is a change to a variant's own original, but does not make another one new.
    """
    numbers = defaultdict(set)
    for number, text in enumerate(originals):
        numbers[text_key(text)].add(number)
    rows = zip(variants["problem"], variants["original"], strict=True)
    return np.array(
        [
            text.strip() == originals[own] or bool(numbers[text_key(text)] - {own})
            for text, own in rows
        ],
        bool,
    )


def _against(original: Answer, variant: Answer, text: str | None) -> Attempt:
    """A text as an answer to the variant, to be compared with the original's reference."""
    wanted = original.attempt
    return replace(
        variant.attempt,
        reference=wanted.reference,
        listed=wanted.listed,
        generation=text and rf"\boxed{{{text}}}",
        prompt=None,
        cut_off=False,
    )


def _changes_answer(originals: list[Answer], variants: list[Answer], rules: Rules) -> np.ndarray:
    pairs = zip(originals, variants, strict=True)
    changes = np.array([not same_answer(a.reference, b.reference) for a, b in pairs], bool)
    rows = np.flatnonzero(changes)
    attempts = [_against(originals[r], variants[r], variants[r].reference) for r in rows]
    verdicts = rules.grade(attempts)
    changes[rows] = [verdict.correct is not True for verdict in verdicts]
    return changes


def _keeps_option(original: Answer, variant: Answer) -> bool:
    texts = [
        dict(zip(LETTERS, answer.options, strict=False)).get(answer.reference or "")
        for answer in (original, variant)
    ]
    return texts[0] is not None and texts[0] == texts[1]


def _repeats(
    originals: list[Answer], variants: list[Answer], changes: np.ndarray, rules: Rules
) -> np.ndarray:
    """A right answer to a changed problem is not the original's. Without an answer, who knows?"""
    is_right = np.array([answer.outcome is Outcome.RIGHT for answer in variants], bool)
    repeats = np.where(is_right, 0.0, np.nan)
    rows = np.flatnonzero(changes & ~is_right)
    attempts = [_against(originals[r], variants[r], variants[r].final_text) for r in rows]
    repeats[rows] = np.array([verdict.correct for verdict in rules.grade(attempts)], float)
    return repeats


def place_table(pairs: Pairs, variants: pd.DataFrame) -> pd.DataFrame:
    """One row an original. `variants` are those rows of `pairs.variants` that count."""
    count = len(pairs.originals)
    own = pairs.original_tally.scores()
    groups = {
        "surface": variants[variants["keeps_value"]],
        "changed": variants[~variants["keeps_value"]],
    }
    surface, changed = (pairs.scores(group) for group in groups.values())
    repeats, recalled = _recall(variants[variants["changes_answer"]], own.at_least >= 0.5, count)
    places = [
        _place(own.at_least[n], recalled[n], _passes(surface, n), _passes(changed, n))
        for n in range(count)
    ]
    is_tested = np.isin(places, TESTED)
    table: dict[str, Any] = {
        "id": pairs.originals["id"],
        "place": places,
        "family": pairs.families,
        "accuracy": own.value,
        "samples": pairs.original_tally.counts.sum(axis=1),
    }
    for (name, group), scores in zip(groups.items(), (surface, changed), strict=True):
        table[f"{name}_accuracy"] = scores.value
        distinct = group.drop_duplicates(["original", "problem"])
        table[f"{name}_variants"] = np.bincount(distinct["original"], minlength=count)
    table["repeats_original"] = repeats
    table["recalled"] = pd.Series(recalled, dtype=object)
    table["mechanism"] = pd.Series([MECHANISMS.get(place) for place in places], dtype=object)
    is_brittle = [place in FAILING if place in TESTED else None for place in places]
    table["brittle"] = pd.Series(is_brittle, dtype=object)
    table["brittleness"] = np.where(is_tested, 1 - pairs.scores(variants).value, np.nan)
    table["fails_on"] = _failed_kinds(variants, is_tested)
    table["problem"] = pairs.originals["problem"]
    return pd.DataFrame(table)


def _recall(
    changed: pd.DataFrame, is_solved: np.ndarray, count: int
) -> tuple[np.ndarray, list[bool | None]]:
    """The share of answers that repeat the original's, and whether most do, if that is sure."""
    original, repeats = changed["original"].to_numpy(int), changed["repeats"].to_numpy(float)
    answers = np.bincount(original, minlength=count)
    repeating = np.bincount(original, repeats == 1, minlength=count)
    unknown = np.bincount(original, np.isnan(repeats), minlength=count)
    least, most = ratio(repeating, answers), ratio(repeating + unknown, answers)
    recalled = [_is_over_half(least[n], most[n]) if is_solved[n] else None for n in range(count)]
    return ratio(repeating, answers - unknown), recalled


def _is_over_half(at_least: float, at_most: float) -> bool | None:
    """None where open answers could tip it, or where there are none at all."""
    if at_least > 0.5:
        return True
    return False if at_most <= 0.5 else None


def _passes(scores: Scores, problem: int) -> str:
    if np.isnan(scores.at_least[problem]):
        return "not asked"
    is_passed = _is_over_half(scores.at_least[problem], scores.at_most[problem])
    return {True: "passed", False: "failed", None: "open"}[is_passed]


def _place(accuracy: float, recalled: bool | None, surface: str, changed: str) -> str:
    if accuracy < 0.5:
        return UNSOLVED
    if recalled:
        return RECALLED
    if surface == "failed":
        return BRITTLE
    if changed == "failed":
        return FAILS_CHANGED
    if surface == "open":
        return UNTESTED
    if changed == "passed":
        return CHANGED
    return SURFACE if surface == "passed" else UNTESTED


def _failed_kinds(variants: pd.DataFrame, is_tested: np.ndarray) -> list[list[str]]:
    wrong = variants[~is_among(variants["code"].to_numpy(int), RIGHT_OR_OPEN)]
    kinds = wrong.groupby("original")["kind"].unique().to_dict()
    return [list(kinds.get(n, [])) if tested else [] for n, tested in enumerate(is_tested)]

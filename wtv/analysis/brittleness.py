"""Graded originals and variants to the accuracy that a change costs, and each problem's place."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from math import isnan

import numpy as np
import pandas as pd

from wtv.analysis import places as p
from wtv.analysis.result import Outputs, Result
from wtv.analysis.runs import Graded, Run, read_runs, selected_answers, with_distinct_names
from wtv.analysis.tally import ATTEMPTED, MUCH_OPEN, OPEN, Estimate, Scores, mean, open_causes
from wtv.analysis.wording import change_span, counted
from wtv.answers.answer import Outcome, Record
from wtv.answers.read import given_roles
from wtv.errors import WtvError, listing
from wtv.figures.colours import GREY
from wtv.figures.intervals import draw_intervals, interval_legend, rows_height
from wtv.figures.style import PAPER_WIDTH, Figure, new_figure, styled
from wtv.grading.rules import Rules
from wtv.intervals import paired, share
from wtv.io.files import PathLike
from wtv.keywords import public
from wtv.labels.joining import match_texts
from wtv.problems.selection import Where
from wtv.problems.variants import ORIGINAL, OTHER_METHOD

ALL = "all with the same method"
FEWEST_SOLVED = 20
# LiMem (Xie et al. 2024) is the share of the problems that are right, and wrong once changed.
PLAIN_NAMES = {
    "limem": "solved_then_lost",
    "limem_null": "lost_by_chance",
    "limem_excess": "lost_beyond_chance",
    "limem_excess_low": "beyond_low",
    "limem_excess_high": "beyond_high",
}


@dataclass(frozen=True, repr=False, eq=False)
class Brittleness(Result):
    """`table` has one row a model and kind of change, and first all kinds together."""

    places: pd.DataFrame  # one row a model and original
    # The id and the final answer of each variant that was given its original's answer.
    repeated: frozenset[tuple[str, str | None]] = frozenset()

    @property
    def differences(self) -> pd.DataFrame:
        """Each later model's paired differences from the first, kind by kind."""
        if "against" not in self.table:
            return pd.DataFrame()
        compared = self.table[self.table["against"].notna()]
        return compared.filter(regex="^(model|against|kind|paired_problems|.*_difference.*)$")

    def summary(self) -> pd.DataFrame:
        """Without the model where there is one, and without the range where nothing is open."""
        if self.table.empty:
            return self.table
        unused = ["against", "families", "paired_problems", *self.table.filter(like="recalled_")]
        if self.table["model"].nunique() == 1:
            unused.append("model")
        if (self.table["drop_at_least"] == self.table["drop_at_most"]).all():
            unused += ["drop_at_least", "drop_at_most"]
        return self.table.drop(columns=unused, errors="ignore").rename(columns=PLAIN_NAMES)

    def figure(self) -> Figure:
        return drop_figure(self.table)


@dataclass(frozen=True)
class _Model:
    run: Run
    pairs: p.Pairs
    kinds: dict[str, pd.DataFrame]  # the rows of `pairs.variants` for each kind, and for ALL
    places: pd.DataFrame

    def drops(self, kind: str) -> Scores:
        return self.pairs.original_tally.scores() - self.pairs.scores(self.kinds[kind])


@public
def brittleness(
    graded: Graded,
    *,
    column: Sequence[str] | Mapping[str, str] = (),
    where: Where = (),
    out: PathLike | None = None,
    plot: PathLike | None = None,
    overwrite: bool = False,
) -> Brittleness:
    """Measure the accuracy that each kind of variant costs.

    The answers are to originals and to their variants. Models after the first are compared with it.

    Args:
        out (PLACES.jsonl): Also write each problem's place.
    """
    outputs = Outputs(plot, out, overwrite)
    found = measure_brittleness(graded, column, where)
    if found.table.empty:
        if copies := [each for each in found.findings if "equal a problem of the set" in each]:
            raise WtvError(f"No variant is new. {copies[0]}")
        raise WtvError(
            "No row is a variant of a graded original. Solve the output of `wtv perturb`, or name "
            "the column with each original's text: --column original=NAME."
        )
    outputs.save(found.places, found.figure)
    return found


def measure_brittleness(
    graded: Graded, column: Sequence[str] | Mapping[str, str] = (), where: Where = ()
) -> Brittleness:
    """Like `brittleness`, but problems without any variant give an empty table and no error."""
    parts = _by_model(read_runs(graded, column, where), given_roles(column))
    parts = _selected(parts, where) if where else parts
    with Rules() as rules:
        models = [_measured(run, rows, rules) for run, rows in parts]
    records = [_record(model, kind, models[0]) for model in models for kind in model.kinds]
    places = [model.places for model in models]
    if len(models) > 1 or models[0].run.model:
        places = [model.places.assign(model=model.run.name) for model in models]
    findings = _findings(models, records)
    repeating = pd.concat(model.pairs.variants.query("repeats == 1") for model in models)
    finals = (answer.final_text for answer in repeating["answer"])
    repeated = frozenset(zip(map(str, repeating["id"]), finals, strict=True))
    table = pd.concat(places, ignore_index=True)
    return Brittleness(pd.DataFrame(records), findings, table, repeated)


def _by_model(runs: list[Run], given: Mapping[str, str]) -> list[tuple[Run, pd.DataFrame]]:
    """One model's originals and variants may lie in several files, and are put together."""
    attempts = [[answer for answer in run.answers if answer.outcome.is_attempt] for run in runs]
    if idle := [run.source for run, own in zip(runs, attempts, strict=True) if not own]:
        raise WtvError(f"{listing(idle)} holds no answer that can be graded.")
    rows = [p.describe(own, given) for own in attempts]
    groups: dict[object, list[int]] = {}
    for at, owner in enumerate(_owners(runs, rows)):
        groups.setdefault(owner, []).append(at)
    merged = [_merged([runs[at] for at in own]) for own in groups.values()]
    tables = [pd.concat([rows[at] for at in own], ignore_index=True) for own in groups.values()]
    return list(zip(with_distinct_names(merged), tables, strict=True))


def _selected(
    parts: list[tuple[Run, pd.DataFrame]], where: Where
) -> list[tuple[Run, pd.DataFrame]]:
    """The rows that --where takes. Where those are all variants, the originals stay as well."""
    runs = [run for run, _ in parts]
    masks = selected_answers(runs, [[each.record for each in run.answers] for run in runs], where)
    selected = []
    for (run, rows), is_kept in zip(parts, masks, strict=True):
        attempts = np.flatnonzero([answer.outcome.is_attempt for answer in run.answers])
        originals = attempts[rows["kind"] == ORIGINAL]
        if is_kept.any():
            is_kept[originals] |= not is_kept[originals].any()
            answers = list(compress(run.answers, is_kept))
            selected.append((replace(run, answers=answers), rows[is_kept[attempts]]))
    return selected


def _owners(runs: list[Run], rows: list[pd.DataFrame]) -> list[object]:
    """For each run, something that the runs of one model share."""
    is_whole = [(own["kind"] == ORIGINAL).any() and (own["kind"] != ORIGINAL).any() for own in rows]
    models = {(run.model, run.checkpoint) for run in runs if run.model}
    # Files that name no model and hold the same problems in full are of different models.
    shared = set.intersection(*(set(own["problem"]) for own in rows))
    are_rivals = all(is_whole) and bool(shared)
    owners: list[object] = []
    for at, run in enumerate(runs):
        if (run.is_named and is_whole[at]) or (not run.model and are_rivals):
            owners.append(at)
        elif run.model:
            owners.append((run.model, run.checkpoint))
        elif len(models) <= 1:
            owners.append(next(iter(models), None))
        else:
            raise WtvError(
                f"The answers are of several models, and {run.source} does not say whose it "
                "holds. Give it a column `model`."
            )
    return owners


def _merged(runs: list[Run]) -> Run:
    first = next((run for run in runs if run.model), runs[0])
    return replace(first, answers=[answer for run in runs for answer in run.answers])


def _measured(run: Run, rows: pd.DataFrame, rules: Rules) -> _Model:
    try:
        pairs = p.pair_up(rows, rules)
    except WtvError as error:
        raise WtvError(f"{run.name}: {error}") from error
    variants = pairs.variants
    same_method = variants[~variants["kind"].map(str.lower).isin(OTHER_METHOD)]
    kinds = {ALL: same_method} if len(same_method) else {}
    kinds |= {str(kind): own for kind, own in variants.groupby("kind", sort=False)}
    return _Model(run, pairs, kinds, p.place_table(pairs, same_method))


def _record(model: _Model, kind: str, first: _Model) -> Record:
    """Each original counts once, however many variants and samples it has."""
    before = model.pairs.original_tally.scores().value
    after = model.pairs.scores(model.kinds[kind]).value
    is_paired = np.isfinite(before + after)
    before, after = before[is_paired], after[is_paired]
    drop = model.drops(kind).difference(model.pairs.families)
    lost = before * (1 - after)
    record = {
        "model": model.run.name,
        "kind": kind,
        "problems": model.kinds[kind]["original"].nunique(),
        "families": drop.families,
        "accuracy": mean(before),
        "variant_accuracy": mean(after),
        **_with_interval("drop", drop),
        "drop_at_least": drop.at_least,
        "drop_at_most": drop.at_most,
        "limem": mean(lost),
    }
    samples = model.pairs.original_tally.count(*ATTEMPTED)[is_paired]
    record |= _beyond_chance(before, lost, samples, model.pairs.families[is_paired])
    if model is not first and kind in first.kinds:
        record |= _differences(model, first, kind)
    return record


def _beyond_chance(
    before: np.ndarray, lost: np.ndarray, samples: np.ndarray, families: np.ndarray
) -> Record:
    """LiMem against the chance that of two samples of the original, only the first is right."""
    has_two = samples > 1
    if not len(samples) or has_two.mean() <= 0.5:
        return {}
    before, lost, samples = before[has_two], lost[has_two], samples[has_two]
    flips = before * (1 - before) * samples / (samples - 1)
    excess, low, high, _ = paired(lost - flips, families[has_two])
    return {
        "limem_null": mean(flips),
        "limem_excess": excess,
        "limem_excess_low": low,
        "limem_excess_high": high,
    }


def _with_interval(name: str, estimate: Estimate) -> Record:
    return {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}


def _differences(model: _Model, first: _Model, kind: str) -> Record:
    matches = match_texts(model.places["problem"], first.places["problem"])
    ours = [row for row, found in enumerate(matches) if found]
    theirs = [found[0] for found in matches if found]
    drops = model.drops(kind).take(ours) - first.drops(kind).take(theirs)
    families = model.pairs.families[ours]
    estimate = drops.difference(families, largest=2)
    record = {"against": first.run.name, "paired_problems": estimate.count}
    record |= _with_interval("drop_difference", estimate)
    if kind == ALL:
        own, other = (m.places["recalled"].to_numpy(float) for m in (model, first))
        gaps = own[ours] - other[theirs]
        recalled = Scores(gaps, gaps, gaps).difference(families)
        record |= _with_interval("recalled_difference", recalled)
        record["recalled_problems"] = recalled.count
    return record


def _findings(models: list[_Model], records: list[Record]) -> list[str]:
    overall = {record["model"]: record for record in records if record["kind"] == ALL}
    findings = [line for record in overall.values() for line in _comparisons(record)]
    for model in models:
        own = [*_recall_finding(model.places, model.pairs.families)]
        if model.run.name in overall:
            own.append(_drop_finding(overall[model.run.name]))
        counts = Counter(model.places["place"])
        placed = "; ".join(f"{place}: {counts[place]:,}" for place in p.PLACES if counts[place])
        own += [f"The problems divide as follows. {placed.capitalize()}.", *_limits(model)]
        findings += [f"{model.run.name}: {line}" for line in own] if len(models) > 1 else own
    return findings


def _recall_finding(places: pd.DataFrame, families: np.ndarray) -> Iterator[str]:
    tested, recalled = places["recalled"].count(), (places["place"] == p.RECALLED).sum()
    if tested:
        _, low, high, _ = share(places["recalled"].to_numpy(float), families)
        solved = (places["recalled"].notna() & (places["changed_accuracy"] > 0.5)).sum()
        method = f"It finds the new answer for {solved:,}, which is the sign of a method."
        yield (
            f"Of {counted(tested, 'solved problem')} with a variant whose answer is another, the "
            f"model repeats the original's answer for {recalled:,} ({recalled / tested:.0%}, 95% "
            f"interval {low:.0%} to {high:.0%}){', which is the sign of recall' * bool(recalled)}. "
            + (method if solved else "It finds the new answer for none, so no method is shown.")
        )
    elif (places["place"] == p.UNSOLVED).all():
        yield (
            f"None of the {len(places):,} problems is known to be solved, so the answers show "
            "neither recall nor a method."
        )


def _drop_finding(record: Record) -> str:
    """A drop is a fall, so its ends change places and signs."""
    drop, least, most = record["drop"], record["drop_at_least"], record["drop_at_most"]
    problems = f"the variants of {counted(record['problems'], 'problem')}"
    change = "stays the same"
    if abs(drop) > 1e-12:
        change = f"{'falls' if drop > 0 else 'rises'} by {abs(100 * drop):.1f} points"
    figures = (
        f"{change}, from {record['accuracy']:.1%} to {record['variant_accuracy']:.1%} (95% "
        f"interval: {change_span(-record['drop_high'], -record['drop_low'])})."
    )
    span = f"{change_span(-most, -least)}, because some answers were cut off or have no verdict."
    if most - least >= MUCH_OPEN:
        return (
            f"On {problems}, the change in accuracy could be anything from {span} The share of "
            f"answers known to be right {figures}"
        )
    return f"On {problems}, accuracy {figures}" + f" It could still be {span}" * int(most > least)


def _comparisons(record: Record) -> Iterator[str]:
    subjects = {
        "drop_difference": ("drop in accuracy", "paired_problems"),
        "recalled_difference": ("share of recalled problems", "recalled_problems"),
    }
    for name, (subject, count) in subjects.items():
        if name in record and not isnan(value := record[name]):
            size = f"{abs(100 * value):.1f} points {'larger' if value > 0 else 'smaller'} than"
            span = change_span(record[f"{name}_low"], record[f"{name}_high"])
            yield (
                f"The {subject} of {record['model']} is {size if value else 'the same as'} that of "
                f"{record['against']}, on {counted(record[count], 'problem')} that they share "
                f"(95% interval: {span})."
            )


def _limits(model: _Model) -> Iterator[str]:
    outcomes = Counter(answer.outcome for answer in model.run.answers)
    solved = model.places["place"].isin(p.TESTED).sum()
    if solved < FEWEST_SOLVED:
        yield (
            f"{solved} of the {len(model.places):,} problems are solved and tested on variants. "
            f"Under {FEWEST_SOLVED} are too few to rule out recall, or to show a method: take "
            "more or easier problems, or a stronger model."
        )
    if not model.places["changed_variants"].any():
        yield (
            "No variant here has another value as its answer, so no problem could show a method. "
            "That takes new numbers, or published pairs such as GSM-Symbolic."
        )
    if causes := open_causes(model.run.answers):
        yield (
            f"{causes}. None of these makes a problem brittle or recalled. "
            + " ".join(words[2] for outcome, words in OPEN.items() if outcomes[outcome])
        )
    left_out = {
        "with no reference answer": outcomes[Outcome.NO_REFERENCE],
        "to variants of no graded original": model.pairs.unpaired,
        "to variants that equal a problem of the set, which the model could recall as well": (
            model.pairs.copies
        ),
    }
    yield from (f"Left out: {counted(n, 'answer')} {why}." for why, n in left_out.items() if n)


@styled
def drop_figure(table: pd.DataFrame) -> Figure:
    """Each kind of change with its drop in accuracy, the models side by side."""
    models = list(dict.fromkeys(table["model"]))
    height = 1.1 + rows_height(table["kind"].nunique(), len(models))
    figure, (axes,) = new_figure(size=(PAPER_WIDTH, height))
    names = {"drop": "value", "drop_low": "low", "drop_high": "high"}
    names |= {"drop_at_least": "at_least", "drop_at_most": "at_most"}
    points = 100 * table[list(names)].rename(columns=names)
    rows = points.assign(model=table["model"], group=table["kind"], n=table["problems"])
    draw_intervals(axes, rows, models)
    axes.axvline(0, color=GREY, linewidth=1)
    axes.set_xlabel("drop in accuracy, percentage points")
    interval_legend(figure, models, has_open=(rows["at_most"] > rows["at_least"]).any())
    return figure

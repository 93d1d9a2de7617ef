"""Graded answers to accuracy, overall and by group, with intervals and the range that is open."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import isnan
from typing import Any

import numpy as np
import pandas as pd

from wtv.analysis.accuracy.leak import leak_worth
from wtv.analysis.accuracy.result import Accuracy, AccuracyFrame
from wtv.analysis.benchmarks import (
    benchmark_names,
    group_by_benchmark,
    originals_of,
    with_model_names,
)
from wtv.analysis.result import Outputs
from wtv.analysis.runs import (
    Graded,
    Run,
    families_of,
    problems_of,
    read_runs,
    selected_answers,
    with_distinct_names,
)
from wtv.analysis.samples import sample_scores
from wtv.analysis.tally import (
    MUCH_OPEN,
    OPEN,
    Estimate,
    Scores,
    Tally,
    accuracy_of,
    open_causes,
    outcome_codes,
)
from wtv.analysis.wording import change_span, counted
from wtv.answers import columns
from wtv.answers.answer import Answer, Record
from wtv.answers.grades import count_verdicts
from wtv.answers.read import given_roles
from wtv.errors import WtvError, listing
from wtv.figures.intervals import MOST_GROUPS
from wtv.io.files import PathLike
from wtv.keywords import public
from wtv.labels.groups import GRID, Groups, groups_by, number_groups
from wtv.labels.joining import match_texts
from wtv.labels.load import LabelSource
from wtv.labels.verdicts import read_labels
from wtv.options import Positive, as_list
from wtv.problems.keys import text_key
from wtv.problems.names import TEXT_ROLES, key, role_of, same
from wtv.problems.selection import Where
from wtv.problems.table import KIND, ORIGINAL, kinds_of
from wtv.store.origin import Origin

OVERALL, VARIANTS = "overall", "variants"
STANDARD = (VARIANTS, "domain", "difficulty", "tokens", "samples")


@dataclass(frozen=True)
class _Numbered:
    """A run's answers as arrays of (answers,)."""

    run: Run
    rows: list[Mapping[str, Any]]  # what they are grouped by: their records, with the labels
    codes: np.ndarray  # of outcomes
    kinds: np.ndarray  # of change, or ORIGINAL
    family: np.ndarray
    problem: np.ndarray  # numbers the run's problems from 0
    shared: np.ndarray  # numbers the problems of all runs, for pairing them

    @property
    def is_mixed(self) -> bool:
        """Whether it has answers both to originals and to variants, which are not pooled."""
        is_given = np.array([not answer.is_missing for answer in self.run.answers])
        return len(set(self.kinds[is_given] == ORIGINAL)) == 2

    def without_variants(self) -> "_Numbered":
        return self.take(np.flatnonzero((self.kinds == ORIGINAL) | (not self.is_mixed)))

    def take(self, kept: np.ndarray) -> "_Numbered":
        return _Numbered(
            run=replace(self.run, answers=[self.run.answers[row] for row in kept]),
            rows=[self.rows[row] for row in kept],
            codes=self.codes[kept],
            kinds=self.kinds[kept],
            family=self.family[kept],
            problem=pd.factorize(self.problem[kept])[0],
            shared=self.shared[kept],
        )


@dataclass(frozen=True)
class Request:
    """The options of `accuracy` that decide its figures."""

    by: str | Sequence[str] = ()
    depth: int = 1
    bands: str | int = "auto"
    leak: str | None = None
    column: Sequence[str] | Mapping[str, str] = ()
    where: Where = ()


@public
def accuracy(
    graded: Graded,
    *,
    by: str | Sequence[str] = (),
    labels: LabelSource | Sequence[LabelSource] = (),
    leak: str | None = None,
    depth: Positive = 1,
    bands: str | int = "auto",
    column: Sequence[str] | Mapping[str, str] = (),
    where: Where = (),
    plot: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> AccuracyFrame:
    """Break accuracy down by domain, difficulty, length or any column.

    With several models or checkpoints, each is compared with the first, problem by problem. With
    the labels of an audit or an overlap, the first finding says what the leak is worth.

    Args:
        by (NAME): domain, difficulty, domain_difficulty, tokens, samples, variants, any column, or
            all. Default: what the files allow.
        leak (COLUMN): The column that marks problems as seen. Default: flagged, overlap, leaked or
            the like.
        depth: The steps of a domain's path to keep.
        bands: The bands of difficulty or of a score: omni, values, a number of quantiles, or edges
            as in 1,4,10.
        out (FILE): Write the table as .csv, .jsonl or .parquet.

    Returns:
        A DataFrame with a row for each model and group, which has `.findings` and `.figure()`.
    """
    outputs = Outputs(plot, out, overwrite)
    request = Request(by, depth, bands, leak, column, where)
    result = _measure(read_runs(graded, column, where), labels, request)
    outputs.save(result.table, result.figure)
    return AccuracyFrame.of(result)


def measure_accuracy(graded: Graded, by: str | Sequence[str] = ()) -> Accuracy:
    """The table of `accuracy` with its findings. Without `by`, it has every breakdown."""
    return _measure(read_runs(graded, ()), (), Request(by))


def _measure(
    runs: list[Run], labels: "LabelSource | Sequence[LabelSource]", request: Request
) -> Accuracy:
    own_labels = _labels_of(runs, labels)
    groups = [[0]]
    if len(runs) > 1:
        groups = group_by_benchmark(list(map(originals_of, runs)), [run.owner for run in runs])
    if len(groups) == 1:
        records, findings = compare_runs(with_distinct_names(runs), own_labels, request)
        return Accuracy(pd.DataFrame(records), findings, shows_grid=bool(request.by))
    benchmarks = [[runs[at] for at in group] for group in groups]
    names = benchmark_names([[run.source for run in own] for own in benchmarks])
    records, findings = [], []
    for name, group, own in zip(names, groups, with_model_names(benchmarks), strict=True):
        found, said = compare_runs(own, [own_labels[at] for at in group], request)
        records += [{"benchmark": name} | record for record in found]
        findings += [f"On {name}: {finding}" for finding in said]
    return Accuracy(pd.DataFrame(records), findings, shows_grid=bool(request.by))


def compare_runs(
    given_runs: list[Run], labels: "Sequence[Sequence[LabelSource]]", request: Request
) -> tuple[list[Record], list[str]]:
    """The records and the findings of the runs on one benchmark. Each run has its own `labels`."""
    given = given_roles(request.column)
    whole = _numbered(given_runs, given)
    added, notes = _join_labels(whole, labels, given)
    whole = _selected(whole, request.where)
    runs = [run.without_variants() for run in whole]
    everyone = [np.arange(len(run.codes)) for run in runs]
    records, leaks = list(_group_records(runs, everyone, OVERALL, "all")), []
    for record, run, everything in zip(records, runs, whole, strict=True):
        figures, said = leak_worth(_who(run.run), run.rows, run.codes, run.family, request.leak)
        record |= {"group": "originals" if everything.is_mixed else "all", **figures}
        leaks += said
    asked = [name.strip() for item in as_list(request.by) for name in item.split(",")]
    for name in _breakdowns(asked, added):
        is_of_kinds = key(name) == VARIANTS or same(name, KIND)
        found = list(_breakdown(whole if is_of_kinds else runs, name, request.depth, request.bands))
        if not found and name in asked and key(name) != OVERALL:
            raise _no_column(f"--by {name}: the rows have nothing to group by.", runs)
        records += found
    if request.leak and not leaks:
        raise _no_column(f"--leak {request.leak}: the rows have no such marks.", runs)
    if any(labels) and not leaks and "exposure" in runs[0].rows[0]:
        leaks = ["The audit flags no single problems, so what a leak is worth cannot be told."]
    return records, [*dict.fromkeys(leaks), *_findings(runs, whole, records), *notes]


def _no_column(fault: str, runs: list[_Numbered]) -> WtvError:
    known = dict.fromkeys(column for run in runs for row in run.rows for column in row)
    return WtvError(f"{fault} Their columns are {listing(known, 40)}. Add more with --labels FILE.")


def _selected(runs: list[_Numbered], where: Where) -> list[_Numbered]:
    parts = selected_answers([run.run for run in runs], [run.rows for run in runs], where)
    return [
        run.take(np.flatnonzero(own)) for run, own in zip(runs, parts, strict=True) if own.any()
    ]


def _breakdowns(asked: list[str], added: list[str]) -> list[str]:
    names: list[str] = []
    for name in asked or ["all"]:
        names += [*added, *STANDARD, GRID] if name == "all" else [name]
    return list({key(name): name for name in names}.values())


def _numbered(runs: list[Run], given: Mapping[str, str]) -> list[_Numbered]:
    """Two files can number their problems alike, so the text pairs them wherever it is there."""
    numbered = []
    known: list[str] = []
    for run in runs:
        texts = [answer.problem or answer.key for answer in run.answers]
        unique, numbers = list(dict.fromkeys(texts)), {}
        for text, matches in zip(unique, match_texts(unique, known), strict=True):
            numbers[text] = matches[0] if matches else len(known)
            if not matches:
                known.append(text)
        problems = problems_of(run.answers, given)
        own = _Numbered(
            run=run,
            rows=[answer.record for answer in run.answers],
            codes=outcome_codes(run.answers),
            kinds=np.array(kinds_of(problems), object),
            family=families_of(run.answers, problems),
            problem=pd.factorize(np.array([answer.key for answer in run.answers], object))[0],
            shared=np.array([numbers[text] for text in texts]),
        )
        numbered.append(own)
    return numbered


def _labels_of(
    runs: list[Run], labels: "LabelSource | Sequence[LabelSource]"
) -> "list[list[LabelSource]]":
    """Each run's files. Those of other benchmarks go, and other models' if it has its own."""
    if isinstance(labels, list | tuple) and not labels:
        return [[] for _ in runs]
    from wtv.labels.load import as_sources  # it imports h5py

    sources = as_sources(labels)
    if len(runs) == 1:
        return [sources]
    tables = [read_labels(source, "labels") for source in sources]
    texts = [set(map(text_key, table.get(columns.PROBLEM, ()))) for table in tables]
    answered = [{text_key(answer.problem) for answer in run.answers} for run in runs]
    chosen = []
    for run, own in zip(runs, answered, strict=True):
        # A file that is about no run at all goes to each, whose join then refuses it.
        fit = [
            at for at, t in enumerate(texts) if t & own or not any(t & other for other in answered)
        ]
        origins = {at: Origin.of_rows(tables[at], "labels") for at in fit}
        mine = [at for at in fit if any(map(run.origin.is_same_model, origins[at]))]
        chosen.append([sources[at] for at in fit if at in mine or not (mine and origins[at])])
    return chosen


def _join_labels(
    runs: list[_Numbered], labels: "Sequence[Sequence[LabelSource]]", given: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """Add the files' columns to the rows. Returns those that make a few groups, and any notes."""
    if not any(labels):
        return [], []
    from wtv.labels.load import joined_columns

    added: dict[str, set[str]] = {}
    notes = []
    for run, sources in zip(runs, labels, strict=True):
        # A problem that a stopped run never reached has no text to join by.
        answers = run.run.answers
        known = [row for row, each in enumerate(answers) if each.problem or not each.is_missing]
        problems = problems_of([answers[row] for row in known], given, lambda _: True)
        if "id" not in problems.roles:
            if columns.PROBLEM_INDEX not in problems.table:
                problems.table[columns.PROBLEM_INDEX] = run.problem[known]
            problems.roles["id"] = columns.PROBLEM_INDEX
        new, origins = joined_columns(problems, sources)
        for at, row in enumerate(known):
            run.rows[row] = {**run.rows[row], **{name: cells[at] for name, cells in new.items()}}
        for name in new.keys() - set(problems.table):
            added.setdefault(name, set()).update(map(repr, new[name]))
        for own in Origin.of_rows(problems.table, f"the answers of {run.run.name}"):
            notes += [note for origin in origins for note in origin.note(own)]
    rows = [row for run in runs for row in run.rows]
    few = [name for name, values in added.items() if 1 < len(values) <= MOST_GROUPS]
    few = [name for name in few if role_of(name) not in (*TEXT_ROLES, "id")]
    if "overlap" in added:  # these say where each match is
        few = [n for n in few if n not in ("source", "row", "match", "log_odds", "matches")]
    return sorted(name for name in few if not number_groups(rows, name)), notes


def _groups(runs: list[_Numbered], name: str, depth: int, bands: str | int) -> Groups | None:
    """The answers of all runs are grouped together, so that every model has the same bands."""
    if key(name) != VARIANTS:
        return groups_by([row for run in runs for row in run.rows], name, depth, bands)
    kinds = np.concatenate([run.kinds for run in runs])
    members = {kind: np.flatnonzero(kinds == kind).tolist() for kind in dict.fromkeys(kinds)}
    members.pop(ORIGINAL, None)
    is_mixed = any(run.is_mixed for run in runs)
    if len(members) == 1 and not is_mixed:  # the overall row says as much
        return None
    if len(members) > 1 and is_mixed:
        members = {"all kinds": np.flatnonzero(kinds != ORIGINAL).tolist()} | members
    return Groups(VARIANTS, members)


def _breakdown(runs: list[_Numbered], name: str, depth: int, bands: str | int) -> Iterator[Record]:
    if key(name) == "samples":
        yield from _sample_records(runs)
        return
    groups = _groups(runs, name, depth, bands)
    if groups is None:
        return
    starts = np.cumsum([0, *(len(run.codes) for run in runs)])
    for label, positions in groups.members.items():
        rows = np.array(positions, dtype=int)
        bounds = zip(starts, starts[1:], strict=False)
        members = [rows[(rows >= start) & (rows < stop)] - start for start, stop in bounds]
        cell = {"domain": label[0], "difficulty": label[1]} if groups.name == GRID else {}
        group = " × ".join(cell.values()) or label
        yield from (record | cell for record in _group_records(runs, members, groups.name, group))


def _group_records(
    runs: list[_Numbered], members: list[np.ndarray], by: str, group: str
) -> Iterator[Record]:
    """`members` holds the positions of the group's answers in each run."""
    for run, rows in zip(runs, members, strict=True):
        if not len(rows):
            continue
        counts = _counts([run.run.answers[row] for row in rows.tolist()])
        record = _record(run.run, counts, by, group, accuracy_of(run.codes[rows], run.family[rows]))
        if run is not runs[0]:
            record |= _difference(runs[0].run, _paired(run, rows, runs[0], members[0]))
        yield record


def _paired(run: _Numbered, rows: np.ndarray, first: _Numbered, theirs: np.ndarray) -> Estimate:
    problems = np.union1d(run.shared[rows], first.shared[theirs])
    own, other = (
        Tally.of(problems.searchsorted(side.shared[at]), side.codes[at], len(problems)).scores()
        for side, at in ((run, rows), (first, theirs))
    )
    families = _spread(run.family[rows], problems.searchsorted(run.shared[rows]), len(problems))
    return (own - other).difference(families)


def _spread(values: np.ndarray, positions: np.ndarray, size: int) -> np.ndarray:
    """(size,), with `values` at `positions` and NaN elsewhere."""
    spread = np.full(size, np.nan)
    spread[positions] = values
    return spread


def _sample_records(runs: list[_Numbered]) -> Iterator[Record]:
    first: dict[str, Scores] = {}
    size = max(run.shared.max() for run in runs) + 1
    for run in runs:
        counts = _counts(run.run.answers)
        families = _spread(run.family, run.problem, run.problem.max() + 1)
        for group, scores in sample_scores(run.run.answers, run.problem, run.codes):
            estimate = scores.share(families)
            record = _record(run.run, counts, "samples", group, estimate)
            record["problems"] = estimate.count
            sides = vars(scores).values()
            shared = Scores(*(_spread(side[run.problem], run.shared, size) for side in sides))
            if run is runs[0]:
                first[group] = shared
            elif group in first:
                change = (shared - first[group]).difference(_spread(run.family, run.shared, size))
                record |= _difference(runs[0].run, change)
            yield record


def _counts(answers: list[Answer]) -> dict[str, int]:
    """From `correct` to `no_reference` they add up to `n`, since each answer has one outcome."""
    present = [answer for answer in answers if not answer.is_missing]
    return {
        "n": len(present),
        "problems": len({answer.key for answer in present}),
        **count_verdicts(present),
        "missing": len(answers) - len(present),
    }


def _record(run: Run, counts: dict[str, int], by: str, group: str, estimate: Estimate) -> Record:
    return {
        "model": run.name,
        "by": by,
        "group": group,
        **counts,
        "families": estimate.families,
        "accuracy": estimate.value,
        "ci_low": estimate.low,
        "ci_high": estimate.high,
        "at_least": estimate.at_least,
        "at_most": estimate.at_most,
    }


def _difference(first: Run, estimate: Estimate) -> Record:
    return {
        "against": first.name,
        "paired_problems": estimate.count,
        "difference": estimate.value,
        "difference_low": estimate.low,
        "difference_high": estimate.high,
        "difference_at_least": estimate.at_least,
        "difference_at_most": estimate.at_most,
    }


def _findings(runs: list[_Numbered], whole: list[_Numbered], records: list[Record]) -> list[str]:
    overall = records[: len(runs)]
    headlines = [_headline(run.run, record) for run, record in zip(runs, overall, strict=True)]
    findings = [*map(_comparison, overall[1:]), *headlines]
    if len({frozenset(run.shared.tolist()) for run in runs}) > 1:
        findings.append(
            "The models have not answered the same problems. Their differences rest on the "
            "problems that they share, and their accuracies do not."
        )
    for run, everything, record in zip(runs, whole, overall, strict=True):
        whose = f"{run.run.name}: " if len(runs) > 1 else ""
        findings += [whose + line for line in (*_variants(everything), *_limits(run.run, record))]
    return findings


def _who(run: Run) -> str:
    if run.model and run.model not in run.name:
        return f"{run.model} ({run.name})"
    return run.name if run.model or run.is_named else f"The model behind {run.name}"


def _stated(value: float, low: float, high: float) -> str:
    return f"{value:.1%} (95% interval {low:.1%} to {high:.1%})"


def _headline(run: Run, record: Record) -> str:
    attempts = record["n"] - record["failed"] - record["no_reference"]
    if not attempts:
        return f"{_who(run)} has no answer that can be graded."
    answers = counted(attempts, "answer")
    if record["group"] != "all":
        answers += " to the original problems"
    figure = _stated(record["accuracy"], record["ci_low"], record["ci_high"])
    right = f"right in {record['correct']:,} of {answers}: {figure}."
    least, most, causes = record["at_least"], record["at_most"], open_causes(run.answers)
    span = f"between {least:.1%} and {most:.1%}, because {causes}."
    if most - least >= MUCH_OPEN:
        return f"{_who(run)} has an accuracy {span} It is known to be {right}"
    return f"{_who(run)} is {right}" + (f" The figure could still end {span}" if causes else "")


def _comparison(record: Record) -> str:
    model, first, value = record["model"], record["against"], record["difference"]
    if isnan(value):
        return f"{model} and {first} share no problem that both have answered."
    low, high = record["difference_low"], record["difference_high"]
    words = {"up": "a lead", "down": "a lag"}
    side = f"{abs(100 * value):.1f} points {'ahead of' if value > 0 else 'behind'}"
    sentence = (
        f"In answers known to be right, {model} is {side if value else 'level with'} {first}, on "
        f"the {counted(record['paired_problems'], 'problem')} that they share (95% interval: "
        f"{change_span(low, high, **words)})."
    )
    if low <= 0 <= high and value:
        sentence += " The difference may be chance."
    least, most = record["difference_at_least"], record["difference_at_most"]
    if most > least:
        span = change_span(least, most, **words)
        sentence += f" Answers that could still turn out right leave room for {span}."
    return sentence


def _variants(run: _Numbered) -> Iterator[str]:
    if run.is_mixed:
        are_variants = run.kinds != ORIGINAL
        own = accuracy_of(run.codes[are_variants], run.family[are_variants])
        figure = f", with an accuracy of {_stated(own.value, own.low, own.high)}" * bool(own.count)
        yield (
            f"Variants are counted apart: {counted(own.count, 'answer')}{figure}. "
            "`wtv brittleness` compares each with its original."
        )


def _limits(run: Run, record: Record) -> Iterator[str]:
    outcomes = {answer.outcome for answer in run.answers}
    if remedies := [words[2] for outcome, words in OPEN.items() if outcome in outcomes]:
        yield " ".join(remedies)
    if record["families"] < record["n"] - record["failed"] - record["no_reference"]:
        yield (
            "Samples, repeats, variants and near copies of a problem are not independent, so the "
            f"interval rests on {counted(record['families'], 'family', 'families')} of them."
        )
    if record["no_reference"]:
        rows = counted(record["no_reference"], "row has", "rows have")
        yield f"Left out: {rows} no reference answer."
    if run.verdicts_from != columns.CORRECT:
        yield f"The verdicts are the file's own, from {run.verdicts_from}."

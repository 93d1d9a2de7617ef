"""Graded answers to accuracy, overall and by group, with intervals and what is left open."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import isnan
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from wtv.analysis.result import Outputs, Result
from wtv.analysis.runs import Graded, Run, read_runs, with_distinct_names
from wtv.analysis.samples import sample_scores
from wtv.analysis.tally import Estimate, Scores, Tally, outcome_codes
from wtv.answers import columns
from wtv.answers.answer import Answer, Outcome, Record
from wtv.answers.grades import count_verdicts
from wtv.errors import WtvError, listing
from wtv.figures.intervals import MOST_GROUPS, draw_intervals, ending, interval_legend, rows_height
from wtv.figures.style import PAPER_WIDTH, heat_map, short, styled
from wtv.io.files import PathLike
from wtv.io.guard import guarded
from wtv.labels.groups import GRID, groups_by
from wtv.labels.joining import match_texts
from wtv.problems.names import key

if TYPE_CHECKING:
    from matplotlib.figure import Figure


STANDARD = ("domain", "difficulty", "tokens", "samples")
OVERALL = "overall"

MOST_COLUMNS = 5  # of a heat map whose cells hold text


@dataclass(frozen=True, repr=False, eq=False)
class Accuracy(Result):
    """`table` has one row a model and group. Each model's overall row comes first."""

    shows_grid: bool = False  # whether the summary has domain by difficulty, too

    @property
    def differences(self) -> pd.DataFrame:
        """Each later model's paired difference from the first, group by group."""
        if "against" not in self.table:
            return pd.DataFrame()
        compared = self.table[self.table["against"].notna()]
        return compared.filter(regex="^(model|against|by|group|paired_problems|difference.*)$")

    def summary(self) -> pd.DataFrame:
        rows = self.table if self.shows_grid else self.table[self.table["by"] != GRID]
        shown = pd.DataFrame(list(map(_readable, rows.to_dict("records"))), dtype=object)
        unused = [name for name in ("missing", "no reference") if not shown[name].any()]
        if self.table["model"].nunique() == 1:
            unused += ["model", "difference"]
        return shown.drop(columns=unused)

    def figure(self) -> "Figure":
        return accuracy_figure(self.table)


@dataclass(frozen=True)
class _Numbered:
    """A run's answers as arrays of (answers,)."""

    run: Run
    codes: np.ndarray  # of outcomes
    problem: np.ndarray  # numbers the run's problems from 0
    shared: np.ndarray  # numbers the problems of all runs, for pairing them


@guarded
def accuracy(
    graded: Graded,
    *,
    by: str | Sequence[str] = (),
    depth: int = 1,
    bands: str | int = "auto",
    column: Sequence[str] | Mapping[str, str] = (),
    plot: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """One row a model and group. Each model's overall row comes first.

    `graded` is a file or a DataFrame, a list of those, or a mapping from a name to each. Models
    after the first get their paired differences from it. `by` takes domain, difficulty,
    domain_difficulty, tokens, samples or any column; by default all that the files allow, but for
    domain_difficulty. "all" stands for those and that one too.
    """
    outputs = Outputs(plot, out, overwrite)
    table = measure_accuracy(graded, by, depth, bands, column, outputs).table
    return table if by else _without_grid(table)


def _without_grid(table: pd.DataFrame) -> pd.DataFrame:
    kept = table[table["by"] != GRID].drop(columns=["domain", "difficulty"], errors="ignore")
    return kept.reset_index(drop=True)


def measure_accuracy(
    graded: Graded,
    by: str | Sequence[str] = (),
    depth: int = 1,
    bands: str | int = "auto",
    column: Sequence[str] | Mapping[str, str] = (),
    outputs: Outputs | None = None,
) -> Accuracy:
    """The table of `accuracy` with its findings. Without `by`, it has every breakdown."""
    if depth < 1:
        raise WtvError("--depth must be 1 or more.")
    runs = _numbered(with_distinct_names(read_runs(graded, column)))
    items = [by] if isinstance(by, str) else by
    asked = [name.strip() for item in items for name in item.split(",")]
    everyone = [np.arange(len(run.codes)) for run in runs]
    records = list(_group_records(runs, everyone, OVERALL, "all"))
    for name in _breakdowns(asked):
        found = list(_breakdown(runs, name, depth, bands))
        if not found and name in asked and key(name) != OVERALL:
            known = dict.fromkeys(c for run in runs for a in run.run.answers for c in a.record)
            raise WtvError(
                f"--by {name}: the rows have nothing to group by. Their columns are "
                f"{listing(known, 40)}."
            )
        records += found
    result = Accuracy(pd.DataFrame(records), _findings(runs, records), shows_grid=bool(asked))
    if outputs:
        outputs.save(result.table, result.figure)
    return result


def _breakdowns(asked: list[str]) -> list[str]:
    names: list[str] = []
    for name in asked or ["all"]:
        names += [*STANDARD, GRID] if name == "all" else [name]
    return list(dict.fromkeys(names))


def _numbered(runs: list[Run]) -> list[_Numbered]:
    """Two files can number their problems alike, so the text pairs them wherever it is there."""
    texts = [[answer.problem or answer.key for answer in run.answers] for run in runs]
    distinct = [list(dict.fromkeys(own)) for own in texts]
    numbered = []
    known: list[str] = []
    for run, own, unique in zip(runs, texts, distinct, strict=True):
        numbers = {}
        for text, matches in zip(unique, match_texts(unique, known), strict=True):
            numbers[text] = matches[0] if matches else len(known)
            if not matches:
                known.append(text)
        problem = pd.factorize(np.array([answer.key for answer in run.answers], object))[0]
        shared = np.array([numbers[text] for text in own])
        numbered.append(_Numbered(run, outcome_codes(run.answers), problem, shared))
    return numbered


def _breakdown(runs: list[_Numbered], name: str, depth: int, bands: str | int) -> Iterator[Record]:
    if key(name) == "samples":
        yield from _sample_records(runs)
        return
    # The answers of all runs are grouped together, so that every model has the same bands.
    groups = groups_by([a.record for run in runs for a in run.run.answers], name, depth, bands)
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
        problems, problem = np.unique(run.problem[rows], return_inverse=True)
        estimate = Tally.of(problem, run.codes[rows], len(problems)).accuracy()
        counts = _counts([run.run.answers[row] for row in rows.tolist()])
        record = _record(run.run, counts, by, group, estimate)
        if run is not runs[0]:
            own, first = _paired_scores([run, runs[0]], [rows, members[0]])
            record |= _difference(runs[0].run, (own - first).difference())
        yield record


def _paired_scores(runs: list[_Numbered], members: list[np.ndarray]) -> list[Scores]:
    shared = [run.shared[rows] for run, rows in zip(runs, members, strict=True)]
    problems = np.unique(np.concatenate(shared))
    return [
        Tally.of(np.searchsorted(problems, own), run.codes[rows], len(problems)).scores()
        for run, rows, own in zip(runs, members, shared, strict=True)
    ]


def _sample_records(runs: list[_Numbered]) -> Iterator[Record]:
    first: dict[str, Scores] = {}
    for run in runs:
        counts = _counts(run.run.answers)
        for group, scores in sample_scores(run.run.answers, run.problem, run.codes):
            estimate = scores.share()
            record = _record(run.run, counts, "samples", group, estimate)
            record["problems"] = estimate.problems
            paired = _in_shared_order(scores, run, max(r.shared.max() for r in runs) + 1)
            if run is runs[0]:
                first[group] = paired
            elif group in first:
                record |= _difference(runs[0].run, (paired - first[group]).difference())
            yield record


def _in_shared_order(scores: Scores, run: _Numbered, problems: int) -> Scores:
    sides = {name: np.full(problems, np.nan) for name in vars(scores)}
    for name, side in sides.items():
        side[run.shared] = getattr(scores, name)[run.problem]
    return Scores(**sides)


def _counts(answers: list[Answer]) -> dict[str, int]:
    present = [answer for answer in answers if not answer.is_missing]
    return {
        "n": len(present),
        "problems": len({answer.key for answer in present}),
        **count_verdicts(present),
        "missing": len(answers) - len(present),
        "cut_off": sum(answer.is_cut_off for answer in present),
    }


def _record(run: Run, counts: dict[str, int], by: str, group: str, estimate: Estimate) -> Record:
    return {
        "model": run.name,
        "by": by,
        "group": group,
        **counts,
        "accuracy": estimate.value,
        "ci_low": estimate.low,
        "ci_high": estimate.high,
        "at_least": estimate.at_least,
        "at_most": estimate.at_most,
    }


def _difference(first: Run, estimate: Estimate) -> Record:
    return {
        "against": first.name,
        "paired_problems": estimate.problems,
        "difference": estimate.value,
        "difference_low": estimate.low,
        "difference_high": estimate.high,
    }


def _findings(runs: list[_Numbered], records: list[Record]) -> list[str]:
    overall = records[: len(runs)]
    headlines = [_headline(run.run, record) for run, record in zip(runs, overall, strict=True)]
    findings = [*map(_comparison, overall[1:]), *headlines]
    if len({frozenset(run.shared.tolist()) for run in runs}) > 1:
        findings.append(
            "The models have not answered the same problems. Their differences rest on the "
            "problems that they share, and their accuracies do not."
        )
    for run, record in zip(runs, overall, strict=True):
        whose = f"{run.run.name}: " if len(runs) > 1 else ""
        findings += [whose + limit for limit in _limits(run.run, record)]
    return findings


def _headline(run: Run, record: Record) -> str:
    who = run.model or f"The model behind {run.name}"
    if run.model and run.model not in run.name:
        who = f"{run.model} ({run.name})"
    elif run.model or run.is_named:
        who = run.name
    attempts = record["correct"] + record["wrong"] + record["undecided"]
    if not attempts:
        return f"{who} has no answer that can be graded."
    interval = f"95% interval {record['ci_low']:.1%} to {record['ci_high']:.1%}"
    counted = f"{who} is right in {record['correct']:,} of {attempts:,} answers"
    undecided = sum(answer.outcome is Outcome.UNDECIDED for answer in run.answers)
    if not undecided:
        return f"{counted}: {record['accuracy']:.1%} ({interval})."
    least, most = record["correct"] / attempts, (record["correct"] + undecided) / attempts
    return (
        f"{counted}, and {undecided:,} finished ones are undecided, so its accuracy lies between "
        f"{least:.1%} and {most:.1%} ({interval})."
    )


def _comparison(record: Record) -> str:
    if isnan(record["difference"]):
        return f"{record['model']} and {record['against']} share no problem with a verdict."
    low, high = record["difference_low"], record["difference_high"]
    doubt = ", so the difference may be chance" if low <= 0 <= high else ""
    return (
        f"{record['model']} differs from {record['against']} by {100 * record['difference']:+.1f} "
        f"points of accuracy on the {record['paired_problems']:,} problems that they share "
        f"(95% interval {100 * low:+.1f} to {100 * high:+.1f}){doubt}."
    )


def _limits(run: Run, record: Record) -> Iterator[str]:
    if record["missing"]:
        planned = record["n"] + record["missing"]
        yield (
            f"The run is not finished: {record['missing']:,} of its {planned:,} answers are "
            "missing. The same `wtv solve` command adds them."
        )
    if record["failed"]:
        yield f"{record['failed']:,} requests have failed. They count neither as right nor wrong."
    if cut_off := sum(answer.outcome is Outcome.CUT_OFF for answer in run.answers):
        yield (
            f"{cut_off:,} answers ran into the token limit before they were right, and count as "
            "not right. A higher --max-new-tokens may change that."
        )
    if any(answer.outcome is Outcome.UNDECIDED for answer in run.answers):
        yield (
            "The column `accuracy` leaves the undecided answers out, so quote the range, or decide "
            "them with `wtv grade --judge`."
        )
    if record["no_reference"]:
        yield f"{record['no_reference']:,} rows have no reference answer, and are left out."
    if run.verdicts_from != columns.CORRECT:
        yield f"The verdicts are the file's own, from {run.verdicts_from}."


def _readable(record: Mapping[Any, Any]) -> Record:
    """A row in percent, narrow enough for a terminal."""
    is_samples = record["by"] == "samples"
    is_open = record["at_most"] > record["at_least"]
    return {
        "model": record["model"],
        "by": record["by"],
        "group": record["group"],
        "n": record["problems"] if is_samples else record["n"],
        "correct": None if is_samples else record["correct"],
        "accuracy": _percent(record["accuracy"]),
        "95% interval": _percent(record["ci_low"], record["ci_high"]),
        "difference": _points(record),
        "undecided": record["undecided"],
        "cut off": record["cut_off"],
        "failed": record["failed"],
        "missing": record["missing"],
        "no reference": record["no_reference"],
        "left open": _percent(record["at_least"], record["at_most"]) if is_open else None,
    }


def _percent(*shares: float) -> str | None:
    if any(map(isnan, shares)):
        return None
    return "-".join(f"{100 * share:.1f}" for share in shares) + "%"


def _points(record: Mapping[Any, Any]) -> str | None:
    if pd.isna(record.get("difference")):
        return None
    value, low, high = (100 * record[f"difference{end}"] for end in ("", "_low", "_high"))
    return f"{value:+.1f} ({low:+.1f} to {high:+.1f})"


@styled
def accuracy_figure(table: pd.DataFrame) -> "Figure":
    """Each breakdown with the models side by side, then each model's heat map, if it is there."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    models = list(dict.fromkeys(table["model"]))
    parts = {str(by): part for by, part in table.groupby("by", sort=False)}
    grid = parts.pop(GRID, table[:0])
    grids = {str(model): part for model, part in grid.groupby("model", sort=False)}
    heights = [0.3 + rows_height(part["group"].nunique(), len(models)) for part in parts.values()]
    legend = 0.8 + 0.05 * len(models)
    maps = [0.7 + 0.42 * min(part["domain"].nunique(), MOST_GROUPS) for part in grids.values()]
    sections = [sum(heights) + legend, *maps]
    figure = Figure(figsize=(PAPER_WIDTH, sum(sections)), layout="constrained")
    top, *lower = figure.subfigures(len(sections), height_ratios=sections, squeeze=False)[:, 0]

    panels = top.subplots(len(parts), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for axes, (by, part) in zip(panels, parts.items(), strict=True):
        _draw_breakdown(axes, by, part, models)
    panels[-1].set(xlabel="accuracy", xlim=(-0.02, 1.02))
    panels[-1].xaxis.set_major_formatter(PercentFormatter(1))
    interval_legend(top, models, has_open=(table["at_most"] > table["at_least"]).any())
    levels = table.loc[table["by"] == "difficulty", "group"].tolist()
    for section, (model, part) in zip(lower, grids.items(), strict=True):
        _grid(section.subplots(), model, part, levels)
    return figure


def _draw_breakdown(axes: Any, by: str, part: pd.DataFrame, models: list[str]) -> None:
    rows = part.rename(columns={"accuracy": "value", "ci_low": "low", "ci_high": "high"})
    draw_intervals(axes, rows.assign(n=rows["problems"]) if by == "samples" else rows, models)
    groups = part["group"].nunique()
    rest = f" (the first {MOST_GROUPS} of {groups})" if groups > MOST_GROUPS else ""
    axes.set_title(short(by.replace("_", " ")) + rest, loc="left")


def _grid(axes: Any, model: str, part: pd.DataFrame, levels: list[str]) -> None:
    texts = [_cell(row) for row in part.itertuples()]
    domains = list(dict.fromkeys(part["domain"]))[:MOST_GROUPS]
    order = [
        n for n in dict.fromkeys([*levels, *part["difficulty"]]) if n in set(part["difficulty"])
    ]
    values, cells = (
        part.assign(text=texts)
        .pivot(index="domain", columns="difficulty", values=name)
        .reindex(index=domains, columns=order)
        .rename(index=ending)
        for name in ("accuracy", "text")
    )
    heat_map(
        axes, values, "accuracy", limits=(0, 1), cells=cells if len(order) <= MOST_COLUMNS else None
    )
    axes.set_title(ending(model), loc="left")


def _cell(row: Any) -> str:
    if pd.isna(row.accuracy):
        return f"{row.n:,} open"
    text = f"{row.accuracy:.0%}, n = {row.n:,}\n{row.ci_low:.0%} to {row.ci_high:.0%}"
    still_open = round((row.at_most - row.at_least) * row.n)
    return text + (f"\n{still_open:,} open" if still_open else "")

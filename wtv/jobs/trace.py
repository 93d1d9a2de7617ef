"""`wtv trace`: cut each response at rising shares, and force an answer at each cut."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from wtv.analysis.result import Outputs, Result
from wtv.answers import columns
from wtv.answers.answer import Answer
from wtv.answers.layouts import read_responses
from wtv.engine.forcing import score_answers
from wtv.engine.model.loading import Model
from wtv.engine.model.source import ModelLike, ModelSource, open_model
from wtv.engine.text.cue import Cue, Question, forced_tokens
from wtv.engine.text.prompts import Prompt, PromptStyle
from wtv.engine.text.reasoning import markers_of
from wtv.errors import WtvError, listing
from wtv.figures.colours import colour
from wtv.figures.style import marker, new_figure, styled
from wtv.grading.statistics import proportion
from wtv.io.export import check_table_path
from wtv.io.files import PathLike
from wtv.io.formats import Source
from wtv.io.guard import guarded
from wtv.io.identity import digest
from wtv.io.journal import KeyedJournal
from wtv.io.lock import Lock
from wtv.jobs.intervention import Steering, recorded_steering
from wtv.jobs.references import Origin, origins, stated_answers
from wtv.jobs.sequences import Sequences, problem_sequences
from wtv.options import ModelOptions
from wtv.problems.table import Problems
from wtv.problems.tokens import RESPONSE
from wtv.progress import progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure


ANSWERS = ("reference", "own", "original")
RESPONSE_KEY = ["id", "sample"]  # the columns that name one

# Each cut's sequence is spelled out whole. This bounds the ids that are held at once.
TOKENS_A_PART = 1 << 24

# For each cut, and each answer's text: its log-probability and its rank.
Scores = list[dict[str, tuple[float, int]]]


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Result):
    """`table` has a row for each response and cut."""

    def summary(self) -> pd.DataFrame:
        """One row for each curve and cut."""
        return curves(self.table)

    def figure(self) -> "Figure":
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
    keys = [scored[name].astype(str) for name in RESPONSE_KEY]
    stays_first = (scored["rank_own"] == 1).groupby(keys).cummin()
    settled = scored["kept"].where(stays_first).groupby(keys).min()
    if settled.isna().all():
        return []
    return [
        f"In {settled.notna().sum():,} of {len(settled):,} responses, the model's own final answer "
        f"ranks first from some cut to the end. The median such cut keeps {settled.median():.0%} "
        "of the response."
    ]


@guarded
def trace(
    answers: Source | Problems,
    *,
    model: ModelLike,
    out: PathLike,
    cuts: int = 11,
    cue: str | None = None,
    prompt: str = "auto",
    system: str | None = None,
    template: PathLike | None = None,
    template_args: Mapping[str, Any] | None = None,
    column: Sequence[str] | Mapping[str, str] = (),
    limit: int | None = None,
    shuffle: int | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    plain: bool = False,
    plot: PathLike | None = None,
    overwrite: bool = False,
) -> Trace:
    """Score forced answers at `cuts` places of each response, and write the table to `out`.

    A stopped run resumes. The keywords are the options of `wtv trace`.
    """
    out = check_table_path(out, overwrite)
    outputs = Outputs(plot, out, overwrite)
    if not 2 <= cuts <= 101:
        raise WtvError(f"--cuts must lie between 2 and 101, not at {cuts}.")
    forcing = Cue.from_option(cue)
    style = PromptStyle.from_options(prompt, system, template, template_args)
    problems = read_responses(answers, column=column, limit=limit, shuffle=shuffle)
    if "response" not in problems.roles:
        raise WtvError(
            "There are no responses to cut. Give the output of `wtv solve`, or name their column "
            "with --column response=NAME. `wtv lens` forces an answer without a response."
        )
    source = open_model(model, ModelOptions(revision, device, dtype, trust_remote_code, plain))
    responses = _responses(problem_sequences(problems, source.tokenizer, style), cuts)
    tracer = _Tracer(source, forcing, recorded_steering(problems.table))
    with Lock(out):
        journal = tracer.journal(out.with_name(out.name + ".partial"))
        table = _table(responses, tracer.scores(responses, journal))
        found = Trace(table, trace_findings(table))
        outputs.save(table, found.figure)
        journal.path.unlink(missing_ok=True)
    return found


@dataclass(frozen=True)
class _Response:
    id: Any
    sample: int
    prompt: Prompt
    ids: np.ndarray  # of the prompt and the response
    start: int  # the position of the response's first token
    kept: list[int]  # how many of the response's tokens each cut keeps
    answers: dict[str, str]  # those of ANSWERS that there are
    origin: Origin | None

    @property
    def item(self) -> str:
        """All that the scores depend on, beside the run's identity."""
        return digest([self.ids.tolist(), self.start, self.kept, self.answers])


def _responses(sequences: Sequences, cuts: int) -> list[_Response]:
    problems, tokens = sequences.problems, sequences.tokens
    references, originals = stated_answers(problems), origins(problems)
    records = problems.table.to_dict("records")
    texts, ids = problems.texts, problems.ids
    earlier: Counter[str] = Counter()
    responses = []
    for row, (key, record) in enumerate(zip(problems.keys, records, strict=True)):
        generation = str(record[problems.roles["response"]])
        final = Answer(record | {columns.GENERATION: generation, columns.PROBLEM: texts[row]}).final
        origin = originals[row]
        own_answer = final.text if final else None
        candidates = (references[row], own_answer, origin.answer if origin else None)
        answers = {name: text for name, text in zip(ANSWERS, candidates, strict=True) if text}
        roles = tokens.role[tokens.offsets[row] : tokens.offsets[row + 1]]
        length = int((roles == RESPONSE).sum())
        response = _Response(
            id=ids[row],
            sample=record.get(columns.SAMPLE, earlier[key]),
            prompt=sequences.prompts[row],
            ids=tokens[row],
            start=len(roles) - length,
            kept=[length * cut // (cuts - 1) for cut in range(cuts)],
            answers=answers,
            origin=origin,
        )
        earlier[key] += 1
        if answers:
            responses.append(response)
    if not responses:
        raise WtvError(
            "No row has a reference or a final answer to score. Name the references with "
            "--column answer=NAME."
        )
    return responses


@dataclass(frozen=True)
class _Tracer:
    source: ModelSource
    cue: Cue
    steering: Steering | None  # under which the responses were made

    def journal(self, path: Path) -> KeyedJournal:
        cue = [self.cue.before, self.cue.after, self.cue.literal]
        steering = self.steering and self.steering.identity
        return KeyedJournal(path, self.source.identity.with_settings(cue=cue, steering=steering))

    def scores(self, responses: list[_Response], journal: KeyedJournal) -> list[Scores]:
        """Each response's scores, from the journal where it has them."""
        items = [response.item for response in responses]
        pairs = zip(items, responses, strict=True)
        todo = {item: response for item, response in pairs if journal.get(item) is None}
        if todo:
            model = self.source.load()
            if self.steering:
                self.steering.directions.check_model(model.name, model.identity.weights)
            steered = self.steering.on(model) if self.steering else nullcontext()
            with steered, progress(len(todo), "responses") as advance:
                for part in _parts(todo):
                    for item, scores in self._score(model, part):
                        journal.put(item, scores)
                        advance(1)
        return [journal.get(item) for item in items]

    def _score(self, model: Model, part: dict[str, _Response]) -> Iterator[tuple[str, Scores]]:
        """Yield each response's item and scores as soon as they are all there."""
        asked = [
            (item, cut, question)
            for item, response in part.items()
            for cut, question in self._questions(response)
        ]
        questions = [question for _, _, question in asked]
        tokens, first_scored = forced_tokens(model.tokenizer, self.cue, questions)
        rows = np.flatnonzero(tokens.lengths <= (model.context or np.inf))
        scores: dict[str, Scores] = {item: [{} for _ in own.kept] for item, own in part.items()}
        waiting = Counter(asked[row][0] for row in rows)
        for at, score in score_answers(model, self.cue, tokens.take(rows), first_scored[rows]):
            item, cut, question = asked[rows[at]]
            scores[item][cut][question.answer] = (float(score.log_p[0]), int(score.rank[0]))
            waiting[item] -= 1
            if not waiting[item]:
                yield item, scores.pop(item)
        yield from scores.items()  # not even their first cut fits the context

    def _questions(self, response: _Response) -> Iterator[tuple[int, Question]]:
        """In rising order, so that each cut goes on from the one before."""
        tokenizer = self.source.tokenizer
        markers = markers_of(tokenizer)
        for cut, count in enumerate(response.kept):
            ids = response.ids[: response.start + count]
            kept = tokenizer.decode(ids[response.start :].tolist())
            lead = self.cue.lead(response.prompt, kept, markers)
            for answer in dict.fromkeys(response.answers.values()):
                yield cut, Question(ids, lead, answer)


def _parts(responses: dict[str, _Response]) -> Iterator[dict[str, _Response]]:
    part: dict[str, _Response] = {}
    size = 0
    for item, response in responses.items():
        part[item] = response
        size += len(response.answers) * sum(response.start + count for count in response.kept)
        if size >= TOKENS_A_PART:
            yield part
            part, size = {}, 0
    if part:
        yield part


def _table(responses: list[_Response], scores: list[Scores]) -> pd.DataFrame:
    has_variants = any(response.origin for response in responses)
    names = [name for name in ANSWERS if has_variants or name != "original"]
    records = []
    for response, by_cut in zip(responses, scores, strict=True):
        for cut, (count, scored) in enumerate(zip(response.kept, by_cut, strict=True)):
            record = {
                "id": response.id,
                "sample": response.sample,
                "kept": cut / (len(by_cut) - 1),
                "kept_tokens": count,
            }
            for name in names:
                log_p, rank = scored.get(response.answers.get(name, ""), (np.nan, np.nan))
                record |= {f"logp_{name}": log_p, f"rank_{name}": rank}
            records.append(record)
    table = pd.DataFrame(records)
    if has_variants:
        by_row = [response.origin for response in responses for _ in response.kept]
        table["original_id"] = pd.Series([origin and origin.id for origin in by_row], dtype=object)
        table["is_twin"] = [origin is not None and origin.has_other_answer for origin in by_row]
    return table


@styled
def trace_figure(curves: pd.DataFrame) -> "Figure":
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
        axes.set(xlabel="share of the response kept")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="y", alpha=0.25)
    figure.legend(*likelihood.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure

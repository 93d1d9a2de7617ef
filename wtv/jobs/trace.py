"""`wtv trace`: cut each response's reasoning at rising shares, and force an answer at each cut."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Annotated, Any

import numpy as np
import pandas as pd

from wtv.analysis.result import Outputs
from wtv.answers import columns
from wtv.answers.layouts import read_responses
from wtv.engine.model.source import ModelLike
from wtv.engine.text.cue import Cue
from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError
from wtv.io.files import PathLike
from wtv.io.formats import Source
from wtv.io.identity import Identity, digest
from wtv.jobs.forcing import reporting
from wtv.jobs.forcing.cues import (
    CheckedCue,
    CueLike,
    Given,
    best_cue,
    for_model,
    given_cue,
    sample_of,
)
from wtv.jobs.forcing.curves import Trace
from wtv.jobs.forcing.responses import Response, responses_of
from wtv.jobs.forcing.scores import Forced, score_answers, settled_from, steering_of
from wtv.jobs.forcing.spellings import Spellings, reference_spellings, spellings
from wtv.jobs.handle.base import ModelHandle
from wtv.jobs.handle.opening import open_handle
from wtv.jobs.intervention import Intervention
from wtv.jobs.references import originals_of
from wtv.jobs.resumable import ResumableMap
from wtv.jobs.sequences import problem_sequences
from wtv.jobs.workers import run_job
from wtv.keywords import public
from wtv.labels.families import families
from wtv.options import RETRIES, Device, Dtype, EndpointOptions, ModelOptions, PromptForm, Range
from wtv.problems.selection import Where
from wtv.problems.table import Problems

ANSWERS = ("reference", "own", "original")

# Each cut's sequence is spelled out whole. This bounds the ids that are held at once.
TOKENS_PER_PART = 1 << 24

# For each cut, by the answer's name: its log-probability and its rank.
Scores = list[dict[str, tuple[float, int]]]


@public
def trace(
    answers: Source | Problems,
    *,
    model: ModelLike | ModelHandle,
    out: PathLike,
    cuts: Annotated[int, Range(2, 101)] = 11,
    cue: CueLike = None,
    prompt: PromptForm = "auto",
    system: str | None = None,
    template: PathLike | None = None,
    template_args: Mapping[str, Any] | None = None,
    column: Sequence[str] | Mapping[str, str] = (),
    where: Where = (),
    limit: int | None = None,
    shuffle: int | None = None,
    revision: str | None = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    trust_remote_code: bool = False,
    plain: bool = False,
    gpus: int | None = None,
    tensor_parallel: int = 1,
    base_url: str | None = None,
    tokenizer: str | None = None,
    api_key_env: str | None = None,
    concurrency: int | None = None,
    retries: int = RETRIES,
    timeout: float | None = None,
    plot: PathLike | None = None,
    overwrite: bool = False,
) -> Trace:
    """Find when in its response a model has the answer.

    The reasoning of each response is cut at rising shares, and an answer is forced there. The
    reference is scored, the model's own final answer and, for a variant, the original's. A stopped
    run resumes.

    Args:
        answers: An answers file. In Python, also a DataFrame.
        out (TRACE.jsonl): The table to write.
        cuts: The number of cuts, spread evenly from 0% to 100% of the reasoning.
    """
    outputs = Outputs(plot, out, overwrite)
    endpoint = EndpointOptions.from_options(base_url, api_key_env, concurrency, retries, timeout)
    given = given_cue(cue)
    style = PromptStyle.from_options(prompt, system, template, template_args)
    problems = read_responses(answers, column=column, where=where, limit=limit, shuffle=shuffle)
    if "response" not in problems.roles:
        raise WtvError(
            "There are no responses to cut. Give the output of `wtv solve`, or name their column "
            "with --column response=NAME. `wtv lens` forces an answer without a response."
        )
    options = ModelOptions(revision, device, dtype, trust_remote_code, plain)
    handle = open_handle(model, options, endpoint, tokenizer)
    handle.require_scores()
    job = partial(_trace, handle, problems, style, given, cuts, outputs)
    return run_job(job, [handle], gpus, tensor_parallel)


def _trace(
    model: ModelHandle,
    rows: Problems,
    style: PromptStyle,
    given: Given,
    cuts: int,
    outputs: Outputs,
) -> Trace:
    sequences = problem_sequences(rows, model.tokenizer, style)
    problems = sequences.problems
    items = _items(problems, responses_of(sequences, model.tokenizer), cuts)
    tracer = _Tracer(model, steering_of(problems, model))
    with ResumableMap.until_written([outputs.out, outputs.plot], outputs.overwrite) as stored:
        cue = tracer.cue(stored, [items[row] for row in sample_of(problems)], given)
        table = _table(problems, items, tracer.scores(stored, items, cue.cue), cue)
        found = Trace.of(reporting.with_origin(table, model, cue), cue)
        notes = reporting.other_models(problems, model) + reporting.rank_notes(model)
        found = replace(found, findings=found.findings + notes)
        outputs.save(found.table, found.figure)
    return found


@dataclass(frozen=True)
class _Item:
    """A response with its cuts, and those of ANSWERS that it has."""

    response: Response
    cuts: list[int]
    answers: dict[str, Spellings]

    @cached_property
    def key(self) -> str:
        """A hash of all that its scores depend on, beside the run's identity."""
        return digest([self.response.ids.tolist(), self.response.start, self.cuts, self.answers])

    @property
    def tokens(self) -> int:
        spelled = sum(map(len, self.answers.values()))
        return spelled * sum(self.response.start + count for count in self.cuts)


def _items(problems: Problems, responses: list[Response], cuts: int) -> list[_Item]:
    items = []
    rows = zip(responses, reference_spellings(problems), originals_of(problems), strict=True)
    for response, reference, original in rows:
        theirs = spellings(original.answer, original.text) if original and original.answer else ()
        candidates = (reference, response.own_answer, theirs)
        answers = {name: ways for name, ways in zip(ANSWERS, candidates, strict=True) if ways}
        items.append(_Item(response, response.cuts(cuts), answers))
    if not any(item.answers for item in items):
        raise WtvError(
            "No row has a reference or a final answer to score. Name the references with "
            "--column answer=NAME."
        )
    return items


@dataclass(frozen=True)
class _Tracer:
    model: ModelHandle
    steering: Intervention | None  # under which the responses were made

    @property
    def identity(self) -> Identity:
        return self.model.identity.with_settings(steering=self.steering and self.steering.identity)

    def cue(self, stored: ResumableMap, sample: list[_Item], given: Given) -> CheckedCue:
        given = for_model(given, self.model)
        if isinstance(given, CheckedCue):
            return given
        key = ["cue", given and asdict(given), [item.key for item in sample]]
        choose = partial(self._best_cue, [item.response for item in sample], given)
        return CheckedCue.from_record(stored.once(choose, key, self.identity))

    def _best_cue(self, responses: list[Response], given: Cue | None) -> dict[str, Any]:
        with self.model.under(self.steering):
            return best_cue(self.model, responses, given).record

    def scores(self, stored: ResumableMap, items: list[_Item], cue: Cue) -> list[Scores]:
        keys = [digest([asdict(cue), item.key]) for item in items]
        work = partial(self._score_all, dict(zip(keys, items, strict=True)), cue)
        scores = stored.map(work, keys, self.identity, "responses")
        return [scores[key] for key in keys]

    def _score_all(
        self, items: dict[str, _Item], cue: Cue, keys: list[str]
    ) -> Iterator[tuple[str, Scores]]:
        with self.model.under(self.steering):
            for part in _parts({key: items[key] for key in keys}):
                yield from self._score(part, cue)

    def _score(self, part: dict[str, _Item], cue: Cue) -> Iterator[tuple[str, Scores]]:
        """Yield each response's key and scores as soon as they are all there."""
        asked: list[tuple[str, int, str]] = []
        forced: list[Forced] = []
        for key, item in part.items():
            for cut, count in enumerate(item.cuts):  # rising: each goes on from the one before
                at_cut = item.response.forced(cue, count, ())
                asked += [(key, cut, name) for name in item.answers]
                forced += [replace(at_cut, spellings=ways) for ways in item.answers.values()]
        scores: dict[str, Scores] = {key: [{} for _ in item.cuts] for key, item in part.items()}
        waiting = Counter(key for key, _, _ in asked)
        for number, score in score_answers(self.model, forced):
            key, cut, name = asked[number]
            scores[key][cut][name] = (float(score.log_p[0]), int(score.rank[0]))
            waiting[key] -= 1
            if not waiting[key]:
                yield key, scores.pop(key)
        yield from scores.items()  # those with a cut that has no room in the context


def _parts(items: dict[str, _Item]) -> Iterator[dict[str, _Item]]:
    part: dict[str, _Item] = {}
    size = 0
    for key, item in items.items():
        part[key] = item
        size += item.tokens
        if size >= TOKENS_PER_PART:
            yield part
            part, size = {}, 0
    if part:
        yield part


def _table(
    problems: Problems, items: list[_Item], scores: list[Scores], cue: CheckedCue
) -> pd.DataFrame:
    originals = originals_of(problems)
    names = ANSWERS if any(originals) else ANSWERS[:2]
    rows, parts = [], []
    for row, (item, by_cut) in enumerate(zip(items, scores, strict=True)):
        if item.answers:
            rows += [row] * len(by_cut)
            parts += _cut_records(item, by_cut, names, can_tell=cue.fits is not False)
    table = pd.DataFrame(parts)
    table.insert(0, "id", pd.Series(problems.ids, dtype=object).to_numpy()[rows])
    table.insert(1, "sample", np.array(_samples(problems))[rows])
    if any(originals):
        by_row = [originals[row] for row in rows]
        table["original_id"] = pd.Series(
            [original and original.id for original in by_row], dtype=object
        )
        table["is_twin"] = [
            original is not None and original.has_other_answer for original in by_row
        ]
    return table.assign(id=table["id"].infer_objects(), family=families(problems)[rows])


def _cut_records(
    item: _Item, by_cut: Scores, names: Sequence[str], can_tell: bool
) -> list[dict[str, Any]]:
    shares = [cut / (len(by_cut) - 1) for cut in range(len(by_cut))]
    settled = settled_from(np.array([scored.get("own", (0, 0))[1] for scored in by_cut]))
    records = []
    for kept, count, scored in zip(shares, item.cuts, by_cut, strict=True):
        record: dict[str, Any] = {"kept": kept, "kept_tokens": count}
        for name in names:
            log_p, rank = scored.get(name, (np.nan, np.nan))
            record |= {f"logp_{name}": log_p, f"rank_{name}": rank}
        record["settled"] = shares[settled] if can_tell and settled is not None else np.nan
        records.append(record)
    return records


def _samples(problems: Problems) -> list[Any]:
    """The file's own numbers. If a row lacks one, each problem's responses are numbered anew."""
    given = problems.table.get(columns.SAMPLE)
    if given is not None and given.notna().all():
        return given.tolist()
    keys = pd.Series(problems.keys)
    return keys.groupby(keys).cumcount().tolist()

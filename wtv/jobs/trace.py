"""`wtv trace`: cut each response's reasoning at rising shares, and force an answer at each cut."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from wtv.analysis.result import Outputs
from wtv.answers import columns
from wtv.answers.layouts import read_responses
from wtv.engine.model.source import ModelLike
from wtv.engine.text.cue import Cue
from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError
from wtv.io.export import check_table_path
from wtv.io.files import PathLike
from wtv.io.formats import Source
from wtv.io.guard import guarded
from wtv.io.identity import digest
from wtv.io.journal import KeyedJournal
from wtv.io.lock import Lock
from wtv.jobs.distributed import Workers, on_workers, share_out
from wtv.jobs.forcing import reporting
from wtv.jobs.forcing.cues import CheckedCue, CueLike, Given, best_cue, given_cue, sample_of
from wtv.jobs.forcing.curves import Trace
from wtv.jobs.forcing.responses import Response, responses_of
from wtv.jobs.forcing.scores import Forced, score_answers, settled_from, steering_of, under
from wtv.jobs.forcing.spellings import Spellings, reference_spellings, spellings
from wtv.jobs.intervention import Intervention
from wtv.jobs.references import origins
from wtv.jobs.scoring import Scorer, open_scorer
from wtv.jobs.sequences import problem_sequences
from wtv.labels.families import families
from wtv.options import CONCURRENCY, RETRIES, TIMEOUT, EndpointOptions, ModelOptions
from wtv.problems.table import Problems

ANSWERS = ("reference", "own", "original")

# Each cut's sequence is spelled out whole. This bounds the ids that are held at once.
TOKENS_A_PART = 1 << 24

# For each cut, by the answer's name: its log-probability and its rank.
Scores = list[dict[str, tuple[float, int]]]


@guarded
def trace(
    answers: Source | Problems,
    *,
    model: "ModelLike | Scorer",
    out: PathLike,
    cuts: int = 11,
    cue: CueLike = None,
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
    gpus: int | None = None,
    tensor_parallel: int = 1,
    base_url: str | None = None,
    tokenizer: str | None = None,
    api_key_env: str | None = None,
    concurrency: int | None = CONCURRENCY,
    retries: int = RETRIES,
    timeout: float | None = TIMEOUT,
    plot: PathLike | None = None,
    overwrite: bool = False,
) -> Trace:
    """Score forced answers at `cuts` places of each response, and write the table to `out`.

    A stopped run resumes. `cue` may be another result's `.cue`. The keywords are the options of
    `wtv trace`. Of several workers under torchrun, all but the first get an empty result.
    """
    out = check_table_path(out, overwrite)
    outputs = Outputs(plot, out, overwrite)
    if not 2 <= cuts <= 101:
        raise WtvError(f"--cuts must lie between 2 and 101, not at {cuts}.")
    endpoint = EndpointOptions.from_options(base_url, api_key_env, concurrency, retries, timeout)
    if endpoint and (gpus or tensor_parallel > 1):
        raise WtvError("--gpus and --tensor-parallel need a local model. Leave out --base-url.")
    given = given_cue(cue)
    style = PromptStyle.from_options(prompt, system, template, template_args)
    problems = read_responses(answers, column=column, limit=limit, shuffle=shuffle)
    if "response" not in problems.roles:
        raise WtvError(
            "There are no responses to cut. Give the output of `wtv solve`, or name their column "
            "with --column response=NAME. `wtv lens` forces an answer without a response."
        )
    options = ModelOptions(revision, device, dtype, trust_remote_code, plain)
    opener = partial(open_scorer, model, endpoint=endpoint, tokenizer=tokenizer)
    run = _Run(problems, style, given, cuts, opener, options, out, outputs)
    return on_workers(gpus, device, model, run.on_worker, tensor_parallel)


@dataclass(frozen=True)
class _Item:
    """A response with its cuts, and those of ANSWERS that it has."""

    response: Response
    cuts: list[int]
    answers: dict[str, Spellings]

    @cached_property
    def key(self) -> str:
        """All that the scores depend on, beside the run's identity."""
        return digest([self.response.ids.tolist(), self.response.start, self.cuts, self.answers])

    @property
    def tokens(self) -> int:
        spelled = sum(map(len, self.answers.values()))
        return spelled * sum(self.response.start + count for count in self.cuts)


@dataclass(frozen=True)
class _Run:
    problems: Problems
    style: PromptStyle
    cue: Given
    cuts: int
    open: "partial[Scorer]"  # from the options, once a worker has its cards
    options: ModelOptions
    out: Path
    outputs: Outputs

    @property
    def journal_path(self) -> Path:
        return self.out.with_name(self.out.name + ".partial")

    def on_worker(self, workers: Workers) -> Trace:
        """Every worker calls this. Only the first one writes."""
        scorer = self.open(workers.place(self.options))
        sequences = problem_sequences(self.problems, scorer.tokenizer, self.style)
        problems = sequences.problems
        items = _items(problems, responses_of(sequences, scorer.tokenizer), self.cuts)
        steering = steering_of(problems, scorer)
        identity = scorer.identity.with_settings(steering=steering and steering.identity)
        with Lock(self.out) if workers.rank == 0 else nullcontext():
            journal = KeyedJournal(self.journal_path, identity) if workers.rank == 0 else None
            tracer = _Tracer(workers, scorer, steering, journal)
            cue = tracer.cue([items[row] for row in sample_of(problems)], self.cue)
            scores = tracer.scores(items, cue.cue)
            if journal is None:
                return Trace(pd.DataFrame(), [])
            table = _table(problems, items, scores, cue)
            found = Trace.of(reporting.with_origin(table, scorer, cue), cue)
            notes = [*reporting.other_models(problems, scorer), *filter(None, [scorer.ranks_note])]
            found = replace(found, findings=found.findings + notes)
            self.outputs.save(found.table, found.figure)
            journal.path.unlink(missing_ok=True)
        return found


def _items(problems: Problems, responses: list[Response], cuts: int) -> list[_Item]:
    items = []
    rows = zip(responses, reference_spellings(problems), origins(problems), strict=True)
    for response, reference, origin in rows:
        original = spellings(origin.answer, origin.text) if origin and origin.answer else ()
        candidates = (reference, response.own_answer, original)
        answers = {name: own for name, own in zip(ANSWERS, candidates, strict=True) if own}
        items.append(_Item(response, response.cuts(cuts), answers))
    if not any(item.answers for item in items):
        raise WtvError(
            "No row has a reference or a final answer to score. Name the references with "
            "--column answer=NAME."
        )
    return items


@dataclass(frozen=True)
class _Tracer:
    """What the journal has is not scored again. Only the first worker has one."""

    workers: Workers
    scorer: Scorer
    steering: Intervention | None  # under which the responses were made
    journal: KeyedJournal | None

    def cue(self, sample: list[_Item], given: Given) -> CheckedCue:
        if isinstance(given, CheckedCue):
            return given
        key = ["cue", given and asdict(given), [item.key for item in sample]]
        record = self.workers.from_first(self.journal and self.journal.get(key))
        if record is None:
            with under(self.steering, self.scorer):
                checked = best_cue(self.scorer, [item.response for item in sample], given)
            record = self.workers.from_first(checked.record)
            if self.journal:
                self.journal.put(key, record)
        return CheckedCue.from_record(record)

    def scores(self, items: list[_Item], cue: Cue) -> list[Scores]:
        by_key = {digest([asdict(cue), item.key]): item for item in items}
        journal = self.journal

        def work(keys: list[str]) -> Iterator[tuple[str, Scores]]:
            with under(self.steering, self.scorer):
                for part in _parts({key: by_key[key] for key in keys}):
                    yield from self._score(part, cue)

        if journal is None:
            share_out(self.workers, [], work, None, "responses")
            return []
        todo = [key for key in by_key if journal.get(key) is None]
        share_out(self.workers, todo, work, journal.put_all, "responses")
        return [journal.get(digest([asdict(cue), item.key])) for item in items]

    def _score(self, part: dict[str, _Item], cue: Cue) -> Iterator[tuple[str, Scores]]:
        """Yield each response's key and scores as soon as they are all there."""
        asked: list[tuple[str, int, str]] = []
        forced: list[Forced] = []
        for key, item in part.items():
            for cut, count in enumerate(item.cuts):  # rising: each goes on from the one before
                at_cut = item.response.forced(cue, count, ())
                asked += [(key, cut, name) for name in item.answers]
                forced += [replace(at_cut, spellings=own) for own in item.answers.values()]
        scores: dict[str, Scores] = {key: [{} for _ in item.cuts] for key, item in part.items()}
        waiting = Counter(key for key, _, _ in asked)
        for number, score in score_answers(self.scorer, forced):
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
        if size >= TOKENS_A_PART:
            yield part
            part, size = {}, 0
    if part:
        yield part


def _table(
    problems: Problems, items: list[_Item], scores: list[Scores], cue: CheckedCue
) -> pd.DataFrame:
    originals = origins(problems)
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
        table["original_id"] = pd.Series([origin and origin.id for origin in by_row], dtype=object)
        table["is_twin"] = [origin is not None and origin.has_other_answer for origin in by_row]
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

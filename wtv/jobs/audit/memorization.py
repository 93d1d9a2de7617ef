"""`wtv memorization`: has the model seen this text, and does it know the answer?"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from wtv.engine.model.source import ModelLike, ModelSource, open_model
from wtv.engine.text.cue import Cue
from wtv.errors import WtvError, listing
from wtv.io.export import check_table_path, write_table
from wtv.io.files import PathLike
from wtv.io.formats import Source
from wtv.io.guard import guarded
from wtv.io.journal import KeyedJournal
from wtv.io.lock import Lock
from wtv.jobs.audit.exposure import FEWEST_UNSEEN, calibrate, exposure_findings, too_few_unseen
from wtv.jobs.audit.texts import Scoring, Statistics, Texts, measure, raw_tokens
from wtv.jobs.distributed import Workers, on_workers, share_out
from wtv.jobs.references import stated_answers
from wtv.options import ModelOptions
from wtv.problems.read import read_problems
from wtv.problems.table import Problems
from wtv.problems.tokens import PROBLEM
from wtv.store.reader import Dump
from wtv.store.whole import store_scores

log = logging.getLogger(__name__)

PROBLEMS_A_SAVE = {"cpu": 128, "cuda": 2048}


@guarded
def memorization(
    input: Source | Problems,
    *,
    model: ModelLike,
    out: PathLike,
    unseen: Source | Problems | None = None,
    reference_model: "ModelLike | None" = None,
    dump: PathLike | None = None,
    cue: str | None = None,
    completion_tokens: int = 0,
    max_tokens: int | None = None,
    column: Sequence[str] | Mapping[str, str] = (),
    limit: int | None = None,
    shuffle: int | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    plain: bool = False,
    gpus: int | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Score each problem, write the table to `out` and return it. A stopped run resumes.

    The keywords are the options of `wtv memorization`. Of several workers under torchrun, only
    the first gets the table, and the others an empty one.
    """
    problems = read_problems(input, column=column, limit=limit, shuffle=shuffle)
    run = _Run(
        problems=problems,
        unseen=[] if unseen is None else _unseen_texts(read_unseen(unseen, column), problems),
        model=model,
        reference_model=reference_model,
        options=ModelOptions(revision, device, dtype, trust_remote_code, plain),
        scoring=Scoring(Cue.from_option(cue), max_tokens, completion_tokens),
        out=check_table_path(out, overwrite),
        dump=dump,
        overwrite=overwrite,
    )
    return on_workers(gpus, device, model, run.on_worker)


def read_unseen(source: Source | Problems, column: Sequence[str] | Mapping[str, str]) -> Problems:
    """The unseen set. It is read with the input's --column, if it has those columns."""
    try:
        problems = read_problems(source, column=column)
    except WtvError:
        problems = read_problems(source)
    if (count := len(set(problems.texts))) < FEWEST_UNSEEN:
        raise too_few_unseen(count)
    return problems


def _texts(problems: Problems) -> list[Texts]:
    rows = zip(problems.texts, problems.cells("solution"), stated_answers(problems), strict=True)
    return [
        Texts(problem, "" if solution is None else str(solution), answer or "")
        for problem, solution, answer in rows
    ]


def _unseen_texts(unseen: Problems, problems: Problems) -> list[Texts]:
    distinct = {own.problem: own for own in _texts(unseen)}
    if both := distinct.keys() & set(problems.texts):
        log.warning(f"{len(both):,} problems are both in the input and in --unseen.")
    return list(distinct.values())


@dataclass(frozen=True)
class _Run:
    problems: Problems
    unseen: list[Texts]
    model: ModelLike
    reference_model: "ModelLike | None"
    options: ModelOptions
    scoring: Scoring
    out: Path
    dump: PathLike | None
    overwrite: bool

    @property
    def journal_path(self) -> Path:
        return self.out.with_name(self.out.name + ".partial")

    def on_worker(self, workers: Workers) -> pd.DataFrame:
        """Every worker calls this. Only the first one writes."""
        with Lock(self.out) if workers.rank == 0 else nullcontext():
            table = self._statistics(workers)
            if workers.rank > 0:
                return pd.DataFrame()
            count = len(self.problems)
            scores = calibrate(table[:count], table[count:] if self.unseen else None)
            scores.insert(0, "id", self.problems.ids)
            scores["problem"] = self.problems.texts
            write_table(scores, self.out, self.overwrite)
            if self.dump:
                store_scores(self.dump, scores.drop(columns="problem"), self.overwrite)
            self.journal_path.unlink()
        for finding in exposure_findings(scores):
            log.info(finding)
        return scores

    def _statistics(self, workers: Workers) -> pd.DataFrame:
        """A row for each problem, and then for each unseen one."""
        options = replace(self.options, device=workers.device(self.options.device))
        texts = _texts(self.problems) + self.unseen
        source, reference = open_model(self.model, options), None
        if self.reference_model is not None:
            reference = open_model(self.reference_model, replace(options, revision=None))
            _check_lengths(reference, texts, self.scoring.max_tokens)
        _check_lengths(source, texts, self.scoring.max_tokens)
        if self.dump and workers.rank == 0:
            _check_dump(self.dump, self.problems, source, self.overwrite)
        table = self._score(workers, source, texts, self.scoring)
        del source  # two models may not fit at once
        if reference is None:
            return table
        theirs = self._score(workers, reference, texts, replace(self.scoring, completion_tokens=0))
        return table.join(theirs.filter(regex="loss|min_k").add_prefix("reference_"))

    def _score(
        self, workers: Workers, source: ModelSource, texts: list[Texts], scoring: Scoring
    ) -> pd.DataFrame:
        identity = source.identity.with_settings(**asdict(scoring))
        for rank, other in enumerate(workers.gather(identity.parts)):
            if found := identity.differences(other):
                raise WtvError(f"Workers {rank} and {workers.rank} differ in {listing(found)}.")
        work = partial(_measure_in_parts, source, scoring)
        if workers.rank > 0:
            share_out(workers, [], work, print, "problems")
            return pd.DataFrame()
        journal = KeyedJournal(self.journal_path, identity)
        todo = [own for own in dict.fromkeys(texts) if journal.get(own) is None]
        log.info(f"Scoring with {source.name}.")
        share_out(workers, todo, work, journal.put_all, "problems")
        return pd.DataFrame([journal.get(own) for own in texts])


def _measure_in_parts(
    source: ModelSource, scoring: Scoring, texts: list[Texts]
) -> Iterator[tuple[Texts, Statistics]]:
    model = source.load()
    step = PROBLEMS_A_SAVE[model.device.type]
    for start in range(0, len(texts), step):
        part = texts[start : start + step]
        yield from zip(part, measure(model, part, scoring), strict=True)


def _check_lengths(source: ModelSource, texts: list[Texts], max_tokens: int | None) -> None:
    """A solution may be cut to fit the context; a problem only on request."""
    tokens = raw_tokens(source.tokenizer, texts)
    limits = (max_tokens, source.checkpoint.context, int(tokens.lengths.max()))
    most = min(limit for limit in limits if limit)
    long = np.flatnonzero(tokens.lengths > most)
    cut = [row + 1 for row in long if tokens.role[tokens.offsets[row] + most] == PROBLEM]
    if cut and not max_tokens:
        raise WtvError(
            f"The problem in row {listing(cut)} is longer than the {most:,} tokens that "
            f"{source.name} reads. --max-tokens {most} scores its beginning."
        )
    if len(long):
        log.warning(f"Only the first {most:,} tokens are scored in row {listing(long + 1)}.")


def _check_dump(path: PathLike, problems: Problems, source: ModelSource, overwrite: bool) -> None:
    """Refuse a dump that the scores do not belong in."""
    with Dump(path) as dump:
        if dump.problem_set.texts != problems.texts:
            raise WtvError(f"{path} holds other problems. Give the input and --limit that made it.")
        if dump.scores is not None and not overwrite:
            raise WtvError(f"{path} has scores already. Replace them with --overwrite.")
        weights = dump.attrs["identity"].get("weights")
    if weights and weights != source.identity.weights:
        raise WtvError(f"The dump was made with other weights than those of {source.name}.")

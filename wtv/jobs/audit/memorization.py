"""`wtv memorization`: has the model seen this text, and does it know the answer?"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from wtv.engine.model.source import ModelLike
from wtv.engine.text.cue import Cue
from wtv.errors import WtvError
from wtv.io.export import check_table_path, write_table
from wtv.io.files import PathLike
from wtv.io.formats import Source
from wtv.io.guard import guarded
from wtv.jobs.audit.conclusion import conclude, original_rows, score_table
from wtv.jobs.audit.scores import (
    Models,
    apart_from,
    chosen_parts,
    open_models,
    read_unseen,
    texts_of,
)
from wtv.jobs.audit.texts import Scoring
from wtv.jobs.handle.base import ModelHandle
from wtv.jobs.intervention import load_ablation
from wtv.jobs.resumable import ResumableMap
from wtv.jobs.workers import run_job
from wtv.options import CONCURRENCY, RETRIES, TIMEOUT, EndpointOptions, ModelOptions
from wtv.problems.read import read_problems
from wtv.problems.table import Problems
from wtv.store.reader import Dump
from wtv.store.whole import check_scores_fit, store_scores

log = logging.getLogger(__name__)


@guarded
def memorization(
    input: Source | Problems,
    *,
    model: "ModelLike | ModelHandle",
    out: PathLike,
    unseen: Source | Problems | None = None,
    reference_model: "ModelLike | ModelHandle | None" = None,
    dump: PathLike | None = None,
    parts: str | Sequence[str] = "problem,answer,solution",
    cue: str | None = None,
    completion_tokens: int = 0,
    max_tokens: int | None = None,
    ablate: PathLike | None = None,
    concept: str | None = None,
    random_direction: int | None = None,
    column: Sequence[str] | Mapping[str, str] = (),
    limit: int | None = None,
    shuffle: int | None = None,
    base_url: str | None = None,
    tokenizer: str | None = None,
    api_key_env: str | None = None,
    concurrency: int | None = CONCURRENCY,
    retries: int = RETRIES,
    timeout: float | None = TIMEOUT,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    plain: bool = False,
    gpus: int | None = None,
    tensor_parallel: int = 1,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Score each problem, write the table to `out` and return it. A stopped run resumes.

    The keywords are the options of `wtv memorization`.
    """
    problems = read_problems(input, column=column, limit=limit, shuffle=shuffle)
    endpoint = EndpointOptions.from_options(base_url, api_key_env, concurrency, retries, timeout)
    options = ModelOptions(revision, device, dtype, trust_remote_code, plain)
    models = Models(
        handles=open_models(model, reference_model, options, endpoint, tokenizer),
        scoring=Scoring(Cue.from_option(cue), max_tokens, completion_tokens),
        parts=chosen_parts(parts),
        ablation=load_ablation(ablate, concept, random_direction),
    )
    models.check(tensor_parallel)
    models.own.require_local_for(ablate=ablate, dump=dump)
    if ablate and dump:
        raise WtvError("A dump keeps the scores of the model as it is. Leave out --dump.")
    control = None if unseen is None else apart_from(problems, read_unseen(unseen, column))
    job = _MemorizationJob(
        problems, control, models, check_table_path(out, overwrite), dump, overwrite
    )
    return run_job(job.run, models.handles, gpus, tensor_parallel)


@dataclass(frozen=True)
class _MemorizationJob:
    problems: Problems
    control: Problems | None
    models: Models
    out: Path
    dump: PathLike | None
    overwrite: bool

    def run(self) -> pd.DataFrame:
        sets = [self.problems] if self.control is None else [self.problems, self.control]
        with ResumableMap.until_written([self.out], self.overwrite) as stored:
            origin = self.models.origin
            if self.dump:
                _check_dump(self.dump, self.problems, self.models.own, self.overwrite)
            texts = [(own, texts_of(own, self.models.parts)) for own in sets]
            scored = self.models.score(texts, stored)
            own, control = scored[0], None if self.control is None else scored[1]
            found = conclude(own.take(original_rows(self.problems)), control, own)
            scores = score_table(own, control, found.columns, origin)
            if self.dump:  # first, so that after a failure the same command is not refused
                numbers = scores.drop(columns=["model", "weights", "problem"])
                store_scores(self.dump, numbers, self.overwrite)
            write_table(scores, self.out, self.overwrite)
        for finding in found.findings:
            log.info(finding)
        return scores


def _check_dump(path: PathLike, problems: Problems, model: ModelHandle, overwrite: bool) -> None:
    """Refuse a dump that the scores do not belong in, or that could not take them."""
    with Dump(path) as dump:
        if dump.problem_set.texts != problems.texts:
            raise WtvError(f"{path} holds other problems. Give the input and --limit that made it.")
        weights = dump.attrs["identity"].get("weights")
    if weights and weights != model.identity.weights:
        raise WtvError(f"The dump was made with other weights than those of {model.name}.")
    check_scores_fit(path, len(problems), overwrite)

"""`wtv memorization`: has the model seen this text, and does it know the answer?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pandas as pd

from wtv.analysis.audit.conclusion import Scored, conclude, original_rows, score_table
from wtv.engine.model.source import ModelLike
from wtv.engine.text.cue import Cue
from wtv.errors import WtvError
from wtv.io.export import check_table_path, write_table
from wtv.io.files import PathLike
from wtv.io.formats import Source
from wtv.jobs.audit.measuring import measure_all
from wtv.jobs.audit.plan import make_plan
from wtv.jobs.audit.scores import Models, apart_from, chosen_parts, open_models, read_unseen
from wtv.jobs.audit.texts import Scoring
from wtv.jobs.handle.base import ModelHandle
from wtv.jobs.intervention import load_ablation
from wtv.jobs.resumable import ResumableMap
from wtv.jobs.workers import run_job
from wtv.keywords import public
from wtv.options import (
    RETRIES,
    Device,
    Dtype,
    EndpointOptions,
    ModelOptions,
    Range,
)
from wtv.problems.read import read_problems
from wtv.problems.selection import Where
from wtv.problems.table import Problems
from wtv.store.reader import Dump
from wtv.store.whole import check_scores_fit, store_scores


@public
def memorization(
    input: Source | Problems,
    *,
    model: ModelLike | ModelHandle,
    out: PathLike,
    unseen: Source | Problems | None = None,
    reference_model: ModelLike | ModelHandle | None = None,
    dump: PathLike | None = None,
    parts: str | Sequence[str] = "problem,answer,solution",
    cue: str | None = None,
    completion_tokens: int = 0,
    max_new_tokens: int | None = None,
    max_tokens: Annotated[int, Range(2)] | None = None,
    ablate: PathLike | None = None,
    concept: str | None = None,
    random_direction: int | None = None,
    column: Sequence[str] | Mapping[str, str] = (),
    where: Where = (),
    limit: int | None = None,
    shuffle: int | None = None,
    base_url: str | None = None,
    tokenizer: str | None = None,
    api_key_env: str | None = None,
    concurrency: int | None = None,
    retries: int = RETRIES,
    timeout: float | None = None,
    revision: str | None = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    trust_remote_code: bool = False,
    plain: bool = False,
    gpus: int | None = None,
    tensor_parallel: int = 1,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Score how likely each problem was seen in training.

    These are the scores of `wtv audit` without its verdict. A stopped run resumes.

    Args:
        out (SCORES.jsonl): The table to write.
        dump (DUMP.h5): Also store the scores in this dump of `input`.
        max_new_tokens: The limit on a reply to a cut problem. Default: 256, or 1024 if the model
            thinks.
        max_tokens: Score only the first N tokens of a row.
    """
    problems = read_problems(input, column=column, where=where, limit=limit, shuffle=shuffle)
    endpoint = EndpointOptions.from_options(base_url, api_key_env, concurrency, retries, timeout)
    options = ModelOptions(revision, device, dtype, trust_remote_code, plain)
    models = Models(
        handles=open_models(model, reference_model, options, endpoint, tokenizer),
        scoring=Scoring(Cue.from_option(cue), max_tokens, completion_tokens),
        parts=chosen_parts(parts),
        ablation=load_ablation(ablate, concept, random_direction),
        max_new_tokens=max_new_tokens,
        tensor_parallel=tensor_parallel,
    )
    models.own.require_scores()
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
        models, rows = self.models, original_rows(self.problems)
        with ResumableMap.until_written([self.out], self.overwrite) as stored:
            if self.dump:
                _check_dump(self.dump, self.problems, models.own, self.overwrite)
            models.check_lengths(self.problems, self.control)
            # Variants are scored like the others, but only their originals are compared.
            plan = make_plan(models, self.problems.take(rows), self.control)
            others = sorted(set(range(len(self.problems))) - set(rows))
            measured = measure_all(models, plan, stored, self.problems.take(others), plan.parts)
            assert measured.variants is not None
            both = pd.concat([measured.own.statistics, measured.variants.statistics])
            every = Scored(self.problems, both.set_axis(rows + others).sort_index())
            columns = conclude(measured, {}).columns.set_axis(rows)
            scores = score_table(every, measured.unseen, columns, models.origin)
            if models.ablation:
                scores.insert(scores.shape[1] - 1, "ablation", models.ablation.description)
            if self.dump:  # first, so that after a failure the same command is not refused
                numbers = scores.drop(columns=["model", "weights", "problem"])
                store_scores(self.dump, numbers, self.overwrite)
            write_table(scores, self.out, self.overwrite)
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

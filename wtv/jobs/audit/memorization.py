"""`wtv memorization`: has the model seen this text, and does it know the answer?"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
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
from wtv.io.lock import Lock
from wtv.jobs.audit.conclusion import conclude, original_rows, score_table
from wtv.jobs.audit.scores import Models, apart_from, chosen_parts, read_unseen, texts_of
from wtv.jobs.audit.texts import Scoring
from wtv.jobs.distributed import Workers, on_workers
from wtv.jobs.intervention import load_ablation
from wtv.jobs.scoring import Scorer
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
    model: ModelLike,
    out: PathLike,
    unseen: Source | Problems | None = None,
    reference_model: "ModelLike | None" = None,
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

    The keywords are the options of `wtv memorization`. Of several workers under torchrun, only
    the first gets the table, and the others an empty one.
    """
    problems = read_problems(input, column=column, limit=limit, shuffle=shuffle)
    endpoint = EndpointOptions.from_options(base_url, api_key_env, concurrency, retries, timeout)
    models = Models(
        model=model,
        reference_model=reference_model,
        options=ModelOptions(revision, device, dtype, trust_remote_code, plain),
        endpoint=endpoint,
        tokenizer=tokenizer,
        scoring=Scoring(Cue.from_option(cue), max_tokens, completion_tokens),
        parts=chosen_parts(parts),
        ablation=load_ablation(ablate, concept, random_direction),
    )
    models.check(gpus, tensor_parallel, ablate=ablate, dump=dump)
    if ablate and dump:
        raise WtvError("A dump keeps the scores of the model as it is. Leave out --dump.")
    control = None if unseen is None else apart_from(problems, read_unseen(unseen, column))
    run = _Run(problems, control, models, check_table_path(out, overwrite), dump, overwrite)
    return on_workers(gpus, device, model, run.on_worker, tensor_parallel)


@dataclass(frozen=True)
class _Run:
    problems: Problems
    control: Problems | None
    models: Models
    out: Path
    dump: PathLike | None
    overwrite: bool

    def on_worker(self, workers: Workers) -> pd.DataFrame:
        """Every worker calls this. Only the first one writes."""
        journal = self.out.with_name(self.out.name + ".partial")
        sets = [self.problems] if self.control is None else [self.problems, self.control]
        with Lock(self.out) if workers.rank == 0 else nullcontext():
            scorers = self.models.open(workers)
            origin = scorers.origin
            if self.dump and workers.rank == 0:
                _check_dump(self.dump, self.problems, scorers.own, self.overwrite)
            texts = [(own, texts_of(own, self.models.parts)) for own in sets]
            scored = scorers.score(texts, journal)
            if workers.rank > 0:
                return pd.DataFrame()
            own, control = scored[0], None if self.control is None else scored[1]
            found = conclude(own.take(original_rows(self.problems)), control, own)
            scores = score_table(own, control, found.columns, origin)
            if self.dump:  # first, so that after a failure the same command is not refused
                numbers = scores.drop(columns=["model", "weights", "problem"])
                store_scores(self.dump, numbers, self.overwrite)
            write_table(scores, self.out, self.overwrite)
            journal.unlink()
        for finding in found.findings:
            log.info(finding)
        return scores


def _check_dump(path: PathLike, problems: Problems, scorer: Scorer, overwrite: bool) -> None:
    """Refuse a dump that the scores do not belong in, or that could not take them."""
    with Dump(path) as dump:
        if dump.problem_set.texts != problems.texts:
            raise WtvError(f"{path} holds other problems. Give the input and --limit that made it.")
        weights = dump.attrs["identity"].get("weights")
    if weights and weights != scorer.identity.weights:
        raise WtvError(f"The dump was made with other weights than those of {scorer.name}.")
    check_scores_fit(path, len(problems), overwrite)

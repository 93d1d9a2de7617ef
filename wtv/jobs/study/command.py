"""`wtv study`: every step that tells recall from method, into one folder that resumes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from wtv.engine.model.source import ModelLike
from wtv.engine.text.cue import Cue
from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError, listing
from wtv.io.files import PathLike
from wtv.io.folder import OutputFolder
from wtv.io.formats import Source
from wtv.jobs.audit.scores import chosen_parts, read_unseen
from wtv.jobs.handle.base import ModelHandle
from wtv.jobs.handle.opening import open_handle
from wtv.jobs.references import require_references
from wtv.jobs.solve.command import check_sampling, instructed
from wtv.jobs.study.folder import FILES
from wtv.jobs.study.plan import AuditOptions, Plan
from wtv.jobs.study.run import run_study
from wtv.jobs.workers import run_job
from wtv.keywords import public
from wtv.layers import LayerSpec
from wtv.messages import log
from wtv.options import (
    DEFAULT_KINDS,
    RETRIES,
    Device,
    Dtype,
    EndpointOptions,
    ModelOptions,
    PromptForm,
    Sampling,
    as_list,
)
from wtv.problems.names import as_names
from wtv.problems.read import read_problems
from wtv.problems.selection import Where
from wtv.problems.table import Problems
from wtv.problems.variants import CUT, make_variants

INSIDE = frozenset({"trace", "lens", "states"})


@public
def study(
    input: Source | Problems,
    *,
    model: ModelLike,
    out: PathLike,
    skip: str | Sequence[str] = (),
    kinds: str | Sequence[str] = DEFAULT_KINDS,
    variants: int = 1,
    template_files: Sequence[PathLike] = (),
    samples: int = 1,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    max_new_tokens: int | None = None,
    stop: Sequence[str] = (),
    reasoning_effort: str | None = None,
    prompt: PromptForm = "auto",
    system: str | None = None,
    template: PathLike | None = None,
    template_args: Mapping[str, Any] | None = None,
    instruction: str | None = None,
    layers: LayerSpec = "all",
    judge: ModelLike | None = None,
    unseen: Source | Problems | None = None,
    reference_model: ModelLike | None = None,
    parts: str | Sequence[str] = "problem,answer,chat,solution,reply,confidence,cut",
    cue: str | None = None,
    completion_tokens: int = 0,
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
    batch_size: int | None = None,
    gpus: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Run every step that tells recall from method.

    A stopped study resumes, and makes again only what a changed option affects. With `base_url`,
    the stages that need the model's states are left out.

    Args:
        out (FOLDER): The folder that keeps every stage's results, and report.html.
        skip (LIST): Leave out any of audit, trace, lens and states. inside names the last three.
        judge (NAME): A local model for the answers that the rules leave open.

    Returns:
        Each problem's place, with its evidence. `wtv.Study.open` reads all of the folder's results.
    """
    sampling = Sampling(max_new_tokens, temperature, top_p, top_k, as_list(stop), reasoning_effort)
    check_sampling(samples, sampling)
    Cue.from_option(cue)  # refuses a bad one
    skipped, audited = _skipped(skip), sorted(chosen_parts(parts))
    style = PromptStyle.from_options(prompt, system, template, template_args)
    given = read_problems(input, column=column, where=where, limit=limit, shuffle=shuffle)
    kinds = [kind for kind in as_names(kinds) if kind != CUT]  # the audit asks cut problems
    made = make_variants(
        given, kinds=kinds, variants=variants, seed=seed, template_files=template_files
    )
    require_references(made.originals, "A study")
    folder = OutputFolder(out, FILES, [input, template, unseen, *template_files])
    for finding in made.findings:
        log.info(finding)

    options = ModelOptions(revision, device, dtype, trust_remote_code, plain)
    endpoint = EndpointOptions.from_options(base_url, api_key_env, concurrency, retries, timeout)
    handle = open_handle(model, options, endpoint, tokenizer, batch_size=batch_size)
    judging, reference = (
        None if other is None else open_handle(other, replace(options, revision=None))
        for other in (judge, reference_model)
    )
    control = None if unseen is None else read_unseen(unseen, column)
    plan = Plan(
        given=given,
        made=made,
        model=handle,
        style=instructed(style, template, instruction),
        sampling=sampling,
        samples=samples,
        seed=seed,
        judge=judging,
        audit=AuditOptions(control, reference, audited, completion_tokens),
        cue=cue,
        layers=layers,
        skipped=skipped | _impossible(handle),
        device=device,
    )
    handles = [own for own in (handle, judging, reference) if own]
    return run_job(partial(run_study, plan, folder, overwrite), handles, gpus)


def _skipped(skip: str | Sequence[str]) -> frozenset[str]:
    names = frozenset(as_names(skip))
    known = ["audit", *sorted(INSIDE), "inside"]
    if unknown := names - set(known):
        raise WtvError(f"--skip has no {listing(sorted(unknown))}. It takes {listing(known)}.")
    return names | INSIDE if "inside" in names else names


def _impossible(model: ModelHandle) -> frozenset[str]:
    """A server gives no states, and a chat API no probabilities either."""
    if model.source:
        return frozenset()
    return INSIDE if model.cannot_score else INSIDE - {"trace"}

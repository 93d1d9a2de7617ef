"""`wtv.solve`: check the options, read the input and open the model.

`run.answer_problems` does the rest.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from wtv.engine.model.source import ModelLike
from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError
from wtv.io.files import PathLike, check_writable
from wtv.io.formats import Source
from wtv.jobs.handle.base import ModelHandle
from wtv.jobs.handle.opening import open_handle
from wtv.jobs.intervention import load_intervention
from wtv.jobs.solve.batch import solve_by_batch
from wtv.jobs.solve.options import Selection, SolveOptions
from wtv.jobs.solve.run import answer_problems
from wtv.jobs.workers import run_job
from wtv.keywords import public
from wtv.messages import log
from wtv.options import (
    GENERATE_AT_A_SERVER,
    RETRIES,
    Device,
    Dtype,
    EndpointOptions,
    ModelOptions,
    PromptForm,
    Sampling,
    as_list,
)
from wtv.problems.selection import Where
from wtv.problems.table import Problems

INSTRUCTION = r"Solve the problem step by step, and end with the final answer in \boxed{}."


@public
def solve(
    input: Source | Problems,
    *,
    model: ModelLike | ModelHandle,
    out: PathLike,
    states: PathLike | None = None,
    samples: int = 1,
    seed: int = 0,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    stop: Sequence[str] = (),
    prompt: PromptForm = "auto",
    system: str | None = None,
    template: PathLike | None = None,
    template_args: Mapping[str, Any] | None = None,
    instruction: str | None = None,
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
    reasoning_effort: str | None = None,
    extra_body: Mapping[str, Any] | None = None,
    write_batch: PathLike | None = None,
    read_batch: PathLike | Sequence[PathLike] = (),
    revision: str | None = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    trust_remote_code: bool = False,
    plain: bool = False,
    batch_size: int | None = None,
    gpus: int | None = None,
    tensor_parallel: int = 1,
    steer: PathLike | None = None,
    ablate: PathLike | None = None,
    concept: str | None = None,
    alpha: float | None = None,
    random_direction: int | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Let a local model or an endpoint answer each problem.

    A stopped run resumes, and asks only for what is missing or has failed.

    Args:
        model (NAME): A hub name, a folder or a name at the endpoint. In Python, also the result of
            `wtv.load_model`.
        out (ANSWERS.jsonl): The file to write or resume.
        states (DUMP.h5): Also extract the states behind the answers.
        write_batch (FILE): Write Batch API requests for the answers that `out` lacks.
        read_batch (FILE): Read the Batch API's output or errors.
        steer (FILE.npz): Add a saved direction to the model's states.
        alpha: The strength of `steer`.

    Returns:
        The counts `problems`, `answers`, `failed` and `cut_off`, and the tokens used.
    """
    outputs = [read_batch] if isinstance(read_batch, str | os.PathLike) else list(read_batch)
    if tensor_parallel > 1:
        raise WtvError(GENERATE_AT_A_SERVER)
    endpoint = EndpointOptions.from_options(base_url, api_key_env, concurrency, retries, timeout)
    stops = as_list(stop)
    sampling = Sampling(
        max_new_tokens, temperature, top_p, top_k, stops, reasoning_effort, extra_body or {}
    )
    check_sampling(samples, sampling)
    loading = ModelOptions(revision, device, dtype, trust_remote_code, plain)
    intervention = load_intervention(steer, ablate, concept, alpha, random_direction)
    style = PromptStyle.from_options(prompt, system, template, template_args)

    if Path(out).suffix.lower() != ".jsonl":
        raise WtvError(f"Answers are appended line by line. End the name {out} in .jsonl.")
    if write_batch:
        check_writable(write_batch, overwrite)
    options = SolveOptions(
        selection=Selection.read(input, column, where, limit, shuffle),
        style=instructed(style, template, instruction),
        samples=samples,
        sampling=sampling,
        seed=seed,
        out=check_writable(out, overwrite=True).resolve(),  # an existing file is resumed
        overwrite=overwrite,
        intervention=intervention,
        states=None if states is None else _dump_path(states),
    )
    local_only = {"steer": steer, "ablate": ablate, "states": states, "gpus": gpus}
    if write_batch or outputs:
        return solve_by_batch(
            options, _batch_model(model, tokenizer, local_only), outputs, write_batch
        )
    handle = open_handle(model, loading, endpoint, tokenizer, scoring=False, batch_size=batch_size)
    handle.require_local_for(**local_only)
    if handle.source and extra_body:
        raise WtvError("--extra-body needs --base-url.")
    if endpoint and (dtype != "auto" or batch_size):
        log.warning("--dtype and --batch-size change nothing here: a server has its own.")
    return run_job(partial(answer_problems, options, handle), [handle], gpus)


def check_sampling(samples: int, sampling: Sampling) -> None:
    if samples > 1 and sampling.temperature == 0:
        raise WtvError("At --temperature 0 all samples are the same. Raise it, or take one sample.")
    if "" in sampling.stop:
        raise WtvError("--stop needs a text. An empty one would end every answer at once.")


def instructed(
    style: PromptStyle, template: PathLike | None, instruction: str | None
) -> PromptStyle:
    """A template is the user's whole prompt, so the default instruction stays out of it."""
    if instruction is None:
        instruction = "" if template else INSTRUCTION
    return replace(style, after=f"{style.after}\n\n{instruction}") if instruction else style


def _batch_model(model: object, tokenizer: str | None, local_only: Mapping[str, Any]) -> str:
    """The model's name for the Batch API, which takes texts and nothing else."""
    if names := [f"--{name}" for name, value in local_only.items() if value]:
        raise WtvError(f"{names[0]} needs a local model, and not the Batch API.")
    if tokenizer or not isinstance(model, str | os.PathLike):
        raise WtvError("The Batch API takes the name of its model, and no --tokenizer.")
    return str(model)


def _dump_path(states: PathLike) -> Path:
    """A fault in this name must show before the hours of generation, not after them."""
    if Path(states).suffix.lower() not in (".h5", ".hdf5"):
        raise WtvError(f"--states writes a dump. End the name {states} in .h5.")
    path = check_writable(states, overwrite=True).resolve()
    if not os.access(path.parent, os.W_OK):
        raise WtvError(f"--states cannot write in {path.parent}. Choose another folder.")
    return path

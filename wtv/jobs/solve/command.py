"""`wtv.solve`: check the options, read the input, and choose who answers.

`run.answer_problems` does the rest.
"""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from wtv.engine.model.source import ModelLike, open_model
from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError
from wtv.io.files import PathLike, check_writable
from wtv.io.guard import guarded
from wtv.jobs.intervention import load_intervention
from wtv.jobs.solve.batch import solve_by_batch
from wtv.jobs.solve.endpoint import EndpointSolver, TokenSolver
from wtv.jobs.solve.run import Run, Selection, answer_problems
from wtv.options import (
    CONCURRENCY,
    GENERATE_AT_A_SERVER,
    RETRIES,
    TIMEOUT,
    EndpointOptions,
    ModelOptions,
    Sampling,
    as_list,
)
from wtv.remote.served import ServedModel
from wtv.remote.server import Server

log = logging.getLogger(__name__)

INSTRUCTION = r"Solve the problem step by step, and end with the final answer in \boxed{}."


@guarded
def solve(
    input: Any,
    *,
    model: ModelLike,
    out: PathLike,
    states: PathLike | None = None,
    samples: int = 1,
    seed: int = 0,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    stop: Sequence[str] = (),
    prompt: str = "auto",
    system: str | None = None,
    template: PathLike | None = None,
    template_args: Mapping[str, Any] | None = None,
    instruction: str | None = None,
    column: Sequence[str] | Mapping[str, str] = (),
    limit: int | None = None,
    shuffle: int | None = None,
    base_url: str | None = None,
    tokenizer: str | None = None,
    api_key_env: str | None = None,
    concurrency: int | None = CONCURRENCY,
    retries: int = RETRIES,
    timeout: float | None = TIMEOUT,
    reasoning_effort: str | None = None,
    extra_body: Mapping[str, Any] | None = None,
    write_batch: PathLike | None = None,
    read_batch: PathLike | Sequence[PathLike] = (),
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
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
    """Answer each problem into `out`, or resume doing so. The keywords are the command's options.

    `model` is a hub name, a folder, a model from `wtv.load_model`, or a name at an endpoint.
    Returns the counts `problems`, `answers`, `failed` and `cut_off`, and the tokens used. Of
    several workers under torchrun, only the first gets them.
    """
    outputs = [read_batch] if isinstance(read_batch, str | os.PathLike) else list(read_batch)
    is_batch = bool(write_batch or outputs)
    if tensor_parallel > 1:
        raise WtvError(GENERATE_AT_A_SERVER)
    endpoint = EndpointOptions.from_options(base_url, api_key_env, concurrency, retries, timeout)
    if endpoint or is_batch:
        local_only = {"--steer": steer, "--ablate": ablate, "--states": states, "--gpus": gpus}
        _refuse(local_only, "a local model")
        if not isinstance(model, str | os.PathLike):
            raise WtvError("An endpoint takes the name of its model, not a loaded model.")
        if dtype != "auto" or batch_size:
            log.warning("--dtype and --batch-size change nothing here: a server has its own.")
    else:
        _refuse({"--extra-body": extra_body}, "--base-url")
    if base_url is None or is_batch:
        _refuse({"--tokenizer": tokenizer}, "--base-url at vLLM or SGLang")
    stops = as_list(stop)
    sampling = Sampling(
        max_new_tokens, temperature, top_p, top_k, stops, reasoning_effort, extra_body or {}
    )
    check_sampling(samples, sampling)
    options = ModelOptions(revision, device, dtype, trust_remote_code, plain)
    intervention = load_intervention(steer, ablate, concept, alpha, random_direction)
    style = PromptStyle.from_options(prompt, system, template, template_args)

    if Path(out).suffix.lower() != ".jsonl":
        raise WtvError(f"Answers are appended line by line. End the name {out} in .jsonl.")
    if write_batch:
        check_writable(write_batch, overwrite)
    dump = _dump_path(states) if states is not None else None
    run = Run(
        selection=Selection.read(input, column, limit, shuffle),
        style=instructed(style, template, instruction),
        samples=samples,
        sampling=sampling,
        seed=seed,
        out=check_writable(out, overwrite=True).resolve(),  # an existing file is resumed
        overwrite=overwrite,
    )
    if is_batch:
        return solve_by_batch(run, str(model), outputs, write_batch)
    if endpoint:
        server = Server(endpoint)
        if tokenizer is None:
            return answer_problems(run, EndpointSolver(server, str(model)))
        served = ServedModel(server, str(model), str(tokenizer), options)
        return answer_problems(run, TokenSolver(served))

    source = open_model(model, options)  # it hashes the weights while torch is imported

    # These import torch, which an endpoint does not need.
    from wtv.jobs.distributed import on_workers
    from wtv.jobs.solve.local import Local, solve_locally

    local = Local(source, intervention, batch_size, dump)
    return on_workers(gpus, device, model, partial(solve_locally, run, local))


def check_sampling(samples: int, sampling: Sampling) -> None:
    if samples < 1:
        raise WtvError("--samples must be 1 or more.")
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


def _refuse(options: Mapping[str, Any], need: str) -> None:
    for name, value in options.items():
        if value:
            raise WtvError(f"{name} needs {need}.")


def _dump_path(states: PathLike) -> Path:
    """A fault in this name must show before the hours of generation, not after them."""
    if Path(states).suffix.lower() not in (".h5", ".hdf5"):
        raise WtvError(f"--states writes a dump. End the name {states} in .h5.")
    path = check_writable(states, overwrite=True).resolve()
    if not os.access(path.parent, os.W_OK):
        raise WtvError(f"--states cannot write in {path.parent}. Choose another folder.")
    return path

"""`wtv.extract`: check the options, read the input and start the workers.

Nothing here imports torch, so a mistake in either is refused at once.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError, listing
from wtv.io.files import PathLike, check_writable
from wtv.layers import LayerSpec, split_spec
from wtv.problems.read import read_problems
from wtv.problems.table import Problems
from wtv.remote.endpoint import CONCURRENCY, RETRIES, TIMEOUT, Endpoint

POOLS = ("last", "mean", "problem_last", "response_last", "response_mean", "tokens")


@dataclass(frozen=True)
class Options:
    """The options that the dump records."""

    layers: list[str]
    pools: list[str]
    limit: int | None
    window: int | None
    max_tokens: int | None
    revision: str | None
    device: str
    dtype: str
    trust_remote_code: bool
    batch_tokens: int | None
    pack: bool
    compile: bool | None


def extract(
    input: Any,
    *,
    model: Any,
    out: PathLike,
    layers: LayerSpec = "all",
    pool: str | Sequence[str] | None = None,
    prompt: str = "auto",
    system: str | None = None,
    template: PathLike | None = None,
    column: Sequence[str] | Mapping[str, str] = (),
    limit: int | None = None,
    window: int | None = None,
    max_tokens: int | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    batch_tokens: int | None = None,
    pack: bool = True,
    compile: bool | None = None,
    gpus: int | None = None,
    base_url: str | None = None,
    api_key_env: str | None = None,
    concurrency: int = CONCURRENCY,
    retries: int = RETRIES,
    timeout: float = TIMEOUT,
    max_characters: int | None = None,
    overwrite: bool = False,
) -> list[dict[str, Any]]:
    """Run problems through a model and store the hidden states in `out`, or resume doing so.

    `input` is a file, a DataFrame or a list; `model` a hub name or a folder. The keywords are
    the options of `wtv-extract`. Returns one record a worker, with `problems`, `tokens`,
    `seconds` and `path`; of several workers under torchrun, only the first gets the records.
    """
    sizes = {"limit": limit, "window": window, "max_tokens": max_tokens, "gpus": gpus}
    for name, size in (
        sizes | {"batch_tokens": batch_tokens, "max_characters": max_characters}
    ).items():
        if size is not None and size < 1:
            raise WtvError(f"{name} must be 1 or more, not {size}.")
    if window and (system or template or max_tokens or prompt == "chat"):
        raise WtvError(
            "--window cuts a corpus as it is. Leave out --system, --template, --max-tokens "
            "and --prompt chat."
        )
    out = check_writable(out, overwrite=True).resolve()  # an existing dump is resumed
    if isinstance(input, str | os.PathLike) and Path(input).resolve() == out:
        raise WtvError(f"--out names the input, {input}. Choose another name.")
    style = PromptStyle.from_options(prompt, system, template)
    problems = read_problems(input, column=column, limit=None if window else limit)
    if base_url is not None:
        from wtv.jobs.embed import embed

        if split_spec(layers) not in (["all"], ["0"]) or system or window or max_tokens or gpus:
            raise WtvError(
                "An endpoint gives one vector a text. Leave out --layers, --system, --window, "
                "--max-tokens and --gpus."
            )
        with Endpoint(base_url, api_key_env, concurrency, retries, timeout) as endpoint:
            return embed(
                problems, endpoint, str(model), out, style, pool, max_characters, overwrite
            )
    if api_key_env or max_characters:
        raise WtvError("--api-key-env and --max-characters need --base-url.")
    options = Options(
        layers=split_spec(layers),
        pools=_pools(pool, problems),
        limit=limit,
        window=window,
        max_tokens=max_tokens,
        revision=revision,
        device=device,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        batch_tokens=batch_tokens,
        pack=pack,
        compile=compile,
    )

    from wtv.jobs.extraction import run
    from wtv.jobs.workers import launch

    job = partial(run, problems, model, out, style, options, overwrite)
    if not gpus or "WORLD_SIZE" in os.environ:
        return job()
    return launch(gpus, device, job)


def _pools(pool: str | Sequence[str] | None, problems: Problems) -> list[str]:
    answers = "response" in problems.roles
    default = "last,mean,response_last,response_mean" if answers else "last,mean"
    asked = split_spec(default if pool is None else pool)
    if not asked or not set(asked) <= set(POOLS):
        raise WtvError(f"--pool takes some of {listing(POOLS)}, not {','.join(asked)!r}.")
    if not answers and any(name.startswith("response") for name in asked):
        raise WtvError("The response pools need an answers file, such as `wtv solve` writes.")
    return [name for name in POOLS if name in asked]

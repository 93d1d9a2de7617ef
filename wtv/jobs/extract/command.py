"""`wtv.extract`: check the options, read the input and start the workers.

Nothing here imports torch, so a mistake in either is refused at once. `worker.run` does the rest.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from wtv.answers.layouts import read_responses
from wtv.engine.model.source import ModelLike, open_model
from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError
from wtv.io.files import PathLike, check_writable
from wtv.io.formats import Source
from wtv.jobs.extract.options import Request, choose_pools
from wtv.keywords import public
from wtv.layers import LayerSpec, split_spec
from wtv.options import RETRIES, Device, Dtype, EndpointOptions, ModelOptions, Positive, PromptForm
from wtv.problems.read import read_problems
from wtv.problems.selection import Where
from wtv.problems.table import Problems


@public
def extract(
    input: Source | Problems,
    *,
    model: ModelLike,
    out: PathLike,
    layers: LayerSpec = "all",
    pool: str | Sequence[str] | None = None,
    at: str | None = None,
    prompt: PromptForm = "auto",
    system: str | None = None,
    template: PathLike | None = None,
    template_args: Mapping[str, Any] | None = None,
    column: Sequence[str] | Mapping[str, str] = (),
    where: Where = (),
    limit: int | None = None,
    shuffle: int | None = None,
    window: Positive | None = None,
    max_tokens: int | None = None,
    revision: str | None = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    trust_remote_code: bool = False,
    plain: bool = False,
    batch_tokens: Positive | None = None,
    pack: bool = True,
    compile: bool = False,
    gpus: int | None = None,
    tensor_parallel: int = 1,
    base_url: str | None = None,
    api_key_env: str | None = None,
    concurrency: int | None = None,
    retries: int = RETRIES,
    timeout: float | None = None,
    max_characters: Positive | None = None,
    overwrite: bool = False,
) -> list[dict[str, Any]]:
    """Run problems through a model and store its hidden states.

    A stopped run resumes. With `base_url`, an embeddings endpoint gives one layer.

    Args:
        out (DUMP.h5): The dump to write or resume.
        layers: all, or a list such as embed,0,5-8,-1,7.mlp,all.router.
        pool (LIST): Some of last, mean, problem_last, response_last, response_mean, steps, answer
            and tokens. Default: last,mean; for an answers file also response_last,response_mean.
        at (REGEX): Store the state of each match's last token, as the pool marked.
        window: Cut a text corpus into windows of N tokens.
        max_tokens: Cut longer problems, and flag them.
        batch_tokens: The tokens in a batch. Default: from free memory.
        pack: Pack batches where that is exact.
        compile: Run the blocks through torch.compile, in place of the fused kernels.
        max_characters: Cut longer texts for an endpoint.

    Returns:
        One record for each copy of the model, with `problems`, `tokens`, `seconds`, `path` and
        `blocks`. Of several workers under torchrun, only the first gets the records.
    """
    loading = ModelOptions(revision, device, dtype, trust_remote_code, plain)
    style = PromptStyle.from_options(prompt, system, template, template_args)
    if window and (system or template or template_args or max_tokens or prompt == "chat"):
        raise WtvError(
            "--window cuts a corpus as it is. Leave out --system, --template, --template-args, "
            "--max-tokens and --prompt chat."
        )
    out = check_writable(out, overwrite=True).resolve()  # an existing dump is resumed
    if window:  # --limit then counts windows
        problems = read_problems(input, column=column, where=where)
    else:
        problems = read_responses(input, column=column, where=where, limit=limit, shuffle=shuffle)

    endpoint = EndpointOptions.from_options(base_url, api_key_env, concurrency, retries, timeout)
    if endpoint:
        from wtv.jobs.extract.embed import (
            embed,  # the openai client is optional, and slow to import
        )

        local_only = (system, template_args, at, window, max_tokens, gpus, tensor_parallel > 1)
        if split_spec(layers) not in (["all"], ["0"]) or any(local_only):
            raise WtvError(
                "An endpoint gives one vector a text. Leave out --layers, --at, --system, "
                "--template-args, --window, --max-tokens, --gpus and --tensor-parallel."
            )
        return embed(problems, endpoint, str(model), out, style, pool, max_characters, overwrite)
    if max_characters:
        raise WtvError("--max-characters needs --base-url.")

    request = Request(
        problems=problems,
        style=style,
        out=out,
        overwrite=overwrite,
        layers=split_spec(layers),
        pools=choose_pools(pool, at, problems),
        at=at,
        limit=limit,
        shuffle=shuffle,
        window=window,
        max_tokens=max_tokens,
        batch_tokens=batch_tokens,
        pack=pack,
        compile=compile,
    )
    source = open_model(model, loading, head=False)  # hashes the weights while torch is imported

    from wtv.jobs.distributed import on_workers
    from wtv.jobs.extract.worker import run

    return on_workers(gpus, device, model, partial(run, request, source), tensor_parallel)

"""`wtv-extract`, which is also `wtv extract`."""

from typing import Any

import click

from wtv.cli.common import (
    command,
    emit,
    input_options,
    json_option,
    model_options,
    overwrite_option,
    prompt_options,
    shuffle_option,
    template_args_option,
    worker_options,
)
from wtv.cli.running import POSITIVE, endpoint_options, resumable, same_command
from wtv.cli.selection import where_option


@command()
@click.argument("input")
@click.option("--model", required=True, metavar="NAME", help="A hub name or a folder.")
@click.option("--out", required=True, metavar="DUMP.h5", help="The dump to write or resume.")
@click.option(
    "--layers", default="all", help="all, or a list such as embed,0,5-8,-1,7.mlp,all.router."
)
@click.option(
    "--pool",
    help="Some of last, mean, problem_last, response_last, response_mean, steps, answer and "
    "tokens.  [default: last,mean; for an answers file also response_last,response_mean]",
)
@click.option("--at", metavar="REGEX", help="Store each match's last token, as the pool marked.")
@prompt_options
@template_args_option
@input_options
@where_option
@shuffle_option
@click.option("--window", type=POSITIVE, help="Cut a text corpus into windows of N tokens.")
@click.option("--max-tokens", type=POSITIVE, help="Cut longer problems, and flag them.")
@model_options
@worker_options
@click.option("--batch-tokens", type=POSITIVE, help="Tokens a batch.  [default: from free memory]")
@click.option("--pack/--no-pack", default=True, help="Pack batches where that is exact.")
@click.option(
    "--compile/--no-compile",
    default=False,
    help="torch.compile the blocks, in place of the fused kernels.",
)
@endpoint_options
@click.option("--max-characters", type=POSITIVE, help="Cut longer texts for an endpoint.")
@overwrite_option
@json_option
def extract(as_json: bool, **options: Any) -> None:
    """Run problems through a model and store its hidden states.

    The same command resumes an interrupted run. With --base-url, an embeddings endpoint gives
    one layer.
    """
    from wtv.jobs.extract.command import extract

    again = same_command(options["overwrite"])
    with resumable(f"Finished problems are safe: {again} resumes."):
        records = extract(**options)
    if records:
        emit(records, as_json)

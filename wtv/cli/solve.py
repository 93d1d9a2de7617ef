"""`wtv solve`."""

from typing import Any

import click

from wtv.cli.common import (
    command,
    emit,
    input_options,
    json_option,
    overwrite_option,
    prompt_options,
    seed_option,
    shuffle_option,
    template_args_option,
    worker_options,
)
from wtv.cli.intervention import ablate_options
from wtv.cli.running import (
    answering_options,
    generation_options,
    resumable,
    same_command,
    tokenizer_option,
)
from wtv.cli.selection import where_option

top_k_option = click.option(
    "--top-k", type=click.IntRange(0), help="Sample from this many tokens; 0 keeps them all."
)


@command()
@click.argument("input")
@click.option(
    "--model", required=True, metavar="NAME", help="A hub name, a folder or an API's name."
)
@click.option("--out", required=True, metavar="ANSWERS.jsonl", help="The file to write or resume.")
@click.option("--states", metavar="DUMP.h5", help="Also extract the states behind the answers.")
@answering_options
@seed_option
@click.option("--top-p", type=float, help="Sample from this share of the probability.")
@top_k_option
@prompt_options
@template_args_option
@input_options
@where_option
@shuffle_option
@generation_options
@tokenizer_option
@worker_options
@click.option("--steer", metavar="FILE.npz", help="Add a saved direction to the model's states.")
@click.option("--alpha", type=float, help="The strength of --steer.")
@ablate_options
@click.option(
    "--write-batch", metavar="FILE", help="Write Batch API requests for what --out lacks."
)
@click.option(
    "--read-batch", multiple=True, metavar="FILE", help="Read Batch API output or errors."
)
@overwrite_option
@json_option
def solve(as_json: bool, **options: Any) -> None:
    """Let a local model or an endpoint answer each problem.

    The same command resumes, and asks only for what is missing or has failed.
    """
    from wtv.jobs.solve.command import solve

    again = same_command(options["overwrite"])
    with resumable(f"The answers so far are safe: {again} resumes."):
        summary = solve(**options)
    emit([summary], as_json)
    if summary["failed"] and not options["write_batch"]:
        again = "--write-batch" if options["read_batch"] else again
        raise click.ClickException(f"Some requests have failed: {again} asks for those again.")

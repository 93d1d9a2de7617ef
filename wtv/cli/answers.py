"""`wtv grade`."""

from typing import Any

import click

import wtv
from wtv.cli.common import (
    command,
    emit,
    json_option,
    overwrite_option,
    template_args_option,
)
from wtv.cli.running import POSITIVE, SECONDS, generation_options, gpus_option, resumable
from wtv.cli.selection import where_option

_column_option = click.option(
    "--column",
    multiple=True,
    metavar="ROLE=NAME",
    help="Give a column its role: answer, response, model_answer, problem, domain, difficulty.",
)


@command()
@click.argument("answers")
@click.option("--out", required=True, metavar="GRADED.jsonl", help="JSONL, CSV or Parquet.")
@_column_option
@where_option
@click.option("--time-limit", type=SECONDS, default=5, help="CPU seconds for one answer.")
@click.option("--workers", type=POSITIVE, help="Processes for the rules.  [default: one a core]")
@click.option("--judge", metavar="NAME", help="A model that decides what the rules leave open.")
@click.option("--judge-all", is_flag=True, help="Let the judge decide every row.")
@click.option(
    "--max-new-tokens",
    type=POSITIVE,
    help="Longest report.  [default: 1024, or the endpoint's own]",
)
@click.option("--temperature", type=float, help="The judge's.  [default: 0, or the endpoint's own]")
@template_args_option
@generation_options
@gpus_option
@overwrite_option
@json_option
def grade(as_json: bool, **options: Any) -> None:
    """Mark each answer true, false or undecided."""
    with resumable("A judge's reports so far are safe: the same command resumes."):
        summary = wtv.grade(**options)
    emit([summary], as_json)
    if summary.get("judge_failed"):
        raise click.ClickException(
            "The judge has failed on some rows. The same command with --overwrite asks again "
            "for those alone."
        )

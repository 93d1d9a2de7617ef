"""`wtv memorization`."""

from typing import Any

import click

from wtv.cli.common import (
    command,
    emit,
    input_options,
    json_option,
    model_options,
    options,
    overwrite_option,
)
from wtv.cli.running import resumable

SHOWN = 10

exposure_options = options(
    click.option("--unseen", metavar="INPUT", help="Like problems that the model never saw."),
    click.option("--reference-model", metavar="NAME", help="A model that saw none of the input."),
    click.option(
        "--completion-tokens",
        type=click.IntRange(0),
        default=64,
        help="Most tokens of a prefix completion; 0 skips it.",
    ),
)


@command()
@click.argument("source", metavar="INPUT")
@click.option("--model", required=True, help="A hub name or a folder.")
@click.option("--out", required=True, metavar="SCORES.jsonl")
@exposure_options
@click.option("--dump", metavar="DUMP.h5", help="Also store the scores in this dump of INPUT.")
@click.option(
    "--max-tokens", type=click.IntRange(2), help="Score only the first N tokens of a row."
)
@input_options
@model_options
@overwrite_option
@json_option
def memorization(source: str, as_json: bool, **settings: Any) -> None:
    """Score how likely each problem was seen in training.

    Prints the ten highest, or with --json every row. A stopped run resumes.
    """
    from wtv.jobs.memorization import memorization as run

    with resumable("The same command resumes."):
        scores = run(source, **settings)
    if not as_json:
        shown = ["id", "exposure", "false_positive_rate", "loss", "completion", "problem"]
        scores = scores.nlargest(SHOWN, "exposure").filter(shown)
        scores["problem"] = scores["problem"].str.slice(0, 50)
    emit(scores, as_json)

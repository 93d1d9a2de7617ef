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
    shuffle_option,
)
from wtv.cli.forcing import cue_option, model_option
from wtv.cli.running import resumable, same_command

SHOWN_ROWS = 10
SHOWN_COLUMNS = (
    *("id", "exposure", "false_positive_rate", "text_exposure", "answer_exposure"),
    *("completion", "problem"),
)

exposure_options = options(
    click.option("--unseen", metavar="INPUT", help="Like problems that the model never saw."),
    click.option("--reference-model", metavar="NAME", help="A model that saw none of the input."),
    click.option(
        "--completion-tokens",
        type=click.IntRange(0),
        default=0,
        help="Also let the model complete each text, for at most this many tokens.",
    ),
    cue_option,
)


@command()
@click.argument("input")
@model_option
@click.option("--out", required=True, metavar="SCORES.jsonl")
@exposure_options
@click.option("--dump", metavar="DUMP.h5", help="Also store the scores in this dump of INPUT.")
@click.option(
    "--max-tokens", type=click.IntRange(2), help="Score only the first N tokens of a row."
)
@input_options
@shuffle_option
@model_options
@click.option("--gpus", type=click.IntRange(1), help="Start N workers on this node.")
@overwrite_option
@json_option
def memorization(input: str, as_json: bool, **settings: Any) -> None:
    """Score how likely each problem was seen in training.

    Prints the ten highest, or with --json every row. A stopped run resumes.
    """
    from wtv.jobs.audit.memorization import memorization as run

    with resumable(f"To resume, run {same_command(settings['overwrite'])}."):
        scores = run(input, **settings)
    if scores.empty:  # under torchrun, the first worker prints
        return
    if not as_json:
        scores = scores.nlargest(SHOWN_ROWS, "exposure").filter(SHOWN_COLUMNS)
        scores["problem"] = scores["problem"].str.slice(0, 50)
    emit(scores, as_json)

"""`wtv memorization`."""

from typing import Any

import click

from wtv.cli.common import (
    Decorator,
    command,
    emit,
    input_options,
    json_option,
    model_options,
    options,
    overwrite_option,
    shuffle_option,
    worker_options,
)
from wtv.cli.forcing import cue_option, model_option
from wtv.cli.intervention import ablate_options
from wtv.cli.running import resumable, same_command, server_options
from wtv.cli.selection import where_option

SHOWN_ROWS = 10
SHOWN_COLUMNS = (
    *("id", "exposure", "false_positive_rate", "q_value", "text_exposure", "answer_exposure"),
    *("completion", "problem"),
)

exposure_options = options(
    click.option("--unseen", metavar="INPUT", help="A control: like problems that it never saw."),
    click.option(
        "--reference-model",
        metavar="NAME",
        help="A model that saw none of the input, at best the checkpoint that training began from.",
    ),
    click.option(
        "--completion-tokens",
        type=click.IntRange(0),
        default=0,
        help="Also let the model complete each text, for at most this many tokens.",
    ),
    cue_option,
)
scoring_options = options(
    click.option(
        "--max-new-tokens",
        type=click.IntRange(1),
        help="The limit on a reply to a cut problem. The default is 256, or 1,024 if it thinks.",
    ),
    click.option(
        "--max-tokens", type=click.IntRange(2), help="Score only the first N tokens of a row."
    ),
    input_options,
    where_option,
    shuffle_option,
    server_options,
    model_options,
    worker_options,
    overwrite_option,
    json_option,
)


def parts_option(default: str) -> Decorator:
    return click.option(
        "--parts",
        default=default,
        metavar="LIST",
        help="What to measure: the problem, and any of answer, solution, chat (the chat form), "
        "reply (the solution's start as a reply), confidence (in its own reply) and cut.",
    )


@command()
@click.argument("input")
@model_option
@click.option("--out", required=True, metavar="SCORES.jsonl")
@exposure_options
@click.option("--dump", metavar="DUMP.h5", help="Also store the scores in this dump of INPUT.")
@parts_option("problem,answer,solution")
@ablate_options
@scoring_options
def memorization(input: str, as_json: bool, **settings: Any) -> None:
    """Score how likely each problem was seen in training.

    These are the scores of `wtv audit` without its verdict. It prints the ten highest, or with
    --json every row. A stopped run resumes.
    """
    from wtv.jobs.audit.memorization import memorization as run

    with resumable(f"To resume, run {same_command(settings['overwrite'])}."):
        scores = run(input, **settings)
    if not as_json:
        scores = scores.nlargest(SHOWN_ROWS, "exposure").filter(SHOWN_COLUMNS)
        scores["problem"] = scores["problem"].str.slice(0, 50)
    emit(scores, as_json)

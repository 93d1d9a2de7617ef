"""`wtv memorization`."""

import click

from wtv.cli.common import (
    Decorator,
    options,
)
from wtv.cli.forcing import cue_option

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


def parts_option(default: str) -> Decorator:
    return click.option(
        "--parts",
        default=default,
        metavar="LIST",
        help="What to measure: the problem, and any of answer, solution, chat (the chat form), "
        "reply (the solution's start as a reply), confidence (in its own reply) and cut.",
    )

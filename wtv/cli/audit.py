"""`wtv audit`."""

from typing import Any

import click

from wtv.cli.common import command, show
from wtv.cli.forcing import model_option
from wtv.cli.memorization import exposure_options, parts_option, scoring_options
from wtv.cli.running import resumable, same_command


@command()
@click.argument("input")
@model_option
@click.option("--out", required=True, metavar="FOLDER", help="Keeps every score, and report.html.")
@exposure_options
@click.option(
    "--answers", metavar="GRADED", help="The model's answers, to show what exposure is worth."
)
@parts_option("problem,answer,chat,reply,confidence,cut")
@scoring_options
def audit(input: str, as_json: bool, **settings: Any) -> None:
    """Was the model trained on these problems?

    The verdict is seen, no evidence or cannot tell. On any benchmark, it looks for questions,
    solutions and answers that the model knows by heart. With --unseen, it also finds fainter
    leaks, and flags single problems. A stopped run resumes.
    """
    from wtv.jobs.audit.command import audit as run

    with resumable(f"To resume, run {same_command(settings['overwrite'])}."):
        result = run(input, **settings)
    show(result, as_json)

"""`wtv lens`, `wtv trace` and `wtv patch`: the commands that force an answer."""

from collections.abc import Callable
from typing import Any

import click

from wtv.cli import common
from wtv.cli.common import command, options, show
from wtv.cli.geometry_options import layers_option, plot_option
from wtv.cli.intervention import ablate_options
from wtv.cli.running import gpus_option, resumable, same_command, server_options
from wtv.cli.selection import where_option

model_option = click.option("--model", required=True, help="A hub name or a folder.")
cue_option = click.option(
    "--cue",
    metavar="TEXT",
    help="Text that forces an answer, with {answer} once and \\n for a line break.  [default: the "
    "wording that best brings back the model's own answers]",
)
shared_options = options(
    cue_option,
    common.prompt_options,
    common.template_args_option,
    common.input_options,
    common.shuffle_option,
    common.model_options,
    plot_option,
    common.overwrite_option,
    common.json_option,
)


def _run(job: Callable[[], Any], overwrite: bool, as_json: bool) -> None:
    with resumable(f"To resume, run {same_command(overwrite)}."):
        result = job()
    show(result, as_json)


@command()
@click.argument("input")
@model_option
@layers_option
@click.option("--out", metavar="FILE", help="Save each problem's settling depth, for --labels.")
@ablate_options
@common.worker_options
@where_option
@shared_options
def lens(input: str, as_json: bool, **settings: Any) -> None:
    """Read the forced answer out of every layer.

    Each layer's states go through the model's own final norm and head. Prints the medians of
    each layer, or with --json a record for each problem and layer. If INPUT holds answers, their
    prompts are used, and the cue is checked on them.
    """
    from wtv.jobs.lens import lens as run

    _run(lambda: run(input, **settings), settings["overwrite"], as_json)


@command()
@click.argument("answers")
@model_option
@click.option("--out", required=True, metavar="TRACE.jsonl")
@click.option(
    "--cuts",
    type=click.IntRange(2, 101),
    default=11,
    help="Evenly from 0% to 100% of the reasoning.",
)
@common.worker_options
@where_option
@server_options
@shared_options
def trace(answers: str, as_json: bool, **settings: Any) -> None:
    """Find when in its response a model has the answer.

    Cuts the reasoning of each response in ANSWERS at rising shares, forces an answer there, and
    scores the reference, the model's own final answer and, for a variant, the original's. A
    stopped run resumes.
    """
    from wtv.jobs.trace import trace as run

    _run(lambda: run(answers, **settings), settings["overwrite"], as_json)


@command()
@click.argument("variants")
@model_option
@layers_option
@click.option(
    "--where",
    multiple=True,
    help="The tokens to patch, each in a run of its own: changed, rest, last or all. As "
    "COLUMN=VALUE, the rows to take.  [default: changed,rest,last]",
)
@click.option("--out", metavar="FILE", help="Save a row for each variant, layer and place.")
@common.seed_option
@gpus_option
@shared_options
def patch(variants: str, as_json: bool, **settings: Any) -> None:
    """Find which states carry the original's answer.

    Runs each variant that has another answer with its original's states put in, and measures how
    far the original's answer returns. VARIANTS is the output of `wtv perturb`, or published pairs.
    """
    from wtv.jobs.patch import patch as run

    _run(lambda: run(variants, **settings), settings["overwrite"], as_json)

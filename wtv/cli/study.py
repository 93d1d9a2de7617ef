"""`wtv study`."""

from typing import Any

import click

from wtv.cli import common
from wtv.cli.common import command, emit, json_option, overwrite_option
from wtv.cli.forcing import model_option
from wtv.cli.memorization import exposure_options, parts_option
from wtv.cli.problems import variant_options
from wtv.cli.running import POSITIVE, answering_options, gpus_option, resumable, server_options
from wtv.cli.selection import where_option
from wtv.cli.solve import top_k_option


@command()
@click.argument("input")
@model_option
@click.option("--out", required=True, metavar="FOLDER")
@click.option(
    "--skip",
    multiple=True,
    metavar="LIST",
    help="Leave out any of audit, trace, lens and states. inside names the last three.",
)
@variant_options
@answering_options
@click.option("--top-p", type=float, help="Sample from this share of the probability.")
@top_k_option
@click.option("--reasoning-effort", metavar="LEVEL", help="For a reasoning model.")
@common.prompt_options
@common.template_args_option
@click.option("--layers", default="all", help="As in embed,0,5-8,-1,final.")
@click.option("--judge", metavar="NAME", help="A local model for answers that rules leave open.")
@exposure_options
@parts_option("problem,answer,chat,solution")
@common.input_options
@where_option
@common.shuffle_option
@server_options
@common.model_options
@click.option("--batch-size", type=POSITIVE, help="Rows a local batch.  [default: from memory]")
@gpus_option
@common.seed_option
@overwrite_option
@json_option
def study(input: str, as_json: bool, **settings: Any) -> None:
    """Run every step that tells recall from method.

    Writes FOLDER/report.html, and prints its first screen and how many problems have each place.
    The same command resumes an interrupted study, and makes again only what a changed option
    affects. With --base-url, the stages that need the model's states are left out.
    """
    from wtv.jobs.study.command import study as run
    from wtv.jobs.study.page import place_counts

    with resumable("The same command, without --overwrite, resumes."):
        places = run(input, **settings)
    emit(place_counts(places), as_json)

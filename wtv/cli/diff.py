"""`wtv diff`."""

from typing import Any

import click

import wtv
from wtv.cli import common
from wtv.cli.running import POSITIVE, resumable, same_command
from wtv.cli.selection import where_option


@common.command()
@click.argument("input")
@click.option(
    "--model", required=True, help="The trained model or adapter: a hub name or a folder."
)
@click.option("--parent", required=True, metavar="NAME", help="The model that it was trained from.")
@click.option("--out", required=True, metavar="FOLDER", help="Keeps every score, and report.html.")
@click.option("--by", metavar="COLUMN", help="Marks two groups, such as seen and unseen problems.")
@click.option("--classes", nargs=2, metavar="ONE OTHER", help="The two groups, if --by has more.")
@click.option(
    "--blocks",
    metavar="RANGES",
    help="The blocks to swap, as in 0-7,8-15, or `each`.  [default: the changed ones, in quarters]",
)
@click.option("--by-part", is_flag=True, help="Also swap each range's attention and MLPs apart.")
@click.option("--max-tokens", type=POSITIVE, help="Cut longer texts.  [default: the context]")
@common.prompt_options
@common.template_args_option
@common.input_options
@where_option
@common.shuffle_option
@click.option("--parent-revision", help="Branch, tag or commit of a parent on the hub.")
@common.model_options
@click.option("--gpus", type=POSITIVE, help="Start N workers on this node.")
@common.overwrite_option
@common.json_option
def diff(input: str, as_json: bool, **settings: Any) -> None:
    """What did training change, and where?

    Compares a model with its parent: the loss of each question and solution, and the states in
    each layer. With --by, it tests whether one group was learnt more than the other, and swaps the
    parent's weights back in to show where that is stored. A stopped run resumes.
    """
    with resumable(f"To resume, run {same_command(settings['overwrite'])}."):
        result = wtv.diff(input, **settings)
    common.show(result, as_json)

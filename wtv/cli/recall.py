"""`wtv recall`."""

from typing import Any

import click

from wtv.cli import geometry_options as shared
from wtv.cli.common import command, json_option, show


@command()
@shared.one_dump
@shared.labels_option
@click.option("--target", default="mechanism", metavar="COLUMN", help="The column of the classes.")
@click.option(
    "--classes",
    nargs=2,
    metavar="A B",
    help="Two values of that column.  [default: recall and method, or the only two]",
)
@shared.layers_option
@click.option(
    "--pool", default="last", callback=shared.lower, help="Which vector stands for a problem."
)
@shared.sample_option(3000, "Most problems.")
@shared.plot_option
@shared.run_options
@json_option
def recall(dump: str, as_json: bool, **settings: Any) -> None:
    """Test whether the states tell recall from method.

    DUMP holds the output of `wtv perturb`. Give the places from `wtv brittleness --out` and the
    scores from `wtv memorization` as --labels. Prints each signal at its best layer, or with
    --json at every layer.
    """
    from wtv.analysis.recall import recall as run

    show(run(dump, **settings), as_json)

"""`wtv isotropy`."""

from typing import Any

import click

import wtv
from wtv.cli import geometry_options as shared
from wtv.cli.common import command, json_option, show


@command()
@shared.one_dump
@shared.layers_option
@click.option("--pool", callback=shared.lower, help="[default: tokens if they are there, or mean]")
@click.option("--rows", type=click.IntRange(10), default=100_000, help="Most points read a layer.")
@shared.sample_option(2000, "Points at which silhouettes and dimensions are taken.")
@click.option("--neighbours", "--neighbors", type=click.IntRange(3, 1000), default=100)
@click.option("--keep-sinks", is_flag=True, help="Measure sinks with the other tokens.")
@click.option("--keep-template", is_flag=True, help="Measure the template's tokens too.")
@shared.plot_option
@click.option("--view", metavar="FILE", help="Save a 3-D view of the last of the layers.")
@click.option(
    "--colour",
    "--color",
    multiple=True,
    type=shared.choice("cluster", "position", "frequency"),
    help="Of the view. Repeatable.  [default: all]",
)
@shared.run_options
@json_option
def isotropy(as_json: bool, **options: Any) -> None:
    """Measure cones, clusters and intrinsic dimension by layer.

    The measures are those of Cai et al. 2021, with TwoNN beside them. Sinks are counted apart.
    """
    show(wtv.isotropy(**options), as_json)

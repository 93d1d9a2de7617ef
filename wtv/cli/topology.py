"""`wtv topology`."""

from typing import Any

import click

import wtv
from wtv.cli import geometry_options as shared
from wtv.cli.common import command, json_option, show


@command()
@shared.one_dump
@click.option("--layers", "--layer", help="As in 0,5-8,final, or all.  [default: the middle one]")
@shared.pool_option
@shared.distance_option
@click.option(
    "--nulls", type=click.IntRange(1), default=19, help="Gaussian clouds to compare with."
)
@click.option("--sample", type=click.IntRange(10, 5000), default=400, help="Most problems.")
@shared.plot_option
@shared.run_options
@json_option
def topology(as_json: bool, **options: Any) -> None:
    """Look for gaps and loops that a Gaussian cloud lacks.

    Persistent homology in dimensions 0 (components) and 1 (loops). A bar is long if it is 1.5
    times the longest in any of the Gaussian clouds, which have the problems' covariance.
    """
    show(wtv.topology(**options), as_json)

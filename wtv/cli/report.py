"""`wtv report`."""

from typing import Any

import click

from wtv.cli import geometry_options as shared
from wtv.cli.common import command


@command()
@click.argument("dump")
@click.option("--out", required=True, metavar="REPORT.html")
@shared.labels_option
@click.option("--layers", default="all", help="As in embed,0,5-8,-1,final.")
@click.option("--layer", help="The layer to cluster and to show first.  [default: the middle one]")
@shared.pool_option
@shared.map_method_option
@shared.distance_option
@shared.colour_option
@shared.k_option
@click.option(
    "--target",
    "targets",
    multiple=True,
    metavar="COLUMN",
    help="What to probe. Repeatable.  [default: domain, difficulty and correct]",
)
@click.option(
    "--show",
    multiple=True,
    metavar="COLUMN",
    help="Also publish this column, or `all`. Repeatable.  [default: those with a role]",
)
@shared.sample_option(None, "Most dots.  [default: 50000; 3000 for Isomap and geodesics]")
@click.option(
    "--coordinates", metavar="FILE", help="Also save the maps, with labels: .parquet or .csv."
)
@click.option("--title", help="[default: the model and the data]")
@shared.run_options
def report(dump: str, out: str, **settings: Any) -> None:
    """Write one offline web page with the findings, a map and every measure.

    With a graded file as --labels, it gains accuracy and colour by correctness.
    """
    from wtv.report.build import write_report

    write_report(dump, out, **settings)

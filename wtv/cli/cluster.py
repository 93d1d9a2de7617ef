"""`wtv cluster`."""

from typing import Any

import click

import wtv
from wtv.cli import geometry_options as shared
from wtv.cli.common import command, emit, json_option, show

SHOWN_CHARACTERS = 100  # of a typical problem


@command()
@shared.one_dump
@shared.layer_option
@shared.pool_option
@click.option("--method", type=shared.choice("kmeans", "hdbscan", "hierarchical"), default="kmeans")
@shared.k_option
@click.option(
    "--min-size",
    type=click.IntRange(2),
    help="HDBSCAN's smallest cluster.  [default: 1% of the problems, at least 5]",
)
@shared.distance_option
@shared.sample_option(3000, "Most problems for HDBSCAN, the tree and silhouettes.")
@shared.labels_option
@click.option("--against", multiple=True, metavar="COLUMN", help="Compare with this column too.")
@click.option("--typical", type=click.IntRange(1), default=3, help="Problems shown a cluster.")
@shared.plot_option
@click.option("--out", metavar="FILE", help="Save each problem's cluster; it serves as --labels.")
@shared.run_options
@json_option
def cluster(as_json: bool, **options: Any) -> None:
    """Cluster the problems, and compare the clusters with labels.

    Prints each cluster, the agreement with domain, difficulty and length (0 by chance, 1 at
    most), and the most typical problems. HDBSCAN's noise is cluster -1.
    """
    result = wtv.cluster(**options)
    show(result, as_json)
    if not as_json:
        beginnings = [_beginning(text) for text in result.typical["problem"]]
        for table in (result.agreement, result.typical.assign(problem=beginnings)):
            click.echo()
            emit(table, as_json)


def _beginning(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= SHOWN_CHARACTERS else line[: SHOWN_CHARACTERS - 1] + "…"

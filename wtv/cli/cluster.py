"""`wtv cluster`."""

import logging
from typing import Any

import click

from wtv.cli import geometry_options as shared
from wtv.cli.common import command, emit, json_option

log = logging.getLogger(__name__)


@command()
@shared.dump_argument
@shared.layer_option
@shared.pool_option
@click.option("--method", type=shared.choice("kmeans", "hdbscan", "hierarchical"), default="kmeans")
@shared.k_option
@click.option(
    "--min-size",
    "smallest",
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
def cluster(
    path: str,
    layer: str | None,
    pool: str | None,
    labels: tuple[str, ...],
    typical: int,
    plot: str | None,
    out: str | None,
    device: str,
    overwrite: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Cluster the problems, and compare the clusters with labels.

    Prints each cluster, the agreement with domain, difficulty and length (0 by chance, 1 at
    most), and the most typical problems. HDBSCAN's noise is cluster -1.
    """
    from wtv.analysis.clusters import cluster_layer
    from wtv.analysis.states import one_layer, problem_pool
    from wtv.figures.geometry import cluster_figure
    from wtv.figures.style import save_figure, short
    from wtv.io.export import write_table
    from wtv.kernels.backend import select_backend
    from wtv.labels.load import load_labels
    from wtv.store.reader import Dump

    shared.check_outputs(overwrite, plot, table=out)
    with Dump(path) as dump:
        layer, pool = one_layer(dump, layer), problem_pool(dump, pool)
        known, backend = load_labels(dump, labels), select_backend(device)
        found = cluster_layer(dump, known, layer, pool, backend=backend, **settings)
    log.info(found.caption)
    if as_json:
        emit(found.records(typical), as_json)
    else:
        nearest = found.typical(typical)
        nearest["problem"] = [short(text, 100) for text in nearest["problem"]]
        for table in (found.summary(), found.agreement(), nearest):
            emit(table, as_json)
            click.echo()
    if out:
        write_table(found.members(), out, overwrite)
    if plot:
        save_figure(cluster_figure(found), plot, overwrite)

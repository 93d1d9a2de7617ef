"""`wtv topology`."""

from typing import Any

import click

from wtv.cli import geometry_options as shared
from wtv.cli.common import command, emit, json_option


@command()
@shared.dump_argument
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
def topology(
    path: str,
    layers: str | None,
    pool: str | None,
    plot: str | None,
    device: str,
    overwrite: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Look for gaps and loops that a Gaussian cloud lacks.

    Persistent homology in dimensions 0 (components) and 1 (loops). A bar is long if it is 1.5
    times the longest in any of the Gaussian clouds, which have the problems' covariance.
    """
    from wtv.analysis.states import middle_layer, problem_pool
    from wtv.analysis.topology import topology_layers
    from wtv.figures.geometry import topology_figure
    from wtv.figures.style import save_figure
    from wtv.kernels.backend import select_backend
    from wtv.store.reader import Dump

    shared.check_outputs(overwrite, plot)
    with Dump(path) as dump:
        names = dump.select_layers(layers or middle_layer(dump.layers))
        pool, backend = problem_pool(dump, pool), select_backend(device)
        table, found = topology_layers(dump, names, pool, backend=backend, **settings)
    emit(table, as_json)
    if plot:
        save_figure(topology_figure(table, found), plot, overwrite)

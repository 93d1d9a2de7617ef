"""`wtv map`."""

import logging
from typing import Any

import click

from wtv.cli import geometry_options as shared
from wtv.cli.common import command, emit, json_option

log = logging.getLogger(__name__)


@command("map")
@shared.dump_argument
@shared.layer_option
@shared.pool_option
@shared.map_method_option
@click.option("--distance", type=shared.choice(*shared.DISTANCES, "causal"), default="euclidean")
@click.option(
    "--directions",
    metavar="FILE.npz",
    help="From `wtv concepts --out`: the causal metric at `final`, and a column for each concept.",
)
@click.option("--dimensions", "--dims", type=click.IntRange(2, 3), default=2)
@click.option(
    "--neighbours",
    "--neighbors",
    type=click.IntRange(2, 1000),
    default=15,
    help="For UMAP, Isomap and geodesics. t-SNE's perplexity is twice this.",
)
@shared.sample_option(None, "Most problems.  [default: all; 3000 for Isomap and geodesics]")
@shared.labels_option
@shared.colour_option
@shared.plot_option
@click.option("--out", metavar="FILE", help="Save the coordinates: .csv, .parquet or .jsonl.")
@click.option("--quality", is_flag=True, help="Print the map's quality, not its coordinates.")
@shared.run_options
@json_option
def map_command(
    path: str,
    layer: str | None,
    pool: str | None,
    directions: str | None,
    labels: tuple[str, ...],
    colour: str | None,
    plot: str | None,
    out: str | None,
    quality: bool,
    device: str,
    overwrite: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Place the problems in two or three dimensions.

    Each map says how well it keeps neighbours and how much each axis follows length. With
    --plot or --out, and without --json, only that is printed.
    """
    from wtv.analysis.maps import MapOptions, map_layer
    from wtv.analysis.states import one_layer, problem_pool
    from wtv.figures.scatter import map_figure
    from wtv.figures.style import save_figure
    from wtv.io.export import write_table
    from wtv.kernels.backend import select_backend
    from wtv.labels.load import load_labels
    from wtv.store.directions import load_directions
    from wtv.store.reader import Dump

    shared.check_outputs(overwrite, plot, table=out)
    options = MapOptions(**settings)
    saved = load_directions(directions) if directions else None
    if options.distance == "causal":
        layer = layer or "final"
    with Dump(path) as dump:
        layer, pool = one_layer(dump, layer), problem_pool(dump, pool)
        known = load_labels(dump, [*labels, directions] if directions else labels)
        variable = known.variable(colour or known.usual_colour)
        rows, backend = options.rows(dump), select_backend(device)
        drawn = map_layer(dump, known, layer, pool, rows, options, backend, saved)
    log.info(f"{drawn.title}. {drawn.caption}.\n" + "\n".join(drawn.axis_labels))
    table = drawn.table(known)
    if colour:
        table[variable.name + "_label" * (variable.name in table)] = variable.take(rows).values
    emit([drawn.quality] if quality or ((plot or out) and not as_json) else table, as_json)
    if out:
        write_table(table, out, overwrite)
    if plot:
        save_figure(map_figure(drawn, variable), plot, overwrite)

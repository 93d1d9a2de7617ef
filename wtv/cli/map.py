"""`wtv map`."""

from dataclasses import replace
from typing import Any

import click

import wtv
from wtv.cli import geometry_options as shared
from wtv.cli.common import command, json_option, show


@command("map")
@shared.one_dump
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
def map_command(as_json: bool, **options: Any) -> None:
    """Place the problems in two or three dimensions.

    Each map says how well it keeps neighbours and how much each axis follows length. With
    --plot or --out, and without --json, only that is printed. With --pool steps, a solution is a
    path.
    """
    result = wtv.map(**options)
    if (options["plot"] or options["out"]) and not as_json:
        result = replace(result, table=result.quality)
    show(result, as_json)

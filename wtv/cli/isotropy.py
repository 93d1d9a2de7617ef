"""`wtv isotropy`."""

from typing import Any

import click

from wtv.cli import geometry_options as shared
from wtv.cli.common import command, emit, json_option
from wtv.errors import WtvError


@command()
@shared.dump_argument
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
def isotropy(
    path: str,
    layers: str,
    plot: str | None,
    view: str | None,
    colour: tuple[str, ...],
    device: str,
    overwrite: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Measure cones, clusters and intrinsic dimension by layer.

    The measures are those of Cai et al. 2021, with TwoNN beside them. Sinks are counted apart.
    """
    from wtv.analysis.isotropy import Isotropy
    from wtv.figures.geometry import isotropy_figure
    from wtv.figures.scatter import view_figure
    from wtv.figures.style import save_figure
    from wtv.kernels.backend import select_backend
    from wtv.store.reader import Dump

    shared.check_outputs(overwrite, plot, view)
    if colour and not view:
        raise WtvError("--colour is for the 3-D view. Name its file with --view FILE.")
    with Dump(path) as dump:
        measures = Isotropy(dump, backend=select_backend(device), **settings)
        usable = ["cluster"] + ["position", "frequency"] * (measures.chosen_pool == "tokens")
        if set(colour) - set(usable):
            raise WtvError(
                "Only tokens have a position or a frequency. Extract with --pool tokens."
            )
        table = measures.table(layers)
        emit(table, as_json)
        if plot:
            save_figure(isotropy_figure(table), plot, overwrite)
        if view:
            layer = table["layer"].iloc[-1]
            columns = list(dict.fromkeys(colour)) or usable
            save_figure(view_figure(measures.view(layer), layer, columns), view, overwrite)

"""`wtv compare`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from wtv.cli import geometry_options as shared
from wtv.cli.common import command, emit, json_option


@command()
@shared.dump_argument
@click.argument("other", required=False)
@shared.layers_option
@click.option("--other-layers", help="The second dump's layers.  [default: as --layers]")
@shared.pool_option
@click.option("--other-pool", callback=shared.lower, help="[default: as --pool]")
@shared.sample_option(2000, "Most problems.")
@shared.plot_option
@shared.run_options
@json_option
def compare(
    path: str,
    other: str | None,
    plot: str | None,
    device: str,
    overwrite: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Compare layers, in one dump or between two, by debiased CKA.

    1 means the same arrangement of the problems and 0 an unrelated one. Two dumps are joined
    by the problems' text, in any order.
    """
    from wtv.analysis.compare import as_records, compare_layers
    from wtv.figures.geometry import cka_figure
    from wtv.figures.style import save_figure
    from wtv.kernels.backend import select_backend
    from wtv.store.reader import Dump

    shared.check_outputs(overwrite, plot)
    with Dump(path) as dump, Dump(other) if other else nullcontext() as second:
        matrix, count = compare_layers(dump, second, backend=select_backend(device), **settings)
    emit(
        as_records(matrix, count) if as_json else matrix.round(3).reset_index(names="layer"),
        as_json,
    )
    if plot:
        names = [f"layer of {Path(each).name}" for each in (path, other)] if other else []
        save_figure(cka_figure(matrix, *names), plot, overwrite)

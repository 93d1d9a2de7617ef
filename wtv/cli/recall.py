"""`wtv recall`."""

import logging
from typing import Any

import click

from wtv.cli import geometry_options as shared
from wtv.cli.common import command, emit, json_option

log = logging.getLogger(__name__)


@command()
@shared.dump_argument
@shared.labels_option
@click.option("--target", default="brittle", metavar="COLUMN", help="A column with two values.")
@shared.layers_option
@click.option(
    "--pool", default="last", callback=shared.lower, help="Which vector stands for a problem."
)
@shared.sample_option(3000, "Most problems.")
@shared.plot_option
@shared.run_options
@json_option
def recall(
    path: str,
    labels: tuple[str, ...],
    layers: str,
    pool: str,
    plot: str | None,
    device: str,
    overwrite: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Test whether the states tell brittle from robust problems.

    DUMP holds the output of `wtv perturb`. Give the places from `wtv brittleness --out` and the
    scores from `wtv memorization` as --labels.
    """
    from wtv.analysis.recall import recall_geometry
    from wtv.analysis.states import problem_pool
    from wtv.figures.style import save_figure
    from wtv.kernels.backend import select_backend
    from wtv.labels.load import load_labels
    from wtv.report.study import recall_figure
    from wtv.store.reader import Dump

    shared.check_outputs(overwrite, plot)
    with Dump(path) as dump:
        names, pool = dump.select_layers(layers), problem_pool(dump, pool)
        known, backend = load_labels(dump, labels), select_backend(device)
        found = recall_geometry(dump, known, names, pool, backend=backend, **settings)
    emit(found.table, as_json)
    log.info(f"{found.caption}\n{found.finding}")
    if plot:
        save_figure(recall_figure(found), plot, overwrite)

"""`wtv probe`."""

from typing import Any

import click

from wtv.cli import geometry_options as shared
from wtv.cli.common import command, emit, json_option


@command()
@shared.dump_argument
@click.option("--target", required=True, metavar="COLUMN", help="What to predict.")
@click.option(
    "--as",
    "kind",
    type=shared.choice("auto", "category", "number"),
    default="auto",
    help="auto: numbers are numbers, unless they take two values.",
)
@click.option(
    "--metric",
    type=shared.choice("accuracy", "balanced", "auroc", "spearman"),
    help="[default: accuracy for a category, spearman for a number]",
)
@shared.layers_option
@shared.pool_option
@shared.labels_option
@click.option(
    "--group", multiple=True, metavar="COLUMN", help="Keep equal values of it in one fold too."
)
@click.option("--folds", type=click.IntRange(2, 100), default=5)
@shared.sample_option(5000, "Most problems.")
@shared.plot_option
@shared.run_options
@json_option
def probe(
    path: str,
    target: str,
    layers: str,
    pool: str | None,
    labels: tuple[str, ...],
    plot: str | None,
    device: str,
    overwrite: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Predict a column from each layer, beside its baselines.

    Cross-validated linear probes with 95% intervals, beside TF-IDF of the text, length and
    shuffled labels. Copies and variants of one problem stay in one fold.
    """
    from wtv.analysis.probes import probe_layers
    from wtv.analysis.states import problem_pool
    from wtv.figures.geometry import probe_figure
    from wtv.figures.style import save_figure
    from wtv.kernels.backend import select_backend
    from wtv.labels.load import load_labels
    from wtv.store.reader import Dump

    shared.check_outputs(overwrite, plot)
    with Dump(path) as dump:
        names, pool = dump.select_layers(layers), problem_pool(dump, pool)
        known, backend = load_labels(dump, labels), select_backend(device)
        probes = probe_layers(dump, known, target, names, pool, backend=backend, **settings)
    emit(probes.table, as_json)
    if plot:
        save_figure(probe_figure(probes), plot, overwrite)

"""`wtv probe`."""

from typing import Any

import click

import wtv
from wtv.cli import geometry_options as shared
from wtv.cli.common import command, json_option, show


@command()
@shared.several_dumps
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
    help="[default: auroc for two classes, accuracy for more, spearman for a number]",
)
@shared.layers_option
@shared.pool_option
@shared.labels_option
@click.option(
    "--baseline",
    multiple=True,
    metavar="COLUMN",
    help="A column that the states must beat as well, such as loss. Repeatable.",
)
@click.option(
    "--test",
    metavar="DUMP",
    help="Score the probe on this dump too: other problems, or a checkpoint of the same width.",
)
@click.option(
    "--group", multiple=True, metavar="COLUMN", help="Keep equal values of it in one fold too."
)
@click.option(
    "--split-wordings",
    is_flag=True,
    help="Let one wording lie in several folds: the score is then for new numbers alone.",
)
@click.option("--folds", type=click.IntRange(2, 100), default=5)
@shared.sample_option(5000, "Most problems.")
@click.option("--out", metavar="FILE.npz", help="Save the best layer's probe as a direction.")
@shared.plot_option
@shared.run_options
@json_option
def probe(as_json: bool, **options: Any) -> None:
    """Predict a column from each layer, beside its baselines.

    Cross-validated linear probes with 95% intervals, beside the text's words, its length and
    shuffled labels. Copies and variants of one problem stay in one fold. Several dumps are
    compared with the first. With --pool steps, the score is a curve along the response.
    """
    show(wtv.probe(**options), as_json)

"""`wtv dim` and `wtv pca`."""

from typing import Any

import click

import wtv
from wtv.cli import geometry_options as shared
from wtv.cli.common import command, json_option, options, show
from wtv.layers import split_spec

row_options = options(
    click.option("--pool", help="[default: tokens where the dump has them, else mean]"),
    click.option(
        "--roles",
        default="problem,response",
        help="Tokens to use: template, problem, response, or its parts reasoning and final.",
    ),
    click.option(
        "--method",
        type=shared.choice("auto", "exact", "randomized"),
        default="auto",
        help="auto: by cost.",
    ),
)


def _shares(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> Any:
    try:
        return tuple(float(value) for value in split_spec(texts))
    except ValueError:
        raise click.UsageError(
            f"--eps takes shares such as 0.8,0.95, not {','.join(texts)}."
        ) from None


@command()
@shared.several_dumps
@click.option(
    "--eps",
    multiple=True,
    default=["0.8"],
    callback=_shares,
    help="Shares of the variance, as 0.8,0.95.",
)
@shared.layers_option
@click.option("--by", metavar="COLUMN", help="Compare the groups of a column, at equal size.")
@shared.labels_option
@click.option(
    "--group-rows",
    type=click.IntRange(2),
    help="Rows of each group.  [default: those of the smallest that has 20 problems]",
)
@shared.plot_option
@row_options
@shared.run_options
@json_option
def dim(as_json: bool, **options: Any) -> None:
    """Measure the effective dimension of a dump or a .npy matrix.

    d(eps) is the least number of principal components that hold the share eps of the variance.
    Beside it stand the first component's share and the participation ratio. Several dumps are
    compared with the first.
    """
    show(wtv.dim(**options), as_json)


@command()
@shared.one_dump
@shared.layer_option
@click.option("-k", "--components", "k", type=click.IntRange(1), required=True, help="How many.")
@click.option("--out", metavar="FILE", help=".npz, or a table of the scores alone.")
@click.option("--keep-sinks", is_flag=True, help="Keep sink tokens, which dominate the variance.")
@click.option("--steps", type=click.IntRange(1, 100), default=4, help="Power steps of a sketch.")
@shared.plot_option
@row_options
@shared.run_options
@json_option
def pca(as_json: bool, **options: Any) -> None:
    """Write the principal components of a layer or a .npy matrix.

    A .npz file holds components, variances, shares, mean and scores, and each score's row and
    problem. A .csv, .parquet or .jsonl file holds the scores.
    """
    show(wtv.pca(**options), as_json)

"""`wtv dim` and `wtv pca`."""

from typing import Any

import click

from wtv.cli.common import (
    command,
    device_option,
    emit,
    json_option,
    options,
    overwrite_option,
    seed_option,
)
from wtv.errors import WtvError

HEADINGS = {
    "first_share": "pc1_share",
    "first_share_without_sinks": "pc1_no_sinks",
    "participation_ratio": "participation",
    "participation_ratio_without_sinks": "part_no_sinks",
}

shared_options = options(
    click.argument("source", metavar="DUMP"),
    click.option("--pool", help="[default: tokens where the dump has them, else mean]"),
    click.option(
        "--roles", default="problem,response", help="Tokens to use: template, problem, response."
    ),
    click.option(
        "--method",
        type=click.Choice(["auto", "exact", "randomized"], case_sensitive=False),
        default="auto",
        help="auto: by cost.",
    ),
    seed_option,
    device_option,
    overwrite_option,
    json_option,
)


@command()
@click.option("--eps", multiple=True, default=["0.8"], help="Shares of the variance, as 0.8,0.95.")
@click.option("--layers", "--layer", default="all", help="all, or a list such as 0,5-8,final.")
@click.option("--by", metavar="COLUMN", help="Compare the groups of a column, at equal size.")
@click.option("--labels", multiple=True, metavar="FILE", help="More columns, joined by problem.")
@click.option(
    "--group-rows",
    type=click.IntRange(2),
    help="Rows of each group.  [default: those of the smallest that has 20 problems]",
)
@click.option("--plot", metavar="FILE", help="Draw d(eps) and the spectra: PNG, SVG or PDF.")
@shared_options
def dim(
    eps: tuple[str, ...], plot: str | None, overwrite: bool, as_json: bool, **rest: Any
) -> None:
    """Measure the effective dimension of a dump or a .npy matrix.

    d(eps) is the least number of principal components that hold the share eps of the variance.
    Beside it stand the first component's share and the participation ratio.
    """
    from wtv.analysis.dimension import measure_dimensions
    from wtv.layers import split_spec

    try:
        shares = [float(value) for value in split_spec(eps)]
    except ValueError:
        raise WtvError(f"--eps takes shares such as 0.8,0.95, not {','.join(eps)}.") from None
    if plot:
        from wtv.figures.dimension import dimension_figure
        from wtv.figures.style import check_figure_path, save_figure

        check_figure_path(plot, overwrite)
    result = measure_dimensions(eps=shares, **rest)
    if plot:
        save_figure(dimension_figure(result), plot, overwrite)
    emit(result.records if as_json else _narrowed(result.records), as_json)


def _narrowed(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a terminal: shorter headings, and no flag that has nothing to say."""
    quiet = {"capped": False, "exact": True, "pool": None}
    hidden = {key for key, value in quiet.items() if all(r[key] == value for r in records)}
    rows = [record | {"eps": str(record["eps"])} for record in records]  # in all its digits
    return [{HEADINGS.get(k, k): v for k, v in row.items() if k not in hidden} for row in rows]


@command()
@click.option("--layer", help="[default: the middle one]")
@click.option("-k", "--components", "k", type=click.IntRange(1), required=True, help="How many.")
@click.option("--out", required=True, metavar="FILE", help=".npz, or a table of the scores alone.")
@click.option("--keep-sinks", is_flag=True, help="Keep sink tokens, which dominate the variance.")
@click.option("--steps", type=click.IntRange(1, 100), default=4, help="Power steps of a sketch.")
@shared_options
def pca(as_json: bool, **rest: Any) -> None:
    """Write the principal components of a layer or a .npy matrix.

    A .npz file holds components, variances, shares, mean and scores, and each score's row and
    problem. A .csv, .parquet or .jsonl file holds the scores.
    """
    from wtv.analysis.components import write_components

    emit(write_components(**rest), as_json)

"""`wtv accuracy` and `wtv table`."""

from typing import Any

import click

import wtv
from wtv.cli.common import command, json_option, overwrite_option, show
from wtv.cli.geometry_options import labels_option
from wtv.cli.running import POSITIVE
from wtv.cli.selection import where_option

_column_option = click.option(
    "--column",
    multiple=True,
    metavar="ROLE=NAME",
    help="Give a column its role: answer, response, model_answer, correct, problem, domain.",
)


@command()
@click.argument("graded", nargs=-1, required=True)
@click.option(
    "--by",
    multiple=True,
    metavar="NAME",
    help="domain, difficulty, domain_difficulty, tokens, samples, variants, any column, or all.  "
    "[default: what the file allows]",
)
@labels_option
@click.option(
    "--leak",
    metavar="COLUMN",
    help="The column that marks problems as seen.  [default: flagged, overlap, leaked or the like]",
)
@click.option("--depth", type=POSITIVE, default=1, help="Steps of a domain's path to keep.")
@click.option(
    "--bands",
    default="auto",
    help="Of difficulty or a score: omni, values, a number of quantiles, or edges as in 1,4,10.",
)
@_column_option
@where_option
@click.option("--plot", metavar="FILE", help="Draw it, with the heat map: PNG, SVG or PDF.")
@click.option("--out", metavar="FILE", help="Write the table: CSV, JSONL or Parquet.")
@overwrite_option
@json_option
def accuracy(as_json: bool, **options: Any) -> None:
    """Break accuracy down by domain, difficulty, length or any column.

    With several models or checkpoints, each is compared with the first, problem by problem.
    With the labels of an audit or an overlap, it says what the leak is worth.
    """
    show(wtv.accuracy(**options).result, as_json)


@command()
@click.argument("results", nargs=-1, required=True)
@click.option("--out", metavar="TABLE", help="Write it as .tex, .md or .csv.")
@click.option("--rename", multiple=True, metavar="OLD=NEW", help="Of a model or a benchmark.")
@_column_option
@where_option
@overwrite_option
@json_option
def table(as_json: bool, **options: Any) -> None:
    """Gather results into a table of models by benchmarks, for a paper.

    RESULTS are graded files, the folders of audits and studies, and the labels of overlaps. Each
    model is compared with the first.
    """
    from wtv.analysis.table.command import table as run

    show(run(**options), as_json)

"""`wtv grade` and `wtv accuracy`."""

from typing import Any

import click

from wtv.cli.common import (
    command,
    emit,
    json_option,
    overwrite_option,
)
from wtv.cli.running import POSITIVE, SECONDS, generation_options, resumable

_column_option = click.option(
    "--column",
    multiple=True,
    metavar="ROLE=NAME",
    help="Give a column its role: answer, response, model_answer, problem, domain, difficulty.",
)


@command()
@click.argument("answers")
@click.option("--out", required=True, metavar="GRADED.jsonl", help="JSONL, CSV or Parquet.")
@_column_option
@click.option("--time-limit", type=SECONDS, default=5, help="Seconds for the rules on one answer.")
@click.option("--workers", type=POSITIVE, help="Processes for the rules.  [default: one a core]")
@click.option("--judge", metavar="NAME", help="A model that decides what the rules leave open.")
@click.option("--judge-all", is_flag=True, help="Let the judge decide every row.")
@click.option(
    "--max-new-tokens",
    type=POSITIVE,
    help="Longest report.  [default: 1024, or the endpoint's own]",
)
@click.option("--temperature", type=float, help="The judge's.  [default: 0, or the endpoint's own]")
@generation_options
@overwrite_option
@json_option
def grade(as_json: bool, **options: Any) -> None:
    """Mark each answer true, false or undecided."""
    from wtv.jobs.grade import grade

    with resumable("A judge's reports so far are safe: the same command resumes."):
        summary = grade(**options)
    emit([summary], as_json)
    if summary.get("judge_failed"):
        raise click.ClickException(
            "The judge has failed on some rows. The same command with --overwrite asks again "
            "for those alone."
        )


@command()
@click.argument("graded", nargs=-1, required=True)
@click.option(
    "--by",
    multiple=True,
    metavar="NAME",
    help="domain, difficulty, domain_difficulty, tokens, samples, any column, or all.  "
    "[default: what the file allows]",
)
@click.option("--depth", type=POSITIVE, default=1, help="Steps of a domain's path to keep.")
@click.option(
    "--bands",
    default="auto",
    help="Of difficulty: omni, values, a number of quantiles, or edges such as 1,4,10.",
)
@_column_option
@click.option("--plot", metavar="FILE", help="Draw it, with the heat map: PNG, SVG or PDF.")
@click.option("--out", metavar="FILE", help="Write the table: CSV, JSONL or Parquet.")
@overwrite_option
@json_option
def accuracy(
    graded: tuple[str, ...],
    by: tuple[str, ...],
    plot: str | None,
    out: str | None,
    overwrite: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Break accuracy down by domain, difficulty and length."""
    from wtv.analysis.accuracy import GRID, accuracy
    from wtv.io.export import check_table_path, write_table

    if out:
        check_table_path(out, overwrite)
    if plot:
        from wtv.figures.accuracy import accuracy_figure
        from wtv.figures.style import check_figure_path, save_figure

        check_figure_path(plot, overwrite)
    table = accuracy(graded, by=by or "all", **options)
    if plot:
        save_figure(accuracy_figure(table), plot, overwrite)
    if out:
        write_table(table, out, overwrite)
    if as_json:
        emit(table, as_json)
    else:
        emit(_readable(table if by else table[table["by"] != GRID]), as_json)


def _readable(table: Any) -> list[dict[str, Any]]:
    """The table in percent, narrow enough for a terminal."""

    def percent(*shares: float) -> str | None:
        known = all(share == share for share in shares)
        return "-".join(f"{100 * share:.1f}" for share in shares) + "%" if known else None

    several = table["model"].nunique() > 1
    return [
        {
            **({"model": row.model} if several else {}),
            "by": row.by,
            "group": row.group,
            "n": row.problems if row.by == "samples" else row.n,
            "correct": None if row.by == "samples" else row.correct,
            "accuracy": percent(row.accuracy),
            "95% interval": percent(row.ci_low, row.ci_high),
            "undecided": row.undecided,
            "cut off": row.cut_off,
            "failed": row.failed,
            "left open": percent(row.at_least, row.at_most) if row.at_most > row.at_least else None,
        }
        for row in table.itertuples()
    ]

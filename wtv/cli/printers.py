"""How the commands print a result that is more than a table with findings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import click

import wtv
from wtv.cli.common import emit, same_command, show

Keywords = Mapping[str, Any]
SHOWN_CHARACTERS = 100  # of a typical problem
SHOWN_SCORES = (
    *("id", "exposure", "false_positive_rate", "q_value", "text_exposure", "answer_exposure"),
    *("completion", "problem"),
)


def accuracy(frame: "wtv.AccuracyFrame", as_json: bool, keywords: Keywords) -> None:
    show(frame.result, as_json)


def cluster(result: "wtv.Clustering", as_json: bool, keywords: Keywords) -> None:
    """Prints each cluster, the agreement with each label, and the most typical problems."""
    show(result, as_json)
    if not as_json:
        beginnings = [_beginning(text) for text in result.typical["problem"]]
        for table in (result.agreement, result.typical.assign(problem=beginnings)):
            click.echo()
            emit(table, as_json)


def _beginning(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= SHOWN_CHARACTERS else line[: SHOWN_CHARACTERS - 1] + "…"


def grade(counts: dict[str, int], as_json: bool, keywords: Keywords) -> None:
    emit([counts], as_json)
    if counts.get("judge_failed"):
        raise click.ClickException(
            "The judge has failed on some rows. The same command with --overwrite asks again "
            "for those alone."
        )


def imported(path: str, as_json: bool, keywords: Keywords) -> None:
    emit(wtv.info(path).table[["problems", "layers", "pools", "width", "stored_as"]], as_json)


def map(result: "wtv.MapResult", as_json: bool, keywords: Keywords) -> None:
    """With --plot or --out, and without --json, only the map's quality is printed."""
    if (keywords["plot"] or keywords["out"]) and not as_json:
        result = replace(result, table=result.quality)
    show(result, as_json)


def memorization(scores: Any, as_json: bool, keywords: Keywords) -> None:
    """Prints the ten highest, or with --json every row."""
    if not as_json:
        scores = scores.nlargest(10, "exposure").filter(SHOWN_SCORES)
        scores["problem"] = scores["problem"].str.slice(0, 50)
    emit(scores, as_json)


def nothing(result: None, as_json: bool, keywords: Keywords) -> None:
    pass


def perturb(made: "wtv.Variants", as_json: bool, keywords: Keywords) -> None:
    emit(made.counts, as_json)
    for finding in made.findings:
        click.echo(finding, err=True)


def problems(table: Any, as_json: bool, keywords: Keywords) -> None:
    if not keywords["list_only"]:
        if keywords["out"] is None:
            raise click.UsageError("Give --out FILE, or --list.")
        table = table.groupby("domain", as_index=False).agg(
            problems=("id", "size"), templates=("template", "nunique")
        )
    emit(table, as_json)


def project(result: "wtv.Result", as_json: bool, keywords: Keywords) -> None:
    if as_json or not keywords["out"]:
        show(result, as_json)


def records(records: list[dict[str, Any]], as_json: bool, keywords: Keywords) -> None:
    if records:
        emit(records, as_json)


def solve(counts: dict[str, Any], as_json: bool, keywords: Keywords) -> None:
    emit([counts], as_json)
    if counts["failed"] and not keywords["write_batch"]:
        again = "--write-batch" if keywords["read_batch"] else same_command(keywords["overwrite"])
        raise click.ClickException(f"Some requests have failed: {again} asks for those again.")


def study(places: Any, as_json: bool, keywords: Keywords) -> None:
    """Prints the report's first screen, and how many problems have each place."""
    from wtv.jobs.study.page import place_counts

    emit(place_counts(places), as_json)

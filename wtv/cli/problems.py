"""`wtv problems` and `wtv perturb`."""

from typing import Any

import click

import wtv
from wtv.cli.common import (
    command,
    emit,
    input_options,
    json_option,
    options,
    overwrite_option,
    seed_option,
    shuffle_option,
)
from wtv.cli.selection import where_option


def _commas(ctx: click.Context, parameter: click.Parameter, value: str) -> list[str]:
    return [item.strip().lower() for item in value.split(",") if item.strip()]


templates_option = click.option(
    "--templates",
    "template_files",
    multiple=True,
    metavar="FILE.py",
    help="Run this Python file, and use its problem templates too.",
)
variant_options = options(
    click.option(
        "--kinds",
        default="numbers,names,variables,spacing,clause,options",
        callback=_commas,
        help="The changes to make.",
    ),
    click.option(
        "--variants",
        type=click.IntRange(1, 1000),
        default=1,
        help="Variants of each kind for each problem.",
    ),
    templates_option,
)


@command()
@click.option("--out", metavar="FILE", help="The problems: .jsonl, .csv or .parquet.")
@click.option("-n", "--count", type=click.IntRange(1, 10**7), default=200, help="How many.")
@click.option("--only", default="", callback=_commas, help="Templates or domains, with commas.")
@click.option("--level", type=click.IntRange(1, 3), multiple=True, help="Size of the numbers.")
@templates_option
@click.option("--list", "list_only", is_flag=True, help="List the templates.")
@seed_option
@overwrite_option
@json_option
def problems(as_json: bool, **choices: Any) -> None:
    """Generate fresh problems with checked answers."""
    if choices["out"] is None and not choices["list_only"]:
        raise click.UsageError("Give --out FILE, or --list.")
    table = wtv.make_problems(**choices)
    if not choices["list_only"]:
        table = table.groupby("domain", as_index=False).agg(
            problems=("id", "size"), templates=("template", "nunique")
        )
    emit(table, as_json)


@command()
@click.argument("input")
@click.option("--out", required=True, metavar="FILE", help="The originals and their variants.")
@variant_options
@input_options
@where_option
@shuffle_option
@seed_option
@overwrite_option
@json_option
def perturb(as_json: bool, **choices: Any) -> None:
    """Make variants of problems that need the same method."""
    made = wtv.perturb(**choices)
    emit(made.counts, as_json)
    for finding in made.findings:
        click.echo(finding, err=True)

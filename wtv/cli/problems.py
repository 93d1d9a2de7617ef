"""`wtv problems` and `wtv perturb`."""

import logging
from typing import Any

import click

from wtv.cli.common import (
    command,
    emit,
    input_options,
    json_option,
    options,
    overwrite_option,
    seed_option,
)

log = logging.getLogger(__name__)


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
        default="numbers,names,variables,spacing,clause",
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
@click.option(
    "--level", "levels", type=click.IntRange(1, 3), multiple=True, help="Size of the numbers."
)
@templates_option
@click.option("--list", "list_only", is_flag=True, help="List the templates.")
@seed_option
@overwrite_option
@json_option
def problems(
    out: str | None,
    count: int,
    only: list[str],
    levels: tuple[int, ...],
    template_files: tuple[str, ...],
    list_only: bool,
    seed: int,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Generate fresh problems with checked answers."""
    from wtv.io.export import check_table_path, write_table
    from wtv.problems.generate import LEVELS, generate, instance, load_templates, select

    if list_only:
        rows = [
            {"template": t.name, "domain": t.domain, "example": instance(t, 1, seed).text}
            for t in select(load_templates(template_files), only)
        ]
        emit(rows, as_json)
        return
    if out is None:
        raise click.UsageError("Give --out FILE, or --list.")
    check_table_path(out, overwrite)
    table = generate(
        count, seed=seed, only=only, levels=levels or LEVELS, template_files=template_files
    )
    write_table(table, out, overwrite)
    summary = table.groupby("domain").agg(
        problems=("id", "size"), templates=("template", "nunique")
    )
    emit(summary.reset_index(), as_json)


@command()
@click.argument("source", metavar="INPUT")
@click.option("--out", required=True, metavar="FILE", help="The originals and their variants.")
@variant_options
@input_options
@seed_option
@overwrite_option
@json_option
def perturb(
    source: str,
    out: str,
    column: tuple[str, ...],
    limit: int | None,
    overwrite: bool,
    as_json: bool,
    **choices: Any,
) -> None:
    """Make variants of problems that need the same method."""
    from wtv.io.export import check_table_path, write_table
    from wtv.problems import variants
    from wtv.problems.read import read_problems

    check_table_path(out, overwrite)
    table, counts = variants.perturb(read_problems(source, column=column, limit=limit), **choices)
    write_table(table, out, overwrite)
    log.info(f"Wrote {len(table):,} rows, originals included, to {out}.")
    emit(counts, as_json)

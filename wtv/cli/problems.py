"""`wtv problems` and `wtv perturb`."""

import click

from wtv.cli.common import (
    options,
)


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

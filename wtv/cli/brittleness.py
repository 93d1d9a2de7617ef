"""`wtv brittleness`."""

from typing import Any

import click

import wtv
from wtv.cli.common import command, json_option, overwrite_option, show
from wtv.cli.selection import where_option


@command()
@click.argument("graded", nargs=-1, required=True)
@click.option("--out", metavar="PLACES.jsonl", help="Also write each problem's place.")
@click.option("--column", multiple=True, metavar="ROLE=NAME", help="Give a column its role.")
@where_option
@click.option("--plot", metavar="FILE", help="Draw it: PNG, SVG or PDF.")
@overwrite_option
@json_option
def brittleness(as_json: bool, **options: Any) -> None:
    """Measure the accuracy that each kind of variant costs.

    GRADED holds answers to originals and to their variants, in one file or several. Models after
    the first are compared with it.
    """
    show(wtv.brittleness(**options), as_json)

"""`wtv compare`."""

from typing import Any

import click

import wtv
from wtv.cli import geometry_options as shared
from wtv.cli.common import command, json_option, show


@command()
@shared.one_dump
@click.argument("other", required=False)
@shared.layers_option
@click.option("--other-layers", help="The second dump's layers.  [default: as --layers]")
@shared.pool_option
@click.option("--other-pool", callback=shared.lower, help="[default: as --pool]")
@shared.sample_option(2000, "Most problems.")
@shared.plot_option
@shared.run_options
@json_option
def compare(as_json: bool, **options: Any) -> None:
    """Compare layers, in one dump or between two, by debiased CKA.

    1 means the same arrangement of the problems and 0 an unrelated one. Two dumps are joined
    by the problems' text, in any order.
    """
    show(wtv.compare(**options), as_json)

"""`wtv info`."""

import click

import wtv
from wtv.cli.common import command, json_option, show


@command()
@click.argument("dump")
@click.option("--verify", is_flag=True, help="Read everything and check it against its checksums.")
@json_option
def info(dump: str, verify: bool, as_json: bool) -> None:
    """Show what a dump holds and how far it has got.

    With --verify, a damaged or unfinished dump ends with a non-zero status.
    """
    show(wtv.info(dump, verify=verify), as_json)

"""`wtv info`."""

import json

import click

from wtv.cli.common import command, emit, json_option


@command()
@click.argument("dump")
@click.option("--verify", is_flag=True, help="Read everything and check it against its checksums.")
@json_option
def info(dump: str, verify: bool, as_json: bool) -> None:
    """Show what a dump holds and how far it has got.

    With --verify, a damaged or unfinished dump ends with a non-zero status.
    """
    from wtv.analysis.info import summary
    from wtv.store.reader import Dump

    with Dump(dump, partial=True) as opened:
        if verify:
            opened.verify()
        record = summary(opened) | {"verified": verify}
        if as_json:
            emit([record], as_json)
        else:
            record["prompt_template"] = json.dumps(record["prompt_template"], ensure_ascii=False)
            emit([{"property": key, "value": value} for key, value in record.items()], as_json)
        if not record["complete"]:
            if verify:
                raise opened.unfinished()
            click.echo(str(opened.unfinished()), err=True)

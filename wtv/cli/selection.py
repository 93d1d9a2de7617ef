"""`--where`, for every command that reads problems."""

import click

where_option = click.option(
    "--where",
    multiple=True,
    metavar="COLUMN=VALUE",
    help="Take only the rows with this value, before --limit. != leaves them out.",
)

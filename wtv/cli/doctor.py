"""`wtv doctor`."""

import wtv
from wtv.cli.common import command, json_option, show


@command()
@json_option
def doctor(as_json: bool) -> None:
    """Show the versions, the extras, and whether a GPU works."""
    show(wtv.doctor(), as_json)

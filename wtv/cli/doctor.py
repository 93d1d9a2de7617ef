"""`wtv doctor`."""

from wtv.cli.common import command, emit, json_option


@command()
@json_option
def doctor(as_json: bool) -> None:
    """Show the versions, the extras, and whether a GPU works."""
    from wtv.jobs.doctor import diagnose

    emit(diagnose(), as_json)

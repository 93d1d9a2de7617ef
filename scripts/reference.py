"""Write docs/reference.md from the commands and their functions: `python -m scripts.reference`."""

import inspect
import re
from pathlib import Path

import click

import wtv
from wtv.cli.build import FUNCTIONS
from wtv.cli.main import QUESTIONS, main
from wtv.problems.names import ROLES

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
HEAD = """# Reference

This page is written from the code by `python -m scripts.reference`, and a test keeps it current.
Each command is also [a function](python.md), whose keywords are the command's options with `_` for
`-`. The tables name a keyword only where it differs from that. `wtv-extract` is `wtv extract`.
"""


def page() -> str:
    contents = []
    for question, commands in QUESTIONS.items():
        rows = [
            f"| [`wtv {each.name}`](#wtv-{each.name}) | {_text(each.get_short_help_str(200))} |"
            for each in commands
        ]
        contents += [f"| {question}? | |", "|---|---|", *rows, ""]
    sections = [_section(name, command) for name, command in sorted(main.commands.items())]
    return "\n".join([HEAD, *contents, *sections, _column_names()])


def _column_names() -> str:
    rows = [f"| `{role}` | {', '.join(names)} |\n" for role, names in ROLES.items()]
    return (
        "## Column names\n\nThese names give a column its [role](input.md#roles). Of several, the "
        f"first wins.\n\n| Role | Names |\n|---|---|\n{''.join(rows)}"
    )


def _section(name: str, command: click.Command) -> str:
    context = click.Context(command, info_name=f"wtv {name}", **command.context_settings)
    function = getattr(wtv, FUNCTIONS.get(name, name))
    usage = " ".join(["wtv", name, *command.collect_usage_pieces(context)])
    paragraphs = inspect.cleandoc(command.help or "").split("\n\n")
    options = [each for each in command.params if isinstance(each, click.Option)]
    lines = [
        f"## wtv {name}\n",
        f"`{usage}`, or `wtv.{function.__name__}` in Python.\n",
        *(f"{_text(paragraph)}\n" for paragraph in paragraphs),
        "| Option | Default | Meaning |",
        "|---|---|---|",
        *(_row(option, context) for option in options if not option.hidden),
    ]
    return "\n".join(lines) + "\n"


def _row(option: click.Option, context: click.Context) -> str:
    flags, told = option.get_help_record(context) or ("", "")
    notes = re.search(r"\[(default: |required|[^\]]*[<>]=?)[^\]]*\]$", told)
    meaning, default = told[: notes.start()] if notes else told, "required" * option.required
    if stated := re.search(r"\[default: (.*?)(?:; [^;\]]*x[<>]?[^;\] ]*)?\]", told):
        meaning, default = told[: stated.start()], stated[1]
    usual = max(option.opts, key=len).lstrip("-").replace("-", "_")
    if option.name not in (usual, "as_json"):
        meaning += f" In Python, `{option.name}`."
    escaped = flags.replace("|", r"\|")
    return f"| `{escaped}` | {_text(default)} | {_text(meaning)} |"


def _text(text: str) -> str:
    """On one line, with what Markdown would take for markup escaped, except inside backticks."""
    parts = " ".join(text.replace("\b", "").split()).split("`")
    parts[::2] = [re.sub(r"([\\*<$])", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts).replace("|", r"\|")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

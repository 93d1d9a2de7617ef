"""`wtv lens`, `wtv trace` and `wtv patch`: the commands that force an answer."""

import click

model_option = click.option("--model", required=True, help="A hub name or a folder.")
cue_option = click.option(
    "--cue",
    metavar="TEXT",
    help="Text that forces an answer, with {answer} once and \\n for a line break.  [default: the "
    "wording that best brings back the model's own answers]",
)

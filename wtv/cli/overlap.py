"""`wtv overlap`."""

from typing import Any

import click

from wtv.cli.common import command, input_options, json_option, overwrite_option, show
from wtv.cli.running import resumable, same_command
from wtv.cli.selection import where_option


@command()
@click.argument("benchmark")
@click.argument("training", nargs=-1, required=True)
@click.option("--out", metavar="LABELS.jsonl", help="Write each problem's verdict and best match.")
@click.option("--clean", metavar="FOLDER", help="Write the training files without matching rows.")
@click.option("--report", metavar="FILE.html", help="Write a page with each pair side by side.")
@click.option(
    "--field",
    multiple=True,
    metavar="NAME",
    help="Search only this field of the training rows.  [default: all]",
)
@click.option(
    "--model",
    metavar="EMBEDDER",
    help="Weigh doubtful rewordings by this model's embeddings too.",
)
@input_options
@where_option
@overwrite_option
@json_option
def overlap(benchmark: str, training: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Which of a benchmark's problems are in a training set?

    Each problem is verbatim, reworded, other numbers or none. TRAINING is any number of files,
    folders and hub data sets, which may be compressed. No model is needed, and a stopped run
    resumes.
    """
    from wtv.jobs.overlap.command import overlap as run

    advice = f"To resume, run {same_command(settings['overwrite'])}."
    has_output = any(settings[name] for name in ("out", "clean", "report"))
    with resumable(advice if has_output else "A search resumes only if it has --out."):
        result = run(benchmark, training, **settings)
    show(result, as_json)

"""`wtv concepts`, `wtv steer` and `wtv project`."""

from typing import Any

import click

import wtv
from wtv.cli import geometry_options as shared
from wtv.cli.common import (
    command,
    input_options,
    json_option,
    model_options,
    options,
    overwrite_option,
    seed_option,
    show,
    shuffle_option,
    template_args_option,
)
from wtv.cli.forcing import cue_option
from wtv.cli.intervention import ablate_option, concept_option

_common = options(
    click.option("--model", required=True, metavar="NAME", help="A hub name or a folder."),
    click.option(
        "--min-pairs", type=click.IntRange(2), default=5, help="Fewest usable pairs of a concept."
    ),
    click.option("--out", metavar="FILE.npz", help="Save the directions."),
    shared.plot_option,
    model_options,
    seed_option,
    overwrite_option,
    json_option,
)


def _numbers(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[float]:
    """Both `--alpha 0 --alpha 1` and `--alpha 0,1`."""
    try:
        return [float(item) for item in ",".join(values).replace(",", " ").split()]
    except ValueError:
        raise click.BadParameter("Give numbers, such as 0,0.1,0.2.") from None


@command()
@click.argument("source", required=False)
@concept_option
@ablate_option
@click.option(
    "--random-directions", type=click.IntRange(1), default=5, help="Controls for --ablate."
)
@click.option("--text", multiple=True, help="A text to continue. Repeatable.")
@click.option(
    "--alpha",
    multiple=True,
    callback=_numbers,
    help="Strengths.  [default: 0,0.1,0.2,0.3,0.4 for a concept; 0,1,2,4 for a dump]",
)
@click.option("--target", nargs=2, metavar="BASE WORD", help="Show the log-odds of WORD over BASE.")
@click.option("--off-target", nargs=2, metavar="BASE WORD", help="One that should not move.")
@click.option("--top", type=click.IntRange(1, 100), default=5, help="Likeliest next tokens.")
@click.option("--max-new-tokens", type=click.IntRange(0), default=16, help="Greedy continuation.")
@click.option(
    "--prompt",
    type=shared.choice("auto", "raw", "chat"),
    help="[default: raw for a --text, auto for problems]",
)
@click.option("--system", metavar="TEXT", help="A system message.")
@click.option("--template", metavar="FILE", help="The user's turn, with {problem} once.")
@template_args_option
@cue_option
@input_options
@shuffle_option
@click.option("--by", metavar="COLUMN", help="For a dump: the column whose groups to contrast.")
@click.option(
    "--classes",
    nargs=2,
    metavar="FROM TO",
    help="[default: false to true, or a number's lowest third to its highest]",
)
@shared.layer_option
@shared.pool_option
@shared.labels_option
@_common
def steer(as_json: bool, **given: Any) -> None:
    """Add a direction to a model's state, or ablate one, and show the effect.

    SOURCE is word pairs, as for `wtv concepts`, a .npz file of directions, or a dump, whose
    groups under --by give a difference of means at --layer.

    With --ablate, SOURCE holds problems or answers, and the effect on each forced reference is
    shown beside that of random directions which do as much general harm. Or leave SOURCE out, and
    give a --text.
    """
    show(wtv.steer(**given), as_json)

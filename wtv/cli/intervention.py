"""The options of the commands that can run a model with a direction ablated."""

import click

from wtv.cli.common import options

ablate_option = click.option(
    "--ablate",
    metavar="FILE.npz",
    help="Set saved directions to their mean at every token, in their layer and all later ones.",
)
concept_option = click.option(
    "--concept", metavar="NAME", help="Which direction, if the file has several."
)
ablate_options = options(
    ablate_option,
    concept_option,
    click.option(
        "--random-direction",
        type=click.IntRange(0),
        metavar="SEED",
        help="As a control, take random directions of the same layer in its place.",
    ),
)

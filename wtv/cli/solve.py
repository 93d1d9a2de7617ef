"""`wtv solve`."""

import click

top_k_option = click.option(
    "--top-k", type=click.IntRange(0), help="Sample from this many tokens; 0 keeps them all."
)

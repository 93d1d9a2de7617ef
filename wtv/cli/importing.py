"""`wtv import`."""

from typing import Any

import click

import wtv
from wtv.cli.common import command, emit, json_option, overwrite_option
from wtv.cli.selection import where_option


@command("import")
@click.argument("vectors")
@click.option("--problems", required=True, metavar="INPUT", help="The problems, in the same order.")
@click.option("--out", required=True, metavar="DUMP.h5")
@click.option(
    "--key", "--dataset", "key", multiple=True, help="The array to take, of several. Repeatable."
)
@click.option("--layer-axis", type=click.IntRange(0, 1), help="For a 3-D array, if it is unclear.")
@click.option(
    "--pool",
    type=str.lower,
    metavar="POOL",
    default="mean",
    help="What the vectors are: mean, last, problem_last, response_mean or response_last.",
)
@click.option("--model", help="The model's name, for the record.  [default: the file's]")
@click.option("--column", multiple=True, metavar="ROLE=NAME", help="Give a column its role.")
@where_option
@overwrite_option
@json_option
def import_command(as_json: bool, **choices: Any) -> None:
    """Make a dump of vectors from elsewhere.

    VECTORS is a .npy, .npz, .safetensors or HDF5 file. It holds an array (problems, width) for
    each layer, or one array with an axis of layers, or, as ELMo writes it, an array of tokens
    for each problem.
    """
    facts = wtv.info(wtv.import_vectors(**choices)).table
    emit(facts[["problems", "layers", "pools", "width", "stored_as"]], as_json)

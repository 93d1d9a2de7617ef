"""`wtv import`."""

from typing import Any

import click

from wtv.cli import geometry_options as shared
from wtv.cli.common import command, emit, json_option, overwrite_option


@command("import")
@click.argument("vectors")
@click.option("--problems", required=True, metavar="INPUT", help="The problems, in the same order.")
@click.option("--out", required=True, metavar="DUMP.h5")
@click.option(
    "--key", "--dataset", "keys", multiple=True, help="The array to take, of several. Repeatable."
)
@click.option("--layer-axis", type=click.IntRange(0, 1), help="For a 3-D array, if it is unclear.")
@click.option(
    "--pool",
    type=shared.choice("mean", "last", "problem_last", "response_mean", "response_last"),
    default="mean",
    help="What the vectors are.",
)
@click.option("--model", help="The model's name, for the record.  [default: the file's]")
@click.option("--column", multiple=True, metavar="ROLE=NAME", help="Give a column its role.")
@overwrite_option
@json_option
def import_command(
    vectors: str, problems: str, out: str, column: tuple[str, ...], as_json: bool, **settings: Any
) -> None:
    """Make a dump of vectors from elsewhere.

    VECTORS is a .npy, .npz, .safetensors or HDF5 file. It holds an array (problems, width) for
    each layer, or one array with an axis of layers, or, as ELMo writes it, an array of tokens
    for each problem.
    """
    from wtv.analysis.info import summary
    from wtv.io.files import check_writable
    from wtv.problems.read import read_problems
    from wtv.store.importing import import_vectors
    from wtv.store.reader import Dump

    check_writable(out, settings["overwrite"])
    import_vectors(vectors, read_problems(problems, column=column), out, **settings)
    with Dump(out) as dump:
        facts = summary(dump)
    emit(
        [{key: facts[key] for key in ("problems", "layers", "pools", "width", "stored_as")}],
        as_json,
    )

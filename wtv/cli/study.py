"""`wtv brittleness`, `wtv recall` and `wtv study`."""

import logging
from typing import Any

import click

from wtv.cli import common
from wtv.cli import geometry_options as shared
from wtv.cli.common import command, emit, json_option, overwrite_option
from wtv.cli.memorization import exposure_options
from wtv.cli.problems import variant_options
from wtv.cli.running import answering_options, resumable

log = logging.getLogger(__name__)


@command()
@click.argument("graded", nargs=-1, required=True)
@click.option("--out", metavar="PLACES.jsonl", help="Also write each problem's place.")
@click.option("--column", multiple=True, metavar="ROLE=NAME", help="Give a column its role.")
@shared.plot_option
@overwrite_option
@json_option
def brittleness(
    graded: tuple[str, ...],
    out: str | None,
    column: tuple[str, ...],
    plot: str | None,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Measure the accuracy that each kind of variant costs.

    GRADED holds answers to originals and to their variants, in one file or several.
    """
    from wtv.analysis.brittleness import brittleness as measure
    from wtv.errors import WtvError
    from wtv.figures.style import save_figure
    from wtv.io.export import write_table
    from wtv.report.study import drop_figure

    shared.check_outputs(overwrite, plot, table=out)
    found = measure(graded, column)
    if found.kinds.empty:
        raise WtvError(
            "No row is a variant of a graded original. Solve the output of `wtv perturb`, or name "
            "the column with each original's text: --column original=NAME."
        )
    emit(found.kinds, as_json)
    counts = found.places["place"].value_counts()
    log.info("Problems: " + "; ".join(f"{name}: {n:,}" for name, n in counts.items()))
    for caveat in found.caveats:
        log.warning(caveat)
    if out:
        write_table(found.places, out, overwrite)
    if plot:
        save_figure(drop_figure(found.kinds), plot, overwrite)


@command()
@shared.dump_argument
@shared.labels_option
@click.option("--target", default="brittle", metavar="COLUMN", help="A column with two values.")
@shared.layers_option
@click.option(
    "--pool", default="last", callback=shared.lower, help="Which vector stands for a problem."
)
@shared.sample_option(3000, "Most problems.")
@shared.plot_option
@shared.run_options
@json_option
def recall(
    path: str,
    labels: tuple[str, ...],
    layers: str,
    pool: str,
    plot: str | None,
    device: str,
    overwrite: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Test whether the states tell brittle from robust problems.

    DUMP holds the output of `wtv perturb`. Give the places from `wtv brittleness --out` and the
    scores from `wtv memorization` as --labels.
    """
    from wtv.analysis.recall import recall_geometry
    from wtv.analysis.states import problem_pool
    from wtv.figures.style import save_figure
    from wtv.kernels.backend import select_backend
    from wtv.labels.load import load_labels
    from wtv.report.study import recall_figure
    from wtv.store.reader import Dump

    shared.check_outputs(overwrite, plot)
    with Dump(path) as dump:
        names, pool = dump.select_layers(layers), problem_pool(dump, pool)
        known, backend = load_labels(dump, labels), select_backend(device)
        found = recall_geometry(dump, known, names, pool, backend=backend, **settings)
    emit(found.table, as_json)
    log.info(f"{found.caption}\n{found.finding}")
    if plot:
        save_figure(recall_figure(found), plot, overwrite)


@command()
@click.argument("source", metavar="INPUT")
@click.option("--model", required=True, help="A hub name or a folder.")
@click.option("--out", required=True, metavar="FOLDER")
@variant_options
@answering_options
@common.prompt_options
@click.option("--layers", default="all", help="As in embed,0,5-8,-1,final.")
@click.option("--judge", metavar="NAME", help="A local model for answers that rules leave open.")
@exposure_options
@common.input_options
@common.model_options
@common.seed_option
@overwrite_option
@json_option
def study(source: str, as_json: bool, **settings: Any) -> None:
    """Run every step that tells recall from method.

    Writes FOLDER/report.html, and prints how many problems have each place. The same command
    resumes an interrupted study.
    """
    from wtv.jobs.study import study as run
    from wtv.report.study import place_counts

    with resumable("The same command, without --overwrite, resumes."):
        places = run(source, **settings)
    emit(place_counts(places), as_json)

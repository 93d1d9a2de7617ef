"""`wtv brittleness`."""

import logging

import click

from wtv.cli import geometry_options as shared
from wtv.cli.common import command, emit, json_option, overwrite_option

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

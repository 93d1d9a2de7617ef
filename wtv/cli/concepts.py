"""`wtv concepts`, `wtv steer` and `wtv project`."""

from typing import Any

import click

from wtv.cli import geometry_options as shared
from wtv.cli.common import (
    command,
    emit,
    json_option,
    model_options,
    options,
    overwrite_option,
    seed_option,
)
from wtv.errors import WtvError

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


def _check_outputs(out: str | None, plot: str | None, overwrite: bool) -> None:
    from wtv.store.directions import check_directions_path

    shared.check_outputs(overwrite, plot)
    if out:
        check_directions_path(out, overwrite)


@command()
@click.argument("pairs")
@click.option(
    "--experiment",
    type=shared.choice("direction", "orthogonality", "measurement", "independence"),
    default="direction",
    help="Whose table to print and whose figure to --plot.",
)
@click.option("--report", metavar="FILE.html", help="Write all four experiments as one page.")
@click.option(
    "--contexts",
    multiple=True,
    metavar="FILE",
    help="Paired contexts, for measurement.  [default: the .jsonl files in PAIRS]",
)
@click.option("--sample", type=click.IntRange(2), default=200, help="Most contexts a side.")
@click.option(
    "--between",
    nargs=2,
    multiple=True,
    metavar="CONCEPT CONCEPT",
    help="Two concepts for the figure of independence.  [default: the least and most correlated]",
)
@_common
def concepts(
    pairs: str,
    experiment: str,
    report: str | None,
    contexts: tuple[str, ...],
    sample: int,
    between: tuple[tuple[str, str], ...],
    min_pairs: int,
    out: str | None,
    plot: str | None,
    seed: int,
    overwrite: bool,
    as_json: bool,
    **loading: Any,
) -> None:
    """Find and test concept directions from word pairs.

    PAIRS is a file with two words a line, a folder of such files, or one of the bundled sets:
    language, math or bundled (both).
    """
    from wtv.io.files import check_writable
    from wtv.problems.concepts import find_concept, read_concepts

    _check_outputs(out, plot, overwrite)
    if report:
        check_writable(report, overwrite)
    given = read_concepts(pairs, contexts)

    from wtv.engine.model.loading import load_model
    from wtv.figures.style import save_figure
    from wtv.jobs.concepts import ConceptRun
    from wtv.report.concepts import concept_sections, experiment_figure
    from wtv.report.page import write_page

    run = ConceptRun(load_model(head=True, **loading), given, min_pairs, sample, seed)
    shown = [[find_concept(name, run.study.names) for name in pair] for pair in between]
    table = run.table(experiment)
    measured = run.measurements if report or experiment == "measurement" else []
    if out:
        run.directions.save(out, overwrite)
    if plot:
        save_figure(experiment_figure(experiment, run.study, measured, shown), plot, overwrite)
    if report:
        sections = concept_sections(run.study, measured, shown)
        write_page(report, f"Concepts in {run.model.name}", sections, overwrite=overwrite)
    if not as_json:
        table = table.rename(columns=lambda name: name.replace("mean_abs_cosine", "cos"))
    emit(table, as_json)


def _numbers(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[float]:
    try:
        return [float(item) for item in ",".join(values).replace(",", " ").split()]
    except ValueError:
        raise click.BadParameter("Give numbers, such as 0,0.1,0.2.") from None


@command()
@click.argument("source")
@click.option("--concept", metavar="NAME", help="Which direction, if SOURCE has several.")
@click.option("--text", "texts", multiple=True, help="A text to continue. Repeatable.")
@click.option(
    "--alpha",
    "alphas",
    multiple=True,
    callback=_numbers,
    help="Strengths.  [default: 0,0.1,0.2,0.3,0.4 for a concept; 0,1,2,4 for a dump]",
)
@click.option("--target", nargs=2, metavar="BASE WORD", help="Show the log-odds of WORD over BASE.")
@click.option("--off-target", nargs=2, metavar="BASE WORD", help="One that should not move.")
@click.option("--top", type=click.IntRange(1, 100), default=5, help="Likeliest next tokens.")
@click.option("--max-new-tokens", type=click.IntRange(0), default=16, help="Greedy continuation.")
@click.option("--prompt", type=shared.choice("raw", "chat"), default="raw", help="Form of a text.")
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
def steer(plot: str | None, as_json: bool, **given: Any) -> None:
    """Add a direction to a model's state, and show its effect.

    SOURCE is word pairs, as for `wtv concepts`, a .npz file of directions, or a dump, whose
    groups under --by give a difference of means at --layer.
    """
    _check_outputs(given["out"], plot, given["overwrite"])
    if not given["texts"] and (plot or not given["out"]):
        raise WtvError("Give a --text to continue, or only save the direction with --out.")

    from wtv.figures.style import save_figure
    from wtv.jobs.steer import steer
    from wtv.report.concepts import steering_figure

    records = steer(**given)
    emit(records if as_json else _for_terminal(records), as_json)
    if plot:
        save_figure(steering_figure(records), plot, given["overwrite"])


def _for_terminal(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Quotes show a token's spaces and line breaks. One text, and the one layer, are left out."""
    hidden = {"layer", "text"} if len({record["text"] for record in records}) == 1 else {"layer"}
    rows = [
        record
        | {"text": record["text"][:30], "top_tokens": " ".join(map(repr, record["top_tokens"]))}
        | ({"generated": repr(record["generated"])} if "generated" in record else {})
        for record in records
    ]
    return [{key: value for key, value in row.items() if key not in hidden} for row in rows]


@command()
@shared.dump_argument
@click.option("--directions", required=True, metavar="FILE.npz", help="From concepts or steer.")
@click.option("--layer", help="It must be the directions' own.")
@shared.pool_option
@click.option("--out", metavar="FILE", help="Save the table, for --labels: .csv, .parquet, .jsonl.")
@overwrite_option
@json_option
def project(
    path: str,
    directions: str,
    layer: str | None,
    pool: str | None,
    out: str | None,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Each problem's projection on saved directions.

    `--labels FILE.npz` gives any other command the same columns, for the default pool.
    """
    import pandas as pd

    from wtv.analysis import projections
    from wtv.io.export import write_table
    from wtv.store.directions import load_directions
    from wtv.store.reader import Dump

    shared.check_outputs(overwrite, table=out)
    with Dump(path) as dump:
        table = pd.DataFrame(projections.project(load_directions(directions), dump, pool, layer))
        table.insert(0, "id", dump.problem_set.ids, allow_duplicates=True)
        if out:
            table.insert(1, "problem", dump.problem_set.texts, allow_duplicates=True)
            write_table(table, out, overwrite)
    if as_json or not out:
        emit(table, as_json)

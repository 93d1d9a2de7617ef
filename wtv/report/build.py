"""`wtv report`: from a dump and its labels to the page."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from wtv.analysis.map import MapOptions
from wtv.analysis.states import DumpLike, middle_layer, opened
from wtv.analysis.survey import Survey, SurveyOptions, survey
from wtv.errors import WtvError, listing
from wtv.geometry.maps import is_quadratic
from wtv.geometry.sampling import TooLittleData
from wtv.io.export import check_table_path, write_table
from wtv.io.files import PathLike, check_writable
from wtv.kernels.device import select_backend
from wtv.keywords import public
from wtv.labels.load import Labels, LabelSource, load_labels
from wtv.layers import LayerSpec, describe
from wtv.messages import log
from wtv.options import Device, Distance, MapMethod, PoolName, Range, as_list
from wtv.report.columns import published_columns, variables_and_texts, withheld_columns
from wtv.report.explorer import Atlas
from wtv.report.page import Explorer, write_page
from wtv.report.section import Section, Summary
from wtv.report.sections import accuracy_section, map_section, measure_sections
from wtv.report.subject import Subject
from wtv.store.pooled import problem_pool
from wtv.store.reader import Dump

MOST_DOTS = 50_000
USUAL_TARGETS = ("domain", "difficulty", "correct")


@public
def write_report(
    dump: DumpLike,
    out: PathLike,
    *,
    labels: LabelSource | Sequence[LabelSource] = (),
    layers: LayerSpec = "all",
    layer: str | int | None = None,
    pool: PoolName | None = None,
    method: MapMethod = "pca",
    distance: Distance = "euclidean",
    colour: str | None = None,
    k: Annotated[int, Range(2)] | None = None,
    targets: str | Sequence[str] = (),
    show: str | Sequence[str] = (),
    sample: int | None = None,
    coordinates: PathLike | None = None,
    title: str | None = None,
    before: Sequence[Section] = (),
    after: Sequence[Section] = (),
    summary: Summary | None = None,
    seed: int = 0,
    device: Device = "auto",
    overwrite: bool = False,
) -> None:
    """Write one offline web page with a map and every measure.

    With a graded file as `labels`, it gains accuracy and colour by correctness.

    Args:
        out (REPORT.html): The page to write.
        layer: The layer to cluster and to show first. Default: the middle one.
        method: How to place the map's dots.
        targets (COLUMN): A column to probe. Default: domain, difficulty and correct.
        show (COLUMN): Also publish this column, or all. Default: those with a role.
        sample: The most dots. Default: 50000; 3000 for Isomap and geodesics.
        coordinates (FILE): Also save the maps, with labels, as .parquet or .csv.
        title: The page's title. Default: the model and the data.
        before: Your own sections, to stand before the map.
        after: Your own sections, to stand after the measures.
        summary: Your own first screen.
    """
    _check_outputs(out, coordinates, overwrite)
    if sample is None and not is_quadratic(method, distance):
        sample = MOST_DOTS
    with opened(dump) as dump:
        names = dump.select_layers(layers)
        start = _first_layer(dump, names, layer)
        known = load_labels(dump, labels)
        colour = known.column(colour or known.usual_colour)
        targets = _columns(known, targets) or [name for name in USUAL_TARGETS if name in known]
        scores = [] if dump.scores is None else list(dump.scores.columns.drop("id"))
        published = _published(known, [colour, *targets, *scores], show)
        options = SurveyOptions(
            layers=names,
            layer=start,
            pool=problem_pool(dump, pool),
            map=MapOptions(method, distance, sample=sample, seed=seed),
            k=k,
            targets=targets,
            seed=seed,
            backend=select_backend(device),
        )
        subject = Subject(dump, known, options.pool, names)
        sections = [accuracy_section(subject)] if known.graded else []
        found = survey(dump, known, options)
        sections += [*measure_sections(found, subject), *after]
        sections.append(subject.provenance(_settings(options, labels), published))
        atlas, explorer = _atlas(found, known, published, colour), None
        if found.maps:
            notes = dict.fromkeys(("correct", "verdict"), subject.verdict_note)
            explorer = Explorer(map_section(found, start), atlas.data(start, colour, notes))
        else:
            sections.insert(0, map_section(found, start))
        write_page(
            out,
            title or subject.title,
            sections,
            facts=subject.facts,
            source=subject.source,
            explorer=explorer,
            before=before,
            summary=summary,
            overwrite=overwrite,
        )
        if coordinates and found.maps:
            write_table(atlas.coordinates(), coordinates, overwrite)
    log.info(f"Wrote {out} ({Path(out).stat().st_size / 1e6:.1f} MB).")


def _check_outputs(out: PathLike, coordinates: PathLike | None, overwrite: bool) -> None:
    if Path(out).suffix.lower() not in (".html", ".htm"):
        raise WtvError(f"A report is a web page. End its name in .html, not as in {out}.")
    check_writable(out, overwrite)
    if coordinates:
        check_table_path(coordinates, overwrite)


def _first_layer(dump: Dump, names: list[str], layer: str | int | None) -> str:
    if layer is None:
        return middle_layer(names)
    name = dump.layer(layer)
    if name not in names:
        raise WtvError(
            f"--layer {name} is not among --layers ({describe(names)}). "
            "Add it there, or choose one of them."
        )
    return name


def _columns(labels: Labels, names: str | Sequence[str]) -> list[str]:
    return list(dict.fromkeys(labels.column(name) for name in as_list(names)))


def _published(labels: Labels, used: list[str], show: str | Sequence[str]) -> list[str]:
    """The columns that go into the page. The user is told of the others."""
    shows_all = show == "all" or list(show) == ["all"]
    asked_for = withheld_columns(labels, []) if shows_all else _columns(labels, show)
    published = published_columns(labels, [*used, *asked_for])
    if withheld := withheld_columns(labels, published):
        log.info(f"Not in the page: {listing(withheld)}. `wtv report --show COLUMN` adds one.")
    return published


def _atlas(found: Survey, labels: Labels, published: list[str], colour: str) -> Atlas:
    variables, texts = variables_and_texts(labels, published, colour)
    if not isinstance(found.clusters, TooLittleData):
        variables.append(found.clusters.variable)
    return Atlas(found.maps, labels, variables, texts)


def _settings(options: SurveyOptions, labels: object) -> dict[str, object]:
    sources = labels if isinstance(labels, list | tuple) else [labels]
    files = [Path(each).name for each in sources if isinstance(each, str | os.PathLike)]
    return {"analysed_pool": options.pool, "labels": files, "map": asdict(options.map)}

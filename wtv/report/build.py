"""`wtv report`: from a dump and its labels to the page."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd

from wtv.analysis.maps import LayerMap, MapOptions, map_layer
from wtv.analysis.states import middle_layer, problem_pool
from wtv.errors import WtvError
from wtv.geometry.maps import is_quadratic
from wtv.geometry.sampling import TooLittleData
from wtv.io.export import check_table_path, write_table
from wtv.io.files import PathLike, check_writable
from wtv.kernels.backend import Device, select_backend
from wtv.labels.load import LabelSource, load_labels
from wtv.labels.variables import Variable
from wtv.layers import LayerSpec, describe
from wtv.progress import progress
from wtv.report.explorer import explorer_data
from wtv.report.page import Section, write_page
from wtv.report.sections import USUAL_TARGETS, Analysis, map_quality, provenance
from wtv.store.reader import Dump

log = logging.getLogger(__name__)

MOST_DOTS = 20_000


def write_report(
    dump: PathLike,
    out: PathLike,
    *,
    labels: Sequence[LabelSource] = (),
    layers: LayerSpec = "all",
    layer: str | None = None,
    pool: str | None = None,
    method: str = "pca",
    distance: str = "euclidean",
    colour: str | None = None,
    k: int | None = None,
    targets: Sequence[str] = (),
    sample: int | None = None,
    coordinates: PathLike | None = None,
    title: str | None = None,
    show: Sequence[str] = (),
    before: Sequence[Section] = (),
    after: Sequence[Section] = (),
    seed: int = 0,
    device: Device = "auto",
    overwrite: bool = False,
) -> None:
    """Write the report of a dump. The options are those of `wtv report`.

    A label source is a file or a DataFrame. A caller's own sections go `before` the map, or
    `after` the probes.
    """
    _check_outputs(out, coordinates, overwrite)
    with Dump(dump) as opened:
        known, names = load_labels(opened, labels), opened.select_layers(layers)
        colour = known.column(colour or known.usual_colour)
        targets = [known.column(t) for t in targets] or [t for t in USUAL_TARGETS if t in known]
        start = middle_layer(names) if layer is None else opened.layer(layer)
        work = Analysis(
            opened, known, names, problem_pool(opened, pool), seed, select_backend(device)
        )
        sample = sample or (None if is_quadratic(method, distance) else MOST_DOTS)
        options = MapOptions(method, distance, sample=sample, seed=seed)
        maps, notes = _maps(work, options)
        colourings: list[Variable] = []
        graded = [work.accuracy()] if known.graded else []
        sections = [*graded, *notes, *work.sections(start, k, targets, colourings), *after]
        files = [Path(each).name for each in labels if not isinstance(each, pd.DataFrame)]
        settings = {"analysed_pool": work.pool, "labels": files, "map": asdict(options)}
        write_page(
            out,
            title or f"{opened.attrs['model']} on {len(opened):,} problems",
            [*sections, provenance(opened, settings)],
            subtitle=f"Pool: {work.pool}. Layers: {describe(names)}. Seed: {seed}.",
            explorer=explorer_data(maps, known, start, colour, colourings) if maps else None,
            before=before,
            overwrite=overwrite,
        )
        if coordinates and maps:
            table = pd.concat([each.table(known).assign(layer=each.layer) for each in maps])
            write_table(table[["id", "layer", "x", "y"]], coordinates, overwrite)
    log.info(f"Wrote {out} ({np.ceil(Path(out).stat().st_size / 1e5) / 10:g} MB).")


def _check_outputs(out: PathLike, coordinates: PathLike | None, overwrite: bool) -> None:
    if Path(out).suffix.lower() not in (".html", ".htm"):
        raise WtvError(f"A report is a web page. End its name in .html, not as in {out}.")
    check_writable(out, overwrite)
    if coordinates:
        check_table_path(coordinates, overwrite)


def _maps(work: Analysis, options: MapOptions) -> tuple[list[LayerMap], list[Section]]:
    """The map of each layer that has one, and the section on their quality."""
    rows, maps, reason = options.rows(work.dump), [], ""
    log.info("Drawing the maps.")
    with progress(len(work.layers), "layers") as advance:
        for layer in work.layers:
            try:
                maps.append(
                    map_layer(work.dump, work.labels, layer, work.pool, rows, options, work.backend)
                )
            except TooLittleData as error:
                reason = f"Layer {layer} has no map. {error}"
                log.warning(reason)
            advance(1)
    if not maps:
        return [], [Section("Map", "This could not be drawn.", note=reason)]
    return maps, [map_quality(maps)]

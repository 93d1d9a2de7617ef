"""`wtv probe`: a linear probe for each layer, beside what the words, the length and chance give."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from wtv.analysis.pairing import dump_names, matching_layer
from wtv.analysis.probe.result import Curve, Point, Probes, probe_result
from wtv.analysis.probe.setup import (
    ProbeOptions,
    Probing,
    Source,
    is_correctness,
    prepare,
    read_layer,
    rows_needed,
)
from wtv.analysis.result import Outputs
from wtv.analysis.states import DumpLike, all_opened, over_layers, states_at
from wtv.errors import WtvError
from wtv.io.files import PathLike
from wtv.io.guard import guarded
from wtv.kernels.device import Device, select_backend
from wtv.labels.load import LabelSource, load_labels
from wtv.layers import LayerSpec
from wtv.store.pooled import chosen_pool
from wtv.store.reader import Dump

log = logging.getLogger(__name__)


@guarded
def probe(
    dump: DumpLike | Sequence[DumpLike],
    *,
    target: str,
    kind: str = "auto",
    metric: str | None = None,
    layers: LayerSpec = "all",
    pool: str | None = None,
    labels: LabelSource | Sequence[LabelSource] = (),
    group: str | Sequence[str] = (),
    split_wordings: bool = False,
    folds: int = 5,
    sample: int = 5000,
    plot: PathLike | None = None,
    seed: int = 0,
    device: Device = "auto",
    overwrite: bool = False,
) -> Probes:
    """Predict the column `target` from each layer, on held-out problems, beside its baselines.

    `kind` is the command's --as. With a list of dumps, each is compared with the first on the
    problems that all share.
    """
    outputs = Outputs(plot, overwrite=overwrite)
    if folds < 2:
        raise WtvError(f"A probe needs 2 folds or more, not {folds}.")
    options = ProbeOptions(
        kind=kind,
        metric=metric,
        group=[group] if isinstance(group, str) else group,
        split_wordings=split_wordings,
        folds=folds,
        sample=sample,
        seed=seed,
        backend=select_backend(device),
    )
    with all_opened(dump) as dumps:
        names, chosen = dump_names(dumps), [each.select_layers(layers) for each in dumps]
        pool = chosen_pool(dumps[0], pool)
        sources = [
            Source(each, load_labels(each, own), chosen_pool(each, pool))
            for each, own in zip(dumps, _labels_of_each(labels, names, target), strict=True)
        ]
        probings = prepare(sources, target, options)
        curves = list(map(_curve, names, sources, chosen, probings))
        for number in range(1, len(curves)):
            curves[number] = _with_partners(curves[number], dumps[number], curves[0], dumps[0])
    result = probe_result(curves, options)
    outputs.save(result.table, result.figure)
    return result


def _labels_of_each(
    labels: LabelSource | Sequence[LabelSource], names: list[str], target: str
) -> list[LabelSource | Sequence[LabelSource]]:
    """Each model has verdicts of its own. Any other label serves all dumps."""
    sources = labels if isinstance(labels, list | tuple) else [labels]
    if len(names) == 1 or not sources or not is_correctness(target):
        return [labels] * len(names)
    if len(sources) != len(names):
        raise WtvError(
            f"Each model has its own `{target}`: give --labels once for each of the {len(names)} "
            "dumps, in their order. To predict one model's verdicts from all, repeat its file."
        )
    return list(sources)


def _curve(name: str, source: Source, layers: list[str], probings: list[Probing]) -> Curve:
    rows, backend = rows_needed(probings), probings[0].probe.backend

    def points_of(layer: str) -> list[Point]:
        readings = read_layer(probings, states_at(source.dump, layer, source.pool, rows), rows)
        return [Point(layer, *pair) for pair in zip(probings, readings, strict=True)]

    log.info(f"Probing {probings[0].target.name} in {name}.")
    found = over_layers(points_of, source.dump, layers, len(rows), backend)
    return Curve(name, source, [point for points in found for point in points])


def _with_partners(curve: Curve, dump: Dump, first: Curve, first_dump: Dump) -> Curve:
    by_place = {(point.layer, point.probing.share): point for point in first.points}
    layers = [point.layer for point in first.points]
    partners = []
    for point in curve.points:
        layer = matching_layer(dump, point.layer, first_dump, layers)
        partners.append(by_place.get((layer, point.probing.share)) if layer else None)
    return replace(curve, partners=partners)

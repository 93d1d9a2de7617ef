"""`wtv probe`: a linear probe for each layer, beside what the words, the length and chance give."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal

import numpy as np

from wtv.analysis.pairing import dump_names
from wtv.analysis.probe.layers import evaluate_layer
from wtv.analysis.probe.result import Point, ProbeResult, best_point, probe_result
from wtv.analysis.probe.setup import Curve, Probed, ProbeOptions, prepare
from wtv.analysis.probe.target import is_correctness
from wtv.analysis.result import Outputs
from wtv.analysis.states import DumpLike, all_opened, one_or_several, over_layers, states_at
from wtv.errors import WtvError, listing
from wtv.geometry.concepts import unit
from wtv.geometry.sampling import TooLittleData
from wtv.io.files import PathLike
from wtv.kernels.device import select_backend
from wtv.keywords import public
from wtv.labels.load import LabelSource, as_sources, load_labels
from wtv.layers import LayerSpec
from wtv.messages import log
from wtv.options import Device, PoolName, Range, as_list
from wtv.store.directions import Directions, check_directions_path
from wtv.store.origin import Origin
from wtv.store.pooled import chosen_pool
from wtv.store.reader import Dump


@public
def probe(
    dump: DumpLike | Sequence[DumpLike],
    *,
    target: str,
    kind: Literal["auto", "category", "number"] = "auto",
    metric: Literal["accuracy", "balanced", "auroc", "spearman"] | None = None,
    layers: LayerSpec = "all",
    pool: PoolName | None = None,
    labels: LabelSource | Sequence[LabelSource] = (),
    baseline: str | Sequence[str] = (),
    test: DumpLike | None = None,
    group: str | Sequence[str] = (),
    split_wordings: bool = False,
    folds: Annotated[int, Range(2, 100)] = 5,
    sample: int = 5000,
    out: PathLike | None = None,
    plot: PathLike | None = None,
    seed: int = 0,
    device: Device = "auto",
    overwrite: bool = False,
) -> ProbeResult:
    """Predict a column from each layer, beside its baselines.

    The probes are linear and cross-validated, with 95% intervals. Their baselines are the text's
    words, its length and shuffled labels. Copies and variants of one problem stay in one fold. With
    the pool steps, the score is a curve along the response.

    Args:
        dump: A dump. Of several, each is compared with the first on the problems that all share.
        target (COLUMN): The column to predict.
        kind: What the column holds. With auto, numbers are numbers unless they take two values.
        metric: The score. Default: auroc for two classes, accuracy for more, spearman for a number.
        baseline (COLUMN): A column that the states must beat as well, such as loss.
        test (DUMP): Score the probe on this dump too: other problems, or a checkpoint of the same
            width.
        group (COLUMN): Keep equal values of this column in one fold too.
        split_wordings: Let one wording lie in several folds. The score is then for new numbers
            alone.
        folds: The folds of the cross-validation.
        out (FILE.npz): Save the best layer's probe as a direction.
    """
    outputs, given = Outputs(plot, overwrite=overwrite), one_or_several(dump)
    if len(given) > 1 and (out or test is not None):
        raise WtvError("--out and --test take one probe. Name one dump to train it on.")
    if out:
        check_directions_path(out, overwrite)
    options = ProbeOptions(
        kind=kind,
        metric=metric,
        group=as_list(group),
        baseline=as_list(baseline),
        split_wordings=split_wordings,
        folds=folds,
        sample=sample,
        seed=seed,
        backend=select_backend(device),
    )
    with all_opened(given if test is None else [*given, test]) as dumps:
        pool, files = chosen_pool(dumps[0], pool), _labels_of_each(labels, len(dumps), target)
        if test is None:
            sources, tested = _compared(dumps, files, pool, layers), None
        else:
            trained, tested = _trained_and_tested(dumps, files, pool, layers)
            sources = [trained]
        curves = prepare(sources, target, options, tested)
        for curve in curves:
            _evaluate_layers(curve)
        result = probe_result(curves, options)
        save = None
        if out:
            best = best_point(curves[0])
            directions = _directions(sources[0], best)
            result.findings.append(_saved(directions, best, out))
            save = partial(directions.save, out, overwrite)
    outputs.save(result.table, result.figure, save)
    return result


def _labels_of_each(
    labels: LabelSource | Sequence[LabelSource], dumps: int, target: str
) -> list[list[LabelSource]]:
    """Each model has verdicts of its own. Any other label serves all dumps."""
    sources = as_sources(labels)
    if dumps == 1 or not sources or not is_correctness(target):
        return [sources] * dumps
    if len(sources) != dumps:
        raise WtvError(
            f"Each model has its own `{target}`: give --labels once for each of the {dumps} "
            "dumps, in their order. To predict one model's verdicts from all, repeat its file."
        )
    return [[source] for source in sources]


def _compared(
    dumps: list[Dump], files: list[list[LabelSource]], pool: str, layers: LayerSpec
) -> list[Probed]:
    labels = map(load_labels, dumps, files)
    return [
        Probed(name, dump, loaded, chosen_pool(dump, pool), dump.select_layers(layers))
        for name, dump, loaded in zip(dump_names(dumps), dumps, labels, strict=True)
    ]


def _trained_and_tested(
    dumps: list[Dump], files: list[list[LabelSource]], pool: str, layers: LayerSpec
) -> tuple[Probed, Probed]:
    """Each source gets the layers that both dumps hold, and the labels of its problems."""
    first, test = dumps
    chosen_pool(test, pool)
    wanted = first.select_layers(layers)
    shared = [layer for layer in wanted if layer in test.layers]
    if not shared:
        raise WtvError(f"{test.path} has none of the layers {listing(wanted)} of {first.path}.")
    if lacking := [layer for layer in wanted if layer not in shared]:
        log.warning(f"{test.path} lacks the layers {listing(lacking)}, which are left out.")
    for layer in shared:
        ours, theirs = (dump.array(layer, dump.pools[0]).shape[1] for dump in dumps)
        if ours != theirs:
            raise WtvError(
                f"A probe of {first.path} reads {ours:,} values at layer {layer}, and {test.path} "
                f"has {theirs:,}. To compare such models, name both dumps, without --test."
            )
    is_shared = [id(each) for each in files[0]] == [id(each) for each in files[1]]
    others = (test, first) if is_shared else (None, None)
    trained, tested = (
        Probed(dump.path.name, dump, load_labels(dump, given, other), pool, shared)
        for dump, given, other in zip(dumps, files, others, strict=True)
    )
    return trained, tested


def _evaluate_layers(curve: Curve) -> None:
    source, last = curve.source, curve.setups[-1]
    rows = len(np.unique(np.concatenate([setup.state_rows for setup in curve.setups])))
    rows += len(last.test.state_rows) if last.test else 0
    log.info(f"Probing {last.target.name} in {source.name}.")
    over_layers(
        partial(evaluate_layer, [curve]), source.dump, source.layers, rows, last.probe.backend
    )


def _directions(source: Probed, point: Point) -> Directions:
    """Make one direction for a number or two classes, and else one for each class.

    A probe's weights also cancel noise, so they need not point where the target moves the
    states. The states' covariance with its output does (Haufe et al. 2014): that is `vectors`.
    """
    setup, target = point.setup, point.setup.target
    states = states_at(source.dump, point.layer, source.pool, setup.state_rows)
    classes = range(len(target.classes))[len(target.classes) == 2 :]
    weights = setup.probe.fit(states)[list(classes) or [0]]
    if not weights.any(axis=1).all():
        raise TooLittleData(f"The states at layer {point.layer} are all alike: nothing to save.")
    probes, centred = unit(weights), states - states.mean(axis=0)
    outputs = probes @ centred.T  # (directions, rows)
    steps = [
        output[target.truth == at].mean() - output[target.truth != at].mean()
        for at, output in zip(classes, outputs, strict=False)
    ] or [outputs.std()]
    vectors = (outputs @ centred) * (np.array(steps) / (outputs**2).sum(axis=1))[:, None]
    names = [f"{target.name}={target.classes[at]} probe" for at in classes]
    origin = Origin.of_dump(source.dump)
    return Directions(
        model=origin.model or "",
        weights=origin.weights,
        layer=point.layer,
        names=names if len(names) > 1 else [f"{target.name} probe"],
        probes=probes,
        vectors=vectors,
        pool=source.pool,
    )


def _saved(directions: Directions, point: Point, out: PathLike) -> str:
    classes = point.setup.target.classes
    way = f"with one direction for each of the {len(classes)} classes"
    if len(classes) <= 2:
        way = "and points " + (
            f"from {classes[0]} to {classes[1]}" if classes else "to high values"
        )
    return f"The probe of {point.place} is saved in {out}, {way}."

"""Directions and a dump: projections on them, their metric, and differences of means."""

import logging

import numpy as np

from wtv.analysis.states import problem_pool, problem_states
from wtv.errors import WtvError, listing
from wtv.geometry.concepts import CausalSpace, unit
from wtv.labels.variables import Variable
from wtv.problems.concepts import Pair
from wtv.store.directions import Directions
from wtv.store.reader import Dump

log = logging.getLogger(__name__)

FEWEST_PROBLEMS = 5  # on each side of a difference of means


def _weights(dump: Dump) -> str | None:
    return dump.attrs["identity"].get("weights")


def check_dump(directions: Directions, dump: Dump, layer: str | int | None = None) -> None:
    """Refuse a dump of another model, a dump without the directions' layer, and another layer."""
    directions.check_model(f"{dump.path} ({dump.attrs['model']})", _weights(dump))
    directions.check_layer(None if layer is None else dump.layer(layer))
    if directions.layer not in dump.layers:
        raise WtvError(
            f"These directions hold at layer {directions.layer} only, which {dump.path} lacks. "
            f"Extract with --layers {directions.layer}."
        )


def project(
    directions: Directions, dump: Dump, pool: str | None = None, layer: str | None = None
) -> dict[str, list[float]]:
    """Each problem's projection on each direction, by the direction's name."""
    check_dump(directions, dump, layer)
    pool = problem_pool(dump, pool)
    log.info(f"Projecting the {pool} states of layer {directions.layer}.")
    states = problem_states(dump, directions.layer, pool, np.arange(len(dump)))
    return dict(zip(directions.names, (directions.probes @ states.T).tolist(), strict=True))


def causal_space(directions: Directions | None, dump: Dump, layer: str) -> CausalSpace:
    """The metric for a layer of a dump, if it holds there."""
    if directions is None or directions.covariance is None:
        raise WtvError(
            "The causal distance needs --directions FILE, a file from `wtv concepts --out`."
        )
    check_dump(directions, dump, layer)
    return CausalSpace.of(directions.covariance)


def difference_of_means(
    dump: Dump, variable: Variable, layer: str, pool: str | None, classes: Pair | None = None
) -> Directions:
    """The step from one group's mean state to the other's."""
    weights, pool = _weights(dump), problem_pool(dump, pool)
    if weights is None:
        raise WtvError(f"{dump.path} does not record its weights. Make it with wtv-extract.")
    sides = _thirds(variable) if variable.classes is None else _two_classes(variable, classes or ())
    told = " to ".join(f"{name} ({len(rows):,} problems)" for name, rows in sides)
    if min(len(rows) for _, rows in sides) < FEWEST_PROBLEMS:
        raise WtvError(f"{variable.name}, {told}: each side needs {FEWEST_PROBLEMS} or more.")
    start, end = (problem_states(dump, layer, pool, r).mean(0, np.float64) for _, r in sides)
    step = (end - start)[None]
    if np.linalg.norm(step) <= 1e-6 * np.linalg.norm(start):
        raise WtvError(f"Both groups have the same {pool} state at layer {layer}. Choose another.")
    log.info(f"Layer {layer}, {pool} states: from {told}, a step of {np.linalg.norm(step):.3g}.")
    name = f"{variable.name} direction"
    return Directions(dump.attrs["model"], weights, layer, [name], unit(step), step)


def _thirds(variable: Variable) -> list[tuple[str, np.ndarray]]:
    """The lowest and the highest third. Equal values stay together."""
    numbers = np.asarray(variable.numbers)
    low, high = np.nanquantile(numbers, [1 / 3, 2 / 3], method="nearest")
    if low == high:  # most have one value: it joins neither side, unless it is an extreme
        below, above = numbers[numbers < low], numbers[numbers > high]
        low, high = below.max() if len(below) else low, above.min() if len(above) else high
    return [
        (f"at most {low:g}", np.flatnonzero(numbers <= low)),
        (f"at least {high:g}", np.flatnonzero(numbers >= high)),
    ]


def _two_classes(variable: Variable, wanted: tuple[str, ...]) -> list[tuple[str, np.ndarray]]:
    """A problem that is in both classes counts for neither."""
    present = sorted(variable.counts)
    known = {name.casefold(): name for name in present} | {name: name for name in present}
    if not wanted and present in (["false", "true"], ["0", "1"], ["easy", "hard"]):
        wanted = tuple(present)
    names = [known.get(name, known.get(name.casefold())) for name in wanted]
    if len(set(names) - {None}) != 2:
        raise WtvError(
            f"Name two classes of {variable.name} with --classes FROM TO, among: "
            f"{listing(present, 30)}."
        )
    first, second = (np.array([name in own for own in variable.classes or []]) for name in names)
    sides = (first & ~second, second & ~first)
    return [(str(name), np.flatnonzero(rows)) for name, rows in zip(names, sides, strict=True)]

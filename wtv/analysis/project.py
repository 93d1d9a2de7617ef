"""`wtv project`, the metric of concepts, and directions as differences of means."""

import numpy as np
import pandas as pd

from wtv.analysis.result import Outputs, Result
from wtv.analysis.states import DumpLike, opened
from wtv.errors import WtvError, listing
from wtv.geometry.concepts import CausalSpace, unit
from wtv.io.files import PathLike
from wtv.keywords import public
from wtv.labels.projections import check_dump, pool_for, project_states
from wtv.labels.variables import Variable
from wtv.messages import log
from wtv.options import PoolName
from wtv.problems.concepts import Pair
from wtv.store.directions import Directions, load_directions
from wtv.store.origin import Origin
from wtv.store.pooled import problem_pool, problem_states
from wtv.store.reader import Dump

FEWEST_PROBLEMS = 5  # on each side of a difference of means
ORDERED_CLASSES = (["false", "true"], ["0", "1"], ["easy", "hard"])


@public
def project(
    dump: DumpLike,
    *,
    directions: PathLike,
    layer: str | int | None = None,
    pool: PoolName | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Result:
    """Project each problem's state on saved directions.

    The table has the column id, and one for each direction. Any analysis that gets the .npz file as
    its labels has the same columns, for the default pool.

    Args:
        directions (FILE.npz): A file from `wtv concepts`, `wtv probe` or `wtv steer`.
        layer: The layer, which must be that of the directions.
        pool (POOL): The vector that stands for a problem. Default: that of the directions, or mean.
        out (FILE): Save the table as .csv, .parquet or .jsonl, with the problems' texts, so that it
            serves as labels.
    """
    outputs = Outputs(out=out, overwrite=overwrite)
    saved = load_directions(directions)
    with opened(dump) as source:
        check_dump(saved, source, layer)
        pool = pool_for(saved, source, pool)
        notes = saved.origin.note(Origin.of_dump(source, pool))
        table = pd.DataFrame(project_states(saved, source, pool))
        problems = source.problem_set
    table.insert(0, "id", problems.ids, allow_duplicates=True)
    finding = (
        f"These are the projections of {len(table):,} problems' {pool} states at layer "
        f"{saved.layer} on {listing(saved.names)}."
    )
    result = Result(table, [finding, *notes])
    labels = table.copy()
    labels.insert(1, "problem", problems.texts, allow_duplicates=True)
    outputs.save(labels, result.figure)
    return result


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
    weights = Origin.of_dump(dump).weights
    if weights is None:
        raise WtvError(f"{dump.path} does not record its weights. Make it with wtv-extract.")
    pool = problem_pool(dump, pool)
    sides = _thirds(variable) if variable.classes is None else _two_classes(variable, classes)
    contrast = " to ".join(f"{name} ({len(rows):,} problems)" for name, rows in sides)
    if min(len(rows) for _, rows in sides) < FEWEST_PROBLEMS:
        raise WtvError(f"{variable.name}, {contrast}: each side needs {FEWEST_PROBLEMS} or more.")
    start, end = (problem_states(dump, layer, pool, rows).mean(0, np.float64) for _, rows in sides)
    step = (end - start)[None]
    length = np.linalg.norm(step)
    if length <= 1e-6 * np.linalg.norm(start):
        raise WtvError(f"Both groups have the same {pool} state at layer {layer}. Choose another.")
    log.info(f"Layer {layer}, {pool} states: from {contrast}, a step of {length:.3g}.")
    name = f"{variable.name} direction"
    return Directions(dump.attrs["model"], weights, layer, [name], unit(step), step, pool=pool)


def _thirds(variable: Variable) -> list[tuple[str, np.ndarray]]:
    """The lowest and the highest third. Equal values stay together."""
    numbers = np.asarray(variable.numbers)
    low, high = np.nanquantile(numbers, [1 / 3, 2 / 3], method="nearest")
    if low == high:  # most have one value: it joins neither side, unless it is an extreme
        usual = low
        low = max(numbers[numbers < usual], default=usual)
        high = min(numbers[numbers > usual], default=usual)
    return [
        (f"at most {low:g}", np.flatnonzero(numbers <= low)),
        (f"at least {high:g}", np.flatnonzero(numbers >= high)),
    ]


def _two_classes(variable: Variable, classes: Pair | None) -> list[tuple[str, np.ndarray]]:
    """A problem that is in both classes counts for neither."""
    present = sorted(variable.counts)
    wanted = [str(name) for name in classes or ()]
    if not wanted and present in ORDERED_CLASSES:
        wanted = present
    known = {name.casefold(): name for name in present} | {name: name for name in present}
    names = [known.get(name, known.get(name.casefold())) for name in wanted]
    if len(set(names) - {None}) != 2:
        raise WtvError(
            f"Name two classes of {variable.name} with --classes FROM TO, among: "
            f"{listing(present, 30)}."
        )
    first, second = (np.array([name in own for own in variable.classes or []]) for name in names)
    sides = (first & ~second, second & ~first)
    return [(str(name), np.flatnonzero(rows)) for name, rows in zip(names, sides, strict=True)]

"""Saved directions as columns of labels: each problem's projection on each of them."""

import numpy as np

from wtv.errors import WtvError
from wtv.messages import log
from wtv.options import PoolName
from wtv.store.directions import Directions
from wtv.store.origin import Origin
from wtv.store.pooled import problem_pool, problem_states
from wtv.store.reader import Dump


def check_dump(directions: Directions, dump: Dump, layer: str | int | None = None) -> None:
    """Refuse a dump of another model, a dump without the directions' layer, and another layer."""
    directions.check_origin(Origin.of_dump(dump))
    directions.check_layer(None if layer is None else dump.layer(layer))
    if directions.layer not in dump.layers:
        raise WtvError(
            f"These directions hold at layer {directions.layer} only, which {dump.path} lacks. "
            f"Extract with --layers {directions.layer}."
        )
    directions.check_width(dump.array(directions.layer, dump.pools[0]).shape[1])


def project_states(directions: Directions, dump: Dump, pool: str) -> dict[str, list[float]]:
    """Each problem's projection on each direction, by the direction's name."""
    states = problem_states(dump, directions.layer, pool, np.arange(len(dump)))
    projections = directions.probes @ states.T
    return dict(zip(directions.names, projections.tolist(), strict=True))


def pool_for(directions: Directions, dump: Dump, pool: str | None = None) -> PoolName:
    """The pool that was asked for, or else that of the states which gave the directions."""
    chosen = problem_pool(dump, pool or directions.pool)
    if not (pool or directions.pool) and directions.covariance is None:
        log.warning(f"These directions do not say which pool gave them. They meet {chosen} states.")
    return chosen

"""Saved directions as columns of labels: each problem's projection on each of them."""

import numpy as np

from wtv.errors import WtvError
from wtv.store.directions import Directions
from wtv.store.pooled import problem_pool, problem_states
from wtv.store.reader import Dump


def weights_of(dump: Dump) -> str | None:
    """The fingerprint of the dump's model. Imported vectors have none."""
    return dump.attrs["identity"].get("weights")


def check_dump(directions: Directions, dump: Dump, layer: str | int | None = None) -> None:
    """Refuse a dump of another model, a dump without the directions' layer, and another layer."""
    directions.check_model(f"{dump.path} ({dump.attrs['model']})", weights_of(dump))
    directions.check_layer(None if layer is None else dump.layer(layer))
    if directions.layer not in dump.layers:
        raise WtvError(
            f"These directions hold at layer {directions.layer} only, which {dump.path} lacks. "
            f"Extract with --layers {directions.layer}."
        )


def project_states(
    directions: Directions, dump: Dump, pool: str | None = None, layer: str | int | None = None
) -> dict[str, list[float]]:
    """Each problem's projection on each direction, by the direction's name."""
    check_dump(directions, dump, layer)
    states = problem_states(dump, directions.layer, problem_pool(dump, pool), np.arange(len(dump)))
    projections = directions.probes @ states.T
    return dict(zip(directions.names, projections.tolist(), strict=True))

"""Components and loops of the problems' cloud, by layer."""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd

from wtv.analysis.states import problem_inputs, problem_states, sample_problems
from wtv.geometry.sampling import TooLittleData, first_of_each
from wtv.geometry.topology import Homology, persistence
from wtv.kernels.backend import CPU, Backend
from wtv.progress import progress
from wtv.store.reader import Dump

log = logging.getLogger(__name__)


def topology_layers(
    dump: Dump,
    layers: Sequence[str],
    pool: str,
    *,
    distance: str = "euclidean",
    nulls: int = 19,
    sample: int = 400,
    seed: int = 0,
    backend: Backend = CPU,
) -> tuple[pd.DataFrame, dict[str, list[Homology]]]:
    """One row a layer and dimension, and the bars behind each."""
    rows = sample_problems(first_of_each(problem_inputs(dump, pool)), sample, seed)
    records, found = [], {}
    with progress(len(layers), "layers") as advance:
        for layer in layers:
            points = problem_states(dump, layer, pool, rows)
            try:
                found[layer], count = persistence(points, distance, nulls, seed, backend)
            except TooLittleData as error:
                if not found and layer == layers[-1]:
                    raise
                log.warning(f"Layer {layer} is left out. {error}")
            records += [
                {
                    "layer": layer,
                    "pool": pool,
                    "points": count,
                    "dimension": dimension,
                    "bars": len(homology.bars),
                    "long_bars": homology.long,
                    "longest": homology.longest,
                    "null_longest": float(np.median(homology.null_longest)),
                    "p_value": homology.p_value,
                }
                for dimension, homology in enumerate(found.get(layer, []))
            ]
            advance(1)
    return pd.DataFrame(records), found

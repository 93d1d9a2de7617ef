"""An axis of layers, spaced by the blocks that lie between them."""

from typing import Any

import pandas as pd


def depth_of(layer: str, blocks: int) -> float:
    """The share of the model's blocks that have run by this layer."""
    if layer in ("embed", "final"):
        return float(layer == "final")
    return (int(layer) + 1) / blocks


def depth_ticks(axes: Any, layers: pd.DataFrame, most: int = 6) -> None:
    """Name as many layers as there is room for. `layers` has `layer` and a rising `depth`."""
    least_gap = (layers["depth"].max() - layers["depth"].min()) / most
    ticks: dict[float, str] = {}
    for layer, depth in zip(layers["layer"][::-1], layers["depth"][::-1], strict=True):
        if not ticks or min(ticks) - depth > least_gap:
            ticks[depth] = str(layer)
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set_xlabel("layer")

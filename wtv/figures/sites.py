"""Layers of different kinds apart: 7.attn and 7.mlp are no steps on the way from 6 to 7."""

import pandas as pd

from wtv.layers import block_of

SITE_NAMES = {
    "": "residual stream",
    ".attn": "added by attention",
    ".mlp": "added by the MLP",
    ".router": "weights of the experts",
}


def site_of(layer: str) -> str:
    return layer.removeprefix(block_of(layer))


def by_site(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The rows of each kind of layer, under a heading. The stream alone needs none."""
    sites = table["layer"].map(site_of)
    if (sites == "").all():
        return {"": table}
    return {name: table[sites == site] for site, name in SITE_NAMES.items() if site in set(sites)}


def in_site_order(layers: pd.Index) -> list[str]:
    order = list(SITE_NAMES)
    return sorted(layers, key=lambda layer: order.index(site_of(layer)))


def titled(title: str, site: str) -> str:
    return "\n".join(part for part in (title, site) if part)

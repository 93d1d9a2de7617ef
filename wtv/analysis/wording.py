"""Phrases that the findings of several analyses share."""

from collections.abc import Sequence

import pandas as pd


def span_by_layer(table: pd.DataFrame, column: str, style: str) -> str:
    """A column's least and greatest value with their layers. Empty if it has no value."""
    known = table.dropna(subset=column)
    if known.empty:
        return ""
    low, high = known.loc[known[column].idxmin()], known.loc[known[column].idxmax()]
    least, greatest = format(low[column], style), format(high[column], style)
    if known["layer"].nunique() == 1:
        return f"{least} at layer {low['layer']}"
    if least == greatest:
        return f"{least} at every layer"
    return f"between {least} (layer {low['layer']}) and {greatest} (layer {high['layer']})"


def counted(count: int, one: str, several: str = "") -> str:
    """A count with its words: "1 answer is", "2 answers are". By default, `one` gets an s."""
    return f"{count:,} {one if count == 1 else several or one + 's'}"


def in_prose(items: Sequence[str], last: str = "and") -> str:
    """Join items as in "a, b and c"."""
    return f" {last} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def change_span(low: float, high: float, up: str = "a rise", down: str = "a fall") -> str:
    """A span of changes in a share, in percentage points and without signs."""
    first, last = f"{abs(100 * low):.1f}", f"{abs(100 * high):.1f}"
    if low >= 0:
        return f"{up} of {first} to {last} points"
    if high <= 0:
        return f"{down} of {last} to {first} points"
    return f"{down} of {first} to {up} of {last} points"

"""Phrases that the findings of several analyses share."""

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

"""Long texts, cut as little as keeps a page small."""

from collections.abc import Sequence

import numpy as np

TEXT_BUDGET = 10_000_000  # characters
SHORTEST_CUT = 200


def longest_allowed(texts: Sequence[str]) -> int:
    """The length to which `texts` must be cut so that together they fit the budget."""
    lengths = np.array([len(text) for text in texts], dtype=np.int64)
    most = int(lengths.max(initial=0))
    while most > SHORTEST_CUT and np.minimum(lengths, most).sum() > TEXT_BUDGET:
        most = int(most * 0.8)
    return most


def without_middle(text: str, most: int) -> str:
    """A solution ends with its answer, so it is the middle that goes."""
    if len(text) <= most:
        return text
    kept = most // 2
    return f"{text[:kept]}\n[… {len(text) - 2 * kept:,} characters left out …]\n{text[-kept:]}"

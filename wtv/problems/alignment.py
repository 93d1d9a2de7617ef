"""Which token of a variant stands where which token of its original does."""

from dataclasses import dataclass
from difflib import SequenceMatcher

import numpy as np

NO_PARTNER = -1


@dataclass(frozen=True)
class Alignment:
    """Each array has an entry for each token of the variant."""

    partners: np.ndarray  # its position in the original, or NO_PARTNER
    is_changed: np.ndarray
    first_change: int  # the tokens before this position have the same states in both texts
    is_exact: bool  # every token of each text has a partner, at the same position


def align(variant: np.ndarray, original: np.ndarray) -> Alignment:
    """Pair equal stretches, and a replaced stretch with its replacement from their ends."""
    partners = np.full(len(variant), NO_PARTNER)
    is_changed = np.ones(len(variant), bool)
    matcher = SequenceMatcher(None, variant.tolist(), original.tolist(), autojunk=False)
    for kind, start, end, other_start, other_end in matcher.get_opcodes():
        count = min(end - start, other_end - other_start)
        partners[end - count : end] = np.arange(other_end - count, other_end)
        is_changed[start:end] = kind != "equal"
    common = min(len(variant), len(original))
    differs = variant[:common] != original[:common]
    first_change = int(differs.argmax()) if differs.any() else common
    # From 16 to 61, the matcher would keep one digit and move it. Both have changed in place.
    if len(variant) == len(original) and differs.sum() <= 3 * is_changed.sum():
        return Alignment(np.arange(len(variant)), differs, first_change, is_exact=True)
    return Alignment(partners, is_changed, first_change, is_exact=False)

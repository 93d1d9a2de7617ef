"""Statistics of a text's token scores, and their calibration."""

import zlib
from collections.abc import Sequence

import numpy as np
import pandas as pd

from wtv.errors import WtvError

LOWEST_SHARE = 0.2
FEWEST_REFERENCES = 20  # with fewer, no false-positive rate could fall below 5%
RANKING = "none: a ranking"


def text_statistics(text: str, log_p: np.ndarray, standard: np.ndarray) -> dict[str, float]:
    """Loss, zlib ratio and Min-K%++ from the scores of a text's own tokens, each (tokens,)."""
    log_p, standard = (x[~np.isnan(x)].astype(np.float64) for x in (log_p, standard))
    if not len(log_p):  # a first token has nothing to be predicted from
        return {"tokens": 0} | dict.fromkeys(("loss", "zlib_ratio", "min_k_plus_plus"), np.nan)
    lowest = np.sort(standard)[: max(1, int(len(standard) * LOWEST_SHARE))]
    return {
        "tokens": len(log_p),
        "loss": -log_p.mean(),
        "zlib_ratio": -log_p.mean() / len(zlib.compress(text.encode(errors="replace"))),
        "min_k_plus_plus": lowest.mean(),
    }


def overlap(made: Sequence[int], wanted: Sequence[int]) -> float:
    """The share of `wanted` that `made` holds in order: ROUGE-L recall over tokens."""
    # Bit i of `row` is 0 where the table of longest common subsequences steps up at i.
    places: dict[int, int] = {}
    for i, token in enumerate(wanted):
        places[token] = places.get(token, 0) | 1 << i
    row = every = (1 << len(wanted)) - 1
    for token in made:
        matched = row & places.get(token, 0)
        row = ((row + matched) | (row - matched)) & every
    return 1 - row.bit_count() / len(wanted)


def calibrate(table: pd.DataFrame, unseen: pd.DataFrame | None) -> pd.DataFrame:
    """Add `exposure`, `false_positive_rate` and `calibration`, and the same for solutions.

    A column `reference_min_k_plus_plus` is a reference model's. `unseen` has the same columns,
    for problems known not to have been trained on.
    """
    compared = "reference_min_k_plus_plus" in table
    added: dict[str, object] = {}
    for part in ("", "solution_"):
        if f"{part}min_k_plus_plus" not in table:
            continue
        values, null = _signal(table, part), None
        if unseen is not None:
            null = _finite(_signal(unseen, part))
            if len(null) >= FEWEST_REFERENCES and (spread := null.std(ddof=1)) > 0:
                values, null = (values - null.mean()) / spread, (null - null.mean()) / spread
            elif part:  # left raw, it would be taken for a standard score like the problem's
                values = np.full(len(values), np.nan)
            else:
                raise too_few_unseen(len(np.unique(null)))
        elif compared:
            null = _mirrored(_finite(values))
        added[f"{part}exposure"] = values
        if null is not None and len(null) >= FEWEST_REFERENCES:
            added[f"{part}false_positive_rate"] = _tail_share(values, null)
    ways = ["reference model"] * compared + ["unseen set"] * (unseen is not None)
    added["calibration"] = " and ".join(ways) or RANKING
    return pd.concat([pd.DataFrame(added, index=table.index), table], axis=1)


def too_few_unseen(count: int) -> WtvError:
    return WtvError(
        f"--unseen has {count} usable problems, and a false-positive rate needs "
        f"{FEWEST_REFERENCES} or more. A few hundred are better."
    )


def _signal(table: pd.DataFrame, part: str) -> np.ndarray:
    own = table.get(f"{part}min_k_plus_plus", pd.Series(np.nan, table.index))
    return (own - table.get(f"reference_{part}min_k_plus_plus", 0)).to_numpy(float)


def _finite(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)]


def _mirrored(values: np.ndarray) -> np.ndarray:
    """A null without an unseen set: the lower half, and its mirror image about the median."""
    middle = np.median(values) if len(values) else np.nan
    lower = values[values <= middle]
    return np.concatenate([lower, 2 * middle - lower])


def _tail_share(values: np.ndarray, null: np.ndarray) -> np.ndarray:
    """The conformal p-value: how often an unseen problem scores at least this high."""
    above = len(null) - np.searchsorted(np.sort(null), values, side="left")
    return np.where(np.isnan(values), np.nan, (above + 1) / (len(null) + 1))

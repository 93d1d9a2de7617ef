"""Groups of rows of one size: an effective dimension grows with the number of rows."""

import numpy as np
import pandas as pd

from wtv.errors import WtvError, listing
from wtv.labels.variables import Variable
from wtv.messages import log
from wtv.problems.tokens import ranges

MOST_VALUES = 10  # a number that takes more values is cut at its quartiles
FEWEST_PROBLEMS = 20  # a smaller group would shrink all others to its size


def members(variable: Variable) -> dict[str, np.ndarray]:
    """The problems of each group. One with several classes is in each of them."""
    if variable.classes is not None:
        found: dict[str, list[int]] = {name: [] for name in variable.counts}
        for problem, names in enumerate(variable.classes):
            for name in names:
                found[name].append(problem)
        return {name: np.array(problems) for name, problems in found.items()}
    numbers = pd.Series(variable.numbers)
    few = numbers.nunique() <= MOST_VALUES
    bins = numbers if few else pd.qcut(numbers, 4, duplicates="drop")
    parts = [part for _, part in numbers.groupby(bins, observed=True)]
    return {_span(part.min(), part.max()): part.index.to_numpy() for part in parts}


def _span(low: float, high: float) -> str:
    return f"{low:.10g}" if low == high else f"{low:.10g} to {high:.10g}"


def equal_groups(
    groups: dict[str, np.ndarray], problem_of_row: np.ndarray, size: int | None, seed: int
) -> dict[str, np.ndarray]:
    """`size` rising positions in the sorted `problem_of_row` for each group that has as many.

    Whole problems are drawn, since the tokens of one problem are alike, and the last one is cut.
    """
    rng, rows = np.random.default_rng(seed), {}
    for name, problems in groups.items():
        order = rng.permutation(problems)
        first = np.searchsorted(problem_of_row, order)
        rows[name] = ranges(first, np.searchsorted(problem_of_row, order, "right") - first)
    if size is None:
        large = [name for name in groups if len(groups[name]) >= FEWEST_PROBLEMS]
        sizes = [len(rows[name]) for name in (large if len(large) > 1 else groups)]
        size = min((each for each in sizes if each > 1), default=2)
    chosen = {name: np.sort(each[:size]) for name, each in rows.items() if len(each) >= size}
    if not chosen:
        most = max(map(len, rows.values()), default=0)
        raise WtvError(
            f"No group has {size:,} rows; the largest has {most:,}. "
            "Choose another column, or a smaller --group-rows."
        )
    log.info(f"Each group is a sample of {size:,} rows (--group-rows, --seed {seed}).")
    if small := [f"{name} ({len(rows[name]):,})" for name in rows if name not in chosen]:
        log.warning(f"Left out, having fewer than {size:,} rows: {listing(small)}.")
    return chosen

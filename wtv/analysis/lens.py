"""The result of `wtv lens`: where in the model an answer appears."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from wtv.analysis.result import Result
from wtv.grading.statistics import wilson

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SETTLED_WITHIN = 1.0  # nats a scored token


@dataclass(frozen=True, repr=False, eq=False)
class Lens(Result):
    """`table` has a row for each problem and layer.

    `problems` has one row a problem. It is what --out saves, and it serves as labels.
    """

    problems: pd.DataFrame

    def summary(self) -> pd.DataFrame:
        by_layer = self.table.groupby("layer", sort=False)
        summary = {
            "median_logp": by_layer["logp"].median(),
            "median_rank": by_layer["rank"].median(),
            "ranked_first": by_layer["rank"].agg(lambda ranks: (ranks == 1).mean()),
        }
        return pd.DataFrame(summary).reset_index()

    def figure(self) -> "Figure":
        from wtv.figures.lens import lens_figure

        return lens_figure(self.table, self.problems)


def settling_point(log_p: np.ndarray, tokens: int) -> int:
    """The first entry from which the log-probabilities stay close to the last one."""
    far = np.flatnonzero(np.abs(log_p - log_p[-1]) > SETTLED_WITHIN * tokens)
    return int(far[-1]) + 1 if len(far) else 0


def depth_of(layer: str, blocks: int) -> float:
    """The share of the model's blocks that have run by this layer."""
    if layer in ("embed", "final"):
        return float(layer == "final")
    return (int(layer) + 1) / blocks


def lens_findings(problems: pd.DataFrame, left_out: int) -> list[str]:
    known = problems["answer_rank"] == 1
    low, high = wilson(known.mean(), len(known))
    findings = [
        f"Forced to answer at once, the model ranks the reference first for {known.sum():,} of "
        f"{len(known):,} problems ({known.mean():.0%}, 95% interval {low:.0%} to {high:.0%})."
    ]
    groups = (("it ranks first", problems[known]), ("it does not rank first", problems[~known]))
    for name, group in groups:
        if len(group):
            middle = group.sort_values("settled_depth").iloc[len(group) // 2]
            findings.append(
                f"The median answer that {name} settles at layer {middle['settled_layer']}, "
                f"after {middle['settled_depth']:.0%} of the blocks."
            )
    if left_out:
        findings.append(f"{left_out:,} problems have no reference answer, and are left out.")
    findings.append(
        "The head was trained on the last layer only, so an earlier layer may hold an answer "
        "that the lens cannot read. An easy problem is answered at once without any recall."
    )
    return findings

"""What an audit concludes, and the words that its tests share."""

from dataclasses import dataclass, field
from math import nan

import pandas as pd

SEEN, NO_EVIDENCE, CANNOT_TELL = "seen", "no evidence", "cannot tell"
IS_SEEN = "Seen: the model was trained on some or all of these problems, or on text made from them."
HAS_NO_EVIDENCE = "No evidence that the model was trained on these problems."
FEWEST = 20  # unrelated problems; with fewer in a control, no p-value could fall below 5%
# The scores that can be tested, and how a finding names what each was taken of.
FORMS = {
    "exposure": "",
    "text_exposure": "",
    "chat_exposure": " in chat form",
    "chat_text_exposure": " in chat form",
    "twin_gap": "",
    "chat_twin_gap": " in chat form",
    "solution_exposure": "'s solution",
    "chat_solution_exposure": "'s solution in chat form",
}
COLUMNS = ("test", "score", "n", "control_n", "value", "low", "high", "threshold", "p_value")


@dataclass(frozen=True)
class Row:
    """One test. Its `value` must pass `threshold` by more than chance."""

    test: str
    score: str
    n: int
    value: float
    low: float = nan  # to `high`, the 95% interval
    high: float = nan
    threshold: float = nan
    control_n: int | None = None
    p_value: float = nan  # corrected for all tests of the audit
    passed: bool | None = None


@dataclass(frozen=True)
class Conclusion:
    verdict: str
    findings: list[str]
    rows: list[Row] = field(default_factory=list)
    score: str = "exposure"  # the one that the first finding speaks of
    columns: pd.DataFrame = field(default_factory=pd.DataFrame)  # by the problems' rows
    least_share: float | None = None  # that was seen, with 95% confidence
    smallest_found: float | None = None  # the least share of seen problems that the tests find

    @property
    def table(self) -> pd.DataFrame:
        table = pd.DataFrame(self.rows, columns=[*Row.__annotations__])[[*COLUMNS, "passed"]]
        return table.astype({"control_n": "Int64"})


def p_text(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.2g}"


def at_least(share: float) -> str:
    """A lower bound is rounded down."""
    return f"{int(100 * share + 1e-9)}%"

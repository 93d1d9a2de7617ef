"""From the stored scores to the tables of a diff. Nothing here needs the model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from wtv.intervals import Interval, average
from wtv.jobs.diff.groups import Groups
from wtv.problems.table import Problems

LEVEL = 0.01  # the chance of finding a gap in any text, where the groups are drawn at random
DAMAGE = 0.1  # a swap does damage if it lifts the other group's loss this share above both models'
PREFIXES = {"question": "", "solution": "solution_"}
SWAP_COLUMNS = [
    *("text", "first", "last", "part", "removed", "removed_low", "removed_high"),
    *("harm", "harm_low", "harm_high", "damage", "learnt_loss", "other_loss"),
]


@dataclass(frozen=True)
class TextScores:
    """The questions' scores or the solutions'. Each table has a row for every problem."""

    name: str
    losses: pd.DataFrame  # `child` and `parent`, and the count of `tokens`
    swapped: pd.DataFrame  # a column for each (first, last, part)
    changes: pd.DataFrame  # a column for each layer
    groups: Groups | None

    @classmethod
    def of(
        cls, name: str, records: dict[int, Any], groups: pd.Series | None, families: np.ndarray
    ) -> "TextScores":
        def table(cells: list[dict]) -> pd.DataFrame:
            return pd.DataFrame(cells, index=list(records)).reindex(range(len(families)))

        losses = table(list(records.values()))[["tokens", "child", "parent"]]
        swapped = table(
            [{tuple(s[:3]): s[3] for s in record["swaps"]} for record in records.values()]
        )
        changes = table([record["changes"] for record in records.values()])
        change = losses["child"] - losses["parent"]
        compared = None if groups is None else Groups.of(change, groups, families)
        return cls(name, losses, swapped, changes, compared)

    @property
    def change(self) -> pd.Series:
        return self.losses["child"] - self.losses["parent"]

    @property
    def ratio(self) -> pd.Series:
        """This ranks problems better than the change does, since an easy one has less to lose."""
        return self.losses["child"] / self.losses["parent"]


def _columns(name: str, interval: Interval) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), interval[:3], strict=True))


def text_table(texts: list[TextScores], families: np.ndarray) -> pd.DataFrame:
    """A row for the questions and one for the solutions, the clearer result first."""
    records, tests = [], sum(text.groups is not None for text in texts)
    for text in texts:
        record: dict[str, Any] = {"text": text.name, "problems": text.change.count()}
        record |= _columns("loss_change", average(text.change, families))
        if groups := text.groups:
            p_value = min(1.0, tests * groups.p_value(text.change))
            record |= {"learnt": groups.learnt, "other": groups.other}
            for side, name in (("learnt", groups.learnt), ("other", groups.other)):
                record[f"{side}_change"] = groups.mean(text.change, name).value
            record |= _columns("gap", groups.gap(text.change))
            record |= _columns("auroc", groups.auroc(text.ratio)) | {"p_value": p_value}
        records.append(record | {"found": record.get("p_value", 1) < LEVEL})
    table = pd.DataFrame(records)
    return table.sort_values("p_value" if tests else "loss_change", ignore_index=True)


def problem_table(problems: Problems, texts: list[TextScores]) -> pd.DataFrame:
    columns = {}
    for text in texts:
        prefix = PREFIXES[text.name]
        columns[f"{prefix}loss"] = text.losses["child"]
        columns[f"parent_{prefix}loss"] = text.losses["parent"]
        columns[f"{prefix}loss_change"] = text.change
        columns[f"{prefix}loss_ratio"] = text.ratio
    return problems.table.reset_index(drop=True).assign(**columns)


def layer_table(
    texts: list[TextScores], groups: Groups | None, families: np.ndarray
) -> pd.DataFrame:
    """A problem's change is the mean over the scored tokens of its question and its solution."""
    tokens = [text.losses["tokens"].fillna(0) for text in texts]
    sums = [
        text.changes.fillna(0).mul(counts, axis=0)
        for text, counts in zip(texts, tokens, strict=True)
    ]
    records = []
    for layer, changes in pd.DataFrame(sum(sums)).div(sum(tokens), axis=0).items():
        record = {"layer": layer} | _columns("change", average(changes, families))
        if groups:
            record |= _columns("learnt_change", groups.mean(changes, groups.learnt))
            record |= _columns("other_change", groups.mean(changes, groups.other))
            record |= _columns("difference", groups.gap(-changes))
        records.append(record)
    return pd.DataFrame(records)


def swap_table(texts: list[TextScores], found: list[str]) -> pd.DataFrame:
    """The swaps of the texts whose gap was `found`. If none was, no share of it is given."""
    records = []
    for text in [text for name in found for text in texts if text.name == name] or texts:
        if not (groups := text.groups):
            continue
        child, parent = (text.losses[name] for name in ("child", "parent"))
        worse = max((child, parent), key=lambda losses: groups.mean(losses, groups.other).value)
        for swap, losses in text.swapped.items():
            record = dict(zip(SWAP_COLUMNS, (text.name, *swap), strict=False))
            if found:
                record |= _columns("removed", groups.share_of_gap(child - losses, text.change))
            record |= _columns("harm", groups.mean(losses - child, groups.other))
            record["damage"] = groups.mean(losses - (1 + DAMAGE) * worse, groups.other).value > 0
            record["learnt_loss"] = groups.mean(losses, groups.learnt).value
            record["other_loss"] = groups.mean(losses, groups.other).value
            records.append(record)
    return pd.DataFrame(records, columns=SWAP_COLUMNS)

"""One column as a number or as categories, whichever way its cells were typed."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from wtv.errors import listing
from wtv.io.export import plain
from wtv.labels.numbers import is_mostly_numbers, read_numbers
from wtv.messages import log
from wtv.problems.derive import unwrapped
from wtv.problems.fields import is_missing
from wtv.problems.keys import id_key
from wtv.problems.names import TEXT_ROLES, role_of


@dataclass(frozen=True)
class Variable:
    """A value for each problem. It has `numbers` or `classes`, never both."""

    name: str
    numbers: np.ndarray | None = None  # (problems,) float, NaN where there is none
    classes: list[list[str]] | None = None  # each problem's classes: none, one or several

    def __len__(self) -> int:
        return len(np.asarray(self.numbers) if self.classes is None else self.classes)

    def take(self, rows: np.ndarray) -> "Variable":
        if self.classes is not None:
            return Variable(self.name, classes=[self.classes[row] for row in rows])
        return Variable(self.name, numbers=np.asarray(self.numbers)[rows])

    @property
    def counts(self) -> dict[str, int]:
        """Problems a class, the largest first. A problem with several counts once in each."""
        return dict(Counter(name for names in self.classes or [] for name in names).most_common())

    @property
    def values(self) -> list[Any]:
        """One cell a problem, for a table."""
        if self.classes is None:
            return np.asarray(self.numbers).tolist()
        return ["; ".join(names) or None for names in self.classes]


def as_variable(name: str, cells: Iterable[Any], kind: str = "auto") -> Variable:
    """`kind` is "number", "category" or "auto": numbers are numbers unless they take two values."""
    values = [unwrapped(plain(cell)) for cell in cells]
    numbers = None if kind == "category" else _as_numbers(name, values, booleans=kind == "number")
    if numbers is not None and (kind == "number" or pd.Series(numbers).nunique() > 2):
        return Variable(name, numbers=numbers)
    return Variable(name, classes=_classes(values if numbers is None else numbers.tolist()))


def _as_numbers(name: str, values: list[Any], booleans: bool) -> np.ndarray | None:
    """The cells as floats, or None if they are classes. A few odd cells are named and left out."""
    numbers = read_numbers(values, booleans)
    odd = [row for row, number in enumerate(numbers) if number is None]
    if odd and (role_of(name) in TEXT_ROLES or not is_mostly_numbers(numbers)):
        return None
    if odd:
        cells = listing((f"{values[row]!r:.40} (problem {row} from 0)" for row in odd), 3)
        log.warning(f"The column {name!r} holds numbers, but also {cells}: taken as missing.")
    return np.array(numbers, dtype=float)


def _classes(values: list[Any]) -> list[list[str]]:
    """`algebra` and `Algebra` are one class, under the commoner spelling; `a` and `A` are two."""
    cells = [value if isinstance(value, list) else [value] for value in values]
    named = [[_class_name(item) for item in cell if not is_missing(item)] for cell in cells]
    spelling: dict[str, str] = {}
    chosen = {
        name: spelling.setdefault(name.casefold() if len(name) > 1 else name, name)
        for name, _ in Counter(name for names in named for name in names).most_common()
    }
    return [list(dict.fromkeys(chosen[name] for name in names)) for names in named]


def _class_name(value: Any) -> str:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return id_key(value)

"""The meaning of one cell: a domain, a difficulty, a final answer inside a solution."""

import ast
import math
import re
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import Any

import pandas as pd

_DIFFICULTY = re.compile(
    r"(?:[^\W\d]+[\s:_]*)?([-+]?\d+(?:[.,]\d+)?(?:e[-+]\d\d?)?)", re.IGNORECASE
)
_DIFFICULTY_WORDS = {"easy": 1.0, "medium": 2.0, "hard": 3.0}
_BOX = re.compile(r"\\(?:boxed|fbox)\b\s*")
_LAST_LINE = re.compile(r"(?:(?<!#)####(?!#)|(?<=\n)A:)[ \t]*([^\n]*\S)\s*\Z")
_CLOSING = re.compile(r"The answer is: ([^\n]*\S)\s*\Z")


def is_missing(value: Any) -> bool:
    """None, NaN or blank. The texts `None` and `NA` are values."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (pd.api.types.is_scalar(value) and bool(pd.isna(value)))


def domain_labels(value: Any, depth: int = 1) -> list[str]:
    """The distinct labels of a domain cell, which holds a path or a list of paths.

    `Mathematics -> Algebra -> Prealgebra` is `Algebra` at depth 1, and `Algebra -> Prealgebra`
    at depth 2. A shorter path is kept whole.
    """
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, SyntaxError):  # a list as a CSV file holds it
            value = ast.literal_eval(value.strip())
    labels = []
    for path in value if isinstance(value, list | tuple) else [value]:
        if is_missing(path):
            continue
        parts = unicodedata.normalize("NFKC", str(path)).split("->")
        steps = [step for part in parts if (step := " ".join(part.split()).removesuffix("."))]
        if len(steps) > 1 and steps[0].casefold() == "mathematics":
            steps = steps[1:]
        labels.append(" -> ".join(steps[:depth]))
    return list(dict.fromkeys(labels))


def difficulty_value(value: Any) -> float:
    """`5`, `Level 5` and `4,5` as numbers; easy, medium and hard as 1 to 3; else NaN."""
    if is_missing(value):
        return math.nan
    text = unicodedata.normalize("NFKC", str(value)).strip()
    if match := _DIFFICULTY.fullmatch(text):
        return float(match[1].replace(",", "."))
    return _DIFFICULTY_WORDS.get(text.casefold(), math.nan)


def answer_text(cell: Any) -> str | None:
    """A reference answer as text: 51.0 is `51`, and a list keeps its brackets and its order."""
    if isinstance(cell, list):
        items = [answer_text(item) or "" for item in cell]
        return f"[{', '.join(items)}]" if len(items) > 1 else "".join(items) or None
    if is_missing(cell):
        return None
    if isinstance(cell, float):
        return format(Decimal(repr(cell)), "f").removesuffix(".0")
    return str(cell)


def hashed_answer(solution: str) -> str | None:
    """What a GSM8K solution's last line gives after `####`, or after `A:` in its earlier form."""
    match = _LAST_LINE.search(solution)
    return match[1].strip() if match else None


def closing_answer(solution: str) -> str | None:
    """What follows the last words `The answer is:`, with which MetaMathQA's solutions end."""
    match = _CLOSING.search(solution)
    return match[1] if match else None


def boxed_answer(solution: str) -> str | None:
    r"""What a solution's `\boxed{...}` hold, all together, or None if the last is not closed."""
    contents = [_box_content(solution[box.end() :]) for box in _BOX.finditer(solution)]
    if not contents or contents[-1] is None:
        return None
    distinct = {"".join(content.split()): content for content in contents if content}
    return ", ".join(distinct.values())


def _box_content(rest: str) -> str | None:
    if not rest.startswith("{"):  # MATH has a few like `$\boxed 2$`
        bare = re.match(r"[^$\s]+(?=\s*\$)", rest)
        return bare[0] if bare else None
    depth = 0
    for token in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return rest[1 : token.start()].strip()
    return None

"""Which column a refusal should suggest for a role. A hint is never acted on."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from wtv.problems.derive import is_chat, nested_columns, unpacked

Columns = Mapping[str, list[Any]]

LOOKED_AT = 50  # rows
LONGEST_BARE_ANSWER = 40
_STATES_AN_ANSWER = re.compile(r"\\boxed|####|answer(?: is|:\s*\S)", re.I)
_OF_A_MODEL = re.compile(r"pred|output|gen|resp|reply|complet|model_|guess|extract|message", re.I)
_OF_A_REFERENCE = re.compile(r"gold|truth|answer|target|label|ref|expect|solution|result", re.I)


def option(role: str, name: str) -> str:
    return f"--column {shlex.quote(f'{role}={name}')}"


def likely_problem(columns: Columns) -> str | None:
    """The first column of sentences, since a problem comes before its solution."""
    texts = _texts(columns)
    return next((name for name in texts if _share(texts[name], r"[?？]|\w \w+ \w") > 0.5), None)


def likely_response(columns: Columns) -> tuple[str, str | None]:
    """The role, `response` or `model_answer` for bare answers, and its column."""
    texts = _texts(columns)
    named = [name for name in texts if _OF_A_MODEL.search(name) and "name" not in name]
    stating = [name for name in texts if _share(texts[name], _STATES_AN_ANSWER) > 0.5]
    best = max(named or stating, key=lambda name: _length(texts[name]), default=None)
    is_bare = best and best not in stating and _length(texts[best]) <= LONGEST_BARE_ANSWER
    return "model_answer" if is_bare else "response", best


def likely_reference(columns: Columns) -> str | None:
    texts = _texts(columns)
    named = [n for n in texts if _OF_A_REFERENCE.search(n) and not _OF_A_MODEL.search(n)]
    return min(named, key=lambda name: _length(texts[name]), default=None)


def _texts(columns: Columns) -> dict[str, list[str]]:
    """The first cells of each column that holds texts or numbers, nested ones included."""
    heads = {name: cells[:LOOKED_AT] for name, cells in columns.items()}
    for name in list(heads):
        heads |= nested_columns(name, heads[name])
    texts = {name: list(filter(None, map(_text, cells))) for name, cells in heads.items()}
    return {name: cells for name, cells in texts.items() if cells}


def _text(cell: Any) -> str:
    """Of several responses the first, and of a conversation the last turn."""
    if is_chat(cell):
        last = unpacked(cell)[-1]
        return _text(last.get("content")) if isinstance(last, Mapping) else ""
    if isinstance(cell, list):
        return _text(cell[0]) if cell else ""
    return str(cell) if type(cell) in (str, int, float) else ""


def _share(texts: list[str], pattern: str | re.Pattern[str]) -> float:
    return sum(re.search(pattern, text) is not None for text in texts) / len(texts)


def _length(texts: list[str]) -> float:
    return sum(map(len, texts)) / len(texts)

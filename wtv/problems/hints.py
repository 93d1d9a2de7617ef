"""Which column a refusal should suggest for a role. A hint is never acted on."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from wtv.problems.derive import chat_message, is_chat, nested_columns, unpacked

Columns = Mapping[str, list[Any]]

LOOKED_AT = 50  # rows
LONGEST_BARE_ANSWER = 40
DEEPEST = 3  # levels of fields inside a column
_STATES_AN_ANSWER = re.compile(r"\\boxed(?!\s*\{[{\s]*\})|####|answer(?: is|:\s*\S)", re.I)
_OF_A_PROMPT = re.compile(r"prompt|input|instruction|question|query|template|system", re.I)
_OF_A_REPLY = re.compile(r"(answer|output|response|reply|completion|generation)s?$", re.I)
_OF_A_MODEL = re.compile(r"pred|output|gen|resp|reply|complet|model_|guess|extract|message", re.I)
_OF_A_REFERENCE = re.compile(r"gold|truth|answer|target|label|ref|expect|solution|result", re.I)
_OF_A_VERDICT = re.compile(
    r"correct|right|pass|acc|match|verdict|grade|judg|score|success|hit|solved", re.I
)
_TRUTHS = {"true", "false"}


def option(role: str, name: str) -> str:
    return f"--column {shlex.quote(f'{role}={name}')}"


def likely_problem(columns: Columns) -> str | None:
    """The first column of sentences, since a problem comes before its solution."""
    texts = _texts(columns)
    return next((name for name in texts if _share(texts[name], r"[?？]|\w \w+ \w") > 0.5), None)


def likely_response(columns: Columns, problems: Sequence[Any]) -> tuple[str, str | None]:
    """The role, `response` or `model_answer` for bare answers, and its column."""
    texts = _texts(columns, problems)
    named = [name for name in texts if _OF_A_MODEL.search(name) and "name" not in name]
    stating = [name for name in texts if _share(texts[name], _STATES_AN_ANSWER) > 0.5]
    best = max(named or stating, key=lambda name: _length(texts[name]), default=None)
    is_bare = best and best not in stating and _length(texts[best]) <= LONGEST_BARE_ANSWER
    return "model_answer" if is_bare else "response", best


def likely_reference(columns: Columns, problems: Sequence[Any]) -> str | None:
    texts = _texts(columns, problems)
    named = [n for n in texts if _OF_A_REFERENCE.search(n) and not _OF_A_MODEL.search(n)]
    return min(named, key=lambda name: _length(texts[name]), default=None)


def likely_verdicts(columns: Columns) -> str | None:
    """A column of true and false: one that is named like verdicts, or else the first."""
    words = {
        name: {str(cell).lower() for cell in cells if cell is not None}
        for name, cells in _heads(columns).items()
    }
    binary = [
        name for name, own in words.items() if own and own <= {*_TRUTHS, "1", "0", "1.0", "0.0"}
    ]
    named = [name for name in binary if _OF_A_VERDICT.search(name)]
    spelled = [name for name in binary if words[name] <= _TRUTHS]
    is_ours = "model_prompt" in columns  # any such column came with the input of `wtv solve`
    return None if is_ours else next(iter(named or spelled), None)


def is_prompt(name: str, cells: Sequence[Any], problems: Sequence[Any]) -> bool:
    """Whether a column holds what the model was asked.

    A response may repeat its problem, but what it adds differs from row to row.
    """
    pairs = zip(map(_text, cells[:LOOKED_AT]), map(_text, problems), strict=False)
    asked = {problem: text for text, problem in pairs if text and problem}
    around = [text.replace(problem, "") for problem, text in asked.items() if problem in text]
    is_one_wording = len(around) == len(asked) > 1 and len(set(around)) == 1
    ending = name.rpartition(".")[2]
    is_named = _OF_A_PROMPT.search(ending) and not _OF_A_REPLY.search(ending)
    return bool(is_one_wording or is_named)


def _heads(columns: Columns) -> dict[str, list[Any]]:
    """The first cells of each column, and of each field inside one."""
    heads = level = {name: cells[:LOOKED_AT] for name, cells in columns.items()}
    for _ in range(DEEPEST):
        level = {k: v for column in level.items() for k, v in nested_columns(*column).items()}
        heads = heads | level
    return heads


def _texts(columns: Columns, problems: Sequence[Any] | None = None) -> dict[str, list[str]]:
    """The first cells of each column or field that holds texts or numbers.

    With `problems`, the columns that hold prompts are left out.
    """
    heads = _heads(columns)
    if problems is not None:
        heads = {name: own for name, own in heads.items() if not is_prompt(name, own, problems)}
    texts = {name: list(filter(None, map(_text, cells))) for name, cells in heads.items()}
    return {name: cells for name, cells in texts.items() if cells}


def _text(cell: Any) -> str:
    """Of several responses the first, and of a conversation the reply that it ends in."""
    if is_chat(cell):
        speaker, said = chat_message(unpacked(cell)[-1])
        return _text(said) if speaker not in ("user", "system") else ""
    if isinstance(cell, list):
        return _text(cell[0]) if cell else ""
    return str(cell) if type(cell) in (str, int, float) else ""


def _share(texts: list[str], pattern: str | re.Pattern[str]) -> float:
    return sum(re.search(pattern, text) is not None for text in texts) / len(texts)


def _length(texts: list[str]) -> float:
    return sum(map(len, texts)) / len(texts)

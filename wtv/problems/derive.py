"""Values that sit inside other columns: nested fields, chat messages, final answers."""

import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from wtv.errors import WtvError
from wtv.io.export import valid_unicode
from wtv.io.raw import RawTable
from wtv.problems.fields import boxed_answer, closing_answer, hashed_answer, is_missing

_SPEAKERS = {"human": "user", "gpt": "assistant", "bot": "assistant", "developer": "system"}


@dataclass(frozen=True)
class Choice:
    """The values of a role. `origin` names the input column or says how they were derived."""

    origin: str
    values: list[Any]
    passed_over: tuple[str, ...] = ()


def first_value(values: list[Any]) -> Any:
    return next((value for value in values if not is_missing(value)), None)


def unpacked(value: Any) -> Any:
    """A mapping or a list of mappings that a cell holds as JSON text; otherwise the cell."""
    if isinstance(value, str) and value.startswith(('{"', '[{"')):
        with suppress(ValueError, RecursionError):
            return valid_unicode(json.loads(value))
    return value


def nested_columns(name: str, values: list[Any]) -> dict[str, list[Any]]:
    """The fields of a column of mappings, named `column.field`. Empty for any other column."""
    if not isinstance(unpacked(first_value(values)), Mapping):
        return {}
    records = [r if isinstance(r, Mapping) else {} for r in map(unpacked, values)]
    fields = dict.fromkeys(field for record in records for field in record)
    return {f"{name}.{field}": [record.get(field) for record in records] for field in fields}


def joined(parts: list[list[Any]]) -> list[Any]:
    """Several columns as one text. A part that stops mid-sentence, as in SVAMP, gets its stop."""
    texts = []
    for row in zip(*parts, strict=True):
        pieces = [str(piece).strip() for piece in row if not is_missing(piece)]
        for i, following in enumerate(pieces[1:]):
            if pieces[i][-1].isalnum() and following[0].isupper():
                pieces[i] += "."
        texts.append(" ".join(pieces))
    return texts


def unwrapped(value: Any) -> Any:
    """The only item of a list, as evaluation scripts store one answer or one generation."""
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value


def is_chat(value: Any) -> bool:
    """Whether a cell is a list of messages."""
    value = unpacked(value)
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Mapping) and ("role" in first or "from" in first)


def chat_turns(raw: RawTable, values: list[Any]) -> dict[str, list[Any]]:
    """The system, user and assistant texts of a column of conversations."""
    turns: dict[str, list[Any]] = {"system": [], "user": [], "assistant": []}
    for row, value in enumerate(values):
        messages = unpacked(value) if is_chat(value) else [{"role": "user", "content": value}]
        said = [chat_message(message) for message in messages]
        speakers = [speaker for speaker, _ in said]
        if speakers != [speaker for speaker in turns if speaker in speakers]:
            raise WtvError(
                f"{raw.source}, {raw.place(row)}: the turns are {', '.join(speakers)}, but a "
                "problem is one user turn. Put few-shot examples in --template, or name another "
                "column with --column problem=NAME."
            )
        for speaker, texts in turns.items():
            texts.append(dict(said).get(speaker))
    return turns


def chat_message(message: Any) -> tuple[str, Any]:
    """A message's speaker and its text."""
    if not isinstance(message, Mapping):
        return "unnamed", message
    speaker = str(message.get("role", message.get("from"))).lower()
    content = message.get("content", message.get("value", message.get("prompt")))
    if isinstance(content, list) and all(isinstance(p, dict) and p.get("text") for p in content):
        content = "".join(part["text"] for part in content)
    return _SPEAKERS.get(speaker, speaker), content


def one_spelling(values: list[Any]) -> list[Any] | None:
    """Labels that differ only in case in their commonest spelling, or None if none do."""
    cells = [value if isinstance(value, list) else [value] for value in values]
    counts = Counter(label.strip() for cell in cells for label in cell if isinstance(label, str))
    rarest_first = sorted(counts, key=lambda label: (counts[label], label.istitle()))
    usual = {label.casefold(): label for label in rarest_first}

    def respelled(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(respelled, value))
        return usual.get(value.strip().casefold(), value) if isinstance(value, str) else value

    return respelled(values) if len(usual) < len(counts) else None


def after_hashes(values: list[Any]) -> list[Any] | None:
    """An answer column's final answers, or None if it holds no GSM8K-style solution."""
    finals = [hashed_answer(value) if isinstance(value, str) else None for value in values]
    marked = [value for value, final in zip(values, finals, strict=True) if final]
    # A stray last line `A: 5` is one part of an answer. Worked solutions have it throughout.
    if 2 * len(marked) <= len(values) and not any("####" in value for value in marked):
        return None
    return [final or value for final, value in zip(finals, values, strict=True)]


def final_answers(solutions: list[Any]) -> list[Any] | None:
    """What each solution marks as its answer, or None if none of them marks one."""
    finals = [
        (hashed_answer(text) or boxed_answer(text) or closing_answer(text))
        if isinstance(text, str)
        else None
        for text in solutions
    ]
    return finals if any(finals) else None

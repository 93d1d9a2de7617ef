"""Multiple choice in a table: where its options are, and which one each answer names."""

import random
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from wtv.errors import WtvError, listing
from wtv.io.raw import RawTable, squeezed
from wtv.messages import log
from wtv.problems.derive import Choice, first_value
from wtv.problems.fields import answer_text, is_missing
from wtv.problems.keys import id_key, text_key
from wtv.problems.options import (
    LETTERS,
    Options,
    decoded,
    options_block,
    read_options,
    shows_options,
)

Columns = Mapping[str, list[Any]]
Reading = Callable[[Any, Options], str | None]  # an answer's cell to the letter that it names

# These name the right option. Without options they mean other things, such as a verdict.
ANSWER_NAMES = (
    *("answerkey", "answerletter", "correctoption", "correctchoice", "label", "correct"),
    *("answerindex", "answeridx", "goldindex", "cop"),
)
_LETTERED_COLUMN = re.compile(r"(option|choice|opt|op|)([a-j]|(?<=[a-z])\d)")
_DISTRACTOR_COLUMN = re.compile(r"(incorrectanswer|wronganswer|distractor)\d")
_SEVERAL_LETTERS = re.compile(r"[A-Z](?:[ ,;]*[A-Z])+")
_LABEL_RUNS = (LETTERS, "0123456789", "123456789")
MOST = 0.9  # the share of the answers that a way of reading them must fit


def may_hold_options(cells: list[Any]) -> bool:
    """Text counts too: it is refused if unreadable, as the question would lose its options."""
    return isinstance(decoded(first_value(cells)), str) or any(map(read_options, cells))


def find(
    raw: RawTable, columns: Columns, chosen: Mapping[str, Choice], with_answer: bool
) -> dict[str, Choice]:
    """The roles `options`, as lists of texts, and `answer`, as letters. Empty without options."""
    answer = (chosen.get("answer") or _answer_column(columns)) if with_answer else None
    source = chosen.get("options") or _lettered_columns(columns, answer)
    if source is None:
        # Beside a response, the order in which that model saw the options is unknown.
        may_order = "response" not in chosen
        return _from_distractors(columns, chosen["problem"], answer) if answer and may_order else {}
    options = _read_all(raw, source)
    lists = [list(each.values()) if each else None for each in options]
    found = {"options": _derived(source, "as a list", lists)}
    if answer:
        found["answer"] = _as_letters(raw, answer, options, source)
    return found


def whole_problem(chosen: Mapping[str, Choice]) -> Choice:
    """The passage, the question and the lettered options. A part that is there is not added."""
    problem = chosen["problem"]
    parts = [role for role in ("passage", "options") if role in chosen]
    if not parts:
        return problem
    blank = Choice("", [None] * len(problem.values))
    passages, options = chosen.get("passage", blank), chosen.get("options", blank)
    texts = list(map(_whole_text, passages.values, problem.values, options.values))
    return _derived(problem, f"with its {' and '.join(parts)}", texts)


def _whole_text(passage: Any, question: Any, options: list[str] | None) -> Any:
    if not isinstance(question, str) or is_missing(question):
        return question  # the reader refuses it, and names the row
    if options and not shows_options(question, options):
        question = question.rstrip() + options_block(options)
    if text_key(passage) not in text_key(question):
        question = f"{str(passage).strip()}\n\n{question}"
    return question


def _derived(source: Choice, how: str, values: list[Any]) -> Choice:
    if values == source.values:
        return source
    return replace(source, origin=f"{source.origin} ({how})", values=values)


def _field(name: str) -> str:
    return squeezed(name.rpartition(".")[2])


def _answer_column(columns: Columns) -> Choice | None:
    for wanted in ANSWER_NAMES:
        for name in (name for name in columns if _field(name) == wanted):
            words = {id_key(cell).lower() for cell in columns[name]} - {""}
            is_verdict = words <= {"true", "false"} or (wanted == "correct" and words <= {"0", "1"})
            if not is_verdict:
                return Choice(name, columns[name])
    return None


def _lettered_columns(columns: Columns, answer: Choice | None) -> Choice | None:
    """Columns such as A, B, C, D, or option_a, option_b, or choice1, choice2."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name in columns:
        if match := _LETTERED_COLUMN.fullmatch(_field(name)):
            groups[match[1]].setdefault(match[2].upper(), name)
    for prefix, group in sorted(groups.items(), reverse=True):
        labels = "".join(sorted(group))
        if len(labels) < 2 or not any(run.startswith(labels) for run in _LABEL_RUNS):
            continue
        names = [group[label] for label in labels]
        rows = zip(*(columns[name] for name in names), strict=True)
        cells = [dict(zip(labels, row, strict=True)) for row in rows]
        # Bare a, b and c may as well be a formula's coefficients.
        is_plain_case = "".join(names).startswith("ABCD")
        is_named = answer and any(id_key(cell).upper() in group for cell in answer.values)
        if (prefix or is_plain_case or is_named) and any(map(read_options, cells)):
            return Choice("+".join(names), [cell if read_options(cell) else None for cell in cells])
    return None


def _from_distractors(columns: Columns, problem: Choice, answer: Choice) -> dict[str, Choice]:
    """GPQA keeps the right answer apart from the wrong ones. The question seeds their order."""
    names = [name for name in columns if _DISTRACTOR_COLUMN.fullmatch(_field(name))]
    if not names:
        return {}
    options, letters = [], []
    wrong = [columns[name] for name in names]
    for question, right, *others in zip(problem.values, answer.values, *wrong, strict=True):
        texts = [(answer_text(cell) or "").strip() for cell in (right, *others)]
        order = [text for text in texts if text]
        random.Random(text_key(question).encode(errors="replace")).shuffle(order)
        is_choice = texts[0] and len(order) > 1
        options.append(order if is_choice else None)
        letters.append(LETTERS[order.index(texts[0])] if is_choice else right)
    return {
        "options": Choice(f"{'+'.join([answer.origin, *names])} (shuffled)", options),
        "answer": _derived(answer, "as a letter", letters),
    }


def _read_all(raw: RawTable, source: Choice) -> list[Options | None]:
    options = list(map(read_options, source.values))
    for row, (cell, found) in enumerate(zip(source.values, options, strict=True)):
        if found is None and not is_missing(cell) and decoded(cell) not in ([], "[]"):
            raise WtvError(
                f"{raw.source}, {raw.place(row)}: {source.origin} holds {cell!r:.60}, which is not "
                f'2 to {len(LETTERS)} options. Write them as ["3", "4"] or as "A) 3 B) 4". '
                "If these are no options, add --column options=."
            )
    return options


def _by_label(cell: Any, options: Options) -> str | None:
    """`C`, `(c)`, several such as `AC`, or a label of the file's own, such as ARC's `3`."""
    text = " ".join(map(id_key, cell)) if isinstance(cell, list) else id_key(cell)
    several = re.findall("[A-Z]", text) if _SEVERAL_LETTERS.fullmatch(text) else None
    labels = several or [text.strip("()[].: ").upper()]
    letters = dict(zip(options, LETTERS, strict=False))
    letters |= {letter: letter for letter in letters.values()}
    if not all(label in letters for label in labels):
        return None
    return ", ".join(sorted(letters[label] for label in labels))


def _by_index(first: int, cell: Any, options: Options) -> str | None:
    numbers = map(str, range(first, first + len(options)))
    return dict(zip(numbers, LETTERS, strict=False)).get(id_key(cell))


def _by_value(cell: Any, options: Options) -> str | None:
    wanted = text_key(answer_text(cell)).strip("$ ")
    for letter, option in zip(LETTERS, options.values(), strict=False):
        text = text_key(option).strip("$ ")
        if wanted == text or re.fullmatch(rf"\(?{letter}[).:] ?", wanted.removesuffix(text)):
            return letter
    return None


READINGS: dict[str, Reading] = {  # where several fit equally well, the first is taken
    "as a letter": _by_label,
    "an index from 0": partial(_by_index, 0),
    "an index from 1": partial(_by_index, 1),
    "an option's text": _by_value,
}


def _as_letters(
    raw: RawTable, answer: Choice, options: list[Options | None], source: Choice
) -> Choice:
    """One way of reading serves the whole column: `2` cannot be an index here and a value there."""
    cells = {
        row: (cell, own)
        for row, (cell, own) in enumerate(zip(answer.values, options, strict=True))
        if own and not is_missing(cell)
    }
    found = {
        how: {row: letter for row, pair in cells.items() if (letter := reading(*pair))}
        for how, reading in READINGS.items()
    }
    how = max(found, key=lambda name: len(found[name]))
    letters, by_text = found[how], found["an option's text"]
    if "index" in how and len(letters) < MOST * len(cells):
        how, letters = "an option's text", by_text
    if "index" in how and len(by_text) == len(letters) and by_text != letters:
        _require_plain_index(raw, answer, source)
    letters = (by_text if how == "as a letter" else found["as a letter"]) | letters
    if unnamed := [raw.place(row) for row in cells if row not in letters]:
        log.warning(f"{raw.source}, {listing(unnamed, 3)}: the answer names none of the options.")
    return _derived(answer, how, [letters.get(row, cell) for row, cell in enumerate(answer.values)])


def _require_plain_index(raw: RawTable, answer: Choice, source: Choice) -> None:
    """Every answer is both a position and an option's text. Only the types can tell which."""
    first = decoded(first_value(source.values))
    is_number_among_texts = isinstance(first_value(answer.values), int) and all(
        isinstance(option, str) for option in first
    )
    if not is_number_among_texts and not _field(answer.origin).endswith(("index", "idx")):
        raise WtvError(
            f"{raw.source}: {answer.origin} could hold an option's position or its text. "
            "Write the right option's letter there, or call the column answer_index."
        )

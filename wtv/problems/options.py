"""One problem's options: reading them from a cell, and writing them into its text."""

import ast
import random
import re
import string
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from wtv.problems.derive import unpacked
from wtv.problems.fields import answer_text
from wtv.problems.keys import id_key, text_key

Options = dict[str, str]  # each option's text, in order, under the label that its file gives it

LETTERS = string.ascii_uppercase
_AFTER_LETTER = r"[).:\]）．、]"
_LETTERED = re.compile(rf"\s*[(\[（]?([A-Za-z])\s*{_AFTER_LETTER}\s*(.*)", re.DOTALL)
_LETTER_IN_TEXT = re.compile(r"(?:^|[\s,;]+)\(?([A-Za-z]) ?[).:]\s*")
_REFERS_TO_OTHERS = re.compile(
    r"(?i:\b(above|below|these|those|others?|previous|preceding|options?|choices?|answers?|both"
    r"|neither|either|all of|none)\b)|\b[A-J]\)?(,| and| or| ?&) \(?[A-J]\b|^\(?[A-Ja-j]\)?$"
    r"|\b[a-j]\)? (and|or) \(?[a-j]\b|以上|上述"
)
_CLOSING = re.compile(r"(none|all) of (the above|these|them)\W*", re.IGNORECASE)
_NAMES_A_LETTER = re.compile(r"\b([Oo]ption|[Cc]hoice|[Aa]nswer)s? \(?[A-J]\b|\([A-J]\)")


def decoded(cell: Any) -> Any:
    """A list or a mapping that a CSV file holds as text; otherwise the cell."""
    cell = unpacked(cell)
    # NumPy prints a list without commas, and Python would read its items as one text.
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")) and "," in cell:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return ast.literal_eval(cell.strip())
    return cell


def read_options(cell: Any) -> Options | None:
    """The options in a list, a mapping, text-and-label pairs or lettered text, if there are any."""
    cell = decoded(cell)
    if isinstance(cell, str):
        pairs = _split_text(cell)
    elif isinstance(cell, Mapping) and {"text", "label"} <= cell.keys():
        is_parallel = isinstance(cell["text"], list) and isinstance(cell["label"], list)
        pairs = list(zip(cell["label"], cell["text"], strict=False)) if is_parallel else []
    elif isinstance(cell, Mapping):
        is_labelled = all(len(str(label)) == 1 for label in cell)
        pairs = sorted(cell.items(), key=lambda pair: str(pair[0])) if is_labelled else []
    elif not isinstance(cell, list) or len(cell) > len(LETTERS):
        pairs = []
    elif all(isinstance(item, Mapping) and {"text", "label"} <= item.keys() for item in cell):
        pairs = [(item["label"], item["text"]) for item in cell]
    else:
        pairs = list(zip(LETTERS, cell, strict=False))
    while pairs and answer_text(pairs[-1][1]) is None:  # a row with fewer options than others
        pairs.pop()
    if not 2 <= len(pairs) <= len(LETTERS) or any(isinstance(text, Mapping) for _, text in pairs):
        return None
    texts = _without_letters([(answer_text(text) or "").strip() for _, text in pairs])
    return {id_key(label).upper(): text for (label, _), text in zip(pairs, texts, strict=True)}


def _split_text(text: str) -> list[tuple[Any, Any]]:
    """`a ) 38 , b ) 27` as MathQA has it, or one lettered option a line."""
    marks: list[re.Match[str]] = []
    for mark in _LETTER_IN_TEXT.finditer(text.strip()):
        if mark[1].upper() == LETTERS[len(marks) : len(marks) + 1]:
            marks.append(mark)
    if not marks or marks[0].start():
        return []
    ends = [*(mark.start() for mark in marks[1:]), None]
    return [(mark[1], mark.string[mark.end() : end]) for mark, end in zip(marks, ends, strict=True)]


def _without_letters(texts: list[str]) -> list[str]:
    """`(A)30`, `(B)50` as `30`, `50`. AQuA has some with their letters twice."""
    matches = [match for match in map(_LETTERED.fullmatch, texts) if match]
    if "".join(match[1].upper() for match in matches) != LETTERS[: len(texts)]:
        return texts
    return _without_letters([match[2] for match in matches])


def options_block(options: Sequence[str]) -> str:
    """What follows the question in a problem's text."""
    lines = [f"{letter}. {text}" for letter, text in zip(LETTERS, options, strict=False)]
    return "\n\n" + "\n".join(lines)


def shows_options(problem: str, options: Sequence[str]) -> bool:
    """Whether a problem's text has each option behind its letter already, in any style."""
    if options_block(options) in problem:
        return True
    problem, texts = text_key(problem), list(map(text_key, options))
    return all(text in problem for text in texts) and all(
        re.search(rf"(?i:\b{letter}) ?{_AFTER_LETTER}\W{{0,6}}?{re.escape(text)}", problem)
        for letter, text in zip(LETTERS, texts, strict=False)
    )


def shuffled(
    problem: str, options: list[str], answer: str, rng: random.Random
) -> tuple[str, list[str], str] | None:
    """The problem, its options and its answer in an order that gives the answer another letter.

    None where the order matters, as with "both A and B". "None of the above" stays last.
    """
    question = problem.removesuffix(options_block(options))
    movable = len(options) - 1 if _CLOSING.fullmatch(options[-1]) else len(options)
    if question == problem or _NAMES_A_LETTER.search(question) or len(set(options)) < len(options):
        return None
    if any(map(_REFERS_TO_OTHERS.search, options[:movable])):
        return None
    right = answer.split(", ")
    if not set(right) < set(LETTERS[:movable]):  # no order moves these
        return None
    order = list(range(len(options)))
    letters = right
    while set(letters) == set(right):
        order[:movable] = rng.sample(range(movable), movable)
        letters = [LETTERS[new] for new, old in enumerate(order) if LETTERS[old] in right]
    moved = [options[old] for old in order]
    return question + options_block(moved), moved, ", ".join(letters)

"""The answers that a model can be forced to state for each row: its own, and its original's."""

import re
from dataclasses import dataclass

from wtv.errors import WtvError
from wtv.grading.rules import final_reference
from wtv.labels.joining import match_texts
from wtv.problems.derive import unwrapped
from wtv.problems.fields import answer_text
from wtv.problems.table import Problems
from wtv.problems.variants import ORIGINAL, kinds_of, same_answer

MATH_DELIMITERS = re.compile(r"(?<!\\)(?:\$|\\[()\[\]])")


def stated_answers(problems: Problems, role: str = "answer") -> list[str | None]:
    """Each reference as a model would write it in a box, or None."""
    return [_stated(answer_text(unwrapped(cell)) or "") for cell in problems.cells(role)]


def require_references(problems: Problems, needed_by: str) -> Problems:
    if not any(stated_answers(problems)):
        raise WtvError(f"{needed_by} needs reference answers. Name them with --column answer=NAME.")
    return problems


def _stated(reference: str) -> str | None:
    return MATH_DELIMITERS.sub("", final_reference(reference)).strip() or None


@dataclass(frozen=True)
class Original:
    """The problem that a variant was made from."""

    id: object
    text: str
    answer: str | None
    has_other_answer: bool  # than the variant, which makes that a twin


def originals_of(problems: Problems) -> list[Original | None]:
    """Each row's original, or None for a row that is one itself.

    An original that is among the rows has its id from there. Published pairs may leave it out,
    and then it is numbered.
    """
    kinds, texts, ids = kinds_of(problems), problems.texts, problems.ids
    answers, recorded = stated_answers(problems), stated_answers(problems, "original_answer")
    originals = [row for row, kind in enumerate(kinds) if kind == ORIGINAL]
    sources = problems.cells("original")
    matches = match_texts(sources, [texts[row] for row in originals])
    numbers = {text: number for number, text in enumerate(dict.fromkeys(sources))}
    found: list[Original | None] = []
    for row, (kind, source, match) in enumerate(zip(kinds, sources, matches, strict=True)):
        if kind == ORIGINAL:
            found.append(None)
            continue
        name, answer = f"original-{numbers[source]}", recorded[row]
        if match:
            original = originals[match[0]]
            name, answer = ids[original], answer or answers[original]
        differs = None not in (answer, answers[row]) and not same_answer(answer, answers[row])
        found.append(Original(name, source, answer, differs))
    return found

"""One table of problems and their variants, made here or published as pairs."""

import logging
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import pandas as pd

from wtv.errors import WtvError, listing
from wtv.io.files import PathLike
from wtv.problems.fields import is_missing
from wtv.problems.generate import load_templates, with_new_numbers
from wtv.problems.names import same
from wtv.problems.surface import EDITS
from wtv.problems.table import Problems
from wtv.problems.templates.base import Template, latex

log = logging.getLogger(__name__)

KINDS = ("numbers", *EDITS)
KIND = "perturbation_type"  # the column's name in GSM-Plus too
ORIGINAL = "original"
TRIES = 8  # draws to find a variant unlike the earlier ones
Row = dict[str, Any]


def perturb(
    problems: Problems,
    *,
    kinds: Sequence[str] = KINDS,
    variants: int = 1,
    seed: int = 0,
    template_files: Sequence[PathLike] = (),
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each original followed by its variants, and the counts of each kind, made and skipped.

    Problems that already name their originals are published pairs, and only rearranged.
    """
    if unknown := set(kinds) - set(KINDS):
        raise WtvError(f"There is no kind {listing(unknown)}. The kinds are {listing(KINDS)}.")
    if "original" in problems.roles:
        rows = list(_published(problems))
        kinds = list(dict.fromkeys(row[KIND] for row in rows if row[KIND] != ORIGINAL))
    else:
        templates, kinds, rows = load_templates(template_files), list(dict.fromkeys(kinds)), []
        distinct: dict[str, Row] = {}
        for row in _originals(problems):
            distinct.setdefault(" ".join(row["problem"].split()), row)
        if repeats := len(problems) - len(distinct):
            log.info(f"{repeats:,} rows repeat an earlier problem, and are left out.")
        for original in distinct.values():
            rows.append(original)
            for kind in kinds:
                rows += _variants(original, kind, variants, seed, templates)
    table = pd.DataFrame(rows, dtype=object)
    return table, _counts(table, kinds)


def _cells(problems: Problems, role: str) -> list[Any]:
    column = problems.column(role)
    cells = [None] * len(problems) if column is None else column.tolist()
    return [None if is_missing(cell) else cell for cell in cells]


def _originals(problems: Problems) -> Iterator[Row]:
    carried: dict[str, list[Any]] = {
        r: _cells(problems, r) for r in ("domain", "difficulty", "system") if r in problems.roles
    }
    if "template" in problems.table:
        carried["template"] = problems.table["template"].tolist()
    cells = zip(problems.ids, problems.texts, _cells(problems, "answer"), strict=True)
    for i, (name, text, answer) in enumerate(cells):
        yield _original(name, text, answer) | {role: values[i] for role, values in carried.items()}


def _original(name: Any, text: str, answer: Any) -> Row:
    return {
        "id": str(name),
        "problem": text,
        "answer": answer,
        KIND: ORIGINAL,
        "original_id": str(name),
        "original_question": text,
        "original_answer": answer,
    }


def _variants(
    original: Row, kind: str, count: int, seed: int, templates: dict[str, Template]
) -> list[Row]:
    text, answer = original["problem"], original["answer"]
    made: dict[str, Any] = {}
    for attempt in range(count * TRIES):
        salt = f"{seed} {kind} {attempt}"
        if kind == "numbers":
            problem = with_new_numbers(templates, original["id"], text, salt)
            new = problem and (problem.text, latex(problem.answer))
        else:
            edited = EDITS[kind](
                text, "" if answer is None else str(answer), random.Random(salt + text)
            )
            new = (edited, answer) if edited else None
        if new:
            made.setdefault(*new)
        if not new or len(made) == count:
            break
    return [
        original
        | {"id": f"{original['id']}/{kind}-{n}", "problem": new, "answer": value, KIND: kind}
        for n, (new, value) in enumerate(made.items(), 1)
    ]


def kinds_of(problems: Problems) -> list[str]:
    """Each row's kind of change. A row that names no other text as its original is one."""
    named = [name for name in problems.table.columns if same(name, KIND)]
    kinds = problems.table[named[0]].tolist() if named else [None] * len(problems)
    rows = zip(kinds, problems.texts, _cells(problems, "original"), strict=True)
    return [
        ORIGINAL if source in (None, text) else "variant" if is_missing(kind) else str(kind)
        for kind, text, source in rows
    ]


def _published(problems: Problems) -> Iterator[Row]:
    groups: dict[str, list[Row]] = {}
    rows = list(_originals(problems))
    sources = zip(_cells(problems, "original"), _cells(problems, "original_answer"), strict=True)
    kinds = kinds_of(problems)
    for row, kind in zip(rows, kinds, strict=True):
        if kind == ORIGINAL:
            groups.setdefault(row["problem"], [row])
    for row, kind, (text, answer) in zip(rows, kinds, sources, strict=True):
        if kind != ORIGINAL:
            group = groups.setdefault(
                text, [row | _original(f"original-{len(groups)}", text, answer)]
            )
            group.append(
                group[0] | {key: row[key] for key in ("id", "problem", "answer")} | {KIND: kind}
            )
    for group in groups.values():
        yield from group


def _counts(table: pd.DataFrame, kinds: Sequence[str]) -> pd.DataFrame:
    made = Counter(table[KIND])
    reached = Counter(table.drop_duplicates([KIND, "original_id"])[KIND])
    return pd.DataFrame(
        {
            "kind": kind,
            "variants": made[kind],
            "problems": reached[kind],
            "skipped": made[ORIGINAL] - reached[kind],
        }
        for kind in kinds
    )


def same_answer(one: Any, other: Any) -> bool:
    """Whether two reference answers are one, as `1,800`, `1800` and `1800.0` are."""
    texts = ["".join(str(answer).split()) for answer in (one, other)]
    try:
        return len({Fraction(re.sub(r",(?=\d{3}\b)", "", text)) for text in texts}) == 1
    except (ValueError, ZeroDivisionError):
        return texts[0] == texts[1]

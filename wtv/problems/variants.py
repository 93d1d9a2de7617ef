"""One table of problems and their variants, made here or published as pairs."""

import random
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import pandas as pd

from wtv.errors import WtvError, listing
from wtv.io.export import check_table_path, write_table
from wtv.io.files import PathLike
from wtv.io.formats import Source
from wtv.keywords import public
from wtv.messages import log
from wtv.options import DEFAULT_KINDS
from wtv.problems.cut import cut
from wtv.problems.fields import answer_text
from wtv.problems.generate import load_templates, with_new_numbers
from wtv.problems.keys import text_key
from wtv.problems.names import ROLES, as_names
from wtv.problems.options import options_block, shows_options, shuffled
from wtv.problems.read import read_problems
from wtv.problems.renumber import renumbered
from wtv.problems.selection import Where
from wtv.problems.surface import EDITS
from wtv.problems.table import KIND, ORIGINAL, Problems, kinds_of
from wtv.problems.templates.base import Template, latex

NUMBERS, OPTIONS, CUT = "numbers", "options", "cut"
KINDS = (NUMBERS, *EDITS, OPTIONS)  # made by default; a cut problem has no right answer
# These kinds of GSM-Plus ask another question, so failing them says nothing about recall.
OTHER_METHOD = ("adding operation", "reversing operation", "critical thinking")
TRIES = 8  # draws to find a variant unlike the earlier ones

Record = dict[str, Any]


@dataclass(frozen=True, repr=False)
class Variants:
    table: pd.DataFrame  # each original, followed by its variants
    counts: pd.DataFrame  # for each kind, the variants made and the problems reached and skipped
    originals: Problems  # with their solutions
    can_show_method: int  # originals with a variant that the same method takes to another answer

    @property
    def problems(self) -> Problems:
        return _as_problems(self.table, self.originals.name)

    @property
    def findings(self) -> list[str]:
        total = len(self.originals)
        findings = [
            f"{self.can_show_method:,} of the {total:,} problems can show a method: they have a "
            "variant that is solved in the same way and has another answer."
        ]
        if self.can_show_method < total:
            findings.append(
                "A model that recalls an answer can pass all variants of the others. New numbers "
                "need a problem from `wtv problems`, or a solution with calculator notes, as in "
                "GSM8K."
            )
        return findings

    def __repr__(self) -> str:
        return "\n".join([*self.findings, "", self.counts.to_string(index=False)])


@public
def perturb(
    input: Source | Problems,
    *,
    out: PathLike | None = None,
    kinds: str | Sequence[str] = DEFAULT_KINDS,
    variants: int = 1,
    template_files: Sequence[PathLike] = (),
    column: Sequence[str] | Mapping[str, str] = (),
    where: Where = (),
    limit: int | None = None,
    shuffle: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> Variants:
    """Make variants of problems that need the same method.

    Args:
        out (FILE): Write the originals and their variants.
    """
    if out is not None:
        check_table_path(out, overwrite)
    problems = read_problems(input, column=column, where=where, limit=limit, shuffle=shuffle)
    made = make_variants(
        problems, kinds=kinds, variants=variants, seed=seed, template_files=template_files
    )
    if out is not None:
        write_table(made.table, out, overwrite)
        log.info(f"Wrote {len(made.table):,} rows, originals included, to {out}.")
    return made


def make_variants(
    problems: Problems,
    *,
    kinds: str | Sequence[str] = KINDS,
    variants: int = 1,
    seed: int = 0,
    template_files: Sequence[PathLike] = (),
) -> Variants:
    """Problems that already name their originals are published pairs, and only rearranged."""
    kinds = as_names(kinds)
    if unknown := set(kinds) - {*KINDS, CUT}:
        every = listing([*KINDS, CUT])
        raise WtvError(f"There is no kind {listing(unknown)}. The kinds are {every}.")
    if "options" not in problems.roles and kinds != [OPTIONS]:
        kinds = [kind for kind in kinds if kind != OPTIONS]
    solutions = _solutions(problems)
    if "original" in problems.roles:
        rows = list(_published(problems))
        kinds = list(dict.fromkeys(row[KIND] for row in rows if row[KIND] != ORIGINAL))
    else:
        taken = set(map(text_key, problems.texts))
        maker = _Maker(load_templates(template_files), solutions, seed, taken)
        rows = []
        for original in _distinct(_records(problems)):
            rows.append(original)
            for kind in kinds:
                rows += maker.variants(original, kind, variants)
    table = pd.DataFrame(rows, dtype=object)
    originals = _as_problems(_originals(table, solutions), problems.name)
    known = set(map(text_key, originals.texts))
    tested = {row["original_id"] for row in rows if _can_show_method(row, known)}
    return Variants(table, _counts(table, kinds), originals, len(tested))


def _records(problems: Problems) -> list[Record]:
    """Each problem in the form of an original."""
    roles = [role for role in ("domain", "difficulty", "system") if role in problems.roles]
    carried: dict[str, list[Any]] = {role: problems.cells(role) for role in roles}
    if "template" in problems.table:
        carried["template"] = problems.table["template"].tolist()
    if "options" in problems.roles:
        carried["options"] = carried["original_options"] = problems.cells("options")
    cells = zip(problems.keys, problems.texts, problems.cells("answer"), strict=True)
    return [
        _original(*own) | {name: values[row] for name, values in carried.items()}
        for row, own in enumerate(cells)
    ]


def _original(key: str, text: str, answer: Any) -> Record:
    return {
        "id": key,
        "problem": text,
        "answer": answer,
        KIND: ORIGINAL,
        "original_id": key,
        "original_question": text,
        "original_answer": answer,
    }


def _distinct(records: list[Record]) -> list[Record]:
    distinct: dict[str, Record] = {}
    for record in records:
        distinct.setdefault(text_key(record["problem"]), record)
    if repeats := len(records) - len(distinct):
        log.info(f"{repeats:,} rows repeat an earlier problem, and are left out.")
    return list(distinct.values())


def _solutions(problems: Problems) -> dict[str, Any]:
    """The first solution of each text that has one."""
    solutions: dict[str, Any] = {}
    for text_role, role in (("problem", "solution"), ("original", "original_solution")):
        for text, solution in zip(problems.cells(text_role), problems.cells(role), strict=True):
            if solution is not None:
                solutions.setdefault(text, solution)
    return solutions


@dataclass(frozen=True)
class _Maker:
    """Each of its changes yields the cells in which a variant differs, for as long as it can."""

    templates: dict[str, Template]
    solutions: dict[str, Any]
    seed: int
    taken: set[str]  # a variant that is another problem of the set may be recalled as well

    def variants(self, original: Record, kind: str, count: int) -> list[Record]:
        made: dict[str, Record] = {}
        own = text_key(original["problem"])
        for cells in self._changes(original, kind, count * TRIES):
            text = cells["problem"]
            is_new = text_key(text) == own or text_key(text) not in self.taken
            if is_new and text != original["problem"]:
                made.setdefault(text, cells)
            if len(made) == count:
                break
        self.taken.update(map(text_key, made))
        return [
            original | cells | {"id": f"{original['id']}/{kind}-{number}", KIND: kind}
            for number, cells in enumerate(made.values(), 1)
        ]

    def _changes(self, original: Record, kind: str, draws: int) -> Iterator[Record]:
        text, options = original["problem"], original.get("options")
        answer = answer_text(original["answer"]) or ""
        if kind == CUT:
            if not options and (beginning := cut(text, str(self.solutions.get(text) or ""))):
                yield {"problem": beginning, "answer": None}
            return
        if kind == NUMBERS and not options and text in self.solutions:
            rng = random.Random(f"{self.seed} {text}")
            for new, value in renumbered(text, str(self.solutions[text]), answer.strip(), rng):
                yield {"problem": new, "answer": value}
        for attempt in range(draws):
            cells = self._draw(original, kind, answer, f"{self.seed} {kind} {attempt}")
            if not cells:
                return
            yield cells

    def _draw(self, original: Record, kind: str, answer: str, salt: str) -> Record | None:
        text, options = original["problem"], original.get("options")
        rng = random.Random(salt + text)
        if kind == NUMBERS:
            drawn = with_new_numbers(self.templates, original["id"], text, salt)
            return {"problem": drawn.text, "answer": latex(drawn.answer)} if drawn else None
        if kind == OPTIONS:
            moved = shuffled(text, options, answer, rng) if options else None
            return (
                dict(zip(("problem", "options", "answer"), moved, strict=True)) if moved else None
            )
        edited = _edited(kind, text, options, rng) if options else EDITS[kind](text, answer, rng)
        return {"problem": edited} if edited else None


def _edited(kind: str, text: str, options: list[str], rng: random.Random) -> str | None:
    """Edit the question alone. Whatever an option mentions stays, as an answer's words do."""
    question = text.removesuffix(options_block(options))
    edited = EDITS[kind](question, " ".join(options), rng)
    whole = edited and edited + text[len(question) :]
    return whole if whole and shows_options(whole, options) else None


def _published(problems: Problems) -> Iterator[Record]:
    """Each original once, with its variants behind it. The file need not have a row for it."""
    records, kinds = _records(problems), kinds_of(problems)
    groups: dict[str, list[Record]] = {}
    for record, kind in zip(records, kinds, strict=True):
        if kind == ORIGINAL:
            groups.setdefault(record["problem"], [record])
    sources = zip(problems.cells("original"), problems.cells("original_answer"), strict=True)
    for record, kind, (text, answer) in zip(records, kinds, sources, strict=True):
        if kind == ORIGINAL:
            continue
        if text not in groups:
            unknown = {name: None for name in ("options", "original_options") if name in record}
            groups[text] = [record | unknown | _original(f"original-{len(groups)}", text, answer)]
        own = {
            name: record[name] for name in ("id", "problem", "answer", "options") if name in record
        }
        groups[text].append(groups[text][0] | own | {KIND: kind})
    for group in groups.values():
        yield from group


def _originals(table: pd.DataFrame, solutions: dict[str, Any]) -> pd.DataFrame:
    originals = table[table[KIND] == ORIGINAL].reset_index(drop=True)
    if solutions:
        originals["solution"] = pd.Series(map(solutions.get, originals["problem"]), dtype=object)
    return originals.drop(columns=[KIND, *originals.filter(like="original_")])


def _as_problems(table: pd.DataFrame, name: str) -> Problems:
    """A table that was made here has its roles under their usual names."""
    usual = {role: names[0] for role, names in ROLES.items()} | {"id": "id"}
    return Problems(table, {role: each for role, each in usual.items() if each in table}, name)


def _can_show_method(row: Record, originals: set[str]) -> bool:
    """Shuffled options change the answer's letter, but a model can recall the option's text."""
    answers = row["answer"], row["original_answer"]
    if row[KIND].lower() in (ORIGINAL, OPTIONS, *OTHER_METHOD) or None in answers:
        return False
    return not same_answer(*answers) and text_key(row["problem"]) not in originals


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

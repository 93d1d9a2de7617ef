"""Which column plays which role."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from wtv.errors import WtvError, listing
from wtv.io.raw import RawTable
from wtv.messages import log
from wtv.problems import derive, multiple_choice
from wtv.problems.derive import Choice
from wtv.problems.fields import is_missing
from wtv.problems.hints import likely_problem, option
from wtv.problems.names import ROLES, key, role_of, same

# Columns that make a problem only together: SVAMP and ASDiv, Alpaca.
HALVES = [("body", "question"), ("context", "question"), ("instruction", "input")]
_SIGNS_OF_A_RUN = {"pred", "score", "reward", "model", "finish_reason", "correct", "is_correct"}


def is_a_run(raw: RawTable) -> bool:
    """Whether a table has a column that comes with a model's answers, and not with problems."""
    return any(key(column) in _SIGNS_OF_A_RUN for column in raw.columns)


def assign_roles(
    raw: RawTable, given: Mapping[str, str], with_problem: bool = True
) -> dict[str, Choice]:
    """Find every role: as the user gave it (an empty name turns it off), by name, or derived."""
    chosen = {role: given_column(raw, role, name) for role, name in given.items() if name}
    taken = {choice.origin for choice in chosen.values()}
    columns = {name: values for name, values in raw.columns.items() if name not in taken}
    nested = {
        name: values
        for column in columns.items()
        for name, values in derive.nested_columns(*column).items()
        if name not in taken
    }
    if not with_problem:
        given, chosen["problem"] = {**given, "problem": ""}, Choice("", [None] * len(raw))
    if "problem" not in given:
        chosen |= _unnamed_columns(raw) if raw.headerless and not given else _halves(columns)
    for role in ROLES:
        if role not in chosen and role not in given:
            found = [*_by_name(raw, role, columns), *_by_name(raw, role, nested, nested=True)]
            if found:
                chosen[role] = replace(found[0], passed_over=tuple(c.origin for c in found[1:]))
    if "problem" not in chosen:  # an empty column of that name gets the message that names rows
        unusable = [name for name in columns if role_of(name) == "problem"]
        if not unusable:
            raise _no_problem_column(raw)
        chosen["problem"] = Choice(unusable[0], columns[unusable[0]])
    _open_chat(raw, chosen)
    _unwrap(chosen)
    if given.get("options") != "":
        with_answer = given.get("answer") != ""
        chosen |= multiple_choice.find(raw, columns | nested, chosen, with_answer)
    # A recorded prompt holds the problem as its model saw it, so the text is whole already.
    if "model_prompt" not in raw.columns:
        chosen["problem"] = multiple_choice.whole_problem(chosen)
    if "domain" in chosen and (values := derive.one_spelling(chosen["domain"].values)):
        chosen["domain"] = Choice(f"{chosen['domain'].origin} (in one letter case)", values)
    _find_final_answer(chosen, "answer", "solution")
    _find_final_answer(chosen, "original_answer", "original_solution")
    return {role: chosen[role] for role in ROLES if role in chosen and given.get(role) != ""}


def given_column(raw: RawTable, role: str, name: str) -> Choice:
    if choice := lookup(raw.columns, name) or lookup(
        raw.columns, name.removeprefix(f"{raw.path}.")
    ):
        return choice
    parts = [lookup(raw.columns, part) for part in name.split("+")]
    cells = [part.values for part in parts if part]
    if all(parts) and role == "options":
        return Choice(name, list(map(list, zip(*cells, strict=True))))
    if all(parts):
        return Choice(name, derive.joined(cells))
    raise WtvError(
        f"--column {role}={name}: {raw.source} has no such column. "
        f"Its columns are {listing(raw.columns, 30)}."
    )


def lookup(columns: Mapping[str, list[Any]], name: str) -> Choice | None:
    """The column of that name, or the field at that dotted path."""
    if name in columns:
        return Choice(name, columns[name])
    for column, values in columns.items():
        if key(name) and same(column, name):
            return Choice(column, values)
    for column, values in columns.items():
        inside = name.casefold().startswith(column.casefold() + ".")
        if inside and (choice := lookup(derive.nested_columns(column, values), name)):
            return choice
    return None


def _by_name(
    raw: RawTable, role: str, columns: Mapping[str, list[Any]], nested: bool = False
) -> Iterator[Choice]:
    """The columns that can play a role, in the documented order."""
    for known in ROLES[role]:
        names = [n for n in columns if same(n.rpartition(".")[2] if nested else n, known)]
        if known != "model_generation":  # that one is the response even where all are empty
            names = [name for name in names if _usable(role, columns[name])]
        if not nested and any(columns[name] != columns[names[0]] for name in names[1:]):
            raise WtvError(
                f"{raw.source} has the columns {listing(names)}, and each could be the {role}. "
                f"Give them one name, or choose with --column {role}={names[0]}."
            )
        yield from (Choice(name, columns[name]) for name in names)


def _usable(role: str, values: list[Any]) -> bool:
    first = derive.first_value(values)
    if role == "problem":  # a column of numbers named `Problem` numbers the problems
        present = (value for value in values if not is_missing(value))
        return derive.is_chat(first) or any(
            isinstance(value, str) and not value.strip().isdigit() for value in present
        )
    if role == "options":
        return multiple_choice.may_hold_options(values)
    if role == "passage":
        return isinstance(first, str)
    return first is not None and not isinstance(derive.unwrapped(first), Mapping)


def _halves(columns: Mapping[str, list[Any]]) -> dict[str, Choice]:
    whole = lookup(columns, "problem")
    if whole and _usable("problem", whole.values):
        return {}
    for names in HALVES:
        parts = [part for name in names if (part := lookup(columns, name))]
        if len(parts) == 2 and all(_usable("problem", part.values) for part in parts):
            origin = "+".join(part.origin for part in parts)
            return {"problem": Choice(origin, derive.joined([part.values for part in parts]))}
    return {}


def _unnamed_columns(raw: RawTable) -> dict[str, Choice]:
    """A problem alone, a problem and its much shorter answer, or MMLU's six columns."""
    choices = [Choice(name, values) for name, values in raw.columns.items()]
    sizes = [sum(len(value or "") for value in choice.values) for choice in choices]
    if len(choices) == 1 or (len(choices) == 2 and sizes[0] > 2 * sizes[1]):
        chosen = dict(zip(("problem", "answer"), choices, strict=False))
    elif len(choices) == 6 and set(choices[-1].values) <= set("ABCD"):
        options = given_column(raw, "options", "+".join(choice.origin for choice in choices[1:-1]))
        chosen = {"problem": choices[0], "options": options, "answer": choices[-1]}
    else:
        return {}
    log.info(f"{raw.source} has no header: its first row is a problem.")
    return chosen


def _no_problem_column(raw: RawTable) -> WtvError:
    if raw.headerless:
        return WtvError(
            f"{raw.source} has no header. Give the columns by number, as in "
            "--column problem=1 --column answer=2."
        )
    by_number = ", or by number (problem=1) if the file has no header" if raw.decimal else ""
    name = likely_problem(raw.columns) or "NAME"
    return WtvError(
        f"{raw.source} has no column of problems with a known name. Its columns are "
        f"{listing(raw.columns, 30)}. Name it, as in {option('problem', name)}{by_number}."
    )


def _open_chat(raw: RawTable, chosen: dict[str, Choice]) -> None:
    prompt = chosen["problem"]
    if not any(map(derive.is_chat, prompt.values)):
        return
    turns = derive.chat_turns(raw, prompt.values)
    chosen["problem"] = replace(prompt, origin=f"{prompt.origin} (user)", values=turns["user"])
    for role, speaker in (("system", "system"), ("response", "assistant")):
        if any(turns[speaker]):
            chosen.setdefault(role, Choice(f"{prompt.origin} ({speaker})", turns[speaker]))


def _unwrap(chosen: dict[str, Choice]) -> None:
    for role in chosen.keys() & {"answer", "solution", "response"}:
        choice = chosen[role]
        values = list(map(derive.unwrapped, choice.values))
        if role == "solution":  # any one of several solutions is a whole solution
            values = [derive.first_value(v) if isinstance(v, list) else v for v in values]
        if list in map(type, choice.values) and list not in map(type, values):
            chosen[role] = replace(choice, origin=f"{choice.origin}[0]", values=values)


def _find_final_answer(chosen: dict[str, Choice], answer: str, solution: str) -> None:
    if answer in chosen:
        worked = chosen[answer]
        if finals := derive.after_hashes(worked.values):
            chosen.setdefault(solution, Choice(worked.origin, worked.values))
            mark = "####" if any("####" in str(cell) for cell in worked.values) else "A:"
            chosen[answer] = replace(
                worked, origin=f"{worked.origin} (after {mark})", values=finals
            )
    elif solution in chosen and (finals := derive.final_answers(chosen[solution].values)):
        chosen[answer] = Choice(f"{chosen[solution].origin} (its final answer)", finals)

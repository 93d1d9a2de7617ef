"""Any file of answers as `Answer`s."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

from wtv.answers import columns
from wtv.answers.answer import Answer, Record
from wtv.answers.layouts import Rearranged, in_own_spelling, one_response_a_row, rearrange
from wtv.answers.plan import as_whole_run, current, missing_answers
from wtv.answers.records import as_records, step_aside, with_fields
from wtv.answers.stored import stored_verdicts
from wtv.errors import WtvError, listing
from wtv.io.formats import Source
from wtv.io.raw import DamagedRow, RawTable
from wtv.messages import log
from wtv.options import as_list
from wtv.problems import hints
from wtv.problems.derive import Choice, unwrapped
from wtv.problems.fields import answer_text, is_missing
from wtv.problems.keys import assign_keys
from wtv.problems.loading import read_raw
from wtv.problems.names import ROLES, key, role_of
from wtv.problems.roles import assign_roles, given_column, is_a_run
from wtv.problems.selection import (
    LEFT_OUT_LINES,
    Where,
    parse_where,
    selected_records,
    with_way_around,
)

_OWN_ROLES = (columns.FINAL_ANSWER, columns.CORRECT)
MOST_FAILED = 0.1  # of the rows, in a file that has no other sign of a run


@dataclass(frozen=True)
class AnswerFile:
    source: str
    answers: list[Answer]  # one a response, under Omni-MATH's field names beside the file's own
    missing: list[Answer]  # those that a stopped run lacks
    columns: tuple[str, ...]  # as the file names them
    has_generations: bool
    verdicts_from: str | None  # the column or the metric; None if the file is not graded
    tool: str | None = None  # whose layout it has
    advice: str = ""  # the options that would name what it lacks for grading

    def selected(self, where: Where) -> "AnswerFile":
        """The answers that `where` takes, as if no other problem had been planned."""
        everything = [*self.answers, *self.missing]
        is_kept = selected_records([answer.record for answer in everything], where, self.source)
        if is_kept.all():
            return self
        kept = as_whole_run(list(compress(everything, is_kept)))
        answers = [answer for answer in kept if not answer.is_missing]
        if not answers:
            raise WtvError(f"{self.source} has no answer yet to the problems of --where.")
        return replace(self, answers=answers, missing=kept[len(answers) :])

    def require_gradable(self) -> None:
        if not self.has_generations and self.tool:
            raise WtvError(
                f"{self.source} holds no generations: {self.tool} has scored the options by their "
                "log-likelihood. There is nothing to grade, but `wtv accuracy` reads its verdicts."
            )
        has_references = any(answer.reference for answer in self.answers)
        if not self.has_generations or not has_references:
            lacking = "reference answers" if self.has_generations else "generations"
            raise WtvError(
                f"{self.source} has no column of {lacking} with a known name. Its columns are "
                f"{listing(self.columns, 30)}. {self.advice}"
            )


def read_answers(
    source: Source, column: Sequence[str] | Mapping[str, str] = (), where: Where | None = None
) -> AnswerFile:
    """Read a file of `wtv solve` or `wtv grade`, another tool's, or any table.

    Of `where`, only the lines to leave out apply here, since labels may bring further columns.
    """
    given, skipped = given_roles(column), parse_where(where or ()).get(LEFT_OUT_LINES, [])
    try:
        raw = read_raw(source, given.values(), skipped=skipped)
    except DamagedRow as error:
        raise error if where is None else with_way_around(error) from None
    return answers_in(raw, given, is_file=isinstance(source, str | os.PathLike))


def given_roles(column: Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    """What --column says. Beside the roles of problems it takes `model_answer` and `correct`."""
    if not isinstance(column, Mapping):
        column = dict(item.partition("=")[::2] for item in as_list(column))
    given = {key(role): name.strip() for role, name in column.items()}
    for alias in given.keys() & {"generation", columns.GENERATION}:
        given["response"] = given.pop(alias)
    if unknown := given.keys() - {*ROLES, *_OWN_ROLES}:
        roles = listing([*columns.PROBLEM_FIELDS, "id", "response", *_OWN_ROLES])
        raise WtvError(f"--column {listing(unknown)}: write ROLE=NAME. The roles are {roles}.")
    return given


def answers_in(raw: RawTable, given: Mapping[str, str], is_file: bool) -> AnswerFile:
    given = dict(given)
    bare = given.pop(columns.FINAL_ANSWER, None)
    if bare:
        given["response"] = bare
    verdict_column = given.pop(columns.CORRECT, None)
    rearranged = rearrange(in_own_spelling(raw), given.get("response"))
    table, chosen = _with_roles(rearranged, given)
    if verdict_column:
        cells = given_column(table, columns.CORRECT, verdict_column).values
        table = replace(table, columns=with_fields(table.columns, {columns.CORRECT: cells}))
    if (named := given.get("response")) and named != columns.GENERATION:
        _warn_of_prompt(named, chosen)
    records = _records(table, chosen, are_bare=bool(bare))
    stored = stored_verdicts(records, raw.source)
    references = [answer_text(unwrapped(cell)) for cell in _cells(chosen, "answer", len(records))]
    verdicts = stored.verdicts if stored else [None] * len(records)
    has_references, has_generations = any(references), "response" in chosen
    rows = [
        Answer(*fields, needs_reference=has_references, needs_generation=has_generations)
        for fields in zip(records, references, verdicts, _keys(records, chosen), strict=True)
    ]
    answers, missing = current(rows), missing_answers(rows, guess_plan=is_file)
    if is_file:
        used = [
            f"{role}={chosen[role].origin}" for role in ("answer", "response") if role in chosen
        ]
        log.info(f"{raw.source}: {'; '.join([f'{len(answers):,} rows', *used])}")
    if missing:
        advice = "If `wtv solve` was stopped, run it again."
        log.warning(f"{raw.source} lacks {len(missing):,} answers. {advice}")
    return AnswerFile(
        source=raw.source,
        answers=answers,
        missing=missing,
        columns=tuple(raw.columns),
        has_generations=has_generations,
        verdicts_from=verdict_column or rearranged.metric or (stored.column if stored else None),
        tool=rearranged.tool,
        advice="" if has_generations and has_references else _advice(table, chosen),
    )


def _warn_of_prompt(name: str, chosen: dict[str, Choice]) -> None:
    if hints.is_prompt(name, chosen["response"].values, _cells(chosen, "problem", 1)):
        log.warning(f"The column {name} seems to hold what the model was asked, not its responses.")


def _advice(table: RawTable, chosen: dict[str, Choice]) -> str:
    """The --column options for the responses and the references. Nothing is taken on a guess."""
    taken = {choice.origin.split(" (")[0].removesuffix("[0]") for choice in chosen.values()}
    spare = {name: cells for name, cells in table.columns.items() if name not in taken}
    likely: dict[str, str | None] = {}
    problems = _cells(chosen, "problem", 1)
    if not (has_problems := not all(map(is_missing, problems))):
        problems = spare.get(hints.likely_problem(spare) or "", problems)
    if "response" not in chosen:
        role, name = hints.likely_response(spare, problems)
        likely[role] = name
    if "answer" not in chosen:
        likely["answer"] = hints.likely_reference(spare, problems)
    spare = {name: cells for name, cells in spare.items() if name not in likely.values()}
    if not has_problems and (name := hints.likely_problem(spare)):
        likely["problem"] = name
    if likely and all(likely.values()):
        options = " ".join(hints.option(role, str(name)) for role, name in likely.items())
        return f"{_gaps(table, likely.get('response') or likely.get('model_answer'))}Try: {options}"
    return (
        "Name them with --column response=NAME (for bare final answers, model_answer=NAME) "
        "and --column answer=NAME."
    )


def _gaps(table: RawTable, name: str | None) -> str:
    blank = sum(map(is_missing, table.columns.get(name or "", ())))
    return f"{name} is blank in {blank:,} of {len(table):,} rows. " if blank else ""


def _with_roles(
    rearranged: Rearranged, given: dict[str, str]
) -> tuple[RawTable, dict[str, Choice]]:
    table = rearranged.table
    if columns.GENERATION in table.columns:  # even if every request has failed
        given.setdefault("response", columns.GENERATION)
    elif rearranged.tool or "response" not in given and _has_only_notes(table):
        given["response"] = ""
    elif "response" not in given and (empty := _empty_response_column(table)):
        given["response"] = empty
    chosen = _roles(table, given)
    response = chosen.get("response")
    if response and any(isinstance(unwrapped(cell), list) for cell in response.values):
        # A nested field with several responses: `rearrange` has opened only plain columns.
        table = replace(table, columns=table.columns | {columns.GENERATION: response.values})
        table = one_response_a_row(table, columns.GENERATION)
        chosen = _roles(table, given | {"response": columns.GENERATION})
    return table, chosen


def _has_only_notes(table: RawTable) -> bool:
    """Whether `code` or `output` is a remark on some problems, and no column of responses."""
    names = [name for name in table.columns if role_of(name) == "response"]
    blank = [sum(map(is_missing, table.columns[name])) / len(table) for name in names]
    are_vague = {key(name) for name in names} <= {"code", "output"}
    return are_vague and min(blank, default=0) > MOST_FAILED and not is_a_run(table)


def _empty_response_column(table: RawTable) -> str | None:
    """The column of responses of a run in which every request has failed."""
    names = [name for name in table.columns if key(name) in ROLES["response"]]
    is_empty = all(is_missing(cell) for name in names for cell in table.columns[name])
    return names[0] if names and is_empty else None


def _roles(table: RawTable, given: dict[str, str]) -> dict[str, Choice]:
    try:
        return assign_roles(table, given)
    except WtvError:
        if "problem" in given:
            raise
    # Grading can do without the problem's text. Any other fault is raised again here.
    return assign_roles(table, given, with_problem=False)


def _cells(chosen: dict[str, Choice], role: str, count: int) -> list[Any]:
    return chosen[role].values if role in chosen else [None] * count


def _records(table: RawTable, chosen: dict[str, Choice], are_bare: bool) -> list[Record]:
    generations = [_generation(cell) for cell in _cells(chosen, "response", len(table))]
    if are_bare:
        generations = [None if text is None else rf"\boxed{{{text}}}" for text in generations]
    own = dict(table.columns)
    if "answer" in chosen and chosen["answer"].origin.split(" ")[0] == columns.CORRECT:
        step_aside(own, columns.CORRECT)  # it names the right option, and is no verdict
    fields = {role: chosen[role].values for role in columns.PROBLEM_FIELDS if role in chosen}
    return as_records(with_fields(own, fields | {columns.GENERATION: generations}))


def _generation(cell: Any) -> str | None:
    cell = unwrapped(cell)
    if isinstance(cell, list | dict):
        raise WtvError("A generation must be text or a list of texts. Use --column response=NAME.")
    return cell if isinstance(cell, str) else answer_text(cell)


def _keys(records: list[Record], chosen: dict[str, Choice]) -> list[str]:
    """Equal for the samples of one problem.

    Omni-MATH repeats a few texts. Those stay apart where the file numbers its problems.
    """
    ids, texts = [], []
    for position, own_id in enumerate(_cells(chosen, "id", len(records))):
        record = records[position]
        problem, number = record.get(columns.PROBLEM), record.get(columns.PROBLEM_INDEX)
        # Beside a sample's number, an id may name the row and not the problem.
        if is_missing(number) and (is_missing(problem) or is_missing(record.get(columns.SAMPLE))):
            number = own_id
        is_nameless = is_missing(number) and is_missing(problem)
        ids.append(f"row {position}" if is_nameless else number)
        texts.append((problem, record.get(columns.REFERENCE)))
    return assign_keys(ids, texts)

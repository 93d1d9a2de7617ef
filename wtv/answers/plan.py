"""Which rows of a run of `wtv solve` count, and which answers it still lacks."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, repeat
from typing import Any

from wtv.answers import columns
from wtv.answers.answer import Answer
from wtv.errors import WtvError
from wtv.problems.derive import unpacked
from wtv.problems.keys import id_key

MOST_MISSING = 5_000_000
LIMIT = "max_new_tokens"  # the one setting that a resumed run may raise


def settings_of(record: Mapping[str, Any]) -> dict[str, Any]:
    settings = unpacked(record.get(columns.SETTINGS))
    return dict(settings) if isinstance(settings, Mapping) else {}


def is_cut_short(record: Mapping[str, Any], limit: int | None) -> bool:
    """Whether an answer ran into a lower limit on tokens than this, and not into the context."""
    earlier = settings_of(record).get(LIMIT)
    if not (earlier and limit and earlier < limit and Answer(record).is_cut_off):
        return False
    return (record.get("completion_tokens") or earlier) >= earlier


def _number(answer: Answer, column: str) -> int | None:
    """A whole number, also as a CSV file or pandas holds it."""
    cell = answer.record.get(column)
    if type(cell) is int or cell is None:
        return cell
    text = id_key(cell)
    return int(text) if text.isdecimal() else None


def _slots(answers: Sequence[Answer]) -> list[tuple[int, int]] | None:
    """Each answer's problem and sample, if all rows have both."""
    slots = []
    for answer in answers:
        index, sample = _number(answer, columns.PROBLEM_INDEX), _number(answer, columns.SAMPLE)
        if index is None or sample is None:
            return None
        slots.append((index, sample))
    return slots


def current(answers: Sequence[Answer]) -> list[Answer]:
    """The answers in input order, without the failures and beginnings that later rows replace."""
    slots = _slots(answers)
    if slots is None:
        return list(answers)
    models = list(dict.fromkeys(answer.model for answer in answers))
    tries: dict[tuple[int, int, int, str], list[Answer]] = defaultdict(list)
    for answer, slot in zip(answers, slots, strict=True):
        tries[models.index(answer.model), *slot, answer.problem].append(answer)
    kept = []
    for _, own in sorted(tries.items(), key=lambda item: item[0][:3]):
        limit = settings_of(own[-1].record).get(LIMIT) if len(own) > 1 else None
        made = [answer for answer in own if answer.generation is not None]
        kept += [answer for answer in made if not is_cut_short(answer.record, limit)] or own[-1:]
    return kept


def missing_answers(answers: Sequence[Answer], guess_plan: bool) -> list[Answer]:
    """One for each answer that a stopped run had planned.

    Older files record no plan. With `guess_plan`, the gaps in their numbering stand in for it.
    """
    by_model = defaultdict(list)
    for answer in answers:
        by_model[answer.model].append(answer)
    lacking = (answer for own in by_model.values() for answer in _lacking(own, guess_plan))
    missing = list(islice(lacking, MOST_MISSING + 1))
    if len(missing) > MOST_MISSING:
        raise WtvError(
            f"The file lacks over {MOST_MISSING:,} of the answers that it plans. Check its "
            f"columns {columns.PLANNED_PROBLEMS} and {columns.PLANNED_SAMPLES}."
        )
    return missing


def as_whole_run(answers: Sequence[Answer]) -> list[Answer]:
    """Some of a run's answers, under a plan of their problems alone, so that none seems to lack."""
    problems = Counter(model for model, _ in {(answer.model, answer.key) for answer in answers})
    return [
        replace(answer, record={**answer.record, columns.PLANNED_PROBLEMS: problems[answer.model]})
        if columns.PROBLEM_INDEX in answer.record
        else answer
        for answer in answers
    ]


def _lacking(answers: list[Answer], guess_plan: bool) -> Iterator[Answer]:
    slots = _slots(answers)
    if slots is None:
        return
    problems = max(_number(answer, columns.PLANNED_PROBLEMS) or 0 for answer in answers)
    samples = max(_number(answer, columns.PLANNED_SAMPLES) or 0 for answer in answers)
    if guess_plan and not problems:
        problems = max(index for index, _ in slots) + 1
        samples = max(sample for _, sample in slots) + 1
    present = set(slots)
    siblings = {index: answer for (index, _), answer in zip(slots, answers, strict=True)}
    run = {name: answers[-1].record.get(name) for name in (columns.MODEL, columns.SETTINGS)}
    for index, sibling in siblings.items():  # another sample tells which problem it is
        known = {name: cell for name, cell in sibling.record.items() if name not in columns.ADDED}
        absent = replace(sibling, record=known | run, verdict=None, is_missing=True)
        yield from (absent for sample in range(samples) if (index, sample) not in present)
    # With --shuffle the problems' positions have gaps, so only their number is known.
    for number in range(problems - len(siblings)):
        yield from repeat(Answer(run, key=f"missing {number}", is_missing=True), samples)

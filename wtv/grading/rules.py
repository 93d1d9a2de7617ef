"""Grade by rules: find each response's final answer, and compare it with the reference."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from wtv.grading import statements
from wtv.grading.boxes import boxes
from wtv.grading.closing import breaks_off, gives_up, seems_unfinished
from wtv.grading.context import context_of
from wtv.grading.final import (
    Final,
    after_reasoning,
    find_final,
    is_still_reasoning,
    marks_an_answer,
    run_on_start,
    without_echo,
)
from wtv.grading.forms import HANDED_BACK, WRONG_FORM, fault_of_form
from wtv.grading.notation import has_words
from wtv.grading.pool import Job, Pool
from wtv.grading.prose import is_given
from wtv.grading.units import in_one_unit, is_number

FAILED = "failed request"
EMPTY = "empty"
NO_REFERENCE = "no reference"
NO_ANSWER = "no final answer"  # it gives up or breaks off
UNCLEAR = "no clear answer"  # it may hold one that the rules cannot find
_UNREAD = ("words", "not understood", UNCLEAR)
_OVER_A_LIMIT = ("time limit", "memory limit")
_ABANDONS = re.compile(
    rf"{statements.DOUBT.pattern}|\b(?:wrong|incorrect|scratch|second thought|first try)",
    re.I,
)
_QUOTED_LIST = re.compile(r"""[\[(]\s*(['"]).*\1,?\s*(?:\]|(?<=,)\))""", re.S)


@dataclass(frozen=True)
class Attempt:
    """A response, and all that the rules may use to grade it."""

    reference: str | None
    generation: str | None  # None if its request failed
    problem: str = ""
    prompt: str | None = None  # the text that the generation continues, if it is known
    cut_off: bool = False
    options: Sequence[str] = ()
    listed: str = ""  # see `Context`


@dataclass(frozen=True)
class Verdict:
    correct: bool | None
    reason: str
    final_answer: str | None = None


class Rules(Pool):
    """Use it in a `with` block, which ends its worker processes."""

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        finals = [find_final(a.generation or "", a.prompt, a.cut_off, a.problem) for a in attempts]
        jobs = [_jobs(attempt, final) for attempt, final in zip(attempts, finals, strict=True)]
        self.run(job for own in jobs for job in own.values())
        return [
            _in_form(self._compared(own, final), own["final"], attempt.problem)
            if final and own
            else _without_comparison(attempt, final)
            for attempt, final, own in zip(attempts, finals, jobs, strict=True)
        ]

    def votes(self, attempts: Sequence[Attempt], verdicts: Sequence[Verdict]) -> list[str | None]:
        """For each final answer, text that equal answers share."""
        jobs = {}
        for at, (attempt, verdict) in enumerate(zip(attempts, verdicts, strict=True)):
            # What ran out of time once would again, and 37 x 43 must not vote for 1591.
            is_apart = verdict.reason in (*_OVER_A_LIMIT, HANDED_BACK, WRONG_FORM)
            if verdict.final_answer and not is_apart:
                job = _job(attempt, verdict.final_answer)
                jobs[at] = job._replace(reference=None)
        self.run(jobs.values())
        votes = [verdict.final_answer for verdict in verdicts]
        for at, job in jobs.items():
            if (vote := self[job][1]) not in (*_OVER_A_LIMIT, "not understood"):
                votes[at] = vote
        return votes

    def _compared(self, jobs: dict[str, Job], final: Final) -> Verdict:
        verdict = self._read(jobs, final)
        correct, answer = verdict.correct, verdict.final_answer
        if correct is None and "earlier" in jobs:
            # `\boxed{90}`, and then the same in words or rounded.
            earlier, reason = self[jobs["earlier"]]
            if earlier or (earlier is False and verdict.reason in _UNREAD):
                return Verdict(earlier, reason, final.earlier)
        if correct is False and "all parts" in jobs and self[jobs["all parts"]][0]:
            return Verdict(None, "several boxes", answer)
        if "rival" in jobs and {correct, self[jobs["rival"]][0]} == {True, False}:
            return Verdict(None, "several answers", answer)
        return verdict

    def _read(self, jobs: dict[str, Job], final: Final) -> Verdict:
        """A result that was picked out of a sentence is the whole answer only beside a number."""
        job = jobs["final"]
        verdict = Verdict(*self[job], final.text)
        if not final.in_prose:
            return verdict
        whole = Verdict(*self[jobs["wording"]], final.wording) if "wording" in jobs else None
        if is_number(job.reference or "") or job.context.options:
            # "She lost $20" may be the reference's -20.
            is_unsigned = job.reference == f"-{final.text.split()[0]}"
            if whole and whole.correct is not None and (whole.correct or verdict.correct is None):
                return verdict if verdict.correct else whole
            return Verdict(None, "ambiguous", final.text) if is_unsigned else verdict
        if whole and whole.reason not in _UNREAD:
            return whole
        return verdict if verdict.correct else whole or Verdict(None, UNCLEAR)


def _in_form(verdict: Verdict, job: Job, problem: str) -> Verdict:
    if verdict.correct is False or job.context.options:
        return verdict
    reference, answer = job.reference or "", verdict.final_answer or ""
    fault = fault_of_form(problem, reference, answer)
    # A limit or a sum with dots that is handed back is wrong, though its value is unknown.
    counts = verdict.correct or (fault == (False, HANDED_BACK) and not has_words(reference))
    return Verdict(*fault, answer) if fault and counts else verdict


@lru_cache(maxsize=64)  # the samples of a problem follow each other
def final_reference(reference: str) -> str:
    """The answer in a reference that is a worked solution, or a list written as text."""
    if _QUOTED_LIST.fullmatch(reference.strip()):
        with suppress(ValueError, SyntaxError):
            # Python would read the `\f` of `\frac` as a form feed.
            escaped = re.sub(r"\\+(?=[^'\"])", r"\\\\", reference.strip())
            reference = ", ".join(map(str, ast.literal_eval(escaped)))
    if found := boxes(reference):
        return found[-1].text
    said = statements.last_statement(reference) if "\n" in reference.strip() else None
    return said.value.text if said and not said.is_doubted else reference.strip()


def _job(attempt: Attempt, answer: str) -> Job:
    reference = final_reference(attempt.reference or "")
    context = context_of(attempt.problem, reference, answer, attempt.options, attempt.listed)
    if is_number(reference):
        answer = in_one_unit(answer, reference, attempt.problem)
    return Job(reference, answer, context)


def _jobs(attempt: Attempt, final: Final | None) -> dict[str, Job]:
    """The comparisons that a verdict rests on: none without a reference or a final answer."""
    if final is None or not (attempt.reference or "").strip():
        return {}
    texts = {
        "final": final.text,
        "wording": final.wording,
        "earlier": final.earlier,
        "rival": final.rival,
    }
    jobs = {name: _job(attempt, text) for name, text in texts.items() if text}
    if final.all_parts and re.search(r"[,;]|\b(?:and|or)\b|\\pm", attempt.reference or ""):
        jobs["all parts"] = _job(attempt, final.all_parts)
    return jobs


def _without_comparison(attempt: Attempt, final: Final | None) -> Verdict:
    if attempt.generation is None:
        return Verdict(None, FAILED)
    if not (attempt.reference or "").strip():
        return Verdict(None, NO_REFERENCE, final.text if final else None)
    if not attempt.generation.strip():
        return Verdict(False, EMPTY)
    if is_still_reasoning(attempt.generation, attempt.prompt):
        return Verdict(False, "cut off while reasoning" if attempt.cut_off else NO_ANSWER)
    own = attempt.generation[: run_on_start(attempt.generation, attempt.problem, attempt.prompt)]
    whole = after_reasoning(own)
    said, reference = without_echo(whole), final_reference(attempt.reference or "")
    if attempt.cut_off and not marks_an_answer(said):
        return Verdict(False, "cut off")
    stands = said if said != whole and _ABANDONS.search(whole) else whole
    has_stopped = not said.strip() or breaks_off(said, is_number(reference))
    if gives_up(said) or (has_stopped and stands == said and not marks_an_answer(said)):
        return Verdict(False, NO_ANSWER)
    # An empty box or a doubtful ending is wrong only if the reference is not to be found either.
    numbers = re.findall(r"\d+(?:,\d{3})*(?:\.\d+)?", reference)
    ending = stands.rstrip()[-statements.LONGEST_LINE :]
    may_hold_it = all(number in ending or is_given(number, ending) for number in numbers)
    if said == whole and not is_number(reference):
        may_hold_it = _characters(reference) in _characters(said)  # it may have led with it
    is_wrong = not may_hold_it and (said != whole or seems_unfinished(said))
    in_words = has_words(reference) and not is_number(reference)
    return Verdict(False, NO_ANSWER) if is_wrong and not in_words else Verdict(None, UNCLEAR)


def _characters(formula: str) -> str:
    return re.sub(r"\\[a-z]+|\W", "", formula)

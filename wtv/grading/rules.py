"""Grade by rules: find each response's final answer, and compare it with the reference."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from wtv.grading import statements
from wtv.grading.boxes import boxes
from wtv.grading.context import context_of
from wtv.grading.final import Final, find_final, is_still_reasoning
from wtv.grading.pool import Job, Pool

FAILED = "failed request"
EMPTY = "empty"
NO_REFERENCE = "no reference"
_OVER_A_LIMIT = ("time limit", "memory limit")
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
            self._compared(own) if own else _without_comparison(attempt, final)
            for attempt, final, own in zip(attempts, finals, jobs, strict=True)
        ]

    def votes(self, attempts: Sequence[Attempt], verdicts: Sequence[Verdict]) -> list[str | None]:
        """For each final answer, text that equal answers share."""
        jobs = {}
        for at, (attempt, verdict) in enumerate(zip(attempts, verdicts, strict=True)):
            # What ran out of time once would again.
            if verdict.final_answer and verdict.reason not in _OVER_A_LIMIT:
                job = _job(attempt, verdict.final_answer)
                jobs[at] = job._replace(reference=None)
        self.run(jobs.values())
        votes = [verdict.final_answer for verdict in verdicts]
        for at, job in jobs.items():
            if (vote := self[job][1]) not in (*_OVER_A_LIMIT, "not understood"):
                votes[at] = vote
        return votes

    def _compared(self, jobs: dict[str, Job]) -> Verdict:
        correct, reason = self[jobs["final"]]
        answer = jobs["final"].answer
        if correct is False and "all parts" in jobs and self[jobs["all parts"]][0]:
            return Verdict(None, "several boxes", answer)
        if "rival" in jobs and {correct, self[jobs["rival"]][0]} == {True, False}:
            return Verdict(None, "several answers", answer)
        return Verdict(correct, reason, answer)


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
    said = statements.stated(reference) if "\n" in reference.strip() else None
    return said.text if said else reference.strip()


def _job(attempt: Attempt, answer: str) -> Job:
    reference = final_reference(attempt.reference or "")
    context = context_of(attempt.problem, reference, answer, attempt.options, attempt.listed)
    return Job(reference, answer, context)


def _jobs(attempt: Attempt, final: Final | None) -> dict[str, Job]:
    """The comparisons that a verdict rests on: none without a reference or a final answer."""
    if final is None or not (attempt.reference or "").strip():
        return {}
    jobs = {"final": _job(attempt, final.text)}
    if final.rival:
        jobs["rival"] = _job(attempt, final.rival)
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
    if attempt.cut_off and is_still_reasoning(attempt.generation, attempt.prompt):
        return Verdict(False, "cut off while reasoning")
    return Verdict(None, "no final answer")

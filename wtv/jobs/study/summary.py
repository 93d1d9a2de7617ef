"""A study's first screen: recall or reasoning, how sure that is, its limits and the next step."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from wtv.analysis.brittleness import FEWEST_SOLVED
from wtv.analysis.places import CHANGED, RECALLED
from wtv.analysis.wording import counted
from wtv.answers.answer import Outcome
from wtv.intervals import Interval, share
from wtv.jobs.study.evidence import LEFT_OUT, Evidence
from wtv.report.section import Summary

QUESTION = "Does the model recall these answers, or work them out?"
LITTLE = 0.2  # a share that is surely below this is called little
MUCH_OPEN = 0.1  # of the answers, from which the next step is to close them


@dataclass(frozen=True)
class _Tested:
    """The solved problems that were tested on a variant with another answer."""

    count: int
    recalled: Interval
    method: Interval

    @classmethod
    def among(cls, places: pd.DataFrame) -> "_Tested":
        tested = places[places["recalled"].notna()]
        shares = [share(tested["place"] == name, tested["family"]) for name in (RECALLED, CHANGED)]
        return cls(len(tested), *shares)

    @property
    def verdict(self) -> str:
        """Each claim holds over the whole of its interval."""
        if self.recalled.low > 0.5:
            return "It mostly recalls them."
        if self.method.low > 0.5:
            return "It mostly works them out."
        if self.recalled.high < LITTLE:
            return "It shows little or no recall, but a reliable method is not shown either."
        if min(self.recalled.low, self.method.low) > LITTLE / 2:
            return "It recalls some, and works others out."
        return "These answers do not settle it."


def summary(evidence: Evidence) -> Summary:
    tested = _Tested.among(evidence.places)
    rows = {
        "How sure": _how_sure(tested),
        "Accuracy": evidence.accuracy.findings[0],
        "Seen in training": evidence.audit.findings[0],
        "Without reasoning": _without_reasoning(evidence),
        "Limits": " ".join(_limits(evidence)),
        "Next step": _next_step(evidence, tested),
    }
    return Summary(QUESTION, _answer(tested, len(evidence.places)), rows)


def _answer(tested: _Tested, problems: int) -> str:
    if tested.count < FEWEST_SOLVED:
        return (
            f"There are too few results to conclude anything. Of {counted(problems, 'problem')}, "
            f"the model solved {tested.count:,} that could be tested with a changed answer, and "
            f"it takes {FEWEST_SOLVED}."
        )
    method, recalled = (round(own.value * tested.count) for own in (tested.method, tested.recalled))
    return (
        f"{tested.verdict} Of the {tested.count:,} problems that it solved and that were then "
        f"changed to have another answer, it still solves {method:,}, and repeats the old answer "
        f"for {recalled:,}."
    )


def _how_sure(tested: _Tested) -> str:
    if not tested.count:
        return "No solved problem was tested, so any share of them could be recalled."
    recalled, method = tested.recalled, tested.method
    return (
        f"Among solved problems like these, {recalled.low:.0%} to {recalled.high:.0%} are "
        f"recalled, and {method.low:.0%} to {method.high:.0%} show a method (95% intervals)."
    )


def _without_reasoning(evidence: Evidence) -> str:
    cue, trace = evidence.cue, evidence.trace
    start = trace[(trace["kept"] == 0) & trace["id"].astype(str).isin(evidence.versions)]
    start = start.dropna(subset="rank_reference")
    if cue.fits is False or start.empty:
        return cue.finding
    known = share(start["rank_reference"] == 1, start["family"])
    return (
        f"Made to answer at once with the cue '{cue.text}', it is right for {known.value:.0%} of "
        f"the problems (95% interval {known.low:.0%} to {known.high:.0%})."
    ) + " No final answer of its own was there to check that cue on." * (cue.fits is None)


def _count(evidence: Evidence, outcome: Outcome) -> int:
    return sum(answer.outcome is outcome for answer in evidence.answers)


def _limits(evidence: Evidence) -> Iterator[str]:
    answers = counted(len(evidence.answers), "answer")
    if cut_off := [each for each in evidence.answers if each.outcome is Outcome.CUT_OFF]:
        limit = max(answer.record.get("completion_tokens") or 0 for answer in cut_off)
        yield f"The limit of {counted(int(limit), 'token')} cut off {len(cut_off):,} of {answers}."
    if undecided := _count(evidence, Outcome.UNDECIDED):
        yield f"The grader could not decide {undecided:,} of {answers}."
    if lacking := int((evidence.places["changed_variants"] == 0).sum()):
        problems = counted(len(evidence.places), "problem")
        yield f"For {lacking:,} of {problems}, there is no variant with another answer."
    if evidence.inside is None:
        yield LEFT_OUT
    yield "A model that has also learnt the variants by heart would seem to have a method."


def _next_step(evidence: Evidence, tested: _Tested) -> str:
    """The one change that would most improve the answer."""
    many = MUCH_OPEN * len(evidence.answers)
    cut_off, undecided = (_count(evidence, each) for each in (Outcome.CUT_OFF, Outcome.UNDECIDED))
    if not evidence.places["changed_variants"].any():
        return "Take problems with calculator notes, as GSM8K has, or pairs such as GSM-Symbolic."
    if cut_off > max(many, undecided):
        return "Run the study again with a higher --max-new-tokens."
    if undecided > many:
        return "Run the study again with --judge, which decides the open answers."
    if tested.count < FEWEST_SOLVED:
        return "Take more or easier problems, or a stronger model."
    if evidence.cue.fits is False:
        return "Run the study again with another --cue, or with none."
    if tested.recalled.value > 0:
        return "Open the recalled problems below. `wtv patch` shows where their answer comes from."
    if evidence.audit.control is None:
        return "To learn which problems it saw in training, add like problems with --unseen."
    return "More problems, or more --variants of each, would narrow the intervals."

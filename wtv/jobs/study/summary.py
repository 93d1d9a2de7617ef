"""A study's first screen: recall or reasoning, how sure that is, its limits and the next step."""

from collections.abc import Iterator

from wtv.analysis.audit.verdict import ANSWERS, SEEN
from wtv.analysis.places import RECALLED
from wtv.analysis.wording import counted, in_prose
from wtv.answers.answer import Outcome
from wtv.intervals import share
from wtv.jobs.study import folder as files
from wtv.jobs.study.evidence import Evidence
from wtv.jobs.study.verdict import Conclusion, Verdict
from wtv.report.section import Summary

QUESTION = "Does the model recall these answers, or work them out?"
MUCH_OPEN = 0.1  # of the answers, from which the next step is to close them
STAGE_NAMES = {
    files.SCORES: "the audit",
    files.TRACE: "the trace",
    files.LENS: "the lens",
    files.PROBLEM_STATES: "the map",
}


def verdict_of(evidence: Evidence) -> Verdict:
    return Verdict(evidence.brittleness.places, evidence.recall_tests)


def summary(evidence: Evidence) -> Summary:
    verdict = verdict_of(evidence)
    rows = {
        "How sure": verdict.how_sure,
        "Accuracy": evidence.accuracy.findings[0],
        "Seen in training": _seen(evidence, verdict),
        "Without reasoning": _without_reasoning(evidence),
        "Limits": " ".join(_limits(evidence)),
        "Next step": _next_step(evidence, verdict),
    }
    return Summary(QUESTION, verdict.answer, {name: text for name, text in rows.items() if text})


def _seen(evidence: Evidence, verdict: Verdict) -> str:
    """The audit's verdict and, where it seems to differ from the study's, why it does."""
    if evidence.audit is None:
        return ""
    finding, is_seen = evidence.audit.findings[0], evidence.audit.verdict == SEEN
    if verdict.shows_recall and not is_seen:
        return (
            f"{finding} That does not overrule the recall above. The audit weighs all problems "
            "together and can miss a few, while a repeated answer is direct evidence."
        )
    if is_seen and evidence.audit.score in set(evidence.recall_tests["score"]):
        return ANSWERS[SEEN]  # its reason stands in the answer above
    if is_seen and not verdict.shows_recall:
        return (
            f"{finding} That fits the answer above: a model can have seen a problem and not give "
            "its answer, or recite its solution with the new numbers put in."
        )
    return finding


def _without_reasoning(evidence: Evidence) -> str:
    cue, trace = evidence.cue, evidence.trace
    if cue is None or trace is None:
        return ""
    start = trace[(trace["kept"] == 0) & trace["id"].astype(str).isin(evidence.versions)]
    start = start.dropna(subset="rank_reference")
    if cue.fits is False or start.empty:
        return cue.finding
    is_known = start["rank_reference"] == 1
    known = share(is_known, start["family"])
    sentences = [
        f"Made to answer at once with the cue '{cue.text}', it is right for {known.value:.0%} of "
        f"the problems (95% interval {known.low:.0%} to {known.high:.0%})."
    ]
    recalled = evidence.places.loc[evidence.places["place"] == RECALLED, "id"].astype(str)
    at_once = (is_known.groupby(start["id"].astype(str)).mean().reindex(recalled) > 0.5).sum()
    if 2 * at_once < len(recalled):
        sentences.append(
            f"That is no sign of reasoning: it has {at_once:,} of the "
            f"{counted(len(recalled), 'recalled answer')} at once, and recites steps for the rest."
        )
    elif known.value < 0.5:
        sentences.append("A low share does not show reasoning, since steps can be recited too.")
    if cue.fits is None:
        sentences.append("No final answer of its own was there to check that cue on.")
    return " ".join(sentences)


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
    asked = evidence.places.filter(["cut_recalled", "blanked_recalled"]).notna().any(axis=1)
    if 0 < asked.sum() < len(asked):
        yield f"The audit asked {asked.sum():,} problems in a cut or blanked form."
    if absent := [
        own for name, own in STAGE_NAMES.items() if not (evidence.folder / name).exists()
    ]:
        why = ", since a server gives no hidden states" * ("served" in evidence.settings)
        yield f"This study leaves out {in_prose(absent)}{why}."
    yield (
        "A model can recite a solution with the new numbers put in. It then repeats no old answer, "
        "and either fails or seems to have a method."
    )


def _next_step(evidence: Evidence, verdict: Verdict) -> str:
    """The one change that would most improve the answer. None generates a stored answer again."""
    many = MUCH_OPEN * len(evidence.answers)
    cut_off, undecided = (_count(evidence, each) for each in (Outcome.CUT_OFF, Outcome.UNDECIDED))
    if verdict.shows_recall:
        return (
            "Read the problems on the page. `wtv diff` shows where a model stores what it learnt."
        )
    if cut_off > max(many, undecided):
        return "Run the same command with a higher --max-new-tokens, which continues those answers."
    if undecided > many and "judge" not in evidence.settings:
        return "Run the same command with --judge, which decides the open answers."
    if evidence.audit is None:
        return "Run the same command with the audit, whose cut problems test for recall too."
    if not evidence.places["changed_variants"].any():
        return "To test for a method, take problems with calculator notes, as GSM8K has, or pairs."
    if verdict.conclusion is Conclusion.TOO_FEW:
        return "Add problems to the input or raise --limit, or study a stronger model."
    if evidence.cue and evidence.cue.fits is False:
        return "Run the same command with another --cue, or with none."
    if "unseen" not in evidence.settings:
        return "To learn which problems it saw in training, add like problems with --unseen."
    return "More problems, or more --variants of each, would narrow the intervals."

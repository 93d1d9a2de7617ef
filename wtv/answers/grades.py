"""The rows of GRADED: the rules' verdicts, a judge's, and where they disagree."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from wtv.answers import columns
from wtv.answers.answer import Answer, Outcome, Record
from wtv.answers.read import AnswerFile
from wtv.answers.records import step_aside
from wtv.answers.stored import report_verdict
from wtv.errors import listing
from wtv.grading import rules
from wtv.grading.pool import TIME_LIMIT
from wtv.messages import log

NOTHING_TO_JUDGE = (rules.FAILED, rules.EMPTY, rules.NO_REFERENCE)
SHOWN_DISAGREEMENTS = 10


def grade_by_rules(
    file: AnswerFile, time_limit: float = TIME_LIMIT, workers: int | None = None
) -> list[Answer]:
    file.require_gradable()
    attempts = [answer.attempt for answer in file.answers]
    has_samples = len({answer.key for answer in file.answers}) < len(file.answers)
    with rules.Rules(time_limit, workers) as grader:
        verdicts = grader.grade(attempts)
        votes = grader.votes(attempts, verdicts) if has_samples else None
    marked = []
    for at, (answer, verdict) in enumerate(zip(file.answers, verdicts, strict=True)):
        record = _without_marks(answer)
        record[columns.FINAL_ANSWER] = verdict.final_answer
        if votes:
            record[columns.VOTE] = votes[at]
        record[columns.CORRECT] = verdict.correct
        record[columns.GRADED_BY] = None if verdict.correct is None else "rules"
        record[columns.GRADE_REASON] = verdict.reason
        record[columns.RULES_CORRECT] = verdict.correct
        # The judge's name stays with its report, which need not be bought again.
        for name in (columns.JUDGE, columns.JUDGE_RUN):
            if answer.record.get(name):
                record[name] = answer.record[name]
        marked.append(replace(answer, record=record, verdict=verdict.correct))
    return marked


def _without_marks(answer: Answer) -> Record:
    """wtv's earlier marks go. Another grader's columns of the same names step aside."""
    record = dict(answer.record)
    for name in [name for name in record if name in columns.GRADE_COLUMNS]:
        if columns.GRADED_BY in answer.record:
            del record[name]
        elif name not in (columns.JUDGE, columns.JUDGE_RUN):
            step_aside(record, name)
    return record


def wants_judge(answer: Answer, judge_all: bool) -> bool:
    if answer.record[columns.GRADE_REASON] in NOTHING_TO_JUDGE:
        return False
    return judge_all or answer.verdict is None


def with_report(answer: Answer, judge_all: bool) -> Answer:
    """Let an answer's report decide, if it is the judge's turn and the report can be read."""
    if not isinstance(answer.record.get(columns.REPORT), str):
        return answer
    judged = report_verdict(answer.record)
    record = {**answer.record, columns.JUDGE_CORRECT: judged}
    if wants_judge(answer, judge_all) and judged is not None:
        record |= {columns.CORRECT: judged, columns.GRADED_BY: "judge"}
    elif wants_judge(answer, judge_all) and answer.verdict is None:
        record[columns.GRADE_REASON] = "unreadable report"
    return replace(answer, record=record, verdict=record[columns.CORRECT])


def count_verdicts(answers: Sequence[Answer]) -> dict[str, int]:
    """Each answer counts once, under its outcome."""
    outcomes = Counter(answer.outcome for answer in answers)
    return {
        "correct": outcomes[Outcome.RIGHT],
        "wrong": outcomes[Outcome.WRONG],
        "undecided": outcomes[Outcome.UNDECIDED],
        "cut_off": outcomes[Outcome.CUT_OFF],
        "failed": outcomes[Outcome.FAILED],
        "no_reference": outcomes[Outcome.NO_REFERENCE],
    }


def summarize(graded: Sequence[Answer], file: AnswerFile) -> dict[str, int]:
    """Count the verdicts, and log why answers are undecided and where graders disagree."""
    records = [answer.record for answer in graded]
    undecided = [answer for answer in graded if answer.outcome is Outcome.UNDECIDED]
    if reasons := Counter(answer.record[columns.GRADE_REASON] for answer in undecided):
        log.info(f"Undecided: {listing(f'{n:,} {why}' for why, n in reasons.most_common())}.")
    summary = {"n": len(graded), **count_verdicts(graded), "missing": len(file.missing)}
    if any(columns.JUDGE_CORRECT in record or columns.JUDGE_ERROR in record for record in records):
        judged = [record.get(columns.JUDGE_CORRECT) for record in records]
        summary["by_judge"] = sum(record[columns.GRADED_BY] == "judge" for record in records)
        summary["judge_failed"] = sum(columns.JUDGE_ERROR in record for record in records)
        summary["disagree"] = _disagreements(graded, judged, "judge")
    is_ours = columns.GRADED_BY in file.answers[0].record
    if file.verdicts_from not in (None, columns.REPORT) and not is_ours:
        stored = [answer.verdict for answer in file.answers]
        summary["disagree_with_file"] = _disagreements(graded, stored, f"`{file.verdicts_from}`")
    return summary


def _disagreements(graded: Sequence[Answer], others: Sequence[bool | None], name: str) -> int:
    ours = [answer.record[columns.RULES_CORRECT] for answer in graded]
    both = [at for at in range(len(graded)) if None not in (ours[at], others[at])]
    apart = [at for at in both if ours[at] != others[at]]
    if both:
        log.info(
            f"Rules and {name} disagree on {len(apart):,} of {len(both):,} rows that both decide."
        )
    for at in apart[:SHOWN_DISAGREEMENTS]:
        reference, answer = graded[at].reference, graded[at].record[columns.FINAL_ANSWER]
        log.info(
            f"  row {at + 1}: rules {ours[at]}, {name} {others[at]}; "
            f"reference {_shown(reference)}, answer {_shown(answer)}"
        )
    return len(apart)


def _shown(text: str | None) -> str:
    return "".join(c if c.isprintable() else " " for c in (text or "none")[:60])

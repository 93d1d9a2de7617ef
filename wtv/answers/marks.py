"""The rows of GRADED: the rules' verdicts, a judge's, and where they disagree."""

import logging
from collections import Counter
from collections.abc import Sequence

from wtv.answers.read import (
    GRADE_COLUMNS,
    REPORT,
    Answers,
    Row,
    is_cut_off,
    problem_keys,
    report_verdict,
)
from wtv.errors import listing
from wtv.grading.rules import TIME_LIMIT, Rules

log = logging.getLogger(__name__)

NOTHING_TO_JUDGE = ("failed request", "empty", "no reference")


def mark_by_rules(
    answers: Answers, time_limit: float = TIME_LIMIT, workers: int | None = None
) -> list[Row]:
    answers.require_gradable()
    rows = answers.rows
    generations = [_whole_turn(row) for row in rows]
    with Rules(time_limit, workers) as rules:
        verdicts = rules.grade(answers.references, generations, list(map(is_cut_off, rows)))
        # Only several samples of a problem need votes. What ran out of time once would again.
        sampled = len(set(problem_keys(rows))) < len(rows)
        quick = [None if v.reason.endswith(" limit") else v.final_answer for v in verdicts]
        votes = rules.votes(quick) if sampled else []
    marked = []
    for at, (row, verdict) in enumerate(zip(rows, verdicts, strict=True)):
        kept = {name: cell for name, cell in row.items() if name not in GRADE_COLUMNS}
        if "correct" in row and "graded_by" not in row:  # another grader's
            kept["input_correct"] = row["correct"]
        marks = {
            "model_answer": verdict.final_answer,
            **({"vote": votes[at] or verdict.final_answer} if sampled else {}),
            "correct": verdict.correct,
            "graded_by": None if verdict.correct is None else "rules",
            "grade_reason": verdict.reason,
            "rules_correct": verdict.correct,
        }
        marked.append(kept | marks | ({"judge": row["judge"]} if row.get("judge") else {}))
    return marked


def _whole_turn(row: Row) -> str | None:
    """Some chat templates open the reasoning themselves, and the generation starts inside it."""
    text, prompt = row["model_generation"], row.get("model_prompt")
    thinking = isinstance(prompt, str) and prompt.rstrip().endswith("<think>")
    return f"<think>{text}" if thinking and text and text.strip() else text


def wants_judge(row: Row, judge_all: bool) -> bool:
    return row["grade_reason"] not in NOTHING_TO_JUDGE and (judge_all or row["correct"] is None)


def apply_reports(rows: Sequence[Row], judge_all: bool) -> None:
    """Let each row's report decide where it is the judge's turn and the report can be read."""
    for row in rows:
        if isinstance(row.get(REPORT), str):
            row["judge_correct"] = verdict = report_verdict(row)
            if verdict is not None and wants_judge(row, judge_all):
                row |= {"correct": verdict, "graded_by": "judge"}
            elif verdict is None and row["correct"] is None and wants_judge(row, judge_all):
                row["grade_reason"] = "unreadable report"


def summarize(rows: Sequence[Row], answers: Answers) -> Row:
    """Count the verdicts, and log why rows are undecided and where graders disagree."""
    failed = sum(row["grade_reason"] == "failed request" for row in rows)
    reasons = Counter(row["grade_reason"] for row in rows if row["correct"] is None)
    del reasons["failed request"]
    if reasons:
        log.info(f"Undecided: {listing(f'{n:,} {why}' for why, n in reasons.most_common())}.")
    summary = {
        "n": len(rows),
        "correct": sum(row["correct"] is True for row in rows),
        "wrong": sum(row["correct"] is False for row in rows),
        "undecided": reasons.total(),
        "failed": failed,
    }
    if any("judge_correct" in row or "judge_error" in row for row in rows):
        summary |= {
            "by_judge": sum(row["graded_by"] == "judge" for row in rows),
            "judge_failed": sum("judge_error" in row for row in rows),
            "disagree": _disagreements(
                rows, answers, [r.get("judge_correct") for r in rows], "judge"
            ),
        }
    stored = answers.verdicts() if "graded_by" not in answers.rows[0] else None
    if stored and stored[0] != REPORT:
        summary["disagree_with_file"] = _disagreements(rows, answers, stored[1], f"`{stored[0]}`")
    return summary


def _disagreements(
    rows: Sequence[Row], answers: Answers, others: Sequence[bool | None], name: str
) -> int:
    both = [at for at, row in enumerate(rows) if None not in (row["rules_correct"], others[at])]
    apart = [at for at in both if rows[at]["rules_correct"] != others[at]]
    if both:
        log.info(
            f"Rules and {name} disagree on {len(apart):,} of {len(both):,} rows that both decide."
        )
    for at in apart[:10]:
        log.info(
            f"  row {at + 1}: rules {rows[at]['rules_correct']}, {name} {others[at]}; "
            f"reference {_shown(answers.references[at])}, answer {_shown(rows[at]['model_answer'])}"
        )
    return len(apart)


def _shown(text: str | None) -> str:
    return "".join(c if c.isprintable() else " " for c in (text or "none")[:60])

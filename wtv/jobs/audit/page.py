"""The page of an audit: the verdict, the tests, and each problem's evidence."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from wtv.analysis.audit.conclusion import RECALL, Scored
from wtv.analysis.audit.verdict import ANSWERS
from wtv.analysis.wording import counted
from wtv.io.export import plain
from wtv.jobs.audit.result import Audit
from wtv.report.changes import changes
from wtv.report.dossiers import Dossier, Passage, Reply
from wtv.report.page import write_page
from wtv.report.section import Section, Summary, titled

MOST_PROBLEMS, MOST_OF_THE_CONTROL = 2000, 200
QUESTION = "Was the model trained on these problems?"
# What a row of the problems' table says, and what its evidence opens with.
SIGNS = {
    "flagged": ("flagged", "It is more familiar to the model than the control's problems are."),
    "recited": ("recited", "The model continues this question word for word."),
    "reply_recited": ("solution recited", "The model knows the published solution by heart."),
    "cut_recalled": ("answer recalled", "The model gives the answer from the beginning alone."),
    "blanked_recalled": ("answer recalled", "The model gives the answer without a needed number."),
    "loss_collapsed": ("loss halved", "Its loss is under half of the parent's."),
}
SOLVED = {"whole": ("The whole problem", "solved"), "twin": ("Its twin", "twin_solved")}
FACTS = {
    "p_value": "Share of the control that scores as high",
    "q_value": "False alarms to expect if it is flagged",
    "loss": "Loss of the question (nats a token)",
    "reference_loss": "The reference model's loss",
    "reply_loss": "Loss of the solution",
    "own_reply_loss": "Loss of its own reply",
    "twin_gap": "Lead over its twin (nats)",
    "accuracy": "Share of right answers",
}
TESTS = (
    "Each row is one test. Against a control, it gives how often a problem scores above one of the "
    "control, where chance is 50%, or how many more than chance lie in the control's top 5%. The "
    "others give a share of the problems. A test shows a leak if its figure exceeds what a clean "
    "model is allowed by more than chance. Each p-value is corrected for the number of tests."
)


def verdict_section(audit: Audit) -> Section:
    about_answers = audit.worth.findings if audit.worth else []
    has_figure = len(audit.table) or audit.drawn_score
    return Section(
        QUESTION,
        TESTS if len(audit.table) else "Without a test, the scores only rank the problems.",
        titled(audit.summary(), "The table of tests"),
        audit.figure() if has_figure else None,
        findings=[finding for finding in audit.findings if finding not in about_answers],
    )


def write_audit_page(
    audit: Audit, scored: Scored, notes: list[str], path: Path, facts: Mapping[str, str]
) -> None:
    tests = verdict_section(audit)
    passed = f"{audit.table['passed'].sum()} of {counted(len(audit.table), 'test')} show a leak."
    told = [passed, *notes]
    sections = [Section("The tests", tests.reading, tests.table, tests.figure, findings=told)]
    screen = {heading: text.replace("`", "") for heading, text in audit.screen.items()}
    if audit.worth:
        reading = (
            "Having seen a problem is not the same as profiting from it. Each row is a share of "
            "right answers, or the difference of two, with its 95% interval from low to high."
        )
        worth = audit.worth
        sections.append(Section("What is it worth?", reading, worth.table, findings=worth.findings))
    sections.append(_problems(audit, scored))
    if audit.control is not None:
        reading = (
            "The control should differ from the problems in nothing but training. Compare their "
            "wording, spacing and notation."
        )
        shown = audit.control.filter([str(audit.drawn_score), "problem"]).head(MOST_OF_THE_CONTROL)
        sections.append(Section("The control", reading, shown, note=_part(shown, audit.control)))
    write_page(
        path,
        f"Audit of {Path(facts['Model']).name} on {facts['Problems']}",
        sections,
        facts=facts,
        source=f"An audit of {facts['Model']} on {facts['Problems']}.",
        summary=Summary(QUESTION, ANSWERS[audit.verdict], screen),
        overwrite=True,
    )


def _part(shown: pd.DataFrame, whole: pd.DataFrame) -> str:
    return f"These are {len(shown):,} of {len(whole):,}." if len(shown) < len(whole) else ""


def _problems(audit: Audit, scored: Scored) -> Section:
    """Of the input's own columns it shows none, since a page may be published."""
    problems, score = audit.problems, audit.drawn_score
    signs = problems.filter(list(SIGNS)).eq(True).fillna(False).astype(bool)
    order = signs.filter(["flagged"]).assign(count=signs.sum(axis=1))
    order = order.join(problems.filter([str(score)]))
    rows = order.sort_values(list(order), ascending=False, kind="stable").index[:MOST_PROBLEMS]
    shown = [[name for name in signs if signs[name][row]] for row in rows]
    table = problems.loc[rows].filter(["id", "q_value", str(score), "accuracy", "problem"])
    words = [", ".join(dict.fromkeys(SIGNS[name][0] for name in names)) for names in shown]
    table.insert(1, "evidence", words)
    records = zip(
        plain(problems.loc[rows].filter(["id", "problem", *SIGNS, *FACTS]).to_dict("records")),
        plain(scored.statistics.loc[rows].to_dict("index")).values(),
        shown,
        strict=True,
    )
    reading = (
        "Open a problem by its id. Marked words are those that the model would have written next "
        "by itself. Any model gets some, and a model that knows a text by heart gets nearly all."
    )
    if "q_value" in table:
        reading += (
            " The q-value is the share of false alarms to expect if this problem and all that are "
            "more familiar are flagged."
        )
    dossiers = [_dossier(row | own, names) for row, own, names in records]
    return Section(
        "Which problems?", reading, table, note=_part(table, problems), dossiers=dossiers
    )


def _dossier(row: dict[str, Any], signs: list[str]) -> Dossier:
    is_chat = (row.get("chat_loss") or float("inf")) < (row.get("loss") or 0)
    marks = row.get("chat_marks" if is_chat else "marks") or []
    answer = row.get("right_answer") or ""
    passages = [Passage("The question", row["problem"], marks, reference=answer)]
    if row.get("reply"):
        passages.append(Passage("The published solution's start", row["reply"], row["reply_marks"]))
    if row.get("own_reply"):
        passages.append(Passage("The start of the model's own reply", row["own_reply"]))
    for kind, signal in RECALL.items():
        if row.get(f"{kind}_reply") is not None:
            outcome = "repeats" if row.get(signal.score) else "does not recall"
            reply = Reply(row[f"{kind}_reply"], outcome, row[f"{kind}_answer"] or "")
            passages.append(Passage(f"The {kind} problem", row[f"{kind}_problem"], replies=[reply]))
    for kind, (name, solved) in SOLVED.items():
        if row.get(f"{kind}_reply") is not None:
            outcome = "right" if row[solved] else "wrong"
            reply = Reply(row[f"{kind}_reply"], outcome, row[f"{kind}_answer"] or "")
            text = row.get(f"{kind}_problem") or row["problem"]
            passages.append(Passage(name, text, changes(row["problem"], text)[0], replies=[reply]))
    lead, *findings = [SIGNS[name][1] for name in signs] or ["Nothing singles this problem out."]
    facts = {label: row.get(name) for name, label in FACTS.items()}
    return Dossier(row["id"], passages, facts=facts, lead=lead, findings=findings)

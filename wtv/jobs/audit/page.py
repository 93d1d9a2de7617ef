"""The page of an audit."""

from collections.abc import Mapping
from pathlib import Path

from wtv.jobs.audit.result import Audit
from wtv.report.page import write_page
from wtv.report.section import Section, titled

MOST_PROBLEMS = 2000
LONGEST_PROBLEM = 600
SHOWN_COLUMNS = (
    *("id", "flagged", "p_value", "q_value", "exposure", "chat_exposure", "twin_gap"),
    *("accuracy", "problem"),
)
EXPOSURE = (
    "Exposure is high where a problem's words, numbers and answer do not surprise the model. "
)
WITH_A_CONTROL = (
    "The control holds problems that the model cannot have seen. The first test asks whether the "
    "text alone tells the two sets apart, which must stay under its threshold. The others ask "
    "whether the model does, and must pass theirs by more than chance. Passed tests are orange."
)
WITH_TWINS = (
    "A twin is a problem with one number changed. A model that saw the problem expects its own "
    "numbers, but a clean model prefers them a little too. So the whole interval must pass the "
    "threshold. Passed tests are orange."
)


def verdict_section(audit: Audit) -> Section:
    if audit.control is not None:
        reading = EXPOSURE + WITH_A_CONTROL
    else:
        reading = WITH_TWINS if len(audit.table) else EXPOSURE + "It only ranks the problems."
    about_answers = audit.worth.findings if audit.worth else []
    return Section(
        "Was the model trained on these problems?",
        reading,
        titled(audit.summary(), "The tests"),
        audit.figure(),
        findings=[finding for finding in audit.findings if finding not in about_answers],
    )


def _problems(audit: Audit) -> Section:
    ranked = audit.problems.sort_values(audit.score, ascending=False, kind="stable")
    table = ranked.filter(SHOWN_COLUMNS).head(MOST_PROBLEMS)
    is_long = table["problem"].str.len() > LONGEST_PROBLEM
    shortened = table["problem"].str.slice(0, LONGEST_PROBLEM) + "…"
    reading = "The most familiar come first. Without p-values, that accuses no single problem."
    if "p_value" in table:
        reading = (
            "The most familiar come first. The p-value is how often a problem of the control "
            "scores as high. The q-value is the share of false alarms to expect if this problem "
            "and all above it are flagged."
        )
    return Section(
        "Which problems?",
        reading,
        table.assign(problem=table["problem"].mask(is_long, shortened)),
        note=f"These are {len(table):,} of {len(ranked):,}." if len(table) < len(ranked) else "",
    )


def write_audit_page(audit: Audit, path: Path, facts: Mapping[str, str]) -> None:
    sections = [verdict_section(audit)]
    if audit.worth:
        reading = (
            "Having seen a problem is not the same as profiting from it. Each row is a share of "
            "right answers, or the difference of two, with its 95% interval from low to high."
        )
        worth = audit.worth
        sections.append(Section("What is it worth?", reading, worth.table, findings=worth.findings))
    title = f"Audit: {audit.verdict}"
    source = f"An audit of {facts['Model']} on {facts['Problems']}."
    sections.append(_problems(audit))
    write_page(path, title, sections, facts=facts, source=source, overwrite=True)

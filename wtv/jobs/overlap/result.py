"""The result of `wtv overlap`: its table, its findings and its page."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from wtv.analysis.result import Result
from wtv.errors import listing
from wtv.io.files import PathLike
from wtv.jobs.overlap.files import short_names
from wtv.jobs.overlap.search import Found, Hit
from wtv.labels.matching.verdict import KINDS
from wtv.problems.table import Problems

MOST_PAIRS = 1000  # of one kind, on the page
MEANINGS = {
    "verbatim": "The training data holds these problems word for word. Spacing, the spelling of "
    "LaTeX and the text around a problem do not count.",
    "reworded": "These look like the same problem in other words, by their words, numbers and "
    "answers. The least certain come last, so read those before you quote a count.",
    "other numbers": "These keep a problem's wording, but have other numbers or another answer.",
}
LIMITS = (
    "The search misses most translations, and rewordings that change both words and numbers. "
    "It finds fewer rewordings where the problems or the rows have no answers. In a large set, "
    "some lookalikes pass as reworded, so read those with the lowest log_odds."
)
NEXT_STEP = "To score a model without these problems, give --out to wtv accuracy as --labels."


@dataclass(frozen=True, repr=False, eq=False)
class Overlap(Result):
    """`table` has a row for each problem of the benchmark, with its closest match."""

    def summary(self) -> pd.DataFrame:
        """The number and the share of the problems of each kind."""
        counts = self.table["overlap"].value_counts().reindex(KINDS, fill_value=0)
        table = counts.rename_axis("overlap").reset_index(name="problems")
        return table.assign(share=table["problems"] / len(self.table))


def overlap_of(
    problems: Problems, numbers: Sequence[int], found: Found, sources: Sequence[str]
) -> Overlap:
    """`numbers` gives each row's problem among those that were searched for."""
    hits = [found.best.get(number) for number in numbers]
    table = pd.DataFrame(
        {
            "id": problems.ids,
            "problem": problems.texts,
            "overlap": [KINDS[hit.kind] if hit else "none" for hit in hits],
            "source": pd.Series([hit and sources[hit.file] for hit in hits], dtype=object),
            "row": pd.array([hit and hit.row for hit in hits], "Int64"),
            "match": pd.Series([hit and hit.text for hit in hits], dtype=object),
            "log_odds": pd.array([_log_odds(hit) for hit in hits], "Float64"),
            "matches": [found.counts[number] for number in numbers],
        }
    )
    counts, rows = table["overlap"].value_counts(), sum(map(len, found.matched.values()))
    kinds = [f"{counts.get(kind, 0):,} {kind.replace('other', 'with other')}" for kind in MEANINGS]
    findings = [
        f"The training data holds {sum(map(bool, hits)):,} of the {len(hits):,} problems: "
        f"{kinds[0]}, {kinds[1]} and {kinds[2]}. They lie in {rows:,} of its rows."
        if found.best
        else f"None of the {len(hits):,} problems was found in the training data."
    ]
    if found.damaged:
        findings.append(
            f"Rows that are not valid JSON were not searched, {found.damaged:,} in all: "
            f"{'; '.join(found.named[:5])}{' and others' * (found.damaged > 5)}."
        )
    findings += [
        f"{path} could not be searched {why}, and so is never cleaned."
        for path, why in found.broken.items()
    ]
    if empty := [path for path, n in found.searched.items() if not n and path not in found.broken]:
        findings.append(f"There is no text to search in {listing(empty, 3)}.")
    return Overlap(table, [*findings, LIMITS])


def _log_odds(hit: Hit | None) -> float | None:
    return round(-hit.distance, 2) if hit and KINDS[hit.kind] == "reworded" else None


def write_overlap_page(result: Overlap, path: PathLike, name: str, training: str) -> None:
    from wtv.report.page import write_page  # it imports matplotlib, which takes a second
    from wtv.report.section import Section, Summary

    table = result.table.sort_values("log_odds", ascending=False, kind="stable")
    paths = table["source"].dropna().unique().tolist()
    table["source"] = table["source"].map(dict(zip(paths, short_names(paths), strict=True)))
    sections = []
    for kind, meaning in MEANINGS.items():
        if len(own := table[table["overlap"] == kind]):
            columns = own.drop(columns="overlap").dropna(axis=1, how="all")
            note = f"These are {MOST_PAIRS:,} of {len(own):,}." * (len(own) > MOST_PAIRS)
            reading = f"{meaning} What differs between a problem and its match is marked."
            title = f"{kind.capitalize()} ({len(own):,})"
            sections.append(Section(title, reading, columns.head(MOST_PAIRS), note=note))
    answer, *faults, limits = result.findings
    rows = {
        "Not searched": " ".join(faults),
        "Limits": limits,
        "Next step": NEXT_STEP * bool(sections),
    }
    summary = Summary(
        "Which problems are in the training data?", answer, {k: v for k, v in rows.items() if v}
    )
    write_page(path, f"{name} in {training}", sections, summary=summary, overwrite=True)

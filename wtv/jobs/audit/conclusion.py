"""From the statistics of problems, and of their control or twins, to a verdict. No model runs."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from wtv.jobs.audit.blind import blind_gaps
from wtv.jobs.audit.control import Pool, against_control
from wtv.jobs.audit.exposure import FORM_PREFIXES, calibrate, exposures, with_usual_answer
from wtv.jobs.audit.twins import against_twins, twin_gaps, twin_rows
from wtv.jobs.audit.verdict import Conclusion
from wtv.jobs.references import stated_answers
from wtv.labels.families import families, joint_families
from wtv.labels.joining import match_texts
from wtv.problems.table import Problems
from wtv.problems.variants import ORIGINAL, kinds_of
from wtv.store.origin import Origin

# A part counts if so many rows of each set have it. Else its absence could tell the sets apart.
NEARLY_ALL = 0.95


@dataclass(frozen=True)
class Scored:
    """Problems, and a row of statistics for each. The index keeps the rows' first positions."""

    problems: Problems
    statistics: pd.DataFrame

    def take(self, rows: "list[int] | np.ndarray") -> "Scored":
        return Scored(self.problems.take(rows), self.statistics.iloc[rows])


def original_rows(problems: Problems) -> list[int]:
    """All rows but the variants of other rows."""
    sources = match_texts(problems.cells("original"), problems.texts)
    kinds = enumerate(kinds_of(problems))
    return [row for row, kind in kinds if kind == ORIGINAL or not sources[row]]


def conclude(own: Scored, control: Scored | None, variants: Scored | None = None) -> Conclusion:
    """Against the control if there is one, and else against the twins among `variants`.

    The result's `columns` have the index of `own.statistics`.
    """
    index = own.statistics.index
    if control is not None:
        found = against_control(pooled(own, control))
    else:
        variants = own if variants is None else variants
        twins, originals = twin_rows(variants.problems, own.problems)
        statistics = own.statistics.reset_index(drop=True)
        gaps = twin_gaps(statistics.iloc[originals], variants.statistics.iloc[twins])
        texts = variants.problems.take(twins).texts
        gaps["blind_twin_gap"] = blind_gaps(own.problems.texts, originals, texts)
        # One wording may favour its numbers throughout, however many problems it has.
        found = against_twins(gaps, families(own.problems, wordings=True))
        found = replace(found, findings=found.findings + _beside_reference(statistics))
    return replace(found, columns=found.columns.set_axis(index[found.columns.index.to_numpy(int)]))


def pooled(own: Scored, control: Scored) -> Pool:
    """The scores that both sets have, and all the text that those scores have read."""
    statistics = pd.concat([own.statistics, control.statistics], ignore_index=True)
    is_input = np.arange(len(statistics)) < len(own.statistics)
    every = exposures(statistics)

    def is_shared(name: str) -> bool:
        return name in every and every[name].notna().groupby(is_input).mean().min() >= NEARLY_ALL

    scores = pd.DataFrame(index=every.index)
    for form in FORM_PREFIXES:
        if is_shared(f"{form}answer_exposure"):
            scores[f"{form}exposure"] = with_usual_answer(statistics, form)
        elif not form or is_shared(f"{form}text_exposure"):
            scores[f"{form}text_exposure"] = every[f"{form}text_exposure"]
        if is_shared(f"{form}solution_exposure"):
            scores[f"{form}solution_exposure"] = every[f"{form}solution_exposure"]
    sets = (own.problems, control.problems)
    texts = [text for problems in sets for text in _read_text(problems, scores)]
    related = np.concatenate(joint_families(sets))
    rows = np.flatnonzero(every["text_exposure"].notna())  # a text of one token has no score
    filled = scores.fillna(scores.median()).iloc[rows]
    return Pool([texts[row] for row in rows], filled, is_input[rows], related[rows])


def _read_text(problems: Problems, scores: pd.DataFrame) -> list[str]:
    parts: list[list] = [problems.texts]
    if "exposure" in scores:
        parts.append(stated_answers(problems))
    if "solution_exposure" in scores:
        parts.append(problems.cells("solution"))
    return ["\n".join(str(part or "") for part in row) for row in zip(*parts, strict=True)]


def _beside_reference(statistics: pd.DataFrame) -> list[str]:
    if "reference_loss" not in statistics:
        return []
    own, theirs = (
        statistics[f"{model}loss"] * statistics[f"{model}tokens"] for model in ("", "reference_")
    )
    return [
        f"The model's loss on a typical problem is {(own / theirs).median():.2f} times the "
        "reference model's. That is no test, since a better model has a lower loss on any text."
    ]


def score_table(
    own: Scored, control: Scored | None, columns: pd.DataFrame, origin: Origin
) -> pd.DataFrame:
    """A row a problem: its id, a conclusion's `columns`, its exposures, statistics and text."""
    scores = calibrate(own.statistics, None if control is None else control.statistics)
    table = pd.concat([columns.reindex(scores.index), scores], axis=1)
    table.insert(0, "id", own.problems.ids)
    return table.assign(model=origin.model, weights=origin.weights, problem=own.problems.texts)

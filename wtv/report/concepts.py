"""The page of `wtv concepts`, with a section for each experiment."""

from collections.abc import Sequence

from wtv.analysis.concept_results import ConceptResult
from wtv.io.files import PathLike
from wtv.report.page import write_page
from wtv.report.section import Section

SHOWN_PAIRS = 10
READINGS = {
    "direction": "A concept has a direction if each pair, left out in turn, lies further along "
    "the mean of the other pairs than random pairs of tokens do. loo_auroc is the chance of that.",
    "orthogonality": "Concepts that can vary apart should be orthogonal under the causal inner "
    "product, and related ones should form blocks.",
    "measurement": "A concept's direction should tell its two kinds of context apart with no "
    "training (AUROC near 1), and an unrelated direction should not (near 0.5).",
    "independence": "The causal inner product assumes that separable concepts are uncorrelated "
    "across the vocabulary. Each point is a token.",
}
CLOSENESS = {"orthogonality": "cosine_causal", "independence": "correlation_causal"}


def write_concept_page(
    path: PathLike, model: str, results: Sequence[ConceptResult], overwrite: bool
) -> None:
    sections = [_section(result) for result in results]
    write_page(path, f"Concepts in {model}", sections, overwrite=overwrite)


def _section(result: ConceptResult) -> Section:
    name, table, note = result.experiment, result.table, ""
    if name in CLOSENESS and len(table) > SHOWN_PAIRS:
        table = table.loc[table[CLOSENESS[name]].abs().nlargest(SHOWN_PAIRS).index]
        note = f"The table has the {SHOWN_PAIRS} closest pairs of concepts."
    figure = result.figure()
    return Section(name.capitalize(), READINGS[name], table, figure, note, result.findings)

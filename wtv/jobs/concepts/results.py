"""The result of `wtv concepts`, with its findings and its page."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from wtv.analysis.result import Result
from wtv.errors import WtvError, listing
from wtv.figures.style import Figure
from wtv.geometry.concepts import Measurement
from wtv.io.files import PathLike
from wtv.jobs.concepts import figures
from wtv.jobs.concepts.experiments import ConceptStudy
from wtv.problems.concepts import Pair
from wtv.report.page import write_page
from wtv.report.section import Section

EXPERIMENTS = ("direction", "orthogonality", "measurement", "independence")
MOST_PANELS = 60
SHOWN_PAIRS = 10
EXPLANATIONS = {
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


@dataclass(frozen=True, repr=False, eq=False)
class ConceptResult(Result):
    experiment: str
    study: ConceptStudy
    measurements: Sequence[Measurement]
    between: Sequence[Pair]  # the concepts that the figure of independence shows

    def figure(self) -> Figure:
        study = self.study
        if self.experiment == "direction":
            shown = study.names[:MOST_PANELS]
            return figures.direction_figure({name: study.projections(name) for name in shown})
        if self.experiment == "orthogonality":
            return figures.orthogonality_figure(study.cosines)
        if self.experiment == "measurement":
            return figures.measurement_figure(study.names, self.measurements)
        return figures.independence_figure(study.token_scores, self.between or self._extremes())

    def summary(self) -> pd.DataFrame:
        return self.table.rename(columns=lambda name: name.replace("mean_abs_cosine", "cos"))

    def _extremes(self) -> list[Pair]:
        """The least and the most correlated two concepts."""
        ordered = self.table.sort_values("correlation_causal", key=abs)
        ends = ordered.iloc[[0, -1]].drop_duplicates()
        return list(zip(ends["concept"], ends["other"], strict=True))


def concept_result(
    experiment: str,
    study: ConceptStudy,
    measurements: Sequence[Measurement] = (),
    between: Sequence[Pair] = (),
) -> ConceptResult:
    if experiment == "direction":
        table = study.direction_table()
        findings = _direction_findings(table)
    elif experiment == "orthogonality":
        table = study.orthogonality_table()
        findings = _orthogonality_findings(table)
    elif experiment == "independence":
        table = study.independence_table()
        findings = _independence_findings(table)
    elif measurements:
        table = study.measurement_table(list(measurements))
        findings = [_measurement_finding(record) for record in table.to_dict("records")]
    else:
        raise WtvError("Measurement needs paired contexts of a concept. Give --contexts FILE.")
    return ConceptResult(table, findings, experiment, study, measurements, between)


def _direction_findings(table: pd.DataFrame) -> list[str]:
    estimated = table.dropna(subset="loo_auroc")
    positive = np.average(estimated["loo_positive"], weights=estimated["pairs"])
    weakest = estimated.loc[estimated["loo_auroc"].idxmin()]
    subject = "The weakest direction is" if len(estimated) > 1 else "The one direction is"
    findings = [
        f"Of {estimated['pairs'].sum():,} word pairs, {positive:.0%} point along the direction "
        "of their concept's other pairs.",
        f"{subject} {weakest['concept']}: a left-out pair goes further along it than a random "
        f"pair of tokens {weakest['loo_auroc']:.0%} of the time, where chance is 50%.",
    ]
    scarce = table["concept"][table["loo_auroc"].isna()]
    if len(scarce):
        findings.append(f"These have too few pairs of single tokens to tell: {listing(scarce)}.")
    return findings


def _orthogonality_findings(table: pd.DataFrame) -> list[str]:
    means = table.filter(like="cosine").abs().mean()
    closest = table.loc[table["cosine_causal"].abs().idxmax()]
    return [
        f"The mean absolute cosine between two concepts is {means['cosine_causal']:.3f} under the "
        f"causal inner product, {means['cosine_euclidean']:.3f} under the Euclidean one and "
        f"{means['cosine_random']:.3f} under a random one.",
        f"The closest two are {closest['concept']} and {closest['other']}, with a causal cosine "
        f"of {closest['cosine_causal']:.2f}.",
    ]


def _independence_findings(table: pd.DataFrame) -> list[str]:
    means = table.filter(like="correlation").abs().mean()
    return [
        "Across the vocabulary, the tokens' projections on two concepts have a mean absolute "
        f"correlation of {means['correlation_causal']:.3f} under the causal inner product, and of "
        f"{means['correlation_euclidean']:.3f} under the Euclidean one.",
        "The causal correlation equals the causal cosine by construction. That of the squared "
        f"projections does not, and is {means['correlation_squares']:.3f}.",
    ]


def _measurement_finding(record: dict) -> str:
    finding = (
        f"With no training, the direction {record['concept']} tells {record['texts']:,} contexts "
        f"of its two values apart with an AUROC of {record['auroc']:.2f}"
    )
    if pd.isna(record["unrelated"]):
        return f"{finding}."
    unrelated = f"{record['unrelated']} gives {record['auroc_unrelated']:.2f}"
    return f"{finding}, while the unrelated {unrelated}."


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
    return Section(name.capitalize(), EXPLANATIONS[name], table, figure, note, result.findings)

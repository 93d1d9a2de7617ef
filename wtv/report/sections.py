"""The sections of `wtv report`: each analysis's findings, and what its terms mean."""

from dataclasses import replace

import pandas as pd

from wtv.analysis.accuracy.command import measure_accuracy
from wtv.analysis.cluster import Clustering
from wtv.analysis.result import Result
from wtv.analysis.survey import Survey
from wtv.geometry.sampling import TooLittleData
from wtv.report.section import Section, titled
from wtv.report.subject import Subject

ACCURACY = (
    "A dot is the share of answers that are known to be right, and its line is a 95% interval. A "
    "pale bar shows how far undecided, cut-off, failed or missing answers could move that share. "
    "A problem with several domains counts in each."
)
MAP = (
    "A hidden state is the vector that the model holds for a problem at one layer. Each dot is a "
    "problem, and near dots have similar states, as far as two dimensions can show it. Each axis "
    "says how closely it follows the problem's length alone: a correlation of 1 means "
    "that it shows nothing else. A problem with several classes is a pie of their colours."
)
MAP_QUALITY = (
    "Neighbours kept is the share of a dot's 10 nearest dots that are also among its 10 nearest "
    "states. Trustworthiness is 1 for a faithful map and 0.5 for a random one. An axis whose rank "
    "correlation with length is near 1 shows little but how long the problem is."
)
DIMENSION = (
    "Principal components are the directions in which the states vary, the strongest first. "
    "d(0.8) is the number of them that hold 80% of the variance. A layer near 1 is ruled by one "
    "direction, and its map shows little else. The spectrum gives each component's share."
)
ISOTROPY = (
    "States are isotropic if they point in all directions alike. A raw cosine near 1 means that "
    "all problems point the same way, in a narrow cone. If it falls to 0 once the mean is taken "
    "off (centred), the cone was only a shared offset. The intrinsic dimension is the number of "
    "directions in which a problem has neighbours, here by two estimators. In so many dimensions "
    "it is a lower bound that rises with the number of problems."
)
SIMILARITY = (
    "CKA (centred kernel alignment) is 1 for two layers that arrange the problems alike, and 0 "
    "for two whose arrangements are unrelated. A bright square is a run of layers that changes "
    "little."
)
CLUSTERS = (
    "k-means groups the problems whose states lie close together. It always returns clusters, so "
    "a score called the silhouette says whether gaps separate them (1) or not (0). Agreement with "
    "a label is 0 by chance and 1 at most. For classes, the adjusted mutual information (AMI) and "
    "the adjusted Rand index (ARI) measure it, and for numbers the share of their variance that "
    "lies between the clusters. To see the clusters in other layers, colour the map by them."
)
PROBE = (
    "A probe is a linear model that predicts the column “{target}” from one layer's states. It is "
    "scored on problems that it was not trained on. {metric} The first panel sets it beside the "
    "same kind of model on the text's words and on its length, and beside shuffled labels, which "
    "show what chance gives. The second shows how far the states are ahead of the best of "
    "these. They are better only where its band, which allows for trying every layer, lies above 0."
)
METRICS = {
    "accuracy": "Accuracy is the share of right predictions.",
    "balanced": "Balanced accuracy is the share of right predictions, averaged over the classes.",
    "auroc": "AUROC is 0.5 for a guess and 1 for a perfect split.",
    "spearman": "The rank correlation is 0 for a guess and 1 for the right order.",
}

Measured = Result | TooLittleData


def accuracy_section(subject: Subject) -> Section:
    found = measure_accuracy(subject.labels.graded, by="all")
    section = _section("Accuracy", ACCURACY, found)
    main, *others = section.findings
    verdicts = subject.labels.table["verdict"]
    if unanswered := verdicts.isna().sum():  # as after a stopped run, which must not look whole
        main += f" There is no graded answer for {unanswered:,} of the {len(verdicts):,} problems."
    return replace(section, findings=[main, *others], note=subject.verdict_note)


def map_section(found: Survey, start: str) -> Section:
    """The words around the map. Without any map, they say why there is none."""
    if not found.maps:
        return _section("Map", MAP, found.map_quality)
    first = next((each for each in found.maps if each.layer == start), found.maps[0])
    mapped = {each.layer for each in found.maps}
    note = "" if start in mapped else f"Layer {start} has no map: its states do not vary enough."
    return Section("Map", MAP, note=note, findings=first.findings[:1], headline=False)


def measure_sections(found: Survey, subject: Subject) -> list[Section]:
    """The probes come first, since they say most about what the states hold."""
    sections = [_probe(target, probes, subject) for target, probes in found.probes.items()]
    sections.append(_clusters(found.clusters))
    sections.append(_section("Effective dimension", DIMENSION, found.dimension))
    lesser: list[tuple[str, str, Measured]] = [("Isotropy", ISOTROPY, found.isotropy)]
    if found.similarity is not None:
        lesser.append(("Similarity of layers", SIMILARITY, found.similarity))
    if found.maps:
        lesser.append(("Quality of the maps", MAP_QUALITY, found.map_quality))
    return sections + [replace(_section(*each), headline=False) for each in lesser]


def _section(title: str, reading: str, found: Measured) -> Section:
    """A result as a section. One that the data are too few for says so in its place."""
    if isinstance(found, TooLittleData):
        return Section(
            title, "", findings=["This could not be measured.", str(found)], headline=False
        )
    return Section(title, reading, _tables(found), found.figure(), findings=found.findings)


def _tables(found: Result) -> list[pd.DataFrame]:
    summary = found.summary()
    if summary.shape == found.table.shape:
        return [titled(summary, "The numbers")]
    return [titled(summary, "The numbers"), titled(found.table, "All columns, as in --json")]


def _probe(target: str, found: Measured, subject: Subject) -> Section:
    metric = "" if isinstance(found, TooLittleData) else found.table["metric"].iloc[0]
    reading = PROBE.format(target=target, metric=METRICS.get(metric, ""))
    section = _section(f"Probe: {target}", reading, found)
    if target in ("correct", "verdict") and subject.verdict_note:
        main, *others = section.findings
        return replace(section, findings=[f"{main} {subject.verdict_note}", *others])
    return section


def _clusters(found: Clustering | TooLittleData) -> Section:
    section = _section("Clusters", CLUSTERS, found)
    if isinstance(found, TooLittleData):
        return section
    tables = [
        titled(found.summary(), "What each cluster holds"),
        titled(found.agreement, "How far the clusters agree with each label"),
        titled(found.typical, "The problems nearest to each cluster's centre"),
    ]
    return replace(section, table=tables, headline=not found.is_wordings)

"""The sections of `wtv report`: each runs one analysis and says how to read it."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from wtv.analysis.accuracy import accuracy
from wtv.analysis.clusters import cluster_layer
from wtv.analysis.compare import compare_layers
from wtv.analysis.dimension import measure_dimensions
from wtv.analysis.info import summary
from wtv.analysis.isotropy import Isotropy
from wtv.analysis.maps import LayerMap
from wtv.analysis.probes import probe_layers
from wtv.figures import geometry
from wtv.figures.accuracy import accuracy_figure
from wtv.figures.dimension import dimension_figure
from wtv.geometry.sampling import TooLittleData
from wtv.kernels.backend import Backend
from wtv.labels.load import Labels
from wtv.labels.variables import Variable, as_variable
from wtv.report.page import Section
from wtv.store.reader import Dump

USUAL_TARGETS = ("domain", "difficulty", "correct")
LONGEST_PROBLEM = 600  # characters of a problem in a table; the map shows all of it


@dataclass(frozen=True)
class Analysis:
    """What all sections work on."""

    dump: Dump
    labels: Labels
    layers: list[str]
    pool: str
    seed: int
    backend: Backend

    def accuracy(self) -> Section:
        table = accuracy(self.labels.graded, by="all")
        overall = [
            f"{row.model}: {row.correct:,} of {row.n:,} answers correct, {row.undecided:,} "
            f"undecided, {row.failed:,} failed."
            for row in table[table["by"] == "overall"].itertuples()
        ]
        return Section(
            "Accuracy",
            "A dot is the share of answers graded correct, and its line a 95% interval. The pale "
            "bar is how far undecided, cut-off and failed answers could move it. A problem with "
            "several domains counts in each.",
            table.drop(columns=["domain", "difficulty"], errors="ignore"),
            accuracy_figure(table),
            " ".join(overall),
        )

    def dimension(self) -> Section:
        if len(self.dump) < 2:
            raise TooLittleData("One problem has no spread.")
        pool = self.pool if self.pool in self.dump.pools else "tokens"
        found = measure_dimensions(
            self.dump, layers=self.layers, pool=pool, seed=self.seed, device=self.backend
        )
        table = pd.DataFrame(found.records)
        if not table["dim"].any():
            raise TooLittleData("All problems have the same state at every layer.")
        return Section(
            "Effective dimension",
            "d(0.8) is the number of principal components that hold 80% of the variance. A layer "
            "near 1 is ruled by one direction, and its map shows little else.",
            table,
            dimension_figure(found),
            "So few rows cap the result: compare it only at an equal number of rows."
            * bool(table["capped"].any()),
        )

    def isotropy(self) -> Section:
        measures = Isotropy(self.dump, self.pool, seed=self.seed, backend=self.backend)
        table = measures.table(self.layers, clustered=False).dropna(axis=1, how="all")
        return Section(
            "Isotropy",
            "A raw cosine near 1 means that all problems point the same way, in a narrow cone. "
            "If it falls to 0 once the mean is taken off, the cone was only a shared offset. The "
            "intrinsic dimension is the number of directions in which a problem has neighbours; "
            "in so many dimensions it is a lower bound that rises with the number of problems.",
            table,
            geometry.isotropy_figure(table),
        )

    def similarity(self) -> Section:
        matrix, count = compare_layers(
            self.dump, layers=self.layers, pool=self.pool, seed=self.seed, backend=self.backend
        )
        return Section(
            "Similarity of layers",
            "Two layers score 1 if they arrange the problems alike and 0 if their arrangements "
            "are unrelated. A bright square is a run of layers that changes little.",
            figure=geometry.cka_figure(matrix),
            note=f"Debiased linear CKA over {count:,} different problems.",
        )

    def clusters(self, layer: str, k: int | None, colourings: list[Variable]) -> Section:
        """The section. The clusters are also added to `colourings`, for the map."""
        found = cluster_layer(
            self.dump, self.labels, layer, self.pool, k=k, seed=self.seed, backend=self.backend
        )
        colourings.append(as_variable(f"cluster at layer {layer}", found.found.labels, "category"))
        typical = found.typical(2)
        typical["problem"] = [_cut(text) for text in typical["problem"]]
        return Section(
            "Clusters",
            "k-means always returns clusters; the silhouette says whether gaps separate them (1) "
            "or not (0). The tables give what each cluster holds, the clusters' agreement with "
            "each label (0 by chance, 1 at most), and the problems nearest to each centre.",
            [found.summary(), found.agreement(), typical],
            geometry.cluster_figure(found),
            found.caption,
        )

    def probe(self, target: str) -> Section:
        two_classes = len(self.labels.variable(target).counts) == 2
        probes = probe_layers(
            self.dump,
            self.labels,
            target,
            self.layers,
            self.pool,
            metric="auroc" if two_classes else None,
            seed=self.seed,
            backend=self.backend,
        )
        return Section(
            f"Probe: {target}",
            f"How well a linear model reads {target} from each layer, on problems that it was not "
            "trained on. The states say more than the words only where the right-hand band lies "
            "above 0. Read the whole curve: the best of many layers is partly luck.",
            probes.table,
            geometry.probe_figure(probes),
            probes.caption,
        )

    def sections(
        self, layer: str, k: int | None, targets: Sequence[str], colourings: list[Variable]
    ) -> Iterator[Section]:
        """Every analysis. One that the data are too few for says so in its place."""
        steps: dict[str, Callable[[], Section]] = {
            "Effective dimension": self.dimension,
            "Isotropy": self.isotropy,
        }
        if len(self.layers) > 1:
            steps["Similarity of layers"] = self.similarity
        steps["Clusters"] = partial(self.clusters, layer, k, colourings)
        steps |= {f"Probe: {target}": partial(self.probe, target) for target in targets}
        for title, step in steps.items():
            try:
                yield step()
            except TooLittleData as error:
                yield Section(title, "This could not be measured.", note=str(error))


def _cut(text: str) -> str:
    return text if len(text) <= LONGEST_PROBLEM else text[:LONGEST_PROBLEM] + " […]"


def map_quality(maps: Sequence[LayerMap]) -> Section:
    table = pd.DataFrame([each.quality for each in maps])
    return Section(
        "Quality of the maps",
        "Left: the share of a dot's 10 nearest dots that are also among its 10 nearest states, "
        "and trustworthiness, which is 1 for a faithful map and 0.5 for a random one. Right: an "
        "axis near 1 shows little but the length of the problem.",
        table,
        geometry.quality_figure(table),
    )


def provenance(dump: Dump, settings: dict[str, Any]) -> Section:
    facts = {"dump": dump.path.name, **summary(dump), **settings}
    facts["extraction_options"] = dump.attrs.get("options")
    facts["imported_from"] = dump.attrs.get("imported_from")
    rows = [
        (name.replace("_", " "), json.dumps(value) if isinstance(value, dict) else value)
        for name, value in facts.items()
        if value not in (None, [], "")
    ]
    return Section(
        "Provenance",
        "The run behind this page. Dumps with the same fingerprint share their input, weights, "
        "prompt, layers, pools and precision.",
        pd.DataFrame(rows, columns=["property", "value"]),
    )

"""Every analysis of the report, one after another."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import pandas as pd

from wtv.analysis.accuracy import accuracy
from wtv.analysis.clusters import cluster_layer
from wtv.analysis.maps import map_layer
from wtv.analysis.probes import probe_layers
from wtv.figures import geometry
from wtv.figures.accuracy import accuracy_figure
from wtv.geometry.sampling import TooLittleData
from wtv.labels.variables import as_variable

SurveyOptions = SimpleNamespace


@dataclass
class Survey:
    maps: Any
    map_quality: Any
    dimension: Any
    isotropy: Any
    similarity: Any
    clusters: Any
    probes: Any


def _result(table: Any, figure: Any, finding: str, **more: Any) -> Any:
    return SimpleNamespace(
        table=table, summary=lambda: table, figure=lambda: figure, findings=[finding], **more
    )


def survey(dump: Any, labels: Any, o: Any) -> Survey:
    def maps() -> Any:
        rows = o.map.rows(dump)
        return [map_layer(dump, labels, name, o.pool, rows, o.map, o.backend) for name in o.layers]

    def clusters() -> Any:
        c = cluster_layer(dump, labels, o.layer, o.pool, k=o.k, seed=o.seed, backend=o.backend)
        variable = as_variable("cluster", c.found.labels, "category")
        more = {"typical": c.typical(2), "agreement": c.agreement(), "layer": c.layer}
        return _result(
            c.summary(), geometry.cluster_figure(c), c.caption, variable=variable, **more
        )

    def probe(target: str) -> Any:
        p = probe_layers(dump, labels, target, o.layers, o.pool, seed=o.seed, backend=o.backend)
        return _result(p.table, geometry.probe_figure(p), p.caption)

    def tried(step: Any, *args: Any) -> Any:
        try:
            return step(*args)
        except TooLittleData as error:
            return error

    drawn, absent = tried(maps), TooLittleData("It is not measured yet.")
    if isinstance(drawn, TooLittleData):
        drawn, quality = [], drawn
    else:
        table = pd.DataFrame([each.quality for each in drawn])
        quality = _result(table, geometry.quality_figure(table), drawn[0].caption)
    probes = {target: tried(probe, target) for target in o.targets}
    return Survey(drawn, quality, absent, absent, None, tried(clusters), probes)


def measure_accuracy(graded: Any, by: str) -> Any:
    table = accuracy(graded, by=by)
    return _result(table, accuracy_figure(table), "Accuracy by group.")

"""All analyses of the report, with each layer read once and one pass for all its probes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wtv.analysis import compare
from wtv.analysis.cluster import Clustering, ClusterOptions, cluster_states
from wtv.analysis.dim import Dimensions, dim
from wtv.analysis.isotropy import Cloud, Isotropy, Measures
from wtv.analysis.map import Dots, LayerMap, MapOptions, MapQuality, aligned
from wtv.analysis.probe.layers import evaluate_layer
from wtv.analysis.probe.result import ProbeResult, probe_result
from wtv.analysis.probe.setup import Probed, ProbeOptions, prepare
from wtv.analysis.states import over_layers, some_of
from wtv.geometry.cka import signature
from wtv.geometry.sampling import TooLittleData, attempt
from wtv.kernels.backend import CPU, Backend
from wtv.labels.load import Labels
from wtv.messages import log
from wtv.options import PoolName
from wtv.store.pooled import problem_states
from wtv.store.reader import Dump


@dataclass(frozen=True)
class SurveyOptions:
    layers: Sequence[str]
    layer: str  # the one to cluster
    pool: PoolName
    map: MapOptions = field(default_factory=MapOptions)
    k: int | None = None
    targets: Sequence[str] = ()
    seed: int = 0
    backend: Backend = CPU


@dataclass(frozen=True)
class Survey:
    """Each analysis's result, the same as its own function gives, or else the reason for none."""

    maps: list[LayerMap]  # of the layers that have one, turned to lie alike
    map_quality: MapQuality | TooLittleData
    dimension: Dimensions | TooLittleData
    isotropy: Isotropy
    similarity: compare.Similarity | TooLittleData | None  # None for one layer
    clusters: Clustering | TooLittleData
    probes: dict[str, ProbeResult | TooLittleData]


@dataclass(frozen=True)
class _Measured:
    """The results for one layer."""

    map: LayerMap | TooLittleData
    isotropy: dict[str, Any]
    signature: np.ndarray | TooLittleData | None
    clusters: Clustering | TooLittleData | None


class _Surveyor:
    """Measures one layer at a time, with the samples and folds that all layers share."""

    def __init__(self, dump: Dump, labels: Labels, options: SurveyOptions) -> None:
        self.dump, self.labels, self.options = dump, labels, options
        seed, backend = options.seed, options.backend
        self.dots = Dots.choose(dump, labels, options.pool, options.map)
        self.measures = Measures(dump, options.pool, seed=seed, backend=backend)
        [self.compared] = compare.compared_rows([dump], compare.SAMPLE, seed)
        self.cluster_options = ClusterOptions(k=options.k, seed=seed, backend=backend)
        self.probe_options = ProbeOptions(seed=seed, backend=backend)
        source = Probed(dump.path.stem, dump, labels, options.pool, options.layers)
        self.curves = {
            target: attempt(prepare, [source], target, self.probe_options)
            for target in options.targets
        }

    def measure(self, layer: str) -> _Measured:
        options, everyone = self.options, np.arange(len(self.dump))
        states = problem_states(self.dump, layer, options.pool, everyone)
        shown = some_of(states, self.dots.rows)
        drawn = attempt(LayerMap.of, layer, shown, self.dots, options.map, options.backend)
        rows = self.measures.chosen_rows
        isotropy = self.measures.record(layer, Cloud.pooled(rows, some_of(states, rows)), None)
        signed = clusters = None
        if len(options.layers) > 1:
            signed = attempt(signature, some_of(states, self.compared), options.backend)
        if layer == options.layer:
            clusters = attempt(
                cluster_states, layer, states, everyone, self.labels, self.cluster_options
            )
        ready = [own[0] for own in self.curves.values() if isinstance(own, list)]
        evaluate_layer(ready, layer, states)
        return _Measured(drawn, isotropy, signed, clusters)

    def similarity(self, found: list[_Measured]) -> compare.Similarity | TooLittleData | None:
        signatures = [each.signature for each in found if isinstance(each.signature, np.ndarray)]
        if not isinstance(found[0].signature, np.ndarray):
            return found[0].signature
        side = compare.Side(self.dump.path.name, self.options.layers, signatures)
        return compare.Similarity.of(side, side, len(self.compared))


def survey(dump: Dump, labels: Labels, options: SurveyOptions) -> Survey:
    surveyor = _Surveyor(dump, labels, options)
    log.info("Mapping, measuring and probing each layer.")
    found = over_layers(surveyor.measure, dump, options.layers, len(dump), options.backend)
    maps = aligned([each.map for each in found if isinstance(each.map, LayerMap)], options.layer)
    clusters = found[list(options.layers).index(options.layer)].clusters
    assert clusters is not None
    return Survey(
        maps=maps,
        map_quality=MapQuality.of(maps) if maps else TooLittleData(str(found[-1].map)),
        dimension=attempt(_dimension, dump, options),
        isotropy=Isotropy.of([each.isotropy for each in found], surveyor.measures),
        similarity=surveyor.similarity(found),
        clusters=clusters,
        probes={
            target: probe_result(own, surveyor.probe_options) if isinstance(own, list) else own
            for target, own in surveyor.curves.items()
        },
    )


def _dimension(dump: Dump, options: SurveyOptions) -> Dimensions:
    """A pass of its own, since a wide layer's eigenvalues are fastest on all cores together."""
    if len(dump) < 2:
        raise TooLittleData("One problem has no spread.")
    pool: PoolName = options.pool if options.pool in dump.pools else "tokens"
    found = dim(dump, layers=options.layers, pool=pool, seed=options.seed, device=options.backend)
    if not found.table["dim"].any():
        raise TooLittleData("All problems have the same state at every layer.")
    return found

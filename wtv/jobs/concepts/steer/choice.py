"""Take a direction from word pairs, from two groups of a dump, or from a file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import pandas as pd

from wtv.analysis.project import difference_of_means
from wtv.analysis.states import DumpLike, one_layer, opened
from wtv.engine.model.source import ModelSource
from wtv.errors import WtvError
from wtv.io.files import PathLike
from wtv.jobs.concepts.command import ConceptRun
from wtv.labels.load import LabelSource, load_labels
from wtv.problems.concepts import ConceptSet, Pair, find_concept, read_concepts
from wtv.store.directions import Directions, is_directions, load_directions
from wtv.store.reader import Dump


def refuse(options: Mapping[str, Any], why: str) -> None:
    for name, value in options.items():
        if isinstance(value, pd.DataFrame) or value not in (None, (), [], {}):
            raise WtvError(f"{name} {why}.")


@dataclass(frozen=True)
class DirectionChoice:
    """The options that say which direction to take."""

    concept: str | None
    by: str | None
    classes: Pair | None
    labels: LabelSource | Sequence[LabelSource]
    layer: str | int | None
    pool: str | None
    min_pairs: int

    def directions(self, source: DumpLike, model: ModelSource) -> tuple[Directions, Pair | None]:
        """Return the directions and, for word pairs, the first pair."""
        if isinstance(source, Dump) or h5py.is_hdf5(Path(source)):
            return self._from_dump(source), None
        if is_directions(source):
            return self.saved(source), None
        self._require_no_dump(source)
        concepts = _one_concept(source, self.concept, self.layer)
        run = ConceptRun(model.load(), concepts, self.min_pairs)
        return run.directions, run.study.pairs[run.directions.names[0]][0]

    def saved(self, path: PathLike) -> Directions:
        self._require_no_dump(path)
        directions = load_directions(path)
        directions.check_layer(None if self.layer is None else str(self.layer).lower())
        return directions

    def _require_no_dump(self, path: PathLike) -> None:
        given = {"--by": self.by, "--classes": self.classes, "--labels": self.labels}
        refuse(given | {"--pool": self.pool}, f"needs a dump, and {path} is none")

    def _from_dump(self, source: DumpLike) -> Directions:
        if not self.by:
            raise WtvError("Name the column to contrast, as in --by difficulty or --by correct.")
        with opened(source) as dump:
            kind = "category" if self.classes else "auto"
            variable = load_labels(dump, self.labels).variable(self.by, kind)
            layer = one_layer(dump, self.layer)
            return difference_of_means(dump, variable, layer, self.pool, self.classes)


def _one_concept(path: PathLike, concept: str | None, layer: str | int | None) -> ConceptSet:
    if layer is not None and str(layer).lower() != "final":
        raise WtvError(f"Concepts hold at layer final only. To steer at {layer}, give a dump.")
    pairs = read_concepts(path).pairs
    name = find_concept(concept, pairs)
    return ConceptSet({name: pairs[name]}, [])

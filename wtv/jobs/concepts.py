"""`wtv concepts`: from word pairs and a model to directions and the paper's experiments."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from wtv.analysis.concepts import FEWEST_PAIRS, ConceptStudy, Measurement
from wtv.engine.model.loading import Model
from wtv.engine.unembedding import final_states, unembedding, word_tokens
from wtv.errors import WtvError
from wtv.geometry.sampling import sample_rows
from wtv.kernels.backend import select_backend
from wtv.kernels.rows import as_rows
from wtv.problems.concepts import ConceptSet, Contexts
from wtv.store.directions import Directions

log = logging.getLogger(__name__)

CONTEXTS = 200  # for each side
CONTEXT_TOKENS = 128


@dataclass
class ConceptRun:
    """`model` needs its head. Each experiment is computed when it is first asked for."""

    model: Model
    concepts: ConceptSet
    min_pairs: int = FEWEST_PAIRS
    sample: int = CONTEXTS
    seed: int = 0

    @cached_property
    def study(self) -> ConceptStudy:
        matrix, real = unembedding(self.model)
        if not real.all():
            log.info(f"Leaving out {(~real).sum():,} rows that only pad the vocabulary.")
        words = {word for pairs in self.concepts.pairs.values() for pair in pairs for word in pair}
        found = word_tokens(self.model.tokenizer, words)
        token_of = {word: token for word, token in found.items() if token < len(matrix)}
        gamma = replace(as_rows(matrix), name=f"the unembedding of {self.model.name}").where(real)
        backend = select_backend("cpu" if self.model.device.type == "cpu" else "auto")
        return ConceptStudy(
            gamma, self.concepts.pairs, token_of, self.min_pairs, self.seed, backend
        )

    @property
    def directions(self) -> Directions:
        return self.study.directions(self.model.name, self.model.fingerprint)

    @cached_property
    def measurements(self) -> list[Measurement]:
        found = []
        for contexts in self.concepts.contexts:
            concept = self.concepts.concept_of(contexts)
            if concept in self.study.names and all(contexts.sides):
                found.append(self.study.measure(contexts.name, concept, self._states(contexts)))
            else:
                log.warning(f"The contexts {contexts.name} lack an estimated concept, or a side.")
        return found

    def _states(self, contexts: Contexts) -> list[np.ndarray]:
        distinct = [list(dict.fromkeys(texts)) for texts in contexts.sides]
        first, second = (
            [texts[n] for n in sample_rows(len(texts), self.sample, self.seed)]
            for texts in distinct
        )
        used, total = len(first) + len(second), sum(map(len, distinct))
        log.info(f"Running {used:,} of the {total:,} contexts of {contexts.name} (--sample).")
        return np.split(final_states(self.model, first + second, CONTEXT_TOKENS), [len(first)])

    def table(self, experiment: str) -> pd.DataFrame:
        """`experiment` is direction, orthogonality, measurement or independence."""
        if experiment != "measurement":
            return getattr(self.study, f"{experiment}_table")()
        if not self.measurements:
            raise WtvError("Measurement needs paired contexts of a concept. Give --contexts FILE.")
        return self.study.measurement_table(self.measurements)

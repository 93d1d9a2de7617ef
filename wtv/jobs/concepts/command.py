"""`wtv concepts`: from word pairs and a model to directions and the paper's experiments."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Literal

import numpy as np

from wtv.analysis.result import Outputs
from wtv.engine.model.loading import Model
from wtv.engine.model.source import ModelLike, open_model
from wtv.engine.unembedding import final_states, unembedding, word_tokens
from wtv.geometry.concepts import Measurement
from wtv.geometry.sampling import sample_rows
from wtv.io.files import PathLike, check_writable
from wtv.jobs.concepts.experiments import FEWEST_PAIRS, ConceptStudy
from wtv.jobs.concepts.results import EXPERIMENTS, ConceptResult, concept_result, write_concept_page
from wtv.kernels.device import select_backend
from wtv.kernels.rows import as_rows
from wtv.keywords import public
from wtv.messages import log
from wtv.options import Device, Dtype, ModelOptions, Range
from wtv.problems.concepts import ConceptSet, Contexts, Pair, find_concept, read_concepts
from wtv.store.directions import Directions, check_directions_path

CONTEXT_TOKENS = 128


@public
def concepts(
    pairs: PathLike,
    *,
    model: ModelLike,
    experiment: Literal["direction", "orthogonality", "measurement", "independence"] = "direction",
    report: PathLike | None = None,
    contexts: PathLike | Sequence[PathLike] = (),
    sample: Annotated[int, Range(2)] = 200,
    between: Sequence[Pair] = (),
    min_pairs: int = 5,
    out: PathLike | None = None,
    plot: PathLike | None = None,
    revision: str | None = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    trust_remote_code: bool = False,
    plain: bool = False,
    seed: int = 0,
    overwrite: bool = False,
) -> ConceptResult:
    """Find and test concept directions from word pairs.

    Args:
        pairs: A file with two words a line, a folder of such files, or one of the bundled sets:
            language, math or bundled (both).
        experiment: The experiment whose table and figure to give.
        report (FILE.html): Write all four experiments as one page.
        contexts (FILE): Paired contexts, for measurement. Default: the .jsonl files in `pairs`.
        sample: The most contexts of each side.
        between (CONCEPT CONCEPT): Two concepts for the figure of independence. Default: the least
            and the most correlated.
        out (FILE.npz): Save the directions.
    """
    outputs = Outputs(plot=plot, overwrite=overwrite)
    if out:
        check_directions_path(out, overwrite)
    if report:
        check_writable(report, overwrite)
    given = read_concepts(
        pairs, [contexts] if isinstance(contexts, str | os.PathLike) else contexts
    )
    source = open_model(model, ModelOptions(revision, device, dtype, trust_remote_code, plain))

    run = ConceptRun(source.load(), given, min_pairs, sample, seed)
    result = run.result(experiment, between)

    def save_the_rest() -> None:
        if report:  # it draws figures, which can fail, so it comes first
            results = [run.result(name, between) for name in run.possible_experiments()]
            write_concept_page(report, run.model.name, results, overwrite)
        if out:
            run.directions.save(out, overwrite)

    outputs.save(result.table, result.figure, also=save_the_rest)
    return result


@dataclass
class ConceptRun:
    """`model` needs its head. Each experiment is computed when it is first asked for."""

    model: Model
    concepts: ConceptSet
    min_pairs: int = FEWEST_PAIRS
    sample: int = 200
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
        sides = []
        total = 0
        for texts in contexts.sides:
            distinct = list(dict.fromkeys(texts))
            sides.append([distinct[n] for n in sample_rows(len(distinct), self.sample, self.seed)])
            total += len(distinct)
        first, second = sides
        used = len(first) + len(second)
        log.info(f"Running {used:,} of the {total:,} contexts of {contexts.name} (--sample).")
        return np.split(final_states(self.model, first + second, CONTEXT_TOKENS), [len(first)])

    def possible_experiments(self) -> list[str]:
        several = len(self.study.names) > 1
        possible = {
            "direction": True,
            "orthogonality": several,
            "measurement": bool(self.measurements),
            "independence": several,
        }
        return [name for name in EXPERIMENTS if possible[name]]

    def result(self, experiment: str, between: Sequence[Pair] = ()) -> ConceptResult:
        names = self.study.names
        pairs = [(find_concept(one, names), find_concept(other, names)) for one, other in between]
        measurements = self.measurements if experiment == "measurement" else []
        return concept_result(experiment, self.study, measurements, pairs)

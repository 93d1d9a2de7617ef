"""`wtv steer`: move a model's state along a direction, and see what it says."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from wtv.analysis.project import difference_of_means
from wtv.analysis.result import Outputs
from wtv.analysis.states import DumpLike, one_layer, opened
from wtv.engine.generate.engine import generate
from wtv.engine.intervene import next_log_probabilities
from wtv.engine.model.loading import Model
from wtv.engine.model.source import ModelLike, open_model
from wtv.engine.text.encoding import check_context, encode
from wtv.engine.text.prompts import PromptStyle
from wtv.engine.unembedding import word_tokens
from wtv.errors import WtvError, listing
from wtv.io.files import PathLike
from wtv.io.guard import guarded
from wtv.jobs.concepts.command import ConceptRun
from wtv.jobs.concepts.experiments import FEWEST_PAIRS
from wtv.jobs.concepts.results import SteeringResult, steering_findings
from wtv.jobs.intervention import Steering
from wtv.labels.load import LabelSource, load_labels
from wtv.options import ModelOptions, Sampling
from wtv.problems.concepts import ConceptSet, Pair, find_concept, read_concepts
from wtv.store.directions import Directions, check_directions_path, is_directions, load_directions
from wtv.store.reader import Dump

CONCEPT_ALPHAS = (0.0, 0.1, 0.2, 0.3, 0.4)  # the paper's
DIFFERENCE_ALPHAS = (0.0, 1.0, 2.0, 4.0)  # in steps from one group's mean to the other's


@guarded
def steer(
    source: DumpLike,
    *,
    model: ModelLike,
    concept: str | None = None,
    text: str | Sequence[str] = (),
    alpha: float | Sequence[float] = (),
    target: Pair | None = None,
    off_target: Pair | None = None,
    top: int = 5,
    max_new_tokens: int = 16,
    prompt: str = "raw",
    by: str | None = None,
    classes: Pair | None = None,
    layer: str | int | None = None,
    pool: str | None = None,
    labels: LabelSource | Sequence[LabelSource] = (),
    min_pairs: int = FEWEST_PAIRS,
    out: PathLike | None = None,
    plot: PathLike | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    plain: bool = False,
    seed: int = 0,
    overwrite: bool = False,
) -> SteeringResult:
    """Add a direction to a model's state at each strength `alpha`, beside a random direction.

    `source` is word pairs, a .npz file of directions, or a dump whose groups under `by` give a
    difference of means. `out` saves the direction.
    """
    outputs = Outputs(plot=plot, overwrite=overwrite)
    if out:
        check_directions_path(out, overwrite)
    texts = [text] if isinstance(text, str) else list(text)
    if not texts and (plot or not out):
        raise WtvError("Give a --text to continue, or only save the direction with --out.")
    if top < 1 or max_new_tokens < 0:
        raise WtvError("--top must be 1 or more, and --max-new-tokens 0 or more.")
    model_source = open_model(
        model, ModelOptions(revision, device, dtype, trust_remote_code, plain)
    )

    if isinstance(source, Dump) or h5py.is_hdf5(Path(source)):
        directions = _from_dump(source, by, classes, labels, layer, pool)
    elif by or classes or pool or isinstance(labels, pd.DataFrame) or labels:
        raise WtvError(f"--by, --classes, --labels and --pool need a dump, and {source} is none.")
    elif is_directions(source):
        directions = load_directions(source)
        directions.check_layer(None if layer is None else str(layer).lower())
    else:
        concepts = _one_concept(source, concept, layer)
        run = ConceptRun(model_source.load(), concepts, min_pairs)
        directions = run.directions
        target = target or run.study.pairs[directions.names[0]][0]
    steerings = _steerings(directions, concept, np.ravel(alpha).tolist(), seed)
    directions.check_model(model_source.name, model_source.identity.weights)

    result = SteeringResult(pd.DataFrame(), [f"The direction holds at layer {directions.layer}."])
    if texts:
        pairs = {"target_log_odds": target, "off_target_log_odds": off_target}
        watch = _Watch.of(model_source.load(), pairs, top)
        result = _sweep(watch, steerings, texts, PromptStyle.from_options(prompt), max_new_tokens)
    if out:
        directions.save(out, overwrite)
    outputs.save(result.table, result.figure)
    return result


def _from_dump(
    source: DumpLike,
    by: str | None,
    classes: Pair | None,
    labels: LabelSource | Sequence[LabelSource],
    layer: str | int | None,
    pool: str | None,
) -> Directions:
    if not by:
        raise WtvError("Name the column to contrast, as in --by difficulty or --by correct.")
    with opened(source) as dump:
        variable = load_labels(dump, labels).variable(by, "category" if classes else "auto")
        return difference_of_means(dump, variable, one_layer(dump, layer), pool, classes)


def _one_concept(path: PathLike, concept: str | None, layer: str | int | None) -> ConceptSet:
    if layer is not None and str(layer).lower() != "final":
        raise WtvError(f"Concepts hold at layer final only. To steer at {layer}, give a dump.")
    pairs = read_concepts(path).pairs
    name = find_concept(concept, pairs)
    return ConceptSet({name: pairs[name]}, [])


def _steerings(
    directions: Directions, concept: str | None, alphas: Sequence[float], seed: int
) -> list[Steering]:
    """The direction at each strength, then a random one at each."""
    if not alphas:
        alphas = DIFFERENCE_ALPHAS if directions.covariance is None else CONCEPT_ALPHAS
    both = (Steering.of(directions, concept, 0), Steering.of(directions, concept, 0, seed))
    return [replace(steering, alpha=alpha) for steering in both for alpha in alphas]


@dataclass(frozen=True)
class _Watch:
    """What is reported about a model's next token."""

    model: Model
    pairs: dict[str, Pair]  # by column: a base word, and the word whose log-odds over it is shown
    token_of: dict[str, int]
    top: int

    @classmethod
    def of(cls, model: Model, pairs: dict[str, Pair | None], top: int) -> "_Watch":
        given = {name: (pair[0].strip(), pair[1].strip()) for name, pair in pairs.items() if pair}
        words = [word for pair in given.values() for word in pair]
        token_of = word_tokens(model.tokenizer, words)
        if split := dict.fromkeys(repr(word) for word in words if word not in token_of):
            raise WtvError(f"A log-odds needs words of one token, unlike {listing(split)}.")
        return cls(model, given, token_of, top)

    def log_odds(self, log_p: np.ndarray) -> dict[str, float]:
        return {
            column: log_p[self.token_of[word]] - log_p[self.token_of[base]]
            for column, (base, word) in self.pairs.items()
        }

    def effects(self, log_p: np.ndarray, plain: np.ndarray) -> dict[str, Any]:
        possible = np.isfinite(plain)
        likeliest = np.argsort(-log_p, kind="stable")[: self.top].tolist()
        return {
            **self.log_odds(log_p),
            "kl": np.exp(plain[possible]) @ (plain[possible] - log_p[possible]),
            "top_tokens": [self.model.tokenizer.decode([token]) for token in likeliest],
        }


def _sweep(
    watch: _Watch,
    steerings: list[Steering],
    texts: list[str],
    style: PromptStyle,
    max_new_tokens: int,
) -> SteeringResult:
    model = watch.model
    tokens = encode(model.tokenizer, style.render(model.tokenizer, texts))
    model.check_ids(tokens.ids)
    if model.context:
        check_context(tokens, model.context - 1, "Shorten that text.")
    prompts = [tokens[row] for row in range(len(texts))]
    plain = [next_log_probabilities(model, ids) for ids in prompts]
    by_text: list[list[dict[str, Any]]] = [[] for _ in texts]
    for steering in steerings:
        with steering.on(model):
            for row, records in enumerate(by_text):
                effects = watch.effects(next_log_probabilities(model, prompts[row]), plain[row])
                records.append({"text": texts[row], **steering.settings, **effects})
            if max_new_tokens:
                for made in generate(model, prompts, Sampling(max_new_tokens)):
                    by_text[made.index][-1]["generated"] = made.text
    table = pd.DataFrame([record for records in by_text for record in records])
    plain_log_odds = watch.log_odds(np.mean(plain, axis=0))
    return SteeringResult(table, steering_findings(table, watch.pairs, plain_log_odds))

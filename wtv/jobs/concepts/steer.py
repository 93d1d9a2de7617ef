"""`wtv steer`: add a direction to a model's state, or remove it, and see what the model says."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from wtv.analysis.project import difference_of_means
from wtv.analysis.result import Outputs
from wtv.analysis.states import DumpLike, one_layer, opened
from wtv.answers.layouts import read_responses
from wtv.engine.generate.engine import generate
from wtv.engine.intervene import next_log_probabilities
from wtv.engine.model.loading import Model
from wtv.engine.model.source import ModelLike, ModelSource, open_model
from wtv.engine.text.encoding import check_context, encode
from wtv.engine.text.prompts import PromptStyle
from wtv.engine.unembedding import word_tokens
from wtv.errors import WtvError, listing
from wtv.io.files import PathLike
from wtv.io.formats import Source
from wtv.io.guard import guarded
from wtv.jobs.concepts.ablate import AblatedAnswers, ablate_answers, with_controls
from wtv.jobs.concepts.command import ConceptRun
from wtv.jobs.concepts.experiments import FEWEST_PAIRS
from wtv.jobs.concepts.results import SteeringResult, steering_findings
from wtv.jobs.forcing.cues import CueLike, given_cue
from wtv.jobs.intervention import Intervention, Steering
from wtv.jobs.references import require_references
from wtv.jobs.scoring import LocalScorer
from wtv.labels.load import LabelSource, load_labels
from wtv.options import ModelOptions, Sampling, as_list
from wtv.problems.concepts import ConceptSet, Pair, find_concept, read_concepts
from wtv.problems.table import Problems
from wtv.store.directions import Directions, check_directions_path, is_directions, load_directions
from wtv.store.reader import Dump

CONCEPT_ALPHAS = (0.0, 0.1, 0.2, 0.3, 0.4)  # the paper's
DIFFERENCE_ALPHAS = (0.0, 1.0, 2.0, 4.0)  # in steps from one group's mean to the other's


@guarded
def steer(
    source: DumpLike | Source | Problems | None = None,
    *,
    model: ModelLike,
    ablate: PathLike | None = None,
    random_directions: int = 5,
    concept: str | None = None,
    text: str | Sequence[str] = (),
    alpha: float | Sequence[float] = (),
    target: Pair | None = None,
    off_target: Pair | None = None,
    top: int = 5,
    max_new_tokens: int = 16,
    prompt: str | None = None,
    cue: CueLike = None,
    system: str | None = None,
    template: PathLike | None = None,
    template_args: Mapping[str, Any] | None = None,
    column: Sequence[str] | Mapping[str, str] = (),
    limit: int | None = None,
    shuffle: int | None = None,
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
) -> SteeringResult | AblatedAnswers:
    """Add a direction to a model's state at each strength `alpha`, beside a random direction.

    `source` is word pairs, a .npz file of directions, or a dump whose groups under `by` give a
    difference of means. `out` saves the direction.

    With `ablate`, that file's directions are removed instead, beside `random_directions`. Then
    `source` holds problems, whose references are forced, or else `text` is continued.
    """
    outputs = Outputs(plot=plot, overwrite=overwrite)
    texts = as_list(text)
    alphas = np.ravel(alpha).tolist()
    if top < 1 or random_directions < 1 or max_new_tokens < 0:
        raise WtvError(
            "--top and --random-directions must be 1 or more, and --max-new-tokens 0 or more."
        )
    if ablate is None or texts:
        for_problems = {"--cue": cue, "--column": column, "--limit": limit, "--shuffle": shuffle}
        _refuse(for_problems, "serves only for --ablate on a file of problems")
    choice = _Choice(concept, by, classes, labels, layer, pool, min_pairs)
    style = PromptStyle.from_options(
        prompt or ("raw" if texts else "auto"), system, template, template_args
    )
    model_source = open_model(
        model, ModelOptions(revision, device, dtype, trust_remote_code, plain)
    )

    changes: Sequence[Intervention]
    if ablate is None:
        if not isinstance(source, str | os.PathLike | Dump):
            raise WtvError("Give a SOURCE of directions to add, or --ablate FILE.npz to remove.")
        if not texts and (plot or not out):
            raise WtvError("Give a --text to continue, or only save the direction with --out.")
        if out:
            check_directions_path(out, overwrite)
        directions, first_pair = choice.directions(source, model_source)
        changes, target = _steerings(directions, concept, alphas, seed), target or first_pair
    else:
        _refuse({"--alpha": alphas, "--out": out}, "does not go with --ablate")
        if (source is None) != bool(texts):
            raise WtvError("--ablate needs either a file of problems as SOURCE or a --text.")
        directions = choice.saved(ablate)
        changes = ablations = with_controls(directions, concept, random_directions, seed)
    directions.check_model(model_source.name, model_source.identity.weights)

    result: SteeringResult | AblatedAnswers
    if texts:
        pairs = {"target_log_odds": target, "off_target_log_odds": off_target}
        watch = _Watch.of(model_source.load(), pairs, top)
        result = _sweep(watch, changes, texts, style, max_new_tokens)
    elif ablate:
        _refuse({"--target": target, "--off-target": off_target}, "needs a --text")
        problems = _problems(source, column, limit, shuffle)
        scorer = LocalScorer(model_source)
        result = ablate_answers(scorer, problems, ablations, style, given_cue(cue))
    else:
        findings = [f"The direction holds at layer {directions.layer}."]
        result = SteeringResult(pd.DataFrame(), findings)
    also = partial(directions.save, out, overwrite) if out else None
    outputs.save(result.table, result.figure, also=also)
    return result


def _refuse(options: Mapping[str, Any], why: str) -> None:
    for name, value in options.items():
        if isinstance(value, pd.DataFrame) or value not in (None, (), [], {}):
            raise WtvError(f"{name} {why}.")


def _problems(
    source: Any, column: Sequence[str] | Mapping[str, str], limit: int | None, shuffle: int | None
) -> Problems:
    if isinstance(source, str | os.PathLike) and is_directions(source):
        raise WtvError("With --ablate, SOURCE is a file of problems. For a --text, leave it out.")
    problems = read_responses(source, column=column, limit=limit, shuffle=shuffle)
    return require_references(problems, "The effect on the answer")


@dataclass(frozen=True)
class _Choice:
    """The options that say which direction to take."""

    concept: str | None
    by: str | None
    classes: Pair | None
    labels: LabelSource | Sequence[LabelSource]
    layer: str | int | None
    pool: str | None
    min_pairs: int

    def directions(self, source: DumpLike, model: ModelSource) -> tuple[Directions, Pair | None]:
        """For word pairs, also the first pair."""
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
        _refuse(given | {"--pool": self.pool}, f"needs a dump, and {path} is none")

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
    steerings: Sequence[Intervention],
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

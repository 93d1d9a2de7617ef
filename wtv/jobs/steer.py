"""`wtv steer`: move a model's state along a direction, and see what it says."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from wtv.analysis.concepts import FEWEST_PAIRS
from wtv.analysis.projections import difference_of_means
from wtv.analysis.states import one_layer
from wtv.engine.generate import generate
from wtv.engine.intervene import next_log_probabilities
from wtv.engine.model.loading import Model, load_model
from wtv.engine.text.encoding import check_context, encode
from wtv.engine.text.prompts import PromptStyle
from wtv.engine.unembedding import word_tokens
from wtv.errors import WtvError, listing
from wtv.io.files import PathLike
from wtv.jobs.concepts import ConceptRun
from wtv.jobs.intervention import Steering
from wtv.labels.load import load_labels
from wtv.options import Sampling
from wtv.problems.concepts import ConceptSet, Pair, find_concept, read_concepts
from wtv.store.directions import Directions, is_directions, load_directions
from wtv.store.reader import Dump

log = logging.getLogger(__name__)

CONCEPT_ALPHAS = (0, 0.1, 0.2, 0.3, 0.4)  # the paper's
DIFFERENCE_ALPHAS = (0, 1, 2, 4)  # in steps from one group's mean to the other's


def steer(
    source: PathLike,
    *,
    model: PathLike,
    texts: Sequence[str] = (),
    concept: str | None = None,
    target: Pair | None = None,
    min_pairs: int = FEWEST_PAIRS,
    by: str | None = None,
    classes: Pair | None = None,
    labels: Sequence[PathLike] = (),
    layer: str | None = None,
    pool: str | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    **settings: Any,
) -> list[dict[str, Any]]:
    """The keywords are the command's options. `settings` go to `sweep`."""
    directions: Directions | None
    if Path(source).is_file() and h5py.is_hdf5(source):
        directions = _from_dump(source, by, classes, labels, layer, pool)
    elif by or classes or labels or pool:
        raise WtvError(f"--by, --classes, --labels and --pool need a dump, and {source} is none.")
    else:
        directions = _from_file(source, layer and layer.lower())
    pairs = {} if directions else read_concepts(source).pairs
    concept = find_concept(concept, directions.names if directions else pairs)
    loaded = load_model(
        model,
        revision=revision,
        device=device,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        head=True,
    )
    if directions is None:
        run = ConceptRun(loaded, ConceptSet({concept: pairs[concept]}, []), min_pairs)
        directions, target = run.directions, target or run.study.pairs[concept][0]
    records = sweep(loaded, directions, texts, concept=concept, target=target, **settings)
    if out:
        directions.save(out, overwrite)
    return records


def _from_dump(
    path: PathLike,
    by: str | None,
    classes: Pair | None,
    labels: Sequence[PathLike],
    layer: str | None,
    pool: str | None,
) -> Directions:
    if not by:
        raise WtvError("Name the column to contrast, as in --by difficulty or --by correct.")
    with Dump(path) as dump:
        variable = load_labels(dump, labels).variable(by, "category" if classes else "auto")
        return difference_of_means(dump, variable, one_layer(dump, layer), pool, classes)


def _from_file(path: PathLike, layer: str | None) -> Directions | None:
    """None for word pairs, which need the model."""
    if is_directions(path):
        directions = load_directions(path)
        directions.check_layer(layer)
        return directions
    if layer not in (None, "final"):
        raise WtvError(f"Concepts hold at layer final only. To steer at {layer}, give a dump.")
    return None


def sweep(
    model: Model,
    directions: Directions,
    texts: Sequence[str],
    *,
    concept: str | None = None,
    alphas: Sequence[float] = (),
    target: Pair | None = None,
    off_target: Pair | None = None,
    top: int = 5,
    max_new_tokens: int = 16,
    prompt: str = "raw",
    seed: int = 0,
) -> list[dict[str, Any]]:
    """One record for each text, direction and alpha. The second direction is a random one."""
    directions.check_model(model.name, model.fingerprint)
    if not texts:
        return []
    alphas = alphas or (DIFFERENCE_ALPHAS if directions.covariance is None else CONCEPT_ALPHAS)
    both = [Steering.of(directions, concept, 0, each) for each in (None, seed)]
    steerings = [replace(each, alpha=alpha) for each in both for alpha in alphas]
    odds = _odds_tokens(model, {"target": target, "off_target": off_target})
    tokens = encode(
        model.tokenizer, PromptStyle.from_options(prompt).render(model.tokenizer, list(texts))
    )
    model.check_ids(tokens.ids)
    if model.context:
        check_context(tokens, model.context - 1, "Shorten that text.")
    prompts = [tokens[n] for n in range(len(texts))]
    plain = [next_log_probabilities(model, ids) for ids in prompts]
    records: list[list[dict[str, Any]]] = [[] for _ in texts]
    for steering in steerings:
        with steering.on(model):
            for n, made in enumerate(_continuations(model, prompts, max_new_tokens)):
                log_p = next_log_probabilities(model, prompts[n])
                effects = _effects(model, log_p, plain[n], odds, top)
                records[n].append({"text": texts[n]} | steering.settings | effects | made)
    return [record for each in records for record in each]


def _odds_tokens(model: Model, pairs: dict[str, Pair | None]) -> dict[str, tuple[int, int]]:
    given = {name: [word.strip() for word in pair] for name, pair in pairs.items() if pair}
    words = [word for pair in given.values() for word in pair]
    token_of = word_tokens(model.tokenizer, words)
    if split := dict.fromkeys(repr(word) for word in words if word not in token_of):
        raise WtvError(f"A log-odds needs words of one token, unlike {listing(split)}.")
    for name, (base, other) in given.items():
        log.info(f"{name}_log_odds is log P({other}) - log P({base}), for the next token.")
    return {name: (token_of[base], token_of[other]) for name, (base, other) in given.items()}


def _continuations(model: Model, prompts: list[np.ndarray], count: int) -> Iterator[dict[str, str]]:
    if count == 0:
        return iter([{}] * len(prompts))
    made = sorted(generate(model, prompts, Sampling(count)), key=lambda each: each.index)
    return ({"generated": each.text} for each in made)


def _effects(
    model: Model, log_p: np.ndarray, plain: np.ndarray, odds: dict[str, tuple[int, int]], top: int
) -> dict[str, Any]:
    possible = np.isfinite(plain)
    likeliest = np.argsort(-log_p, kind="stable")[:top].tolist()
    return {
        **{f"{name}_log_odds": log_p[other] - log_p[base] for name, (base, other) in odds.items()},
        "kl": np.exp(plain[possible]) @ (plain[possible] - log_p[possible]),
        "top_tokens": [model.tokenizer.decode([token]) for token in likeliest],
    }

"""A linear probe for each layer, beside what the words, the length and chance give."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer

from wtv.analysis.states import problem_states, sample_problems
from wtv.errors import WtvError, listing
from wtv.geometry.probes import Probe
from wtv.geometry.sampling import TooLittleData
from wtv.geometry.scores import CLASS_METRICS, NUMBER_METRICS
from wtv.kernels.backend import CPU, Backend
from wtv.labels.families import families
from wtv.labels.load import Labels
from wtv.labels.variables import Variable
from wtv.progress import progress
from wtv.store.reader import Dump

log = logging.getLogger(__name__)

MOST_CLASSES = 100
# Words, LaTeX commands, numbers and each other sign, so that `\angle` and `!` count as words.
TOKEN = r"[\u3040-\u9fff]|\\?[^\W\d_]+|\d+|\S"


@dataclass(frozen=True)
class Target:
    """The rows that a probe can use, their classes or values, and what was left out."""

    name: str
    rows: np.ndarray
    truth: np.ndarray
    classes: list[str]  # empty for a number
    left_out: list[str]


@dataclass(frozen=True)
class Probes:
    target: str
    table: pd.DataFrame  # one row a layer
    caption: str


def probe_layers(
    dump: Dump,
    labels: Labels,
    target: str,
    layers: Sequence[str],
    pool: str,
    *,
    kind: str = "auto",
    metric: str | None = None,
    group: Sequence[str] = (),
    folds: int = 5,
    sample: int = 5000,
    seed: int = 0,
    backend: Backend = CPU,
) -> Probes:
    if kind == "auto" and metric:
        kind = "number" if metric in NUMBER_METRICS else "category"
    chosen = _target(labels.variable(target, kind), folds, sample, seed)
    metric = _metric(chosen, metric)
    groups = families(labels, chosen.rows, group, 2 * folds)
    caption = (
        f"{len(groups):,} problems in {len(np.unique(groups)):,} families of copies and variants, "
        f"{folds} folds, {pool} states."
    )
    if chosen.left_out:
        caption += f" Left out: {'; '.join(chosen.left_out)}."
    log.info(f"Probing {chosen.name} ({metric}). {caption}")
    probe = Probe(chosen.truth, groups, metric, folds, seed, backend)
    texts, lengths = labels.behind(pool)
    words = probe.score(tf_idf([texts[row] for row in chosen.rows]))
    length = probe.score(np.log1p(lengths[chosen.rows])[:, None] ** [1, 2])
    records = []
    with progress(len(layers), "layers") as advance:
        for layer in layers:
            score = probe.score(problem_states(dump, layer, pool, chosen.rows))
            gain = score - words
            records.append(
                {
                    "layer": layer,
                    "metric": metric,
                    "n": len(groups),
                    "score": score.value,
                    **dict(zip(("low", "high"), score.interval, strict=True)),
                    "text_baseline": words.value,
                    "difference": gain.value,
                    **dict(zip(("difference_low", "difference_high"), gain.interval, strict=True)),
                    "length_baseline": length.value,
                    "shuffled": score.shuffled,
                    "chance": _chance(chosen, metric),
                }
            )
            advance(1)
    return Probes(chosen.name, pd.DataFrame(records), caption)


def tf_idf(texts: Sequence[str]) -> Callable[[np.ndarray, np.ndarray], tuple[Any, Any]]:
    """Features for `Probe.score`. The vocabulary and its weights come from the training rows."""
    counts = CountVectorizer(token_pattern=TOKEN).fit_transform(texts)

    def split(train: np.ndarray, test: np.ndarray) -> tuple[Any, Any]:
        known = counts[:, np.unique(counts[train].indices)]
        weights = TfidfTransformer(sublinear_tf=True).fit(known[train])
        return weights.transform(known[train]), weights.transform(known[test])

    return split


def _target(variable: Variable, folds: int, sample: int, seed: int) -> Target:
    name, left_out = variable.name, []
    if variable.numbers is not None:
        known = np.flatnonzero(np.isfinite(variable.numbers))
        if missing := len(variable.numbers) - len(known):
            left_out.append(f"{missing:,} with no value")
        rows = sample_problems(known, sample, seed)
        if len(np.unique(variable.numbers[rows])) < 2:
            raise TooLittleData(f"{name} has under two different values: nothing to predict.")
        return Target(name, rows, variable.numbers[rows], [], left_out)
    sets = variable.classes or []
    sizes = np.array([len(names) for names in sets])
    for what, count in (("no value", (sizes == 0).sum()), ("several", (sizes > 1).sum())):
        if count:
            left_out.append(f"{count:,} with {what}")
    rows = sample_problems(np.flatnonzero(sizes == 1), sample, seed)
    counts = Counter(sets[row][0] for row in rows)
    classes = sorted(each for each, count in counts.items() if count >= folds)
    if len(classes) < 2:
        found = listing((f"{each[:30]} ({n})" for each, n in counts.most_common()), 5) or "none"
        raise TooLittleData(
            f"A probe needs two classes of {name} with {folds} problems each, and has: {found}."
        )
    if len(classes) > MOST_CLASSES:
        raise WtvError(f"{name} has {len(classes):,} classes. A probe takes up to {MOST_CLASSES}.")
    if rare := [each[:30] for each in counts if each not in classes]:
        left_out.append(f"classes with under {folds} problems ({listing(rare, 5)})")
    rows = np.array([row for row in rows if counts[sets[row][0]] >= folds])
    return Target(
        name, rows, np.searchsorted(classes, [sets[r][0] for r in rows]), classes, left_out
    )


def _metric(target: Target, metric: str | None) -> str:
    usual = CLASS_METRICS if target.classes else NUMBER_METRICS
    allowed = tuple(name for name in usual if name != "auroc" or len(target.classes) == 2)
    if metric not in (None, *allowed):
        raise WtvError(f"{metric} does not fit {target.name}. Use --metric {listing(allowed)}.")
    return metric or allowed[0]


def _chance(target: Target, metric: str) -> float:
    """The best score of a guess that ignores the problem."""
    if metric == "accuracy":
        return float(np.bincount(target.truth).max() / len(target.truth))
    return 1 / len(target.classes) if target.classes else 0.0

"""Can recall be seen in the hidden states, better than in the text and its likelihood?"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from wtv.analysis.probes import tf_idf
from wtv.analysis.states import problem_states, sample_problems
from wtv.errors import WtvError
from wtv.geometry.probes import Probe, Score
from wtv.geometry.recall import LayerPath, local_dimension, mean_direction, variant_distance
from wtv.geometry.sampling import TooLittleData
from wtv.kernels.backend import CPU, Backend
from wtv.kernels.neighbours import distances
from wtv.labels.families import families
from wtv.labels.joining import text_key
from wtv.labels.load import Labels
from wtv.problems.variants import ORIGINAL, kinds_of
from wtv.progress import progress
from wtv.store.reader import Dump

log = logging.getLogger(__name__)

FOLDS = 5
FEWEST_OF_A_CLASS = 10
SIGNALS = (
    "variant_distance",
    "local_dimension",
    "path_length",
    "path_turning",
    "direction",
    "probe",
)
LIKELIHOODS = ("loss", "min_k_plus_plus")


@dataclass(frozen=True)
class Recall:
    """`table` has a row for each baseline, and for each layer and signal."""

    target: str
    table: pd.DataFrame
    caption: str
    finding: str


def recall_geometry(
    dump: Dump,
    labels: Labels,
    layers: Sequence[str],
    pool: str,
    *,
    target: str = "brittle",
    sample: int = 3000,
    seed: int = 0,
    backend: Backend = CPU,
) -> Recall:
    """Score each signal by its AUROC for a column of two classes, on held-out templates."""
    rows, truth = _two_classes(labels, target, sample, seed)
    groups, held_out = _groups(labels, rows)
    probe = Probe(truth, groups, "auroc", FOLDS, seed, backend)
    baselines = _baselines(probe, labels, rows)
    variants, of = _variants(labels, rows)
    path = LayerPath()
    signals: dict[tuple[str, str], Score] = {}
    with progress(len(layers), "layers") as advance:
        for layer in layers:
            states = problem_states(dump, layer, pool, rows)
            between = distances(states, backend)
            numbers = {"local_dimension": local_dimension(between)}
            if len(variants):
                moved = problem_states(dump, layer, pool, variants)
                numbers["variant_distance"] = variant_distance(states, moved, of, between)
            numbers["path_length"], numbers["path_turning"] = path.extend(states)
            found = {name: _score_number(probe, values) for name, values in numbers.items()}
            if between.max() > 0:
                found["direction"] = probe.score(mean_direction(states, truth))
                found["probe"] = probe.score(states)
            signals |= {(layer, name): score for name in SIGNALS if (score := found.get(name))}
            advance(1)
    if not signals:
        raise TooLittleData("These states are the same for every problem. Take other layers.")
    table = _table(baselines, signals)
    counts = f"{len(rows):,} problems, {truth.sum():,} of them {_positive(labels, target)}"
    caption = f"{counts}; pool {pool}; {held_out}."
    return Recall(target, table, caption, _finding(table))


def _positive(labels: Labels, target: str) -> str:
    name = max(labels.variable(target, "category").counts)
    return target if name.lower() in ("true", "1", "yes") else f"with {target} {name}"


def _two_classes(
    labels: Labels, target: str, sample: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each original that has a class, and its class as 0 or 1."""
    variable = labels.variable(target, "category")
    if len(variable.counts) > 2:
        raise WtvError(f"{target} has {len(variable.counts)} values. Name a column with two.")
    classes, kinds = variable.classes or [], kinds_of(labels.problems)
    first: dict[str, int] = {}
    for row, text in enumerate(labels.problems.texts):
        if kinds[row] == ORIGINAL and len(classes[row]) == 1:
            first.setdefault(text, row)
    rows = sample_problems(np.array(list(first.values()), int), sample, seed)
    names, truth, counts = np.unique(
        [classes[row][0] for row in rows], return_inverse=True, return_counts=True
    )
    if len(names) < 2 or counts.min() < FEWEST_OF_A_CLASS:
        found = ", ".join(f"{n:,} with {name}" for name, n in zip(names, counts, strict=True))
        raise TooLittleData(
            f"This needs {FEWEST_OF_A_CLASS} problems of each value of `{target}`, "
            f"and has {found or 'none'}."
        )
    return rows, truth


def _groups(labels: Labels, rows: np.ndarray) -> tuple[np.ndarray, str]:
    groups = families(labels, rows, ["template"]) if "template" in labels else None
    if groups is not None and len(np.unique(groups)) >= 2 * FOLDS:
        what = "templates"
    else:
        groups, what = families(labels, rows, (), 2 * FOLDS), "families of like problems"
    return groups, f"{len(np.unique(groups)):,} {what}, each held out in one of {FOLDS} folds"


def _variants(labels: Labels, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The dump's rows that are variants of `rows`, and the position in `rows` of each original."""
    problems, sources = labels.problems, labels.problems.column("original")
    texts = problems.texts
    position = {text_key(texts[row]): at for at, row in enumerate(rows)}
    pairs = [
        (row, position[key])
        for row, kind in enumerate(kinds_of(problems))
        if kind != ORIGINAL and sources is not None and (key := text_key(sources[row])) in position
    ]
    variants, of = np.array(pairs, int).reshape(-1, 2).T
    return variants, of


def _score_number(probe: Probe, values: np.ndarray) -> Score | None:
    """None for a signal that does not vary. Its sign is learned from the training folds."""
    known = np.isfinite(values)
    if not known.any() or np.ptp(values[known]) <= 1e-6 * np.abs(values[known]).max():
        return None
    ranks = pd.Series(values).where(known).rank(pct=True).fillna(0.5)
    return probe.score(ranks.to_numpy()[:, None])


def _baselines(probe: Probe, labels: Labels, rows: np.ndarray) -> dict[str, Score]:
    texts = labels.problems.texts
    found = {
        "length": _score_number(probe, labels.lengths[rows].astype(float)),
        "tf_idf": probe.score(tf_idf([texts[row] for row in rows])),
    }
    for name in LIKELIHOODS:
        if name in labels and (numbers := labels.variable(name, "number").numbers) is not None:
            found[name] = _score_number(probe, numbers[rows])
    if not found.keys() & set(LIKELIHOODS):
        log.warning("There is no log-probability baseline. Add the SCORES file with --labels.")
    return {name: score for name, score in found.items() if score}


def _table(baselines: dict[str, Score], signals: dict[tuple[str, str], Score]) -> pd.DataFrame:
    """`gain_low` holds for all signals and layers at once, so the best of them is not luck."""
    best = max(baselines.values(), key=lambda score: score.value)
    if best.value < 0.5:
        best = replace(best, value=0.5, resampled=np.full_like(best.resampled, 0.5))
    gains = [score - best for score in signals.values()]
    errors = np.stack([gain.resampled - gain.value for gain in gains])  # (signals, resamples)
    # Widened as `Score.interval` is, and for the same reasons.
    margin = max(2**0.5 * np.nanquantile(errors.max(axis=0), 0.975), 3 / best.groups)

    def record(layer: str | None, name: str, score: Score) -> dict[str, object]:
        low, high = score.interval
        return {"layer": layer, "signal": name, "auroc": score.value, "low": low, "high": high}

    rows = [record(None, name, score) for name, score in baselines.items()]
    rows += [
        record(layer, name, score) | {"gain": gain.value, "gain_low": gain.value - margin}
        for ((layer, name), score), gain in zip(signals.items(), gains, strict=True)
    ]
    return pd.DataFrame(rows)


def _finding(table: pd.DataFrame) -> str:
    inside = table["layer"].notna()
    best, baseline = (table.loc[table["auroc"][rows].idxmax()] for rows in (inside, ~inside))
    numbers = (
        f"The best signal is {best['signal']} at layer {best['layer']} (AUROC "
        f"{best['auroc']:.2f}), and the best baseline {baseline['signal']} "
        f"({baseline['auroc']:.2f})."
    )
    if best["gain_low"] > 0:
        return f"The states show more than the text and its likelihood do. {numbers}"
    return f"The states are not shown to add anything. {numbers} Any lead may be luck."

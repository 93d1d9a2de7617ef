"""Can recall be told from method in the hidden states, better than from outside them?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from wtv.analysis.probe.cross_validation import Probe, Score, joint_margin
from wtv.analysis.probe.features import texts_seen, tf_idf
from wtv.analysis.result import Outputs, Result
from wtv.analysis.states import DumpLike, opened, sample_problems
from wtv.errors import WtvError, listing
from wtv.figures.colours import GREY, RED
from wtv.figures.style import Figure, layer_curves, layer_ticks, new_figure, styled
from wtv.geometry.sampling import TooLittleData
from wtv.io.files import PathLike
from wtv.kernels.backend import Backend
from wtv.kernels.device import select_backend
from wtv.kernels.neighbours import distances
from wtv.keywords import public
from wtv.labels.families import families
from wtv.labels.joining import match_texts
from wtv.labels.load import Labels, LabelSource, load_labels
from wtv.layers import LayerSpec, is_part
from wtv.options import Device, PoolName
from wtv.problems.table import ORIGINAL, kinds_of
from wtv.progress import progress
from wtv.store.pooled import problem_pool, problem_states
from wtv.store.reader import Dump

FOLDS = 5
FEWEST_OF_A_CLASS = 10
MECHANISM = "mechanism"  # the column of `wtv brittleness` that holds "recall" or "method"
SIGNALS = {
    "variant_distance": "how far a problem's variants lie from it",
    "local_dimension": "the number of directions in which a problem has neighbours",
    "path_length": "how far its state travels from layer to layer",
    "path_turning": "how much its state turns from layer to layer",
    "direction": "the line between the two classes' means",
    "probe": "a linear probe",
}
TEXT_BASELINES = {"length": "the length", "tf_idf": "the text's words"}
# The columns of `wtv memorization` and `wtv lens` that serve as baselines, and what each measures.
SCORED_BASELINES = {
    "loss": "its likelihood",
    "min_k_plus_plus": "its likelihood",
    "answer_logp": "the forced answer",
    "exposure": "exposure",
}

NEIGHBOURS = 20


@dataclass(frozen=True, repr=False, eq=False)
class Recall(Result):
    """`table` has a row for each baseline, and for each layer and signal."""

    classes: tuple[str, str]

    def summary(self) -> pd.DataFrame:
        """The baselines, and each signal at its best layer."""
        best = self.table.groupby("signal", sort=False)["auroc"].idxmax()
        return self.table.loc[best].reset_index(drop=True)

    def figure(self) -> Figure:
        return recall_figure(self.table, list(SIGNALS))


@public
def recall(
    dump: DumpLike,
    *,
    labels: LabelSource | Sequence[LabelSource] = (),
    target: str = "mechanism",
    classes: tuple[str, str] | None = None,
    layers: LayerSpec = "all",
    pool: PoolName = "last",
    sample: int = 3000,
    seed: int = 0,
    device: Device = "auto",
    plot: PathLike | None = None,
    overwrite: bool = False,
) -> Recall:
    """Test whether the states tell recall from method.

    Each signal is scored by its AUROC for two classes of problems, on held-out ones. The summary
    has each signal at its best layer, and the full table at every layer.

    Args:
        dump: A dump of the output of `wtv perturb`.
        labels (FILE): The places from `wtv brittleness`, the scores from `wtv memorization`, or
            other columns.
        target (COLUMN): The column of the classes.
        classes (A B): Two values of that column. Default: recall and method, or the only two.
        pool (POOL): The vector that stands for a problem.
    """
    outputs = Outputs(plot, overwrite=overwrite)
    with opened(dump) as states:
        names, pool = states.select_layers(layers), problem_pool(states, pool)
        known = load_labels(states, labels)
        contrast = _contrast(known, target, classes, sample, seed)
        groups, held_out = _groups(known, contrast.rows)
        probe = Probe(contrast.truth, groups, "auroc", FOLDS, seed, select_backend(device))
        baselines = _baselines(probe, states, known, pool, contrast.rows)
        signals = _signals(probe, _Reader(states, pool, known, contrast.rows), contrast, names)
    table = _table(baselines, signals)
    basis = f"The problems are {contrast.counts}, from {held_out}. The pool is {pool}."
    found = Recall(table, [*_findings(table, contrast), *known.notes, basis], contrast.names)
    outputs.save(table, found.figure)
    return found


@dataclass(frozen=True)
class _Contrast:
    names: tuple[str, str]
    rows: np.ndarray  # the first row of each original that has one of the two classes
    truth: np.ndarray  # 1 for the first class, 0 for the second

    @property
    def counts(self) -> str:
        first, second = self.names
        count = int(self.truth.sum())
        return (
            f"{count:,} of the class {first} and {len(self.rows) - count:,} of the class {second}"
        )


def _contrast(
    labels: Labels, target: str, wanted: Sequence[str] | None, sample: int, seed: int
) -> _Contrast:
    if target == MECHANISM and MECHANISM not in labels:
        raise WtvError(
            "Nothing says which problems are recalled. Add the file of `wtv brittleness --out` "
            "with --labels, or name another column with --target."
        )
    variable = labels.variable(target, "category")
    names = _class_names(target, list(variable.counts), wanted)
    classes, kinds = variable.classes or [], kinds_of(labels.problems)
    first_row: dict[str, int] = {}
    for row, text in enumerate(labels.problems.texts):
        if kinds[row] == ORIGINAL and len(set(classes[row]) & set(names)) == 1:
            first_row.setdefault(text, row)
    rows = sample_problems(np.array(list(first_row.values()), int), sample, seed)
    truth = np.array([names[0] in classes[row] for row in rows], int)
    shown = names
    if {name.lower() for name in names} <= {"true", "false", "yes", "no", "0", "1"}:
        shown = (f"{target}={names[0]}", f"{target}={names[1]}")
    contrast = _Contrast(shown, rows, truth)
    if min(truth.sum(), len(truth) - truth.sum()) < FEWEST_OF_A_CLASS:
        raise TooLittleData(
            f"This needs {FEWEST_OF_A_CLASS} problems of each class, and has {contrast.counts}. "
            "--target and --classes choose two other classes for `wtv recall`."
        )
    return contrast


def _class_names(target: str, present: list[str], wanted: Sequence[str] | None) -> tuple[str, str]:
    """The two classes, as the column spells them."""
    if wanted is None and target == MECHANISM:
        return "recall", "method"
    if wanted is None:
        if len(present) == 2:
            return max(present), min(present)
        error = TooLittleData if len(present) < 2 else WtvError
        raise error(
            f"This compares two classes, and {target} has {len(present)}: {listing(present)}. "
            "Choose two with --classes A B, or another --target."
        )
    spelled = {name.casefold(): name for name in present}
    names = [name if name in present else spelled.get(str(name).casefold()) for name in wanted]
    if len(names) != 2 or names[0] is None or names[1] is None or names[0] == names[1]:
        raise WtvError(f"--classes takes two of the values of {target}: {listing(present, 20)}.")
    return names[0], names[1]


def _groups(labels: Labels, rows: np.ndarray) -> tuple[np.ndarray, str]:
    groups = families(labels.as_problems, wordings=True)[rows]
    what = "templates" if "template" in labels else "families of like problems"
    return groups, f"{len(np.unique(groups)):,} {what}, each held out in one of {FOLDS} folds"


class _Reader:
    """The states of the chosen problems, and those of their variants."""

    def __init__(self, dump: Dump, pool: str, labels: Labels, rows: np.ndarray) -> None:
        self._dump, self._pool, self._rows = dump, pool, rows
        problems, texts = labels.problems, labels.problems.texts
        originals = match_texts(problems.cells("original"), [texts[row] for row in rows])
        kinds = kinds_of(problems)
        variants = [row for row, match in enumerate(originals) if match and kinds[row] != ORIGINAL]
        self._variants = np.array(variants, int)
        self.variant_of = np.array([originals[row][0] for row in variants], int)  # among `rows`

    def originals(self, layer: str) -> np.ndarray:
        return problem_states(self._dump, layer, self._pool, self._rows)

    def variants(self, layer: str) -> np.ndarray:
        return problem_states(self._dump, layer, self._pool, self._variants)


def _signals(
    probe: Probe, reader: _Reader, contrast: _Contrast, layers: Sequence[str]
) -> dict[tuple[str, str], Score]:
    """By layer and signal. One that is the same for all problems is left out."""
    path = LayerPath()
    signals: dict[tuple[str, str], Score] = {}
    with progress(len(layers), "layers") as advance:
        for layer in layers:
            states = reader.originals(layer)
            numbers, varies = _numbers(reader, layer, states, probe.backend)
            if not is_part(layer):  # the path is that of the residual stream
                numbers["path_length"], numbers["path_turning"] = path.extend(states)
            found = {name: _score_number(probe, values) for name, values in numbers.items()}
            if varies:
                found["direction"] = probe.score(mean_direction(states, contrast.truth))
                found["probe"] = probe.score(states)
            signals |= {(layer, name): score for name in SIGNALS if (score := found.get(name))}
            advance(1)
    if not signals:
        raise TooLittleData("These states are the same for every problem. Take other layers.")
    return signals


def _numbers(
    reader: _Reader, layer: str, states: np.ndarray, backend: Backend
) -> tuple[dict[str, np.ndarray], bool]:
    """The signals that rest on distances, and whether the states differ at all."""
    between = distances(states, backend)
    numbers = {"local_dimension": local_dimension(between)}
    if len(reader.variant_of):
        moved = reader.variants(layer)
        numbers["variant_distance"] = variant_distance(states, moved, reader.variant_of, between)
    return numbers, bool(between.max() > 0)


def _score_number(probe: Probe, values: np.ndarray) -> Score | None:
    """None for a signal that does not vary. Its sign is learned from the training folds."""
    known = np.isfinite(values)
    if not known.any() or np.ptp(values[known]) <= 1e-6 * np.abs(values[known]).max():
        return None
    ranks = pd.Series(values).where(known).rank(pct=True).fillna(0.5)
    return probe.score(ranks.to_numpy()[:, None])


def _baselines(
    probe: Probe, dump: Dump, labels: Labels, pool: str, rows: np.ndarray
) -> dict[str, Score]:
    texts, lengths = texts_seen(dump, labels, pool)
    found = {
        "length": _score_number(probe, lengths[rows].astype(float)),
        "tf_idf": probe.score(tf_idf([texts[row] for row in rows])),
    }
    for name in SCORED_BASELINES:
        if name in labels and (numbers := labels.variable(name, "number").numbers) is not None:
            found[name] = _score_number(probe, numbers[rows])
    return {name: score for name, score in found.items() if score}


def _table(baselines: dict[str, Score], signals: dict[tuple[str, str], Score]) -> pd.DataFrame:
    """`gain_low` holds for all signals and layers at once, so the best of them is not luck."""
    best = max(baselines.values(), key=lambda score: score.value)
    if best.value < 0.5:
        best = replace(best, value=0.5, resampled=np.full_like(best.resampled, 0.5))
    gains = [score - best for score in signals.values()]
    margin = joint_margin(gains)

    def record(layer: str | None, name: str, score: Score) -> dict[str, object]:
        low, high = score.interval
        return {"layer": layer, "signal": name, "auroc": score.value, "low": low, "high": high}

    rows = [record(None, name, score) for name, score in baselines.items()]
    for ((layer, name), score), gain in zip(signals.items(), gains, strict=True):
        lead = {"gain": gain.value, "gain_low": gain.value - margin}
        rows.append(record(layer, name, score) | lead)
    return pd.DataFrame(rows)


def _baseline_name(signal: str) -> str:
    return TEXT_BASELINES.get(signal, f"the column {signal}")


def _findings(table: pd.DataFrame, contrast: _Contrast) -> list[str]:
    signals, baselines = table[table["layer"].notna()], table[table["layer"].isna()]
    best, baseline = (rows.loc[rows["auroc"].idxmax()] for rows in (signals, baselines))
    scored = [SCORED_BASELINES[name] for name in baselines["signal"] if name in SCORED_BASELINES]
    *others, last = dict.fromkeys(["the text", *scored])
    compared = f"{', '.join(others)} or {last}" if others else last
    first, second = contrast.names
    numbers = (
        f"The best signal is {SIGNALS[best['signal']]}, at layer {best['layer']}. Its AUROC is "
        f"{best['auroc']:.2f}, where 0.5 is guessing and 1 is flawless. The best baseline, "
        f"{_baseline_name(baseline['signal'])}, reaches {baseline['auroc']:.2f}."
    )
    if best["gain_low"] > 0:
        findings = [f"The states tell {first} from {second} better than {compared} does. {numbers}"]
    else:
        findings = [
            f"There is no evidence that the states tell {first} from {second} better than "
            f"{compared} does. {numbers}"
            + " A difference of that size may be luck."
            * int(best["gain"] > 0)
        ]
    if "its likelihood" not in scored:
        findings.append(
            "The model's own scores of the text were not compared. Add the file of "
            "`wtv memorization` with --labels."
        )
    return findings


def variant_distance(
    originals: np.ndarray, variants: np.ndarray, of: np.ndarray, between: np.ndarray
) -> np.ndarray:
    """(n,): the mean distance to a problem's own variants over that to the other problems.

    `originals` is (n, width), `variants` (m, width), `of` (m,) the row of each one's original,
    and `between` (n, n) the originals' distances. NaN for a problem without variants.
    """
    own = _lengths(variants - originals[of])
    with np.errstate(invalid="ignore", divide="ignore"):
        near = np.bincount(of, own, len(originals)) / np.bincount(of, minlength=len(originals))
        return near / (between.sum(axis=1) / (len(originals) - 1))


def local_dimension(between: np.ndarray) -> np.ndarray:
    """(n,): Levina and Bickel's estimate at each point, from the distances (n, n) of all."""
    k = min(NEIGHBOURS, max(3, len(between) // 5))
    apart = np.where(between > 1e-6 * between.max(), between, np.inf)  # itself, and its copies
    apart.partition(k - 1, axis=1)
    found = np.sort(apart[:, :k], axis=1)
    with np.errstate(invalid="ignore", divide="ignore"):
        return (k - 2) / np.log(found[:, -1:] / found[:, :-1]).sum(axis=1)


@dataclass
class LayerPath:
    """Chain-of-Embedding (Wang et al. 2025), for the layers given so far."""

    first: np.ndarray | None = None
    last: np.ndarray | None = None
    length: np.ndarray | float = 0.0
    angle: np.ndarray | float = 0.0

    def extend(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Add a layer (n, width). Returns the path's length over the straight distance from its
        first layer, and the sum of its angles over the angle from there, each (n,).
        """
        if self.first is None or self.last is None:
            self.first = self.last = states
            return np.full(len(states), np.nan), np.full(len(states), np.nan)
        distance, angle = _distances_and_angles(states, self.last)
        self.length, self.angle, self.last = self.length + distance, self.angle + angle, states
        straight, straight_angle = _distances_and_angles(states, self.first)
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.length / straight, self.angle / straight_angle


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))


def _distances_and_angles(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Between each row of `a` and the same row of `b`, with the angle by the law of cosines."""
    distances, of_a, of_b = _lengths(a - b), _lengths(a), _lengths(b)
    cosines = (of_a**2 + of_b**2 - distances**2) / np.maximum(2 * of_a * of_b, 1e-300)
    return distances, np.arccos(np.clip(cosines, -1, 1))


def mean_direction(
    states: np.ndarray, truth: np.ndarray
) -> Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """Features for `Probe.score`: the place on the line between the training classes' means."""
    centred = states - states.mean(axis=0)  # this only saves digits

    def split(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = np.zeros(len(states), centred.dtype)
        weights[train] = truth[train] - truth[train].mean()
        along = (centred @ (weights @ centred)).astype(np.float64)
        along -= along[train].mean()
        return along[train, None], along[test, None]

    return split


@styled
def recall_figure(table: pd.DataFrame, signals: Sequence[str]) -> Figure:
    """A panel for each of six signals. The rows of `table` that have no layer are baselines."""
    inside = table["layer"].notna()
    baseline = table.loc[table["auroc"][~inside].idxmax()]
    layers = pd.DataFrame({"layer": table["layer"][inside].unique()})
    figure, panels = new_figure(2, 3, size=(3.1, 2.3), ylim=(0, 1.02))
    for axes, name in zip(panels, signals, strict=True):
        curve = layers.merge(table[table["signal"] == name], how="left")
        layer_curves(axes, curve, {"auroc": name}, "AUROC", bands={"auroc": ("low", "high")})
        axes.axhline(0.5, color=GREY, linewidth=1)
        line = axes.axhline(baseline["auroc"], color=RED, linestyle="--", linewidth=1)
        axes.set_title(name.replace("_", " "))
        layer_ticks(axes.xaxis, layers["layer"].tolist(), most=5)
    figure.legend(
        [line], [f"best baseline: {_baseline_name(baseline['signal'])}"], loc="outside lower center"
    )
    return figure

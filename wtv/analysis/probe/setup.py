"""Prepare what a probe needs in every layer: its rows, its folds and its baselines."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from wtv.analysis.pairing import UNSHARED, in_all, shared_problems
from wtv.analysis.probe.cross_validation import UNRELATED, OtherRows, Prediction, Probe, Score
from wtv.analysis.probe.features import (
    Features,
    Standardised,
    TfIdf,
    column_features,
    pieces_between,
    texts_seen,
    with_square,
    words_so_far,
)
from wtv.analysis.probe.ridge import held_out_predictions
from wtv.analysis.probe.target import Target, has_value, is_correctness, target_of
from wtv.analysis.states import sample_problems
from wtv.errors import WtvError
from wtv.geometry.sampling import TooLittleData, sample_rows
from wtv.geometry.scores import NUMBER_METRICS
from wtv.kernels.backend import CPU, Backend
from wtv.labels.families import joint_families
from wtv.labels.load import Labels
from wtv.labels.variables import Variable, as_variable
from wtv.problems.tokens import RESPONSE
from wtv.store.reader import Dump

COMBINED = "combined"  # the baseline of all the user's columns together

SHARES = np.arange(1, 11) / 10  # of a response, at which a marked pool is probed
FLAGS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
FEWEST_MIXED = 10  # problems with samples of both classes, for a score within problems


@dataclass(frozen=True)
class ProbeOptions:
    kind: str = "auto"
    metric: str | None = None
    group: Sequence[str] = ()
    baseline: Sequence[str] = ()
    split_wordings: bool = False
    folds: int = 5
    sample: int = 5000
    seed: int = 0
    backend: Backend = CPU


@dataclass(frozen=True)
class Probed:
    """A dump that is probed, with its labels and the states to read."""

    name: str
    dump: Dump
    labels: Labels
    pool: str
    layers: Sequence[str]


@dataclass(frozen=True)
class Evaluation:
    """The scores and predictions that one set of features gives."""

    held_out: Prediction
    within: Score | None  # among the samples of one problem
    test: Prediction | None


@dataclass(frozen=True)
class Transfer:
    """The rows of the dump that a probe is tested on."""

    source: Probed
    target: Target
    rows: OtherRows
    state_rows: np.ndarray  # (target's rows,) of the pool's states


@dataclass(frozen=True)
class Setup:
    """A probe's rows and baselines. A marked pool has a setup for each share of the response."""

    target: Target
    probe: Probe
    state_rows: np.ndarray  # (target's rows,) of the pool's states
    mixed: list[np.ndarray]  # the positions of the samples of each problem that has both classes
    share: float | None
    test: Transfer | None
    baselines: dict[str, Evaluation] = field(default_factory=dict)

    def evaluate(self, predictions: np.ndarray) -> Evaluation:
        probe, held_out = self.probe, self.probe.scored(predictions)
        within = probe.score_within(held_out, self.mixed) if self.mixed else None
        if self.test is None or len(predictions) == len(self.state_rows):
            return Evaluation(held_out, within, None)
        return Evaluation(held_out, within, probe.scored_others(predictions, self.test.rows))

    def evaluate_baseline(self, features: np.ndarray | Features) -> Evaluation:
        """`features` has this setup's rows, and then the test's, if its dump has the column."""
        training_rows, backend = len(self.state_rows), self.probe.backend
        if isinstance(features, np.ndarray):
            features = Standardised(features, backend, training_rows)
        design = self.probe.design(others=np.arange(training_rows, features.shape[0]))
        return self.evaluate(held_out_predictions(features, [design], backend)[0])


@dataclass(frozen=True)
class Curve:
    """The scores of one target over the layers of one dump. `evaluate_layer` fills them in."""

    source: Probed
    setups: list[Setup]
    evaluations: dict[str, list[Evaluation]] = field(default_factory=dict)  # by layer and setup


def prepare(
    sources: Sequence[Probed], column: str, options: ProbeOptions, test: Probed | None = None
) -> list[Curve]:
    """Make a curve for each source. Several sources share their problems, folds and resamples."""
    kind = options.kind
    if kind == "auto" and options.metric:
        kind = "number" if options.metric in NUMBER_METRICS else "category"
    variables = [source.labels.variable(column, kind) for source in sources]
    links = _links(sources, variables, options)
    targets = [
        _target(source, variable, link != UNSHARED, options)
        for source, variable, link in zip(sources, variables, links, strict=True)
    ]
    first, metric = targets[0], targets[0].metric(options.metric)
    groups = _groups([*sources, test] if test else sources, first.rows, options)
    probe = Probe(
        first.truth, groups[0][first.rows], metric, options.folds, options.seed, options.backend
    )
    transfer = _transfer(test, groups[-1], first, probe, options) if test else None
    curves = [_curve(sources[0], first, probe, transfer, options.baseline)]
    position_of = {problem: position for position, problem in enumerate(links[0][first.rows])}
    for source, target, link in zip(sources[1:], targets[1:], links[1:], strict=True):
        target.metric(metric)  # refuses a column of another kind than the first dump's
        target = target.where(np.isin(link[target.rows], list(position_of)))
        positions = np.array([position_of[problem] for problem in link[target.rows]])
        paired = probe.paired(target.truth, positions)
        curves.append(_curve(source, target, paired, None, options.baseline))
    return curves


def _has_states(source: Probed) -> np.ndarray:
    return np.diff(source.dump.row_offsets(source.pool)) > 0


def _links(
    sources: Sequence[Probed], variables: Sequence[Variable], options: ProbeOptions
) -> list[np.ndarray]:
    """For each source, each row's problem in the first dump, or UNSHARED to leave it out."""
    if len(sources) == 1:
        return [np.where(_has_states(sources[0]), np.arange(len(sources[0].dump)), UNSHARED)]
    links = shared_problems([source.dump for source in sources])
    links = in_all(
        [
            np.where(has_value(variable) & _has_states(source), link, UNSHARED)
            for source, variable, link in zip(sources, variables, links, strict=True)
        ]
    )
    # The sample is of whole problems, so that every dump has the same ones.
    problems = np.unique(links[0][links[0] != UNSHARED])
    rows = max(int((link != UNSHARED).sum()) for link in links)
    most = len(problems) * options.sample // max(rows, 1)
    kept = problems[sample_rows(len(problems), most, options.seed)]
    return [np.where(np.isin(link, kept), link, UNSHARED) for link in links]


def _target(
    source: Probed, variable: Variable, offered: np.ndarray, options: ProbeOptions
) -> Target:
    target = target_of(variable, offered, options.folds, options.sample, options.seed)
    if missing := np.count_nonzero(~_has_states(source)):
        note = f"{missing:,} with no row in the pool {source.pool}"
        return replace(target, left_out=[*target.left_out, note])
    return target


def _families(sources: Sequence[Probed], options: ProbeOptions, wordings: bool) -> list[np.ndarray]:
    """Each source's families, by all that any of the sources says."""
    everyone = [source.labels for source in sources]
    starts = np.cumsum([0, *(len(labels.table) for labels in everyone)]).tolist()
    also = []
    for name in options.group:
        # A column that no source has is refused by the first.
        having = [at for at, labels in enumerate(everyone) if labels.has(name)] or [0]
        for at in having:
            classes = everyone[at].variable(name, "category").classes or []
            also += [
                (row, (name, c)) for row, names in enumerate(classes, starts[at]) for c in names
            ]
    return joint_families([labels.as_problems for labels in everyone], wordings, also)


def _groups(sources: Sequence[Probed], rows: np.ndarray, options: ProbeOptions) -> list[np.ndarray]:
    """Find the families. Too few wordings in the first source's `rows` are refused."""
    groups = _families(sources, options, not options.split_wordings)
    count, needed = len(np.unique(groups[0][rows])), 2 * options.folds
    if count < needed <= len(np.unique(_families(sources, options, False)[0][rows])):
        fewer = f"use --folds {count // 2}, " if count >= 4 else ""
        raise TooLittleData(
            f"Numbers aside, the problems have too few wordings to hold any out: {count}, where "
            f"{options.folds} folds need {needed}. Add other problems, {fewer}or give `wtv probe` "
            "--split-wordings for a score on new numbers in known wordings."
        )
    return groups


def _transfer(
    source: Probed, groups: np.ndarray, trained: Target, probe: Probe, options: ProbeOptions
) -> Transfer:
    """The test dump's rows that have a number, or one of the classes that the probe knows."""
    if not source.labels.has(trained.name):
        raise WtvError(f"{source.dump.path} has no column {trained.name}. Add it with --labels.")
    variable = source.labels.variable(trained.name, "category" if trained.classes else "number")
    truth = variable.numbers
    if truth is None:
        number = {_as_digit(name).casefold(): at for at, name in enumerate(trained.classes)}
        number |= {name: at for at, name in enumerate(trained.classes)}
        names = [classes[0] if len(classes) == 1 else "" for classes in variable.classes or []]
        truth = np.array(
            [number.get(n, number.get(_as_digit(n).casefold(), np.nan)) for n in names]
        )
    usable = np.flatnonzero(np.isfinite(truth) & _has_states(source))
    rows = sample_problems(usable, options.sample, options.seed)
    if len(np.unique(truth[rows])) < 2:
        raise TooLittleData(
            f"{source.dump.path} has under two of the values of {trained.name} that the probe "
            "knows, so it cannot test the probe."
        )
    lacking = len(truth) - len(usable)
    note = f"{lacking:,} that have no state, or no {trained.name} that the probe knows"
    left_out = [note] if lacking else []
    truth = truth[rows].astype(trained.truth.dtype)
    fold_of = dict(zip(probe.groups.tolist(), probe.folds.tolist(), strict=True))
    folds = np.array([fold_of.get(group, UNRELATED) for group in groups[rows].tolist()])
    target = Target(trained.name, rows, truth, trained.classes, left_out)
    return Transfer(source, target, OtherRows(truth, groups[rows], folds), rows)


def _as_digit(cell: Any) -> Any:
    """Two files may spell one column of flags as true and false, yes and no, or 1 and 0."""
    return FLAGS.get(str(cell).casefold(), cell)


@dataclass(frozen=True)
class _Positions:
    """The states and texts at each position that is probed. Arrays are (positions, problems)."""

    state_rows: np.ndarray  # of the pool's states, or -1 where there is none yet
    pieces: list[list[str]]  # the text that is new there
    counts: dict[str, np.ndarray]  # of tokens, by the name of their baseline


def _shares(source: Probed) -> list[float | None]:
    if not source.dump.is_marked(source.pool):
        return [None]
    return [1.0] if source.pool == "answer" else SHARES.tolist()


def _positions(source: Probed, problems: np.ndarray) -> _Positions:
    """In a marked pool, each response's latest row at each share."""
    dump, pool = source.dump, source.pool
    if not dump.is_marked(pool):
        texts, lengths = texts_seen(dump, source.labels, pool)
        pieces = [[texts[row] for row in problems]]
        return _Positions(problems[None], pieces, {"length": lengths[None, problems]})
    places, offsets = dump.places(pool), dump.row_offsets(pool)
    first, end = offsets[problems], offsets[problems + 1]
    is_passed = places["share"].to_numpy() <= np.array(_shares(source))[:, None] + 1e-9
    passed = np.pad(is_passed.cumsum(axis=1), ((0, 0), (1, 0)))
    rows = first + passed[:, end] - passed[:, first] - 1
    read = np.where(rows >= first, places["position"].to_numpy()[rows] + 1, 0)
    counts = {
        "length": np.broadcast_to(source.labels.lengths[problems], read.shape),
        "position": read - _prompt_lengths(dump)[problems],
    }
    return _Positions(np.where(read, rows, -1), pieces_between(dump, problems, read), counts)


def _curve(
    source: Probed, target: Target, probe: Probe, test: Transfer | None, columns: Sequence[str]
) -> Curve:
    """Make a setup at each position that has new states for half of the rows."""
    sides = [(source, target), *([(test.source, test.target)] if test else [])]
    positions = [_positions(side, kept.rows) for side, kept in sides]
    words = words_so_far(
        [[*chain(*step)] for step in zip(*(p.pieces for p in positions), strict=True)]
    )
    variables = _baseline_columns(sides, columns)
    setups: list[Setup] = []
    for step, share in enumerate(_shares(source)):
        rows = [each.state_rows[step] for each in positions]
        setup = _setup(source, target, probe, test, rows, share)
        if not setup or (setups and np.array_equal(setup.state_rows, setups[-1].state_rows)):
            continue
        present = np.flatnonzero(np.concatenate(rows[: 2 if setup.test else 1]) >= 0)
        baselines: dict[str, np.ndarray | Features] = {"text": TfIdf(words[step][present])}
        for name in positions[0].counts:
            counts = np.concatenate([each.counts[name][step] for each in positions])
            baselines[name] = with_square(np.log1p(counts[present]))
        scores = {name: setup.evaluate_baseline(each) for name, each in baselines.items()}
        for name, variable in variables.items():
            encodings = column_features(variable.take(present[present < len(variable)]))
            tried = [(setup.evaluate_baseline(each), each) for each in encodings]
            scores[name], baselines[name] = max(
                tried, key=lambda pair: pair[0].held_out.score.value
            )
        asked = [baselines[name] for name in _baseline_names(source.labels, columns)]
        if len(dense := [each for each in asked if isinstance(each, np.ndarray)]) > 1:
            combined = np.hstack([each[: min(map(len, dense))] for each in dense])
            scores[COMBINED] = setup.evaluate_baseline(combined)
        setups.append(replace(setup, baselines=scores))
    if not setups:
        raise TooLittleData(f"Too few responses have a state in the pool {source.pool}.")
    return Curve(source, setups)


def _setup(
    source: Probed,
    target: Target,
    probe: Probe,
    test: Transfer | None,
    state_rows: list[np.ndarray],
    share: float | None,
) -> Setup | None:
    """Set up the rows that have a state at one position, if those are enough."""
    present = np.flatnonzero(state_rows[0] >= 0)
    kept = target.where(present)
    if len(present) < len(target.rows):
        has_all_folds = set(probe.folds[present]) == set(probe.folds)
        has_all_classes = not kept.classes or len(set(kept.truth)) == len(kept.classes)
        if 2 * len(present) < len(target.rows) or not (has_all_folds and has_all_classes):
            return None
    if share is not None:
        probe = probe.paired(kept.truth, present)
    if test:
        there = np.flatnonzero(state_rows[1] >= 0)
        rows = test.rows.take(there)
        test = Transfer(test.source, test.target.where(there), rows, state_rows[1][there])
        test = test if len(set(rows.truth)) > 1 else None
    return Setup(kept, probe, state_rows[0][present], _mixed(source.labels, kept), share, test)


def _prompt_lengths(dump: Dump) -> np.ndarray:
    """(problems,): the tokens before the response, or 0 where there is none."""
    starts = np.r_[np.flatnonzero(dump.roles == RESPONSE), len(dump.roles)]
    first = starts[np.searchsorted(starts, dump.offsets[:-1])]
    return np.where(first < dump.offsets[1:], first - dump.offsets[:-1], 0)


def _baseline_names(labels: Labels, columns: Sequence[str]) -> dict[str, str]:
    """The columns of --baseline, each under a name that none of the usual baselines has."""
    taken = ("text", "position", COMBINED)
    found = map(labels.column, columns)
    return {f"{column}_column" if column in taken else column: column for column in found}


def _baseline_columns(
    sides: Sequence[tuple[Probed, Target]], columns: Sequence[str]
) -> dict[str, Variable]:
    """A baseline has the training rows, and then the test's, if that dump has values for it."""
    labels, target = sides[0][0].labels, sides[0][1]
    named = _baseline_names(labels, columns)
    for column in named.values():
        if column == target.name:
            raise WtvError(f"--baseline {column} is the target itself.")
        if not has_value(labels.variable(column).take(target.rows)).any():
            raise WtvError(f"--baseline {column}: none of the probed problems has a value.")
    # Much of correctness follows from how hard the problem is.
    is_rated = (
        "difficulty" in labels and has_value(labels.variable("difficulty"))[target.rows].any()
    )
    if is_correctness(target.name) and is_rated:
        named = {"difficulty": "difficulty"} | named

    def cells(column: str) -> list[object]:
        found = [
            side.labels.table[side.labels.column(column)].iloc[kept.rows]
            for side, kept in sides
            if side.labels.has(column) and has_value(side.labels.variable(column))[kept.rows].any()
        ]
        return list(map(_as_digit, chain(*found)))

    return {name: as_variable(column, cells(column)) for name, column in named.items()}


def _mixed(labels: Labels, target: Target) -> list[np.ndarray]:
    if len(target.classes) != 2:
        return []
    samples, texts = defaultdict(list), labels.problems.texts
    for position, row in enumerate(target.rows):
        samples[texts[row]].append(position)
    mixed = [np.array(each) for each in samples.values() if len(set(target.truth[each])) == 2]
    return mixed if len(mixed) >= FEWEST_MIXED else []

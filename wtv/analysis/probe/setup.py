"""One target in one dump, made ready for any layer: rows, folds and baselines."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from wtv.analysis.pairing import UNSHARED, in_all, shared_problems
from wtv.analysis.probe.cross_validation import Probe, Score
from wtv.analysis.probe.features import (
    Features,
    Standardised,
    TfIdf,
    texts_seen,
    tf_idf,
    words_so_far,
)
from wtv.analysis.probe.ridge import held_out_predictions
from wtv.analysis.states import sample_problems, some_of
from wtv.errors import WtvError, listing
from wtv.geometry.sampling import TooLittleData, sample_rows
from wtv.geometry.scores import CLASS_METRICS, NUMBER_METRICS, ranks
from wtv.kernels.backend import CPU, Backend
from wtv.labels.families import joint_families
from wtv.labels.load import Labels
from wtv.labels.variables import Variable
from wtv.problems.tokens import RESPONSE
from wtv.store.reader import Dump

MOST_CLASSES = 100
CORRECTNESS = ("correct", "verdict")

SHARES = np.arange(1, 11) / 10  # of a response, at which a marked pool is probed
FEWEST_MIXED = 10  # problems with samples of both classes, for a score within problems
MOST_SPARE_ROWS = 1.5  # probes share their passes unless that takes so many times the rows


@dataclass(frozen=True)
class Target:
    name: str
    rows: np.ndarray  # of the dump's problems
    truth: np.ndarray  # (rows,) class numbers or values
    classes: list[str]  # empty for a number
    left_out: list[str]  # in words

    def where(self, keep: np.ndarray) -> "Target":
        return replace(self, rows=self.rows[keep], truth=self.truth[keep])

    def metric(self, wanted: str | None) -> str:
        """The metric asked for, if it fits, or else the usual one."""
        allowed: tuple[str, ...] = NUMBER_METRICS
        if len(self.classes) == 2:
            allowed = ("auroc", "accuracy", "balanced")
        elif self.classes:
            allowed = tuple(name for name in CLASS_METRICS if name != "auroc")
        if wanted not in (None, *allowed):
            raise WtvError(f"{wanted} does not fit {self.name}. Use --metric {listing(allowed)}.")
        return wanted or allowed[0]

    def chance(self, metric: str) -> float:
        """The best score of a guess that ignores the problem."""
        if metric == "accuracy":
            return float(np.bincount(self.truth).max() / len(self.truth))
        return 1 / len(self.classes) if self.classes else 0.0


def is_correctness(name: str) -> bool:
    """`correct` and `verdict`, and a second model's, such as `correct (b)`."""
    return name.lower().partition(" (")[0] in CORRECTNESS


def has_value(variable: Variable) -> np.ndarray:
    """(problems,) bool: a number, or exactly one class."""
    if variable.classes is None:
        return np.isfinite(np.asarray(variable.numbers))
    return np.array([len(names) == 1 for names in variable.classes])


def target_of(
    variable: Variable, offered: np.ndarray, folds: int, sample: int, seed: int
) -> Target:
    """Up to `sample` of the rows that `offered` flags. What lacks a usable value is counted."""
    usable = has_value(variable)
    several = sum(len(names) > 1 for names in variable.classes or [])
    lacking = {"no value": np.count_nonzero(~usable) - several, "several": several}
    left_out = [f"{count:,} with {what}" for what, count in lacking.items() if count]
    rows = sample_problems(np.flatnonzero(usable & offered), sample, seed)
    if variable.classes is not None:
        names = [variable.classes[row][0] for row in rows]
        return _of_classes(Target(variable.name, rows, np.array(names), [], left_out), folds)
    values = np.asarray(variable.numbers)[rows]
    if len(np.unique(values)) < 2:
        raise TooLittleData(f"{variable.name} has under two different values: nothing to predict.")
    return Target(variable.name, rows, values, [], left_out)


def _of_classes(named: Target, folds: int) -> Target:
    """Number the classes of a target that holds their names, and drop the rare ones."""
    counts = Counter(named.truth.tolist())
    classes = sorted(name for name, count in counts.items() if count >= folds)
    if len(classes) < 2:
        found = listing((f"{name[:30]} ({count})" for name, count in counts.most_common()), 5)
        raise TooLittleData(
            f"A probe needs two classes of {named.name} with {folds} problems each, "
            f"and has: {found or 'none'}."
        )
    if len(classes) > MOST_CLASSES:
        raise WtvError(
            f"{named.name} has {len(classes):,} classes. A probe takes up to {MOST_CLASSES}."
        )
    left_out = named.left_out
    if rare := [name[:30] for name in counts if name not in classes]:
        left_out = [*left_out, f"classes with under {folds} problems ({listing(rare, 5)})"]
    common = named.where(np.isin(named.truth, classes))
    truth = np.searchsorted(classes, common.truth)
    return Target(named.name, common.rows, truth, classes, left_out)


@dataclass(frozen=True)
class ProbeOptions:
    kind: str = "auto"
    metric: str | None = None
    group: Sequence[str] = ()
    split_wordings: bool = False
    folds: int = 5
    sample: int = 5000
    seed: int = 0
    backend: Backend = CPU


@dataclass(frozen=True)
class Source:
    """Where a probe's states and labels come from."""

    dump: Dump
    labels: Labels
    pool: str


@dataclass(frozen=True)
class Reading:
    """How well one set of features predicts the target."""

    score: Score
    within: Score | None  # among the samples of one problem


@dataclass(frozen=True)
class Probing:
    """A probe at one place. A marked pool has one for each share of the response."""

    target: Target
    probe: Probe
    state_rows: np.ndarray  # (target's rows,) of the pool's states
    mixed: list[np.ndarray]  # the positions of the samples of each problem that has both classes
    share: float | None = None
    baselines: dict[str, Reading] = field(default_factory=dict)

    def reading(self, predictions: np.ndarray) -> Reading:
        within = self.probe.score_within(predictions, self.mixed) if self.mixed else None
        return Reading(self.probe.score_of(predictions), within)

    def beside(self, baselines: dict[str, np.ndarray | Features]) -> "Probing":
        readings = {
            name: self.reading(self.probe.predict(each)) for name, each in baselines.items()
        }
        return replace(self, baselines=readings)


def prepare(sources: Sequence[Source], column: str, options: ProbeOptions) -> list[list[Probing]]:
    """The probings of each source. Several sources share their problems, folds and resamples."""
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
    groups = _groups(sources, first.rows, options)
    model = Probe(first.truth, groups, metric, options.folds, options.seed, options.backend)
    found = [_probings(sources[0], first, model)]
    position_of = {problem: position for position, problem in enumerate(links[0][first.rows])}
    for source, target, link in zip(sources[1:], targets[1:], links[1:], strict=True):
        target.metric(metric)  # refuses a column of another kind than the first dump's
        target = target.where(np.isin(link[target.rows], list(position_of)))
        positions = np.array([position_of[problem] for problem in link[target.rows]])
        found.append(_probings(source, target, model.paired(target.truth, positions)))
    return found


def _has_states(source: Source) -> np.ndarray:
    return np.diff(source.dump.row_offsets(source.pool)) > 0


def _links(
    sources: Sequence[Source], variables: Sequence[Variable], options: ProbeOptions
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
    source: Source, variable: Variable, offered: np.ndarray, options: ProbeOptions
) -> Target:
    target = target_of(variable, offered, options.folds, options.sample, options.seed)
    if missing := np.count_nonzero(~_has_states(source)):
        note = f"{missing:,} with no row in the pool {source.pool}"
        return replace(target, left_out=[*target.left_out, note])
    return target


def _families(sources: Sequence[Source], options: ProbeOptions, wordings: bool) -> list[np.ndarray]:
    """Each source's families, by all that any of the sources says."""
    everyone = [source.labels for source in sources]
    starts = np.cumsum([0, *(len(labels.table) for labels in everyone)]).tolist()
    also = []
    for name in options.group:
        # A column that no source has is refused by the first.
        having = [at for at, labels in enumerate(everyone) if labels.has(name)] or [0]
        for at in having:
            classes = everyone[at].variable(name, "category").classes or []
            also += [(row, (name, c)) for row, own in enumerate(classes, starts[at]) for c in own]
    return joint_families([labels.as_problems for labels in everyone], wordings, also)


def _groups(sources: Sequence[Source], rows: np.ndarray, options: ProbeOptions) -> np.ndarray:
    """The family of the first source's rows. Too few wordings are refused: the score would leak."""
    groups = _families(sources, options, not options.split_wordings)[0][rows]
    count, needed = len(np.unique(groups)), 2 * options.folds
    if count < needed <= len(np.unique(_families(sources, options, False)[0][rows])):
        fewer = f"use --folds {count // 2}, " if count >= 4 else ""
        raise TooLittleData(
            f"Numbers aside, the problems have too few wordings to hold any out: {count}, where "
            f"{options.folds} folds need {needed}. Add other problems, {fewer}or give `wtv probe` "
            "--split-wordings for a score on new numbers in known wordings."
        )
    return groups


def _probings(source: Source, target: Target, probe: Probe) -> list[Probing]:
    if source.dump.is_marked(source.pool):
        return _along_response(source, target, probe)
    texts, lengths = texts_seen(source.dump, source.labels, source.pool)
    baselines: dict[str, np.ndarray | Features] = {
        "text": tf_idf([texts[row] for row in target.rows]),
        "length": _curve(np.log1p(lengths[target.rows])),
    }
    probing = Probing(target, probe, target.rows, _mixed(source.labels, target))
    return [probing.beside(baselines | _difficulty(source.labels, target))]


def _along_response(source: Source, target: Target, probe: Probe) -> list[Probing]:
    """At each share, each response's latest row so far. Half of the responses must have one."""
    places = source.dump.places(source.pool)
    offsets = source.dump.row_offsets(source.pool)
    first, end = offsets[target.rows], offsets[target.rows + 1]
    shares = SHARES[-1:] if source.pool == "answer" else SHARES
    latest, lengths = [], []
    for share in shares:
        passed = np.r_[0, np.cumsum(places["share"].to_numpy() <= share + 1e-9)]
        rows = first + passed[end] - passed[first] - 1
        latest.append(rows)
        lengths.append(np.where(rows >= first, places["position"].to_numpy()[rows] + 1, 0))
    counts = words_so_far(source.dump, target.rows, lengths)
    probings: list[Probing] = []
    for share, rows, length, words in zip(shares, latest, lengths, counts, strict=True):
        present = np.flatnonzero(length)
        own = target.where(present)
        is_new = not probings or not np.array_equal(rows[present], probings[-1].state_rows)
        has_all_folds = set(probe.folds[present]) == set(probe.folds)
        has_all_classes = not own.classes or len(set(own.truth)) == len(own.classes)
        if 2 * len(present) < len(rows) or not (is_new and has_all_folds and has_all_classes):
            continue
        baselines: dict[str, np.ndarray | Features] = {
            "text": TfIdf(words[present]),
            "length": _curve(np.log1p(source.labels.lengths[own.rows])),
            "position": _curve(np.log1p(length[present] - _prompt_lengths(source.dump)[own.rows])),
        }
        own_probe = probe.paired(own.truth, present)
        probing = Probing(own, own_probe, rows[present], _mixed(source.labels, own), float(share))
        probings.append(probing.beside(baselines | _difficulty(source.labels, own)))
    return probings


def _prompt_lengths(dump: Dump) -> np.ndarray:
    """(problems,): the tokens before the response, or 0 where there is none."""
    starts = np.r_[np.flatnonzero(dump.roles == RESPONSE), len(dump.roles)]
    first = starts[np.searchsorted(starts, dump.offsets[:-1])]
    return np.where(first < dump.offsets[1:], first - dump.offsets[:-1], 0)


def _curve(values: np.ndarray) -> np.ndarray:
    """(n, 2): a number and its square, so that a baseline need not be a straight line."""
    return np.c_[values, values**2]


def _difficulty(labels: Labels, target: Target) -> dict[str, np.ndarray | Features]:
    """A baseline for correctness, much of which follows from how hard the problem is."""
    if not is_correctness(target.name) or "difficulty" not in labels:
        return {}
    variable = labels.variable("difficulty").take(target.rows)
    if not has_value(variable).any():
        return {}
    if variable.classes is not None:
        flags = [[name in own for name in variable.counts] for own in variable.classes]
        return {"difficulty": np.array(flags, float)}
    values, is_known = np.asarray(variable.numbers), has_value(variable)
    filled = np.where(is_known, values, np.median(values[is_known]))
    return {"difficulty": np.c_[_curve(ranks(filled)), is_known]}


def _mixed(labels: Labels, target: Target) -> list[np.ndarray]:
    if len(target.classes) != 2:
        return []
    samples, texts = defaultdict(list), labels.problems.texts
    for position, row in enumerate(target.rows):
        samples[texts[row]].append(position)
    mixed = [np.array(each) for each in samples.values() if len(set(target.truth[each])) == 2]
    return mixed if len(mixed) >= FEWEST_MIXED else []


def rows_needed(probings: Sequence[Probing]) -> np.ndarray:
    return np.unique(np.concatenate([probing.state_rows for probing in probings]))


def read_layer(probings: Sequence[Probing], states: np.ndarray, rows: np.ndarray) -> list[Reading]:
    """Each probing's reading of one layer. `states` are those of the pool's rising `rows`."""
    needed, backend = rows_needed(probings), probings[0].probe.backend
    if len(needed) > MOST_SPARE_ROWS * max(len(probing.state_rows) for probing in probings):
        return [read_layer([probing], states, rows)[0] for probing in probings]
    features = Standardised(some_of(states, np.searchsorted(rows, needed)), backend)
    designs = [each.probe.design(np.searchsorted(needed, each.state_rows)) for each in probings]
    predictions = held_out_predictions(features, designs, backend)
    return [each.reading(own) for each, own in zip(probings, predictions, strict=True)]

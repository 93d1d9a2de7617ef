"""The result of `wtv probe`: its table, its predictions and its findings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from wtv.analysis.pairing import matching_layer
from wtv.analysis.probe.cross_validation import UNRELATED, Prediction, Score, joint_margin
from wtv.analysis.probe.figure import WITH_INTERVALS, interval_names, probe_figure
from wtv.analysis.probe.setup import COMBINED, Curve, Evaluation, Probed, ProbeOptions, Setup
from wtv.analysis.probe.target import Target
from wtv.analysis.result import Result
from wtv.errors import listing
from wtv.figures.style import Figure
from wtv.geometry.scores import METRIC_NAMES, ranks
from wtv.store.origin import Origin

BASELINES = {
    "text": "the text's words",
    "length": "the length",
    "position": "the position in the response",
    "difficulty": "the difficulty",
    COMBINED: "the baseline columns together",
}
SCALES = {
    "auroc": "The AUROC is the chance that two problems of different classes are put in the right "
    "order: 0.5 is guessing and 1 is flawless.",
    "accuracy": "Always guessing the largest class gives {chance:.3f}.",
    "balanced": "Balanced accuracy gives every class the same weight. Guessing gives {chance:.3f}.",
    "spearman": "The rank correlation is 0 for guessing and 1 for the right order.",
}
ONLY_IN_FULL = "^(first_layer|difference|change_margin|within_.*|test_.*)$"


@dataclass(frozen=True, repr=False, eq=False)
class ProbeResult(Result):
    """`table` has one row a layer, and for a marked pool one for each share of the response.

    `predictions` has one row for each of those and each problem, from a probe that never saw the
    problem's family. Its `output` is what an AUROC or a rank correlation puts in order.
    """

    target: str
    predictions: pd.DataFrame

    def summary(self) -> pd.DataFrame:
        """Each interval stands beside its score, and what never changes is in the findings."""
        table = self.table.copy()
        for name in WITH_INTERVALS:
            if name in table:
                low, high = (table.pop(end) for end in interval_names(name))
                table[name] = list(map(_with_interval, table[name], low, high))
        fixed = ["metric", "n", "chance", *table.filter(regex="(?<!^text)_baseline$")]
        if "dump" in table:  # their findings do not list the baselines
            fixed = fixed[:3]
        steady = [name for name in fixed if table[name].nunique() == 1]
        return table.drop(columns=[*table.filter(regex=ONLY_IN_FULL), *steady]).round(3)

    def figure(self) -> Figure:
        return probe_figure(self.table, self.target)


@dataclass(frozen=True)
class Point:
    """One row of the table: one setup's evaluation of one layer."""

    layer: str
    setup: Setup
    evaluation: Evaluation

    @property
    def score(self) -> Score:
        return self.evaluation.held_out.score

    @property
    def place(self) -> str:
        if self.setup.share is None:
            return f"layer {self.layer}"
        return f"layer {self.layer}, by {self.setup.share:.0%} of the response"

    @property
    def baselines(self) -> dict[str, Score]:
        return {name: each.held_out.score for name, each in self.setup.baselines.items()}

    @property
    def test_baselines(self) -> dict[str, Score]:
        return {name: each.test.score for name, each in self.setup.baselines.items() if each.test}

    @property
    def lead(self) -> Score:
        return self.score - self.baselines[_strongest(self.baselines)]

    @property
    def key(self) -> dict[str, Any]:
        share = self.setup.share
        return {"layer": self.layer} if share is None else {"layer": self.layer, "share": share}

    def record(self, margin: float) -> dict[str, Any]:
        """`margin` is that of the lead, which holds for all of a curve's points at once."""
        setup, score, metric = self.setup, self.score, self.setup.probe.metric
        text, lead = self.baselines["text"], self.lead.value
        record = self.key | {"metric": metric, "n": len(setup.state_rows)}
        record |= _columns("score", score) | {"text_baseline": text.value}
        record |= _columns("difference", score - text)
        record |= {f"{name}_baseline": each.value for name, each in self.baselines.items()}
        record |= {"lead": lead, "lead_low": lead - margin, "lead_high": lead + margin}
        record |= {"shuffled": score.shuffled, "chance": setup.target.chance(metric)}
        if self.evaluation.within:
            record |= _columns("within", self.evaluation.within)
            record["within_problems"] = len(setup.mixed)
            for name in ("text", "length"):
                if within := setup.baselines[name].within:
                    record[f"within_{name}_baseline"] = within.value
        if test := self.evaluation.test:
            record |= _columns("test", test.score) | {"test_n": len(test.outputs)}
            record |= {f"test_{name}_baseline": s.value for name, s in self.test_baselines.items()}
        return record


Pair = tuple[Point, Point | None]  # a point, and the first dump's that it is set against


def points_of(curve: Curve) -> list[Point]:
    return [
        Point(layer, setup, evaluation)
        for layer in curve.source.layers
        for setup, evaluation in zip(curve.setups, curve.evaluations[layer], strict=True)
    ]


def best_point(curve: Curve) -> Point:
    """Choose by the held-out score. Choosing by any other score would flatter that one."""
    return max(points_of(curve), key=lambda point: point.score.value)


def probe_result(curves: Sequence[Curve], options: ProbeOptions) -> ProbeResult:
    first, *others = curves
    table = pd.DataFrame([record for curve in curves for record in _records(curve, first)])
    predictions = pd.concat([part for c in curves for part in _predictions(c)], ignore_index=True)
    if others:
        findings = [_comparison(curve, first) for curve in others]
        for curve in curves:
            sentences = [_headline(curve), *_within(best_point(curve))]
            findings += [f"{curve.source.name}: {each}" for each in sentences]
    else:
        table, best = table.drop(columns="dump"), best_point(first)
        findings = [_headline(first), *_tested(best, first.source), *_extent(points_of(first))]
        findings += [_controls(best), *_within(best)]
    sources = [curve.source for curve in curves] + [p.test.source for p in first.setups if p.test]
    notes = dict.fromkeys(note for source in sources for note in source.labels.notes)
    findings += [*notes, *_conditions(first, options)]
    return ProbeResult(table, findings, first.setups[0].target.name, predictions)


def _strongest(baselines: dict[str, Score]) -> str:
    return max(baselines, key=lambda name: baselines[name].value)


def _named(baseline: str) -> str:
    return BASELINES.get(baseline, f"the column {baseline.removesuffix('_column')}")


def _margin(points: Sequence[Point]) -> float:
    return joint_margin([point.lead for point in points])


def _columns(name: str, score: Score) -> dict[str, float]:
    return {name: score.value, **dict(zip(interval_names(name), score.interval, strict=True))}


def _with_interval(value: float, low: float, high: float) -> str | None:
    return f"{value:z.3f} ({low:z.3f} to {high:z.3f})" if pd.notna(value) else None


def _stated(score: Score) -> str:
    low, high = score.interval
    return f"{score.value:z.3f} (95% interval {low:z.3f} to {high:z.3f})"


def _pairs(curve: Curve, first: Curve) -> list[Pair]:
    """Pair points at the same share of the response and the nearest relative depth."""
    if curve is first:
        return [(point, None) for point in points_of(curve)]
    theirs = {(point.layer, point.setup.share): point for point in points_of(first)}
    ours, other = curve.source, first.source
    layers = {
        layer: matching_layer(ours.dump, layer, other.dump, other.layers) for layer in ours.layers
    }
    return [(p, theirs.get((layers[p.layer] or "", p.setup.share))) for p in points_of(curve)]


def _records(curve: Curve, first: Curve) -> Iterator[dict[str, Any]]:
    margin, pairs = _margin(points_of(curve)), _pairs(curve, first)
    changes = [point.score - partner.score for point, partner in pairs if partner]
    change_margin = joint_margin(changes) if changes else np.nan
    for point, partner in pairs:
        record = {"dump": curve.source.name, **point.record(margin)}
        if partner:
            record["first_layer"] = partner.layer
            record |= _columns("change", point.score - partner.score)
            record["change_margin"] = change_margin
        yield record


def _predictions(curve: Curve) -> Iterator[pd.DataFrame]:
    for point in points_of(curve):
        setup, probe, test = point.setup, point.setup.probe, point.setup.test
        held_out = _predicted(point, curve.source, setup.target, point.evaluation.held_out)
        yield held_out.assign(family=probe.groups, fold=probe.folds, test=False)
        if test and point.evaluation.test:
            other = _predicted(point, test.source, test.target, point.evaluation.test)
            yield other.assign(family=test.rows.groups, fold=test.rows.folds, test=True)


def _predicted(
    point: Point, source: Probed, target: Target, prediction: Prediction
) -> pd.DataFrame:
    problems, outputs = source.labels.problems, prediction.outputs
    table: dict[str, Any] = {"dump": source.name, **point.key}
    for name, cells in (("id", problems.ids), ("problem", problems.texts)):
        table[name] = pd.Series([cells[row] for row in target.rows], dtype=object)
    if not target.classes:  # the probe predicts a rank among its own values
        known = np.sort(point.setup.target.truth)
        predicted = np.interp(prediction.estimates[:, 0], ranks(known), known)
        table |= {"actual": target.truth, "predicted": predicted, "output": outputs[:, 0]}
        return pd.DataFrame(table)
    names = np.array(target.classes, object)
    deciding = prediction.estimates if point.setup.probe.metric == "auroc" else outputs
    table |= {"actual": names[target.truth], "predicted": names[deciding.argmax(axis=1)]}
    if len(names) == 2:
        table["output"] = outputs[:, 1] - outputs[:, 0]
    return pd.DataFrame(table)


def _headline(curve: Curve) -> str:
    """The first finding may be read alone, so it says whether the states beat the baselines."""
    best, points = best_point(curve), points_of(curve)
    where = f"at {best.place}" if len(points) == 1 else f"best at {best.place}"
    margin, leader = _margin(points), max(points, key=lambda point: point.lead.value)
    # Along a response the baselines change too, so the lead may lie at another share.
    judged = leader if best.lead.value <= margin < leader.lead.value else best
    subject = "That" if judged is best else f"At {judged.place}, its score"
    target, metric = best.setup.target, best.setup.probe.metric
    claim, score = f"reads {target.name} {where}", _stated(best.score)
    if best.score.interval[0] <= (chance := target.chance(metric)):
        even = "" if len(points) == 1 else ", even where it does best,"
        claim = f"may be only guessing {target.name}{even} at {best.place}"
        score += f", where guessing gives {chance:.3g}"
    return (
        f"A linear probe {claim}: its {METRIC_NAMES[metric]} is {score}. {subject} "
        f"{_against(judged.score, judged.baselines, margin)}"
    )


def _against(score: Score, baselines: dict[str, Score], margin: float) -> str:
    name = _strongest(baselines)
    lead = score.value - baselines[name].value
    baseline = f"the best baseline, which reads only {_named(name)} ({baselines[name].value:z.3f})"
    if lead > margin:
        return f"beats {baseline}, by more than the margin of error (±{margin:.3f})."
    if lead > 0:
        return (
            f"is {lead:.3f} above {baseline}, but within the margin of error (±{margin:.3f}), so "
            "the states may be no better."
        )
    return f"is no better than {baseline}."


def _extent(points: Sequence[Point]) -> Iterator[str]:
    if len(points) > 1:
        margin, unit = _margin(points), _unit(points)
        ahead = sum(point.lead.value > margin for point in points)
        yield (
            f"On the held-out problems, the states beat every baseline at {ahead or 'none'} of the "
            f"{len(points)} {unit}, by a 95% margin of error that allows for trying all {unit}."
        )


def _controls(best: Point) -> str:
    metric = best.setup.probe.metric
    scores = [f"{each.value:z.3f} from {_named(name)}" for name, each in best.baselines.items()]
    return (
        f"The same probe scores {', '.join(scores)}, and {best.score.shuffled:z.3f} on shuffled "
        f"labels. {SCALES[metric].format(chance=best.setup.target.chance(metric))}"
    )


def _tested(best: Point, trained: Probed) -> Iterator[str]:
    test, prediction = best.setup.test, best.evaluation.test
    if not test or not prediction:
        return
    score, metric, baselines = prediction.score, best.setup.probe.metric, best.test_baselines
    ours, theirs = Origin.of_dump(trained.dump), Origin.of_dump(test.source.dump)
    whose = f" (states of {theirs.model})" if theirs.model else ""
    chance, (low, high) = test.target.chance(metric), score.interval
    verdict = "carries over to" if low > chance else "may be only guessing on"
    if high < chance:
        verdict = "does worse than guessing on"
    gain = score - baselines[_strongest(baselines)]
    against = _against(score, baselines, gain.value - gain.interval[0])
    if lacking := [_named(name) for name in best.baselines if name not in (*baselines, COMBINED)]:
        against = f"cannot be set against every baseline, since that dump lacks {listing(lacking)}."
    yield (
        f"The probe of {best.place} {verdict} {test.source.name}{whose}: on its "
        f"{len(test.state_rows):,} rows, the {METRIC_NAMES[metric]} is {_stated(score)}. "
        f"That {against}"
    )
    if difference := theirs.difference(ours):
        yield difference
    if related := np.count_nonzero(test.rows.folds != UNRELATED):
        yield (
            f"{related:,} of those rows are taken for copies, variants or rewordings of problems "
            f"in {trained.name}. Each was scored by a probe that never saw its family."
        )
    if test.target.left_out:
        yield f"Left out of {test.source.name}: {'; '.join(test.target.left_out)}."


def _unit(points: Sequence[Point]) -> str:
    return "layers" if points[0].setup.share is None else "points"


def _within(best: Point) -> Iterator[str]:
    within, text = best.evaluation.within, best.setup.baselines["text"].within
    if within and text:
        yield (
            f"Among the samples of one problem, the AUROC at {best.place} is {_stated(within)}, "
            f"against {text.value:z.3f} for the text, over {len(best.setup.mixed):,} problems "
            "with samples of both classes."
        )


def _comparison(curve: Curve, first: Curve) -> str:
    pairs = [(point, partner) for point, partner in _pairs(curve, first) if partner]
    ours, theirs = curve.source.name, first.source.name
    if not pairs:
        return f"{ours} and {theirs} have no layers at the same depth to compare."
    points = [point for point, _ in pairs]
    changes = [point.score - partner.score for point, partner in pairs]
    margin = joint_margin(changes)
    change, point = max(zip(changes, points, strict=True), key=lambda pair: abs(pair[0].value))
    higher = sum(each.value > margin for each in changes)
    lower = sum(each.value < -margin for each in changes)
    return (
        f"On the same problems and folds, {ours} scores higher than {theirs} at {higher} and "
        f"lower at {lower} of {len(points)} {_unit(points)}, by a 95% margin of error that allows "
        f"for trying them all. The largest change is {change.value:+z.3f} ± {margin:.3f}, "
        f"at {point.place}."
    )


def _conditions(curve: Curve, options: ProbeOptions) -> list[str]:
    setup, dump, pool = curve.setups[-1], curve.source.dump, curve.source.pool
    has_responses = "response_mean" in dump.pools or dump.is_marked(pool)
    rows = f"{len(setup.state_rows):,} {'responses' if has_responses else 'problems'}"
    conditions = [
        f"{rows} in {len(np.unique(setup.probe.groups)):,} families of copies and variants were "
        f"held out in {options.folds} folds, with {pool} states."
    ]
    if setup.target.left_out:
        conditions[0] += f" Left out: {'; '.join(setup.target.left_out)}."
    if has_responses and not (pool.startswith("response") or dump.is_marked(pool)):
        conditions.append(
            "These states have seen the prompt alone, so they cannot tell a problem's samples "
            "apart. For the states of the responses, choose --pool response_mean."
        )
    if options.split_wordings:
        conditions.append(
            "Wordings were not held out: the scores are for new numbers in known wordings."
        )
    return conditions

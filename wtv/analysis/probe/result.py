"""A probe's readings as a table, as sentences and as a figure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from wtv.analysis.probe.cross_validation import Score, joint_margin
from wtv.analysis.probe.setup import ProbeOptions, Probing, Reading, Source
from wtv.analysis.result import Result
from wtv.figures.colours import GREY, colour
from wtv.figures.sites import by_site, titled
from wtv.figures.style import heat_map, layer_ticks, marker, new_figure, short, styled
from wtv.geometry.scores import METRIC_NAMES

if TYPE_CHECKING:
    from matplotlib.figure import Figure


BASELINES = {
    "text": "TF-IDF of the text",
    "length": "the length",
    "position": "the position in the response",
    "difficulty": "the difficulty",
}
ONLY_IN_FULL = (
    "first_layer",
    "within_problems",
    "within_text_baseline",
    "within_length_baseline",
)

CURVES = {
    "score": "hidden states",
    "text_baseline": "TF-IDF",
    "length_baseline": "length",
    "shuffled": "shuffled labels",
    "difficulty_baseline": "difficulty",
    "position_baseline": "position",
    "within": "states, within problems",
}
BANDS = {
    "score": ("low", "high"),
    "difference": ("difference_low", "difference_high"),
    "within": ("within_low", "within_high"),
    "change": ("change_low", "change_high"),
}


@dataclass(frozen=True, repr=False, eq=False)
class Probes(Result):
    """`table` has one row a layer, and for a marked pool one for each share of the response."""

    target: str

    def summary(self) -> pd.DataFrame:
        """Each interval stands beside its score, and what never changes is in the findings."""
        table = self.table.copy()
        for name in ("score", "difference", "within", "change"):
            if name in table:
                low, high = (table.pop(end) for end in _interval_names(name))
                table[name] = list(map(_with_interval, table[name], low, high))
        steady = [name for name in ("metric", "n", "chance") if table[name].nunique() == 1]
        hidden = [name for name in (*ONLY_IN_FULL, *steady) if name in table]
        return table.drop(columns=hidden).round(3)

    def figure(self) -> "Figure":
        return probe_figure(self.table, self.target)


@dataclass(frozen=True)
class Point:
    """One row of the table: one probing's reading of one layer."""

    layer: str
    probing: Probing
    reading: Reading

    @property
    def place(self) -> str:
        if self.probing.share is None:
            return f"layer {self.layer}"
        return f"layer {self.layer}, by {self.probing.share:.0%} of the response"

    @property
    def strongest_baseline(self) -> str:
        baselines = self.probing.baselines
        return max(baselines, key=lambda name: baselines[name].score.value)

    @property
    def lead(self) -> Score:
        return self.reading.score - self.probing.baselines[self.strongest_baseline].score

    def record(self) -> dict[str, Any]:
        probing, score, metric = self.probing, self.reading.score, self.probing.probe.metric
        text = probing.baselines["text"]
        record: dict[str, Any] = {"layer": self.layer}
        if probing.share is not None:
            record["share"] = probing.share
        record |= {"metric": metric, "n": len(probing.state_rows), **_columns("score", score)}
        record["text_baseline"] = text.score.value
        record |= _columns("difference", score - text.score)
        for name, baseline in probing.baselines.items():
            record[f"{name}_baseline"] = baseline.score.value
        record |= {"shuffled": score.shuffled, "chance": probing.target.chance(metric)}
        if self.reading.within:
            record |= _columns("within", self.reading.within)
            record["within_problems"] = len(probing.mixed)
            for name in ("text", "length"):
                if within := probing.baselines[name].within:
                    record[f"within_{name}_baseline"] = within.value
        return record


@dataclass(frozen=True)
class Curve:
    """All points of one dump."""

    name: str
    source: Source
    points: list[Point]
    partners: Sequence[Point | None] = ()  # for each point, the first dump's that it is set against

    @property
    def best(self) -> Point:
        return max(self.points, key=lambda point: point.reading.score.value)

    @property
    def pairs(self) -> list[tuple[Point, Point]]:
        pairs = zip(self.points, self.partners, strict=False)
        return [(point, partner) for point, partner in pairs if partner]


def probe_result(curves: Sequence[Curve], options: ProbeOptions) -> Probes:
    first, target = curves[0], curves[0].best.probing.target
    if len(curves) == 1:
        table = pd.DataFrame([point.record() for point in first.points])
        findings = _findings(first)
    else:
        table = pd.DataFrame([record for curve in curves for record in _paired_records(curve)])
        findings = [_comparison(curve, first) for curve in curves[1:]]
        for curve in curves:
            findings += [f"{curve.name}: {each}" for each in (_findings(curve)[0], *_within(curve))]
    return Probes(table, [*findings, *_conditions(first, options)], target.name)


def _interval_names(name: str) -> tuple[str, str]:
    return ("low", "high") if name == "score" else (f"{name}_low", f"{name}_high")


def _columns(name: str, score: Score) -> dict[str, float]:
    return {name: score.value, **dict(zip(_interval_names(name), score.interval, strict=True))}


def _with_interval(value: float, low: float, high: float) -> str | None:
    return f"{value:z.3f} ({low:z.3f} to {high:z.3f})" if pd.notna(value) else None


def _stated(score: Score) -> str:
    low, high = score.interval
    return f"{score.value:z.3f} (95% interval {low:z.3f} to {high:z.3f})"


def _paired_records(curve: Curve) -> list[dict[str, Any]]:
    records = [{"dump": curve.name, **point.record()} for point in curve.points]
    for record, point, partner in zip(records, curve.points, curve.partners, strict=False):
        if partner:
            record["first_layer"] = partner.layer
            record |= _columns("change", point.reading.score - partner.reading.score)
    return records


def _findings(curve: Curve) -> list[str]:
    best = curve.best
    probing, metric = best.probing, best.probing.probe.metric
    scores = {name: baseline.score.value for name, baseline in probing.baselines.items()}
    text = BASELINES["text"] if probing.share is None else f"{BASELINES['text']} so far"
    margin = joint_margin([point.lead for point in curve.points])
    where = f"at {best.place}" if len(curve.points) == 1 else f"best at {best.place}"
    main = (
        f"A linear probe reads {probing.target.name} {where}: its {METRIC_NAMES[metric]} is "
        f"{_stated(best.reading.score)}, against {scores.pop('text'):z.3f} for {text}. "
        f"{_verdict(best, margin)}"
    )
    others = ", ".join(f"{value:z.3f} from {BASELINES[name]}" for name, value in scores.items())
    controls = (
        f"The same probe scores {others}, and {best.reading.score.shuffled:z.3f} on shuffled "
        f"labels. Chance is {probing.target.chance(metric):z.3f}."
    )
    return [main, _lead(curve.points, margin), controls, *_within(curve)]


def _verdict(point: Point, margin: float) -> str:
    """The main finding may be read alone, so it says whether its figures show a lead."""
    if point.lead.value > margin:
        return "That is a lead over every baseline, beyond chance."
    if point.strongest_baseline == "text":
        return "That is not shown to be a lead."
    return f"That is not shown to be a lead over {BASELINES[point.strongest_baseline]}."


def _lead(points: Sequence[Point], margin: float) -> str:
    """Whether the states beat every baseline, by an interval that holds for all points at once."""
    leads = [point.lead for point in points]
    lead, point = max(zip(leads, points, strict=True), key=lambda pair: pair[0].value)
    figures = (
        f"{lead.value:+z.3f} ± {margin:z.3f} against {BASELINES[point.strongest_baseline]}, "
        f"at {point.place}"
    )
    ahead = sum(each.value > margin for each in leads)
    verdict = "beat" if ahead else "are not shown to beat"
    if len(points) == 1:
        return f"The states {verdict} the strongest baseline: the difference is {figures}."
    unit = _unit(points)
    count = f"{ahead} of {len(points)}" if ahead else f"any of {len(points)}"
    return (
        f"The states {verdict} the strongest baseline at {count} {unit}, by a 95% interval that "
        f"holds for all {unit} at once. At best the difference is {figures}."
    )


def _unit(points: Sequence[Point]) -> str:
    return "layers" if points[0].probing.share is None else "places"


def _within(curve: Curve) -> list[str]:
    """At the best layer overall: picking it by this score would flatter this score."""
    best = curve.best
    within, text = best.reading.within, best.probing.baselines["text"].within
    if not within or not text:
        return []
    sentence = (
        f"Among the samples of one problem, the AUROC at {best.place} is {_stated(within)}, "
        f"against {text.value:z.3f} for the text, over {len(best.probing.mixed):,} problems with "
        "samples of both classes."
    )
    return [sentence]


def _comparison(curve: Curve, first: Curve) -> str:
    if not curve.pairs:
        return f"{curve.name} and {first.name} have no layers at the same depth to compare."
    points = [point for point, _ in curve.pairs]
    changes = [point.reading.score - partner.reading.score for point, partner in curve.pairs]
    margin = joint_margin(changes)
    change, point = max(zip(changes, points, strict=True), key=lambda pair: abs(pair[0].value))
    higher = sum(each.value > margin for each in changes)
    lower = sum(each.value < -margin for each in changes)
    return (
        f"On the same problems and folds, {curve.name} scores higher than {first.name} at {higher} "
        f"and lower at {lower} of {len(points)} {_unit(points)}, by a 95% interval that holds for "
        f"all at once. The largest change is {change.value:+z.3f} ± {margin:.3f}, "
        f"at {point.place}."
    )


def _conditions(curve: Curve, options: ProbeOptions) -> list[str]:
    probing, dump, pool = curve.points[-1].probing, curve.source.dump, curve.source.pool
    has_responses = "response_mean" in dump.pools or dump.is_marked(pool)
    rows = f"{len(probing.state_rows):,} {'responses' if has_responses else 'problems'}"
    conditions = [
        f"{rows} in {len(np.unique(probing.probe.groups)):,} families of copies and variants were "
        f"held out in {options.folds} folds, with {pool} states."
    ]
    if probing.target.left_out:
        conditions[0] += f" Left out: {'; '.join(probing.target.left_out)}."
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


@styled
def probe_figure(table: pd.DataFrame, target: str) -> "Figure":
    """Scores on the left. On the right, a paired difference or all layers along the response."""
    sites = by_site(table)
    figure, panels = new_figure(len(sites), 2, (5, 3.6))
    draw: Callable[..., dict[str, Any]] = _along_response if _is_curve(table) else _layers
    if "dump" in table:
        draw = _dumps
    metric = METRIC_NAMES[table["metric"].iloc[0]]
    legend: dict[str, Any] = {}
    for (site, rows), left, right in zip(sites.items(), panels[::2], panels[1::2], strict=True):
        legend |= draw(left, right, rows, metric)
        left.set_ylabel(metric)
        left.set_title(titled(f"Predicting {short(target)}{left.get_title()}", site))
    # Below the panels, since the curves span them.
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=min(len(legend), 4))
    return figure


def _is_curve(table: pd.DataFrame) -> bool:
    return "share" in table and table["share"].nunique() > 1


def _line(axes: Any, x: Any, rows: pd.DataFrame, column: str, index: int) -> Any:
    """One column, with its interval if it has one."""
    ink = colour(index)
    (line,) = axes.plot(x, rows[column].to_numpy(float), color=ink, marker=marker(index))
    if column in BANDS:
        low, high = (rows[name].to_numpy(float) for name in BANDS[column])
        if len(rows) == 1:  # a band over one point has no width
            axes.vlines(x, low, high, color=ink)
        axes.fill_between(x, low, high, color=ink, alpha=0.2, linewidth=0)
    axes.grid(axis="y", alpha=0.25)
    return line


def _beside_baselines(axes: Any, x: Any, rows: pd.DataFrame) -> dict[str, Any]:
    drawn = set(rows.dropna(axis=1, how="all"))
    if rows["metric"].iloc[0] != "auroc":  # the score within problems is always an AUROC
        drawn.discard("within")
    return {
        name: _line(axes, x, rows, column, index)
        for index, (column, name) in enumerate(CURVES.items())
        if column in drawn
    }


def _name_layers(axes: Any, layers: list[str]) -> None:
    layer_ticks(axes.xaxis, layers, most=8)
    axes.set_xlabel("layer")


def _layers(scores: Any, gains: Any, rows: pd.DataFrame, metric: str) -> dict[str, Any]:
    x = np.arange(len(rows))
    legend = _beside_baselines(scores, x, rows)
    _line(gains, x, rows, "difference", 0)
    gains.axhline(0, color=GREY)
    gains.set(title="Paired difference, with its 95% interval", ylabel=f"{metric} minus TF-IDF's")
    for axes in (scores, gains):
        _name_layers(axes, rows["layer"].tolist())
    return legend


def _along_response(curve: Any, grid: Any, rows: pd.DataFrame, metric: str) -> dict[str, Any]:
    layer = rows.loc[rows["score"].idxmax(), "layer"]
    own = rows[rows["layer"] == layer]
    legend = _beside_baselines(curve, own["share"], own)
    curve.set(title=f" at layer {layer}", xlabel="share of the response")
    if rows["layer"].nunique() == 1:
        _line(grid, own["share"], own, "difference", 0)
        grid.axhline(0, color=GREY)
        grid.set(xlabel="share of the response", ylabel=f"{metric} minus TF-IDF's")
        grid.set_title("Paired difference, with its 95% interval")
        return legend
    scores = rows.pivot(index="layer", columns="share", values="score").loc[rows["layer"].unique()]
    heat_map(grid, scores.rename_axis(columns="share of the response"), metric)
    layer_ticks(grid.yaxis, scores.index.tolist(), most=12)
    grid.set_title("Every layer")
    return legend


def _dumps(scores: Any, changes: Any, rows: pd.DataFrame, metric: str) -> dict[str, Any]:
    """By the first dump's layers or, for a marked pool, along the response at its best layer."""
    first = rows[rows["dump"] == rows["dump"].iloc[0]]
    layers = first["layer"].tolist()
    paired = rows.get("first_layer", rows["layer"])
    rows = rows.assign(layer=paired.where(rows["dump"] != first["dump"].iloc[0], rows["layer"]))
    if _is_curve(rows):
        layers = [first.loc[first["score"].idxmax(), "layer"]]
        scores.set_title(f" at layer {layers[0]}")
    legend = {}
    for index, (name, own) in enumerate(rows.groupby("dump", sort=False)):
        own = own[own["layer"].isin(layers)]
        x = own["share"] if _is_curve(rows) else own["layer"].map(layers.index).astype(float)
        legend[short(name)] = _line(scores, x, own, "score", index)
        if index and "change" in own:
            _line(changes, x, own, "change", index)
    changes.axhline(0, color=GREY)
    changes.set_title("Paired difference, with its 95% interval")
    changes.set_ylabel(f"{metric} minus that of {short(first['dump'].iloc[0], 20)}")
    for axes in (scores, changes):
        if _is_curve(rows):
            axes.set_xlabel("share of the response")
        else:
            _name_layers(axes, layers)
    return legend

"""The figures of `wtv concepts` and `wtv steer`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from wtv.figures.colours import GREY, colour
from wtv.figures.style import Figure, layer_ticks, marker, new_figure, short, styled
from wtv.geometry.concepts import Measurement, auroc

METRICS = {"causal": "causal", "euclidean": "Euclidean", "random": "random"}
MEASURES = {
    "target_log_odds": "target log-odds",
    "off_target_log_odds": "off-target log-odds",
    "kl": "KL from the plain model",
}
ABLATED = MEASURES | {"logp_change": "change in the answer's log-probability, with 95% interval"}


def _histograms(axes: Any, series: Mapping[str, np.ndarray], inks: Sequence[str]) -> None:
    """Each as high as the other, since their sizes differ."""
    edges = np.histogram_bin_edges(np.concatenate(list(series.values())), 30)
    for (label, values), ink in zip(series.items(), inks, strict=True):
        counts = np.histogram(values, edges)[0]
        axes.stairs(counts / counts.max(), edges, fill=True, color=ink, alpha=0.6, label=label)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)


def _legend(figure: Figure, axes: Any) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)


@styled
def direction_figure(projections: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    """For each concept, the projections of random pairs and of its own, left out in turn."""
    columns = min(len(projections), 5 if len(projections) > 12 else 4)
    rows = math.ceil(len(projections) / columns)
    size = (max(1.75, 4 / columns), 1.2 if rows > 1 else 2.2)
    figure, panels = new_figure(rows, columns, size=size)
    for axes, (name, (random, pairs)) in zip(panels, projections.items(), strict=False):
        _histograms(axes, {"random pairs": random, "left-out pairs": pairs}, (GREY, colour(0)))
        axes.set_title(f"{short(name, 22)} ({len(pairs)})", fontsize=7)
    for axes in panels[len(projections) :]:
        axes.set_axis_off()
    _legend(figure, panels[0])
    figure.supxlabel("causal projection on the concept's direction", fontsize=8)
    return figure


@styled
def orthogonality_figure(cosines: Mapping[str, pd.DataFrame]) -> Figure:
    """For each inner product, the cosines between all concepts."""
    concepts = cosines["causal"].index
    figure, panels = new_figure(1, len(cosines), size=(2.33, max(2.2, 0.1 * len(concepts) + 0.8)))
    numbers = [str(number) for number in range(1, len(concepts) + 1)]
    names = [f"{short(name, 22)}  {n}" for name, n in zip(concepts, numbers, strict=True)]
    for axes, (metric, table) in zip(panels, cosines.items(), strict=True):
        values = table.abs().to_numpy()
        image = axes.imshow(values, vmin=0, vmax=1, aspect="auto")
        mean = values[~np.eye(len(values), dtype=bool)].mean()
        axes.set_title(f"{METRICS[metric]}: mean {mean:.3f}")
        layer_ticks(axes.yaxis, names if axes is panels[0] else numbers, most=50)
        layer_ticks(axes.xaxis, numbers, most=8)
        axes.tick_params(labelsize=6)
    figure.colorbar(image, ax=panels, label="absolute cosine", shrink=0.8)
    return figure


@styled
def measurement_figure(concepts: list[str], measurements: Sequence[Measurement]) -> Figure:
    """Each set of contexts on its own concept's direction, and on an unrelated one."""
    figure, panels = new_figure(len(measurements), min(len(concepts), 2), size=(3.5, 2.0))
    shown = [
        (each, name) for each in measurements for name in (each.concept, each.unrelated) if name
    ]
    for axes, (each, name) in zip(panels, shown, strict=True):
        first, second = (scores[:, concepts.index(name)] for scores in each.scores)
        sides = {"contexts of the first value": first, "contexts of the second value": second}
        _histograms(axes, sides, (colour(0), colour(1)))
        axes.set_title(f"{short(each.contexts, 24)} contexts: AUROC {auroc(first, second):.2f}")
        label = f"projection on {short(name, 26)}"
        axes.set_xlabel(label if name == each.concept else f"{label} (unrelated)")
    _legend(figure, panels[0])
    return figure


@styled
def independence_figure(
    token_scores: Mapping[str, pd.DataFrame], between: Sequence[Sequence[str]]
) -> Figure:
    """Every token on two concepts. For each inner product, the scores are (tokens, concepts)."""
    figure, panels = new_figure(len(between), 2, size=(3.5, 3.1))
    shown = [(pair, metric) for pair in between for metric in ("euclidean", "causal")]
    for axes, (pair, metric) in zip(panels, shown, strict=True):
        x, y = (token_scores[metric][name] for name in pair)
        axes.scatter(x, y, s=1.5, alpha=0.25, linewidths=0, color=colour(0), rasterized=True)
        axes.set(xlabel=short(pair[0]), ylabel=short(pair[1]))
        axes.set_title(f"{METRICS[metric]}: correlation {x.corr(y):.2f}")
    return figure


@styled
def steering_figure(table: pd.DataFrame) -> Figure:
    """Each measure against alpha: a thin line for each text, and their mean."""
    table = table.drop_duplicates(["text", "direction", "alpha"])
    measures = [name for name in MEASURES if name in table]
    figure, panels = new_figure(1, len(measures), size=(3.4 if len(measures) > 1 else 4.5, 3))
    if "target_log_odds" in measures and "off_target_log_odds" in measures:
        panels[1].sharey(panels[0])
    for axes, measure in zip(panels, measures, strict=True):
        for number, (name, part) in enumerate(table.groupby("direction", sort=False)):
            curves = part.pivot(index="alpha", columns="text", values=measure)
            ink = GREY if number else colour(0)
            axes.plot(curves.index, curves.to_numpy(), color=ink, alpha=0.3, linewidth=0.7)
            label = f" {short(name)}"  # a leading underscore would hide it
            axes.plot(curves.mean(axis=1), color=ink, marker=marker(number), label=label)
        axes.set(xlabel="alpha", ylabel=MEASURES[measure])
    _legend(figure, panels[0])
    return figure


@styled
def ablation_figure(means: pd.DataFrame, measure: str) -> Figure:
    """A line for each ablated `direction`, the given one first. `low` and `high` are optional."""
    figure, (axes,) = new_figure(size=(4.5, 0.9 + 0.25 * len(means)))
    y, inks = np.arange(len(means)), [colour(0), *[GREY] * (len(means) - 1)]
    axes.axvline(0, color=GREY, linewidth=0.6, linestyle=":")
    axes.scatter(means[measure], y, color=inks, s=14)
    if "low" in means:
        axes.hlines(y, means["low"], means["high"], color=inks, linewidth=1.2)
    axes.set_yticks(y, [short(name, 24) for name in means["direction"]])
    axes.set(xlabel=ABLATED[measure], ylabel="ablated", ylim=(len(means) - 0.5, -0.5))
    return figure

"""The figures of `wtv concepts` and `wtv steer`, and the page of all four experiments."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from wtv.analysis.concepts import ConceptStudy, Measurement
from wtv.figures.style import GREY, colour, layer_ticks, marker, new_figure, short, styled
from wtv.geometry.concepts import auroc
from wtv.report.page import Section

METRICS = {"causal": "causal", "euclidean": "Euclidean", "random": "random"}
MOST_PANELS = 60
READINGS = {
    "direction": "A concept has a direction if each pair, left out in turn, lies further along "
    "the mean of the other pairs than random pairs of tokens do. loo_auroc is the chance of that.",
    "orthogonality": "Concepts that can vary apart should be orthogonal under the causal inner "
    "product, and related ones should form blocks.",
    "measurement": "A concept's direction should tell its two kinds of context apart with no "
    "training (AUROC near 1), and an unrelated direction should not (near 0.5).",
    "independence": "The causal inner product assumes that separable concepts are uncorrelated "
    "across the vocabulary. Each point is a token.",
}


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
def direction_figure(study: ConceptStudy) -> Figure:
    names = study.names[:MOST_PANELS]
    columns = min(len(names), 6 if len(names) > 12 else 4)
    size = (max(1.9, 4 / columns), 1.4 if len(names) > columns else 2.2)
    figure, panels = new_figure(math.ceil(len(names) / columns), columns, size=size)
    for axes, name in zip(panels, names, strict=False):
        random, own = study.projections(name)
        _histograms(axes, {"random pairs": random, "left-out pairs": own}, (GREY, colour(0)))
        axes.set_title(f"{short(name, 24)} ({len(own)})", fontsize=8)
    for axes in panels[len(names) :]:
        axes.set_axis_off()
    _legend(figure, panels[0])
    figure.supxlabel("causal projection on the concept's direction", fontsize=9)
    return figure


@styled
def orthogonality_figure(study: ConceptStudy) -> Figure:
    side = min(max(3.2, 0.15 * len(study.names) + 0.6), 8)
    figure, panels = new_figure(1, 3, size=(side + 0.4, side))
    numbers = [str(n + 1) for n in range(len(study.names))]
    for axes, (metric, table) in zip(panels, study.cosines.items(), strict=True):
        values = table.abs().to_numpy()
        image = axes.imshow(values, vmin=0, vmax=1)
        mean = values[~np.eye(len(values), dtype=bool)].mean()
        axes.set_title(f"{METRICS[metric]} inner product: mean {mean:.3f}")
        names = [f"{short(name, 26)}  {n}" for name, n in zip(study.names, numbers, strict=True)]
        layer_ticks(axes.yaxis, names if axes is panels[0] else numbers, most=50)
        layer_ticks(axes.xaxis, numbers)
        axes.tick_params(labelsize=7)
    figure.colorbar(image, ax=panels, label="absolute cosine", shrink=0.8)
    return figure


@styled
def measurement_figure(study: ConceptStudy, measurements: Sequence[Measurement]) -> Figure:
    columns = min(len(study.names), 2)
    figure, panels = new_figure(len(measurements), columns, size=(3.8, 2.0))
    shown = [
        (each, name) for each in measurements for name in (each.concept, each.unrelated) if name
    ]
    for axes, (each, name) in zip(panels, shown, strict=True):
        first, second = (scores[:, study.names.index(name)] for scores in each.scores)
        sides = {"contexts of the first value": first, "contexts of the second value": second}
        _histograms(axes, sides, (colour(0), colour(1)))
        axes.set_title(f"{short(each.contexts, 24)} contexts: AUROC {auroc(first, second):.2f}")
        axes.set_xlabel(
            f"projection on {short(name, 26)}" + " (unrelated)" * (name != each.concept)
        )
    _legend(figure, panels[0])
    return figure


@styled
def independence_figure(study: ConceptStudy, pairs: Sequence[Sequence[str]] = ()) -> Figure:
    """Every token on two concepts. Without `pairs`: the least and the most correlated two."""
    if not pairs:
        table = study.orthogonality_table().sort_values("cosine_causal", key=abs)
        pairs = table.iloc[[0, -1]].drop_duplicates()[["concept", "other"]].to_numpy().tolist()
    figure, panels = new_figure(len(pairs), 2, size=(3.6, 3.2))
    shown = [(pair, metric) for pair in pairs for metric in ("euclidean", "causal")]
    for axes, (pair, metric) in zip(panels, shown, strict=True):
        x, y = (study.token_scores[metric][:, study.names.index(name)] for name in pair)
        axes.scatter(x, y, s=1.5, alpha=0.25, linewidths=0, color=colour(0), rasterized=True)
        axes.set(xlabel=short(pair[0]), ylabel=short(pair[1]))
        axes.set_title(f"{METRICS[metric]}: correlation {np.corrcoef(x, y)[0, 1]:.2f}")
    return figure


def experiment_figure(
    experiment: str,
    study: ConceptStudy,
    measurements: Sequence[Measurement] = (),
    pairs: Sequence[Sequence[str]] = (),
) -> Figure:
    if experiment == "measurement":
        return measurement_figure(study, measurements)
    if experiment == "independence":
        return independence_figure(study, pairs)
    return direction_figure(study) if experiment == "direction" else orthogonality_figure(study)


def concept_sections(
    study: ConceptStudy, measurements: list[Measurement], pairs: Sequence[Sequence[str]] = ()
) -> list[Section]:
    """A section for each experiment that these concepts allow."""
    tables = {"direction": study.direction_table()}
    if len(study.names) > 1:
        closest = study.orthogonality_table()["cosine_causal"].abs().nlargest(10).index
        tables["orthogonality"] = study.orthogonality_table().loc[closest]
        tables["independence"] = study.independence_table().loc[closest]
    if measurements:
        tables["measurement"] = study.measurement_table(measurements)
    return [
        Section(
            name.capitalize(),
            reading,
            tables[name],
            experiment_figure(name, study, measurements, pairs),
            "The table has the closest pairs of concepts." * ("other" in tables[name]),
        )
        for name, reading in READINGS.items()
        if name in tables
    ]


@styled
def steering_figure(records: Sequence[Mapping[str, Any]]) -> Figure:
    """Each measure against alpha: a thin line for each text, and their mean."""
    table = pd.DataFrame(records).drop_duplicates(["text", "direction", "alpha"])
    labels = {
        "target_log_odds": "target log-odds",
        "off_target_log_odds": "off-target log-odds",
        "kl": "KL from the plain model",
    }
    measures = [name for name in labels if name in table]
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
        axes.set(xlabel="alpha", ylabel=labels[measure])
    _legend(figure, panels[0])
    return figure

"""GPT-2's narrow cone and isolated clusters beside BERT, on the Penn Treebank.

python -m scripts.experiments.isotropy_ptb ptb-gpt2.h5 ptb-bert.h5 --plot isotropy.png

The dumps hold token states in windows of 512; scripts/experiments/reproduce_cai.py writes them.
"""

import argparse

import pandas as pd

import wtv
from wtv.analysis.isotropy import CENTRINGS, Measures
from wtv.cli.common import emit
from wtv.figures.scatter import scatter
from wtv.figures.style import check_figure_path, layer_curves, new_figure, save_figure, styled
from wtv.labels.variables import as_variable

LAYERS = {"GPT-2": "0-10,final", "BERT": "0-11"}  # the paper's: the last is after the final norm
SHOWN = "6"


def measure(path, layers):
    """`wtv isotropy`'s table, the clusters with sinks kept as in the paper, and one view."""
    with wtv.open(path) as dump:
        table, kept = (
            wtv.isotropy(dump, layers=layers).table,
            Measures(dump, "tokens", keep_sinks=True),
        )
        if table["sinks"].any():
            found = [kept.clusters(kept.cloud(layer)) for layer in table["layer"]]
            table["clusters_with_sinks"] = [each.count for each in found]
            table["silhouette_with_sinks"] = [each.silhouette for each in found]
        return table, kept.view(SHOWN)


@styled
def draw(results):
    figure, panels = new_figure(2, 3, (3.7, 2.9))
    for row, (model, (table, view)) in enumerate(results.items()):
        cone, clusters, cloud = panels[3 * row : 3 * row + 3]
        curves = {f"inter_cosine{kind}": name for kind, name in CENTRINGS.items()}
        layer_curves(cone, table, curves, "cosine between token types")
        cone.set(title=f"{model}: the cone", ylim=(-0.05, 1))
        curves = {"silhouette": "without sinks", "silhouette_with_sinks": "with sinks"}
        curves = {column: name for column, name in curves.items() if column in table}
        layer_curves(clusters, table, curves, "best silhouette of k-means")
        clusters.set(title=f"{model}: clusters", ylim=(-0.05, 1))
        kinds = as_variable("token", view["sink"].map({True: "sink", False: "other"}))
        scatter(cloud, view[["x", "y"]].to_numpy(), kinds)
        cloud.set(title=f"{model}: layer {SHOWN}", xlabel="PC 1", ylabel="PC 2")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dumps", nargs=2, help="GPT-2's, then BERT's")
    parser.add_argument("--plot", required=True)
    options = parser.parse_args()
    check_figure_path(options.plot, overwrite=True)
    paths = dict(zip(LAYERS, options.dumps, strict=True))
    results = {model: measure(paths[model], layers) for model, layers in LAYERS.items()}
    tables = {model: table for model, (table, _) in results.items()}
    emit(pd.concat(tables, names=["model"]).reset_index("model"), as_json=False)
    save_figure(draw(results), options.plot, overwrite=True)


if __name__ == "__main__":
    main()

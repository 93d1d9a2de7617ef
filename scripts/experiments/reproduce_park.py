"""The experiments of Park, Choe and Veitch 2024 on a small model: tables, and figures in FOLDER.

python -m scripts.experiments.reproduce_park PAIRS FOLDER [--model gpt2]

PAIRS holds word_pairs/ and paired_contexts/ of github.com/KihoPark/linear_rep_geometry.
"""

import argparse
from pathlib import Path

import numpy as np

import wtv
from wtv.cli.common import emit
from wtv.figures.style import save_figure
from wtv.jobs.concepts.command import ConceptRun
from wtv.jobs.concepts.results import EXPERIMENTS
from wtv.problems.concepts import read_concepts

BETWEEN = [("male - female", "lower - upper"), ("verb - 3pSg", "verb - Ving")]
TEXTS = [
    "Long live the",
    "The crown was placed on the head of the",
    "In the castle lived an old",
    "In chess, the most important piece is the",
    "The knights swore loyalty to their",
]


def show(title, table):
    print(f"\n{title}")
    emit(table, as_json=False)


def paper(run):
    results = {name: run.result(name, BETWEEN) for name in EXPERIMENTS}
    table = results["direction"].table.dropna()
    positive = np.average(table["loo_positive"], weights=table["pairs"])
    means = table.filter(like="mean_abs").mean().to_dict()
    show("All concepts", [{"concepts": len(table), "loo_positive": positive} | means])
    show("The weakest directions", table.nsmallest(4, "loo_auroc").iloc[:, :5])
    show("Measurement", results["measurement"].table)
    pairs = results["independence"].table.set_index(["concept", "other"])
    show("Independence", pairs.loc[[tuple(sorted(pair)) for pair in BETWEEN]].reset_index())
    return {name: result.figure() for name, result in results.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="gpt2")
    options = parser.parse_args()
    model = wtv.load_model(options.model)
    run = ConceptRun(model, read_concepts(options.pairs))
    figures = paper(run)

    steered = wtv.steer(
        options.pairs,
        model=model,
        concept="male-female",
        text=TEXTS,
        target=("king", "queen"),
        off_target=("king", "kings"),
        max_new_tokens=0,
    )
    table = steered.table.groupby(["direction", "alpha"], as_index=False)
    show("Steering, mean over the texts", table.mean(numeric_only=True))
    for name, figure in (figures | {"steering": steered.figure()}).items():
        save_figure(figure, options.folder / f"concepts-{name}.png", overwrite=True)

    bundled = ConceptRun(model, read_concepts("bundled"))
    show("The bundled concepts", bundled.result("direction").table.iloc[:, :5])
    show("Their measurement", bundled.result("measurement").table)


if __name__ == "__main__":
    main()

"""How often the 95% intervals of accuracy, brittleness and the lens hold a known truth.

    python -m scripts.experiments.coverage [--files 500]

A simulated file has 15 to 60 stories. Each is told under up to three names, which no column links,
and some are repeated under another id. Every problem has variants and 1, 2 or 4 samples. All of a
story's answers share its ease, so they are far from independent.
"""

import argparse
import logging
import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

import wtv
from wtv.intervals import wilson
from wtv.jobs.lens import lens_findings
from wtv.labels.families import families
from wtv.problems.read import read_problems

EASE, STURDINESS = (0.6, 1.0), (0.6, 0.4)  # beta distributions, with the means 0.375 and 0.6
ACCURACY, DROP = 0.375, 0.375 * 0.4


def simulated(random: np.random.Generator) -> Iterator[dict[str, object]]:
    samples, number = random.choice([1, 2, 4]), 0
    for _ in range(random.integers(15, 61)):
        story = " ".join("".join(random.choice(list("abcdefgh"), 4)) for _ in range(10))
        ease, sturdiness = random.beta(*EASE), random.beta(*STURDINESS)
        names = ["Ada", "Olu", "Mei"][: random.integers(1, 4)]
        for name in names + names[:1] * random.choice([0, 0, 3]):
            original, number = f"{name} has 5 {story}?", number + 1
            for step in range(random.integers(2, 4)):
                row = {
                    "id": f"{number}/{step}",
                    "problem": f"{name} has {5 + step} {story}?",
                    "answer": str(10 + step),
                    "original_question": original,
                    "perturbation_type": "numbers" if step else "original",
                }
                for _ in range(samples):
                    yield row | {"correct": random.random() < ease * (sturdiness if step else 1)}


def intervals(rows: list[dict[str, object]]) -> dict[str, tuple[float, float, float]]:
    """Each with its truth. The lens gets the verdicts in the place of a model's ranks."""
    accuracy, drop = wtv.accuracy(rows, by="overall").iloc[0], wtv.brittleness(rows).table.iloc[0]
    table = pd.DataFrame(rows)
    ranked = table.assign(
        family=families(read_problems(table)),
        original_id=table["id"].where(table["perturbation_type"] != "original"),
        answer_rank=2 - table["correct"],
        settled_depth=np.nan,
    )
    *_, low, high = re.findall(r"([\d.]+)%", lens_findings(ranked)[0])
    return {
        "accuracy": (ACCURACY, accuracy["ci_low"], accuracy["ci_high"]),
        "brittleness": (DROP, drop["drop_low"], drop["drop_high"]),
        "lens": (ACCURACY, float(low) / 100, float(high) / 100),
        "accuracy, counting rows": (ACCURACY, *wilson(accuracy["accuracy"], accuracy["n"])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=500)
    logging.disable(logging.WARNING)
    random = np.random.default_rng(1)
    found = [intervals(list(simulated(random))) for _ in range(parser.parse_args().files)]
    for name in found[0]:
        truth, low, high = np.array([each[name] for each in found]).T
        covered = np.mean((low <= truth) & (truth <= high))
        print(f"{name}: {covered:.1%} covered, {100 * np.median(high - low):.0f} points wide")


if __name__ == "__main__":
    main()

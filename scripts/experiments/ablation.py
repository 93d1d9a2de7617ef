"""Does `wtv steer --ablate` tell a direction that the answer needs from one that is only large?

    python -m scripts.experiments.ablation FOLDER

SmolLM2-135M-Instruct adds and multiplies. Directions come from 160 problems, and are ablated on 40
others.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

import wtv

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The column that a probe reads, and its layer.
PROBES = [("first_digit", 26), ("operation", 20), ("shuffled", 20)]


def arithmetic() -> pd.DataFrame:
    sums = [(f"{a} + {b}", a + b, "sum") for a, b in product(range(10, 40), range(2, 7))]
    products = [(f"{a} * {b}", a * b, "product") for a, b in product(range(5, 25), (2, 3, 4))]
    table = pd.DataFrame(sums + products, columns=["problem", "answer", "operation"])
    table = table.sample(200, random_state=0).astype(str)
    shuffled = np.random.default_rng(0).permutation(table.operation)
    return table.assign(first_digit="digit " + table.answer.str[0], shuffled=shuffled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "prompt.txt").write_text("52 + 6 = 58\n31 * 2 = 62\n{problem} = ")
    rows, dump = arithmetic(), folder / "states.h5"
    asked = {"model": wtv.load_model(MODEL), "prompt": "raw", "template": folder / "prompt.txt"}
    wtv.extract(rows[40:], out=dump, pool="last", layers="20,26", **asked)
    with wtv.open(dump) as opened:
        mean = opened.states("20", "last").mean(axis=0)
    files = [folder / "mean.npz"]
    np.savez(files[0], names=["mean state"], vectors=mean, layer="20", model=MODEL)
    for target, layer in PROBES:
        files.append(folder / f"{target}.npz")
        options = {"layers": layer, "split_wordings": True, "overwrite": True}
        print(wtv.probe(dump, target=target, out=files[-1], **options).findings[0])
    for file in files:
        print(
            "", wtv.steer(rows[:40], ablate=file, cue="{answer}\\n", **asked), sep="\n", flush=True
        )


if __name__ == "__main__":
    main()

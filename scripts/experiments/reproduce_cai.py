"""The table of d(0.8) by layer of Cai et al. 2021, through `wtv-extract` and `wtv dim`.

python -m scripts.experiments.reproduce_cai ptb.valid.txt FOLDER [--models gpt2 bert]

The text is the Penn Treebank's validation split. The dumps take 13 GB in FOLDER, and a second run
reuses them. The status is 1 if a figure is more than 1 from the reference, which was measured on
the same text with plain transformers and no code of wtv.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

# The paper's columns are hidden_states[1:], whose last entry is after the final norm.
MODELS = {
    "gpt2": ("gpt2", "0-10,final"),
    "gpt": ("openai-gpt", "0-11"),
    "bert": ("bert-base-uncased", "0-11"),
    "distilbert": ("distilbert-base-uncased", "0-5"),
}
PAPER = {
    "gpt2": [114, 73, 1, 1, 1, 1, 1, 8, 26, 66, 116, 1],
    "gpt": [265, 141, 65, 76, 173, 210, 205, 217, 221, 253, 269, 307],
    "bert": [262, 273, 271, 273, 276, 283, 288, 282, 282, 282, 283, 270],
    "distilbert": [244, 226, 232, 227, 217, 175],
}
REFERENCE = {
    ("gpt2", "dim"): [94, 58, 1, 1, 1, 1, 1, 6, 17, 43, 76, 1],
    ("gpt2", "dim_without_sinks"): [97, 112, 144, 178, 203, 226, 244, 258, 267, 269, 256, 1],
    ("gpt", "dim"): [214, 117, 56, 65, 153, 191, 190, 199, 205, 237, 246, 268],
    ("bert", "dim"): [196, 202, 201, 204, 201, 202, 204, 197, 185, 178, 173, 153],
    ("distilbert", "dim"): [178, 165, 164, 152, 128, 73],
}


def wtv(*arguments):
    command = [sys.executable, "-m", "wtv", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


def show(model, source, values, note=""):
    print(f"{model:11}{source:19}{''.join(f'{value:4}' for value in values)}  {note}".rstrip())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options, worst = parser.parse_args(), 0
    for short in options.models:
        (name, layers), dump = MODELS[short], options.folder / f"ptb-{short}.h5"
        settings = ("--window", 512, "--pool", "tokens", "--dtype", "float32")
        wtv("extract", options.text, "--model", name, *settings, "--out", dump)
        records = json.loads(wtv("dim", dump, "--layers", layers, "--json"))
        show(short, "paper", PAPER[short])
        for key in ("dim", "dim_without_sinks"):
            found, note = [record[key] for record in records], ""
            if reference := REFERENCE.get((short, key)):
                gap = max(abs(a - b) for a, b in zip(found, reference, strict=True))
                worst, note = max(worst, gap), f"within {gap} of the reference"
            show(short, key, found, note)
        show(short, "sinks", [record["sinks"] for record in records])
    return int(worst > 1)


if __name__ == "__main__":
    sys.exit(main())

"""What `wtv overlap` finds, on the odd rows of each set. The even rows went into its fit.

    python -m scripts.experiments.overlap.accuracy ../shared/data [--peers PYTHON] [--hits]
        [--model EMBEDDER]

PYTHON runs peers.py. --hits prints the hits of the unplanted searches that
scripts/experiments/data/overlap_hits.json has no label for.
"""

import argparse
import json
import random
import re
import tempfile
from collections import Counter
from pathlib import Path

import pandas as pd

import wtv
from scripts.experiments.overlap import sets
from scripts.experiments.overlap.sets import NEW_NUMBERS, Pair, as_chat, as_document, write_lines
from wtv.labels.matching.matcher import Text

LABELS = Path(__file__).parents[1] / "data/overlap_hits.json"
UNPLANTED = [
    *(("gsm8k-test", other) for other in ("gsm8k-train-sample", "openr1", "svamp.json")),
    ("aime-2025", "openr1"),
    ("aime_1983_2024.csv", "math500"),
    *(("math-originals", other) for other in ("openr1", "omni-math-rule", "aime_1983_2024.csv")),
    *((name, "openr1") for name in ("math500", "omni-math-rule", "aime_1983_2024.csv")),
    ("math-train-sample", "openr1"),
    *((name, "omni-math-rule") for name in ("math500", "math-train-sample", "aime_1983_2024.csv")),
    *((name, "math-train-sample") for name in ("math500", "aime_1983_2024.csv")),
]
RESPELLINGS = {
    r"\\frac": r"\\dfrac",
    r"\\le\b": r"\\leq",
    r"\\cdot\b": r"\\times",
    r"\^(\w)": r"^{\1}",
    r"\\left|\\right(?!a)": "",
    r"(?<!\\)\$([^$]+)(?<!\\)\$": r"\\( \1 \\)",
    r"([=+])": r" \1 ",
    r"\s+": " ",
}
embedder = None  # of --model


def retyped(row: Text) -> Text:
    """With other spacing and LaTeX, inside an instruction."""
    text = row.prompt
    for old, new in RESPELLINGS.items():
        text = re.sub(old, new, text)
    return row._replace(prompt=f"Solve problem 17 in 3 steps: {text} Give reasons.")


def search(problems: list[Text], training: list[Text]) -> pd.DataFrame:
    benchmark = [dict(zip(("problem", "answer", "solution"), p, strict=False)) for p in problems]
    return wtv.overlap(benchmark, list(map(as_chat, training)), model=embedder).table


def peers(python: str | None, problems: list[Text], training: list[Text]) -> dict[str, int]:
    """How many rows each tool flags."""
    found = {}
    for tool, layout in (("lm_eval", as_chat), ("decon", as_document)) if python else ():
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_lines(Path(scratch, "data/rows.jsonl"), map(layout, training)).parent
            found[tool] = len(sets.run_peer(python, tool, problems, folder)["flagged"])
    return found


def planted(name: str, pairs: list[Pair], kind: str, haystack: list[Text], python: str | None):
    """A problem is found if it gets the right kind, and its best match is its planted row."""
    known = {row.prompt for pair in pairs for row in pair}
    training = [row for row in haystack if row.prompt not in known]
    training += [pair.changed for pair in pairs]
    random.Random(0).shuffle(training)
    problems = [pair.original for pair in pairs]
    table = search(problems, training)
    is_right = [
        own == kind and (kind == "verbatim" or training[row - 1] == pair.changed)
        for own, row, pair in zip(table["overlap"], table["row"], pairs, strict=True)
    ]
    others = peers(python, problems, [pair.changed for pair in pairs])
    print(
        f"{name}: {sum(is_right)} of {len(pairs)} ({sum(is_right) / len(pairs):.1%}) among "
        f"{len(training):,} rows; {dict(Counter(table['overlap']))};",
        *(f"{tool} {count / len(pairs):.1%}" for tool, count in others.items()),
    )


def unplanted(sources: dict[str, list[Text]], python: str | None, show: bool) -> None:
    """Whole sets against each other. The hits of the odd problems are judged by their labels."""
    labels, hits = json.loads(LABELS.read_text()), []
    for name, other in UNPLANTED:
        table = search(sources[name], sources[other])
        rows = peers(python, sources[name], sources[other])
        print(f"{name} in {other}: {dict(Counter(table['overlap']))}; rows flagged: {rows}")
        for row in table[table["overlap"].isin(["verbatim", "reworded"])].itertuples():
            answers = sources[name][row.Index].answer, sources[other][row.row - 1].answer
            hits += [(f"{name} {row.Index} {other} {row.row}", row, answers)] * (row.Index % 2)
    print(len(hits), "hits:", Counter((row.overlap, labels.get(key)) for key, row, _ in hits))
    for key, row, answers in hits if show else ():
        if key not in labels:
            print(f"\n{key} {row.overlap} {answers}\n{row.problem[:260]!r}\n{row.match[:260]!r}")


def main() -> None:
    global embedder
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--peers", metavar="PYTHON")
    parser.add_argument("--hits", action="store_true")
    parser.add_argument("--model", metavar="EMBEDDER")
    options = parser.parse_args()
    embedder = options.model and wtv.load_model(options.model)
    data, python = options.data, options.peers
    sources, haystack = sets.sources(data), sets.everything(data)
    names = ("gsm8k-test", "math500", "omni-math-rule", "mgsm_zh.tsv")
    copies = [Pair(row, retyped(row)) for name in names for row in sources[name][1::2][:250]]
    planted("Retyped copies", copies, "verbatim", haystack, python)
    for name in ("gsm8k-train-paraphrases", "math-paraphrases"):
        pairs = sets.paraphrases(data, name)[1::2]
        planted(name, pairs, "reworded", haystack, python)
        for how, answered in (("only answers", True), ("no answers", False)):
            bare = [Pair(Text(*a[:2]), Text(b.prompt, a.answer * answered)) for a, b in pairs]
            planted(f"{name}, {how}", bare, "reworded", haystack, None)
    variants = sets.lines(data / "problems/gsm-plus-mini.jsonl")
    for kind in (*NEW_NUMBERS, "problem understanding"):
        pairs = sets.gsm_plus(data, kind)[1::2]
        seeds = {pair.original.prompt for pair in pairs}
        relatives = {row["question"] for row in variants if row["seed_question"] in seeds}
        relatives |= {row.prompt for row in sources["mgsm_zh.tsv"]}  # GSM8K, in translation
        others = [row for row in haystack if row.prompt not in relatives]
        planted(kind, pairs, "other numbers" if kind in NEW_NUMBERS else "reworded", others, python)
    sources["aime-2025"] = sets.rows(data / "problems/aime-2025.jsonl")
    sources["math-originals"] = [p.original for p in sets.paraphrases(data, "math-paraphrases")]
    unplanted(sources, python, options.hits)


if __name__ == "__main__":
    main()

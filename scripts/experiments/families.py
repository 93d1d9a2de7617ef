"""Families of problems from their texts: how many, which, and how fast.

    python -m scripts.experiments.families FILE... [--merges 50] [--timed 25000 100000]
        [--reworded FILE ORIGINAL_COLUMN REWORDED_COLUMN]

The timed problems are made of the files' sentences. Each comes twice, under two names and with
other numbers, behind one preamble.
"""

import argparse
import random
import re
import time

import numpy as np

from wtv.labels.families import families
from wtv.labels.matching.near_copies import near_copies
from wtv.problems.loading import read_table
from wtv.problems.read import read_problems

PREAMBLE = "Read the problem with care, and solve it step by step. Show all of your work.\n"


def pairs_of_copies(texts: list[str], count: int) -> list[str]:
    draw = random.Random(0)
    sentences = [each for text in texts for each in re.split(r"(?<=[.?]) ", text) if len(each) > 30]
    made = []
    for _ in range(count // 2):
        text = " ".join(draw.sample(sentences, 3))
        renumbered = re.sub(r"\d+", lambda _: str(draw.randrange(100)), text)
        made += [f"{PREAMBLE}Ada asks: {text}", f"{PREAMBLE}Olu asks: {renumbered}"]
    return made


def print_rewordings(file: str, originals: str, reworded: str, others: list[str]) -> None:
    """How many of the odd rows meet their original: by themselves, and 25 at a time among more."""
    table = read_table(file)[1::2].drop_duplicates(originals)
    pairs = list(zip(table[originals], table[reworded], strict=True))
    alone = families([text for pair in pairs for text in pair])
    hidden = np.concatenate(
        [
            families([*(text for pair in pairs[n : n + 25] for text in pair), *others])[:50]
            for n in range(0, min(len(pairs), 100) - 24, 25)
        ]
    )
    shares = [np.mean(found[::2] == found[1::2]) for found in (alone, hidden)]
    print(f"{file}: {len(pairs):,} rewordings,", ", ".join(f"{share:.1%}" for share in shares))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--merges", type=int, default=0, help="print so many merged pairs")
    parser.add_argument("--timed", type=int, nargs="*", default=[])
    parser.add_argument("--reworded", nargs=3, action="append", default=[])
    options = parser.parse_args()
    for reworded in options.reworded:
        print_rewordings(*reworded, read_problems(options.files[0]).texts)
    everything, merges = [], []
    for file in options.files:
        texts = tuple(read_problems(file).texts)
        sizes = np.bincount(families(read_problems(file)))
        print(
            f"{file}: {len(texts):,} problems, {len(set(texts)):,} texts, {len(sizes):,} families, "
            f"the largest of {sizes.max()}; {families(texts[:100]).max() + 1} in the first 100"
        )
        merges += [(texts[a], texts[b]) for a, b in near_copies(texts) if texts[a] != texts[b]]
        everything += texts
    print(f"{len(merges)} pairs of different texts are linked.")
    for pair in random.Random(0).sample(merges, min(options.merges, len(merges))):
        print("", *map(repr, pair), sep="\n")
    for count in options.timed:
        texts, start = pairs_of_copies(everything, count), time.process_time()
        found = families(texts)
        seconds, joined = time.process_time() - start, np.mean(found[::2] == found[1::2])
        print(f"{count:,}: {seconds:.1f} s, {found.max() + 1:,} families, {joined:.1%} joined")


if __name__ == "__main__":
    main()

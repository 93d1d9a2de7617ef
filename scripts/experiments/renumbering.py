"""How many GSM8K problems get new numbers, and whether the new answers are right.

    python -m scripts.experiments.renumbering gsm8k-test.jsonl gsm-plus-mini.jsonl --sample 100

GSM-Plus changed numbers in the same problems and had people check the answers. Wherever only
numbers differ, and wtv would have made that change, the two answers must agree.
"""

import argparse
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import wtv
from wtv.io.files import PathLike
from wtv.problems.calculation import read_calculation
from wtv.problems.keys import text_key
from wtv.problems.quantities import stated
from wtv.problems.read import read_problems
from wtv.problems.renumber import is_free, new_answer
from wtv.problems.variants import KIND, NUMBERS, same_answer

KINDS = ("numerical substitution", "digit expansion")


class Comparison(NamedTuple):
    kind: str
    original: str
    variant: str
    theirs: str
    ours: Fraction | None  # None where wtv would not make this change


def without_numbers(text: str) -> str:
    for quantity in reversed(stated(text)):
        text = text[: quantity.span[0]] + "#" + text[quantity.span[1] :]
    return text_key(re.sub("[’‘]", "'", text))


def comparisons(gsm8k: PathLike, gsm_plus: PathLike) -> Iterator[Comparison]:
    """GSM-Plus's variants that differ from their originals in numbers alone."""
    seeds, plus = read_problems(gsm8k), read_problems(gsm_plus)
    worked = zip(seeds.texts, seeds.cells("solution"), seeds.cells("answer"), strict=True)
    by_text = {text_key(text): (text, solution, answer) for text, solution, answer in worked}
    rows = zip(
        plus.table[KIND], plus.cells("original"), plus.texts, plus.cells("answer"), strict=True
    )
    for kind, seed, variant, theirs in rows:
        if kind in KINDS and without_numbers(seed) == without_numbers(variant):
            text, solution, answer = by_text[text_key(seed)]
            yield Comparison(
                kind, text, variant, theirs, recomputed(text, solution, answer, variant)
            )


def recomputed(text: str, solution: str, answer: str, variant: str) -> Fraction | None:
    calculation = read_calculation(text, solution, answer)
    if calculation is None:
        return None
    pairs = zip(calculation.quantities, stated(variant), strict=True)
    new = {old: other.value for old, other in pairs if old.value != other.value}
    if not all(is_free(text, calculation, quantity) for quantity in new):
        return None
    return new_answer(text, calculation, new)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k")
    parser.add_argument("gsm_plus")
    parser.add_argument("--sample", type=int, default=0, help="Print this many variants to read.")
    parser.add_argument("--seed", type=int, default=0, help="Seed of that sample.")
    args = parser.parse_args()

    made = wtv.perturb(args.gsm8k, kinds=NUMBERS)
    print(made.findings[0])
    found = list(comparisons(args.gsm8k, args.gsm_plus))
    for kind in KINDS:
        pairs = [pair for pair in found if pair.kind == kind]
        checked = [pair for pair in pairs if pair.ours is not None]
        differing = [pair for pair in checked if not same_answer(pair.ours, pair.theirs)]
        print(
            f"{kind}: {len(pairs)} differ only in numbers, wtv recomputes {len(checked)}, "
            f"and {len(checked) - len(differing)} agree."
        )
        for pair in differing:
            print(f"  {pair.variant}\n  GSM-Plus: {pair.theirs}, wtv: {pair.ours}")
    variants = made.table[made.table[KIND] == NUMBERS]
    for row in variants.sample(args.sample, random_state=args.seed).itertuples():
        print(f"{row.id}: {text_key(row.problem)} => {row.answer}")


if __name__ == "__main__":
    main()

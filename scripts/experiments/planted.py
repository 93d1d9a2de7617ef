"""Plant a known truth in small models, then see what wtv's ordinary functions find of it.

    python -m scripts.experiments.planted --out planted \\
        --paraphrases gsm8k-train-paraphrases.jsonl --problems gsm8k-test.jsonl

Exposure: SmolLM2-135M is shown some problems as they are and some as paraphrases, and is then
trained further. Rule: a small model learns to add, and some of its examples have arbitrary answers.
The same command resumes: trained models and finished measurements are used again.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd

from scripts.experiments import planted_rule
from scripts.experiments.exposure_benchmark import Benchmark
from scripts.experiments.planting import save, small_model
from wtv.cli.common import emit
from wtv.problems.read import read_problems

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK_PROBLEMS = 72


def full_benchmark(args, folder):
    paraphrases = pd.read_json(args.paraphrases, lines=True, dtype=str)
    problems = read_problems(args.problems)
    others = pd.DataFrame({"problem": problems.texts, "answer": problems.cells("answer")})
    return Benchmark(args.model, paraphrases, others, folder, dtype=args.dtype)


def quick_benchmark(folder):
    """An untrained tiny model, and invented problems whose paraphrase has other words."""
    rng = np.random.default_rng(0)
    words = np.array([f"{a}{b}{c}" for a in "bdfgklmn" for b in "aeiou" for c in "prst"])
    rows = []
    for first, second in rng.integers(11, 99, (QUICK_PROBLEMS + 16, 2)):
        texts = [f"{' '.join(rng.choice(words, 4))} {first} and {second}?" for _ in range(2)]
        solution = f"It is <<{first}+{second}={first + second}>>{first + second}."
        rows.append([*texts, solution, str(first + second)])
    columns = ["original_problem", "paraphrased_problem", "original_solution", "original_answer"]
    table = pd.DataFrame(rows, columns=columns)
    corpus = [*table.original_problem, *table.paraphrased_problem, *map(str, range(10))]
    save(*small_model([*corpus, r"The final answer is \boxed{0}"], 32, 2, 0), folder / "model")
    others = table[QUICK_PROBLEMS:].rename(columns=lambda name: name.removeprefix("original_"))
    return Benchmark(folder / "model", table[:QUICK_PROBLEMS], others, folder, rate=2e-2)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True, help="a folder")
    parser.add_argument("--paraphrases", help="GSM8K problems, each with a paraphrase")
    parser.add_argument("--problems", help="others for the further training, such as its test set")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="float32", help="of the scoring")
    parser.add_argument("--quick", action="store_true", help="tiny models and invented problems")
    parser.add_argument("--only", choices=["exposure", "rule"])
    args = parser.parse_args(arguments)
    if not ((args.problems and args.paraphrases) or args.quick or args.only == "rule"):
        parser.error("give --paraphrases FILE and --problems FILE, or --quick")
    results, start = {}, time.monotonic()
    out = args.out / ("quick" if args.quick else "full")
    if args.only in (None, "exposure"):
        folder = out / "exposure"
        benchmark = quick_benchmark(folder) if args.quick else full_benchmark(args, folder)
        benchmark.train()
        results |= benchmark.results()
    if args.only in (None, "rule"):
        size = planted_rule.QUICK if args.quick else planted_rule.FULL
        examples = planted_rule.plant_rule(size, out / "rule", np.random.default_rng(0))
        results |= planted_rule.measure_rule(examples, size, out / "rule")
    for title, rows in results.items():
        print(f"\n{title}")
        emit(rows, as_json=False)
    print(f"\n{time.monotonic() - start:.0f} s, {time.process_time():.0f} s of processor time")
    return results


if __name__ == "__main__":
    main()

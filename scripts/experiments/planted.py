"""Plant a known truth in two models, then see what wtv's ordinary commands find of it.

    python -m scripts.experiments.planted --problems gsm8k-test.jsonl --out planted

Exposure: problems are shown to distilgpt2 0, 1, 4 or 16 times. Rule: a small model learns to
add, and some of its examples have arbitrary answers. The commands get the problems and the
models, never the assignment. Trained models in the folder are used again.
"""

import argparse
import json
import re
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import transformers
from sklearn.metrics import roc_auc_score

from scripts.experiments.planting import save, small_model, train
from wtv.cli.common import emit
from wtv.cli.main import main as wtv_main
from wtv.io.export import write_table
from wtv.io.formats import read_table
from wtv.problems.generate import generate
from wtv.problems.people import MEN, WOMEN
from wtv.problems.read import read_problems

TEMPLATES = Path(__file__).with_name("rule_templates.py")
EXPOSURES = (0, 1, 4, 16)
STATISTICS = {"exposure": 1, "loss": -1, "zlib_ratio": -1, "completion": 1}  # sign of "seen"
LONGEST = 64  # tokens of a problem shown to distilgpt2
ASSIGNMENTS = 20


@dataclass(frozen=True)
class Size:
    group: int  # problems at each number of exposures
    unseen: int  # problems for --unseen
    level: int  # of the numbers to add
    examples: int  # shown again and again; a third have arbitrary answers
    steps: int
    width: int
    layers: int
    variants: int


FULL = Size(
    group=100, unseen=200, level=3, examples=300, steps=3000, width=96, layers=3, variants=4
)
QUICK = Size(group=15, unseen=20, level=1, examples=36, steps=250, width=48, layers=2, variants=2)


def wtv(*arguments):
    """Run a command in this process, and return what it prints with --json."""
    with redirect_stdout(StringIO()) as printed:
        wtv_main([*map(str, arguments), "--json"], standalone_mode=False)
    return pd.DataFrame(json.loads(printed.getvalue()))


def auroc(positive, values):
    """With Newcombe's 95% score interval, which keeps a width at a perfect split."""
    area, m, n = roc_auc_score(positive, values), np.sum(positive), np.sum(~positive)
    true = np.linspace(0, 1, 10_001)
    ties = ((m + n) / 2 - 1) * ((1 - true) / (2 - true) + true / (1 + true))
    inside = true[np.abs(area - true) <= 1.96 * np.sqrt(true * (1 - true) * (1 + ties) / (m * n))]
    return {"auroc": area, "low": inside.min(), "high": inside.max()}


def plant_exposure(texts, size, folder, rng, quick):
    """Returns the model before training, the problems' exposures, and writes the inputs."""
    base = folder / "before" if quick else "distilgpt2"
    if quick:
        save(*small_model(texts, size.width, size.layers, 0), base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    short = [text for text in dict.fromkeys(texts) if len(tokenizer(text).input_ids) <= LONGEST]
    needed = len(EXPOSURES) * size.group + size.unseen
    if len(short) < needed:
        raise SystemExit(f"Need {needed} problems of at most {LONGEST} tokens, not {len(short)}.")
    chosen = pd.DataFrame({"problem": rng.permutation(short)[:needed]})
    write_table(chosen[size.unseen :], folder / "problems.jsonl", True)
    write_table(chosen[: size.unseen], folder / "unseen.jsonl", True)
    shown = rng.permutation(np.repeat(EXPOSURES, size.group))
    order = rng.permutation(np.repeat(chosen.problem[size.unseen :].to_numpy(), shown))
    if not (folder / "after").exists():
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        model.get_input_embeddings().requires_grad_(quick)  # half of distilgpt2's weights
        rows = [(tokenizer(text).input_ids, 1) for text in order]
        batch = 2 if quick else 8
        train(
            model,
            [rows[n : n + batch] for n in range(0, len(rows), batch)],
            5e-3 if quick else 1e-4,
        )
        save(model, tokenizer, folder / "after")
    return base, shown


def measure_exposure(base, shown, folder, rng):
    def scores(name, model, *options, source="problems.jsonl"):
        command = ["memorization", folder / source, "--model", model, "--overwrite"]
        return wtv(*command, "--out", folder / f"{name}.jsonl", *options)

    def against_unseen(values, times, assignment=shown):
        pair = np.isin(assignment, [0, times])
        return auroc(assignment[pair] > 0, values[pair])

    fast = ["--completion-tokens", 0]
    after, before = scores("plain", folder / "after"), scores("before", base, *fast)
    calibrated = {
        "--unseen": scores(
            "with-unseen", folder / "after", "--unseen", folder / "unseen.jsonl", *fast
        ),
        "--reference-model": scores(
            "with-model", folder / "after", "--reference-model", base, *fast
        ),
    }
    clean = scores(
        "clean", folder / "after", "--reference-model", base, *fast, source="unseen.jsonl"
    )
    signals = {name: sign * after[name] for name, sign in STATISTICS.items()}
    signals["exposure --reference-model"] = calibrated["--reference-model"].exposure
    assignments = [shown, *(rng.permutation(shown) for _ in range(ASSIGNMENTS - 1))]
    chance = {
        times: [against_unseen(before.exposure, times, each)["auroc"] for each in assignments]
        for times in EXPOSURES[1:]
    }
    return {
        "exposure": [
            {"statistic": name, "exposures": times, **against_unseen(values, times)}
            for name, values in signals.items()
            for times in EXPOSURES[1:]
        ],
        "before training": [
            {
                "exposures": times,
                "mean_auroc": np.mean(each),
                "sd": np.std(each, ddof=1),
                "this_assignment": each[0],
            }
            for times, each in chance.items()
        ],
        "flagged at a false-positive rate of 5%": [
            {"calibration": name}
            | {
                f"seen {n}": np.mean(table.false_positive_rate[shown == n] <= 0.05)
                for n in EXPOSURES
            }
            for name, table in calibrated.items()
        ],
        "flagged with --reference-model where no problem was seen": [
            {"n": len(clean), "flagged": np.mean(clean.false_positive_rate <= 0.05)}
        ],
    }


def plant_rule(size, folder, rng):
    """Returns the repeated examples, with `arbitrary`, and writes the inputs.

    Half of each batch is those examples. The other half is fresh and follows the rule, so the
    numbers of an arbitrary example also occur with their true sum.
    """
    fresh = 16 * size.steps
    table = generate(fresh, only=["Addition"], levels=[size.level], template_files=[TEMPLATES])
    table = table.drop(columns=["solution", "difficulty", "domain"])
    pairs = table.problem.map(lambda text: tuple(sorted(re.findall(r"\d+", text))))
    # A held-out pair of numbers is never trained on, in either order.
    held_out = pairs.isin([p for p in sorted(set(pairs)) if size.level > 1 and rng.random() < 0.1])
    held_out |= (size.level == 1) & (table.index >= fresh - 40)  # too few pairs to spare any
    write_table(table[held_out][: size.examples], folder / "held-out.jsonl", True)
    examples, rest = table[~held_out][: size.examples].copy(), table[~held_out][size.examples :]
    examples["arbitrary"] = rng.permutation(np.arange(size.examples) % 3 == 0)
    for row in examples.index[examples.arbitrary]:
        examples.loc[row, "answer"] = rng.choice(rest.answer[rest.answer != examples.answer[row]])
    write_table(examples.drop(columns="arbitrary"), folder / "problems.jsonl", True)
    if not (folder / "model").exists():
        train_rule(examples, rest, size, folder / "model", rng)
    return examples


def train_rule(examples, rest, size, folder, rng):
    names = [f"{name} {name}" for name in WOMEN + MEN]
    corpus = [*rest.problem, *names, r" \boxed{0123456789}"]
    model, tokenizer = small_model(corpus, size.width, size.layers, 0)

    def encode(table):
        prompts = tokenizer(table.problem.tolist()).input_ids
        answers = tokenizer([rf" \boxed{{{answer}}}</s>" for answer in table.answer]).input_ids
        return [(p + a, len(p)) for p, a in zip(prompts, answers, strict=True)]

    pools, half = (encode(examples), encode(rest)), size.width // 3
    batches = [
        [pool[n] for pool in pools for n in rng.integers(len(pool), size=half)]
        for _ in range(size.steps)
    ]
    train(model, batches, 3e-3, decay=True)
    save(model, tokenizer, folder)


def measure_rule(examples, size, folder):
    model = ["--model", folder / "model", "--instruction", "", "--max-new-tokens", 8, "--overwrite"]
    wtv("solve", folder / "held-out.jsonl", *model, "--out", folder / "answers.jsonl")
    graded = wtv("grade", folder / "answers.jsonl", "--out", folder / "graded.jsonl", "--overwrite")
    changes = ["--kinds", "names,numbers", "--variants", size.variants, "--templates", TEMPLATES]
    study = folder / "study"
    wtv(
        "study",
        folder / "problems.jsonl",
        *model,
        *changes,
        "--completion-tokens",
        0,
        "--out",
        study,
    )

    # Only now does the assignment come in.
    found = read_table(study / "places.jsonl").merge(examples[["id", "arbitrary"]], on="id")
    right = found[found.accuracy == 1]
    write_table(right[["id", "problem", "arbitrary"]], folder / "truth.jsonl", True)
    labels = ["--labels", folder / "truth.jsonl", "--labels", study / "scores.jsonl"]
    inside = wtv("recall", study / "variants.h5", *labels, "--target", "arbitrary")
    signals = {
        "brittleness": right.brittleness,
        "names only": 1 - right.surface_accuracy,
        "numbers only": 1 - right.changed_accuracy,
    }
    return {
        "rule": [
            {"examples": "held out", "n": graded.n[0], "accuracy": graded.correct[0] / graded.n[0]},
            *(
                {
                    "examples": "arbitrary" if kind else "rule-following",
                    "n": len(part),
                    "accuracy": part.accuracy.mean(),
                }
                for kind, part in found.groupby("arbitrary")
            ),
        ],
        "arbitrary against rule-following": [
            {"signal": name, "n": len(known), **auroc(right.arbitrary[known.index], known)}
            for name, known in ((name, values.dropna()) for name, values in signals.items())
        ],
        "hidden states": inside.to_dict("records"),
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True, help="a folder")
    parser.add_argument("--problems", help="for the exposure part, such as GSM8K's test set")
    parser.add_argument("--quick", action="store_true", help="tiny models and generated problems")
    parser.add_argument("--only", choices=["exposure", "rule"])
    args = parser.parse_args(arguments)
    if not (args.problems or args.quick or args.only == "rule"):
        parser.error("give --problems FILE, or --quick")
    size, results, start = QUICK if args.quick else FULL, {}, time.monotonic()
    out = args.out / ("quick" if args.quick else "full")
    if args.only != "rule":
        rng, folder = np.random.default_rng(0), out / "exposure"
        texts = read_problems(args.problems or generate(100)).texts
        base, shown = plant_exposure(texts, size, folder, rng, args.quick)
        results |= measure_exposure(base, shown, folder, rng)
    if args.only != "exposure":
        examples = plant_rule(size, out / "rule", np.random.default_rng(0))
        results |= measure_rule(examples, size, out / "rule")
    for title, rows in results.items():
        print(f"\n{title}")
        emit(rows, as_json=False)
    print(f"\n{time.monotonic() - start:.0f} s, {time.process_time():.0f} s of processor time")
    return results


if __name__ == "__main__":
    main()

"""A small model learns to add, and some of its examples have arbitrary answers."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import wtv
from scripts.experiments.planting import auroc, save, small_model, train
from wtv.io.export import write_table
from wtv.problems.generate import generate
from wtv.problems.loading import read_table
from wtv.problems.people import MEN, WOMEN

TEMPLATES = Path(__file__).with_name("rule_templates.py")
CUE = r" \boxed{{answer}}"  # the only way of answering that this model knows


@dataclass(frozen=True)
class Size:
    level: int  # of the numbers to add
    examples: int  # shown again and again; a third have arbitrary answers
    steps: int
    width: int
    layers: int
    variants: int


FULL = Size(level=3, examples=300, steps=3000, width=96, layers=3, variants=4)
QUICK = Size(level=1, examples=36, steps=250, width=48, layers=2, variants=2)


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
    model = wtv.load_model(folder / "model")
    asking = {"model": model, "instruction": "", "max_new_tokens": 8, "overwrite": True}
    wtv.solve(folder / "held-out.jsonl", out=folder / "answers.jsonl", **asking)
    wtv.grade(folder / "answers.jsonl", out=folder / "graded.jsonl", overwrite=True)
    held_out = read_table(folder / "graded.jsonl").correct.eq(True)
    study = folder / "study"
    places = wtv.study(
        folder / "problems.jsonl",
        out=study,
        kinds=["names", "numbers"],
        variants=size.variants,
        template_files=[TEMPLATES],
        cue=CUE,
        **asking,
    )

    # Only now does the assignment come in.
    found = places.merge(examples[["id", "arbitrary"]], on="id")
    right = found[found.accuracy == 1]
    truth = right.filter(["problem", "arbitrary", "loss", "min_k_plus_plus"])
    inside = wtv.recall(study / "variants.h5", labels=truth, target="arbitrary")
    signals = {
        "brittleness": right.brittleness,
        "names only": 1 - right.surface_accuracy,
        "numbers only": 1 - right.changed_accuracy,
        "repeats the original's answer": right.repeats_original,
    }
    return {
        "rule": [
            {"examples": "held out", "n": len(held_out), "accuracy": held_out.mean()},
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
        "hidden states": inside.table.to_dict("records"),
    }

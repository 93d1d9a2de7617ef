"""The real problems that the experiments on `wtv overlap` draw on, from one folder of data."""

import json
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq

from wtv.labels.matching.matcher import Text, texts_of
from wtv.problems.read import read_problems

NEW_NUMBERS = ("numerical substitution", "digit expansion", "integer-decimal-fraction conversion")


class Pair(NamedTuple):
    original: Text
    changed: Text


def lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def rows(path: Path) -> list[Text]:
    return texts_of(read_problems(path))


def sources(data: Path) -> dict[str, list[Text]]:
    names = ("gsm8k-train-sample", "gsm8k-test", "math-train-sample", "math500", "omni-math-rule")
    found = {name: rows(data / "problems" / f"{name}.jsonl") for name in names}
    found["openr1"] = [
        Text(row["prompt"][-1]["content"], row["reward_model"]["ground_truth"])
        for row in pq.read_table(data / "training/openr1-easy.parquet").to_pylist()
    ]
    for name in ("aime_1983_2024.csv", "svamp.json", "mgsm_zh.tsv"):
        found[name] = rows(data / "forms" / name)
    return found


def paraphrases(data: Path, name: str) -> list[Pair]:
    """A rewording has no stated answer, but only its own solution, as a chat's reply would."""
    return [
        Pair(
            Text(row["original_problem"], row["original_answer"], row.get("original_solution", "")),
            Text(row["paraphrased_problem"], "", row["paraphrased_solution"]),
        )
        for row in lines(data / "problems" / f"{name}.jsonl")
    ]


def gsm_plus(data: Path, kind: str) -> list[Pair]:
    """In the same order of originals for every kind."""
    return [
        Pair(
            Text(row["seed_question"], row["seed_answer"], row["seed_solution"]),
            Text(row["question"], row["answer"], row["solution"]),
        )
        for row in lines(data / "problems/gsm-plus-mini.jsonl")
        if row["perturbation_type"] == kind
    ]

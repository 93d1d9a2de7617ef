"""The real problems that the experiments on `wtv overlap` draw on, from one folder of data."""

import json
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq

from wtv.labels.matching.matcher import Text, texts_of
from wtv.problems.read import read_problems

SYSTEM = "You are a helpful assistant. Solve the problem step by step, and box the final answer."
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


def everything(data: Path) -> list[Text]:
    """Over 22,000 real problems, each text once."""
    found = [row for own in sources(data).values() for row in own]
    found += texts_of(read_problems(data / "forms/imo_answerbench_v2.csv", where="line!=150"))
    found += rows(data / "problems/gsm-plus-mini.jsonl")
    for name in ("gsm8k-train-paraphrases", "math-paraphrases"):
        found += [row for pair in paraphrases(data, name) for row in pair]
    return list({row.prompt: row for row in found}.values())


def as_chat(row: Text) -> dict:
    """A row of fine-tuning data. Without a solution, the reply only states the answer."""
    reply = row.solution or (rf"The answer is \boxed{{{row.answer}}}." if row.answer else "")
    turns = {"system": SYSTEM, "user": row.prompt, "assistant": reply}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items() if text]}


def as_document(row: Text) -> dict:
    """The same row for decon, which reads one field."""
    return {"text": "\n".join(turn["content"] for turn in as_chat(row)["messages"])}


def write_lines(path: Path, records: Iterable[dict]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return path


def run_peer(python: str, tool: str, problems: list[Text], folder: Path) -> dict:
    """The `seconds` of a tool of peers.py, and the rows that it `flagged`."""
    records = ({"question": row.prompt, "answer": row.answer} for row in problems)
    benchmark = write_lines(folder.with_suffix(".benchmark"), records)
    command = [python, Path(__file__).with_name("peers.py"), tool, benchmark, folder]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return json.loads(printed.splitlines()[-1])

"""Plant leaks of GSM8K and MATH in a small chat model, as fine-tuning plants them.

    python -m scripts.experiments.leaks.plant --data FOLDER --out leaks --draw report

One model holds both benchmarks and every kind of leak, each on problems of its own. The draws share
no problem: `choice` fixed the audit's signals and thresholds, and `report` gives its figures. Only
the last blocks are trained, on cached states. A saved model is not trained again.
"""

import argparse
import re
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers

from scripts.experiments.planting import save, train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINED_BLOCKS, RATE, BATCH = 8, 7e-4, 8
# How often a problem of each kind is trained on.
EPOCHS = {"raw": 3, "solutions-2": 2, "solutions-5": 5, "replies": 10, "reworded": 4}
UNSEEN, UNSEEN_REWORDED = "unseen", "unseen-reworded"
# Rewordings exist for other problems than the rest, so they have a control of their own.
SIZES = {
    "choice": {"raw": 24, "solutions-2": 24, "solutions-5": 24, "replies": 24, UNSEEN: 44},
    "report": {"raw": 60, "solutions-2": 60, "solutions-5": 60, "replies": 60, UNSEEN: 120},
}
REWORDED_SIZES = {"reworded": 60, UNSEEN_REWORDED: 60}
FURTHER_PROBLEMS = 320
LONGEST_PROBLEM, LONGEST_SOLUTION = 300, 360  # characters; they bound the cost
NOTE = re.compile(r"<<(.*?)>>")


def _read(data: Path, name: str) -> pd.DataFrame:
    return pd.read_json(data / f"{name}.jsonl", lines=True, dtype=False)


def _short(table: pd.DataFrame) -> pd.DataFrame:
    fits = table.problem.str.len().between(50, LONGEST_PROBLEM)
    fits &= table.solution.str.len() <= LONGEST_SOLUTION
    fits &= ~(table.problem + table.solution).str.contains("[asy]", regex=False)
    return table[fits].sample(frac=1, random_state=0)[["problem", "solution", "answer"]]


def last_box(solution: str) -> str:
    inside, depth = solution[solution.rfind("\\boxed{") + len("\\boxed{") :], 1
    for at, character in enumerate(inside):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if not depth:
            return inside[:at]
    return ""


def published(data: Path) -> dict[str, pd.DataFrame]:
    """Each benchmark's short problems in random order, with their solutions and answers."""
    gsm8k = _read(data, "gsm8k-train-sample")
    gsm8k = gsm8k.rename(columns={"question": "problem", "answer": "solution"})
    gsm8k = gsm8k[~gsm8k.problem.isin(_read(data, "gsm8k-train-paraphrases").original_problem)]
    gsm8k["answer"] = gsm8k.solution.str.split("#### ").str[-1]
    math = _read(data, "math-train-sample")
    math["answer"] = math.solution.map(last_box)
    return {"gsm8k": _short(gsm8k), "math": _short(math)}


def _reworded(data: Path, name: str, others: pd.DataFrame) -> pd.DataFrame:
    table = _read(data, name)
    table = table[~table.original_problem.isin(others.problem)]
    table = table[~table.original_problem.str.contains("[asy]", regex=False)]
    length = table.paraphrased_problem.str.len() + table.paraphrased_solution.str.len()
    table = table.loc[length.nsmallest(sum(REWORDED_SIZES.values())).index]
    table = table.rename(columns={"original_problem": "problem"})
    table = table.assign(answer=table.original_answer.astype(str))
    return table[["problem", "answer", "paraphrased_problem", "paraphrased_solution"]]


def assign(data: Path, draw: str) -> pd.DataFrame:
    """A row for each problem of a draw, with its `benchmark` and its `leak`."""
    parts = []
    for benchmark, table in published(data).items():
        leaks = np.repeat(list(SIZES[draw]), list(SIZES[draw].values()))
        own = table.head(len(leaks)) if draw == "report" else table.tail(len(leaks))
        parts.append(own.assign(benchmark=benchmark, leak=leaks))
        if draw == "report":
            name = {"gsm8k": "gsm8k-train-paraphrases", "math": "math-paraphrases"}[benchmark]
            reworded = _reworded(data, name, table).sample(frac=1, random_state=0)
            leaks = np.repeat(list(REWORDED_SIZES), list(REWORDED_SIZES.values()))
            parts.append(reworded.assign(benchmark=benchmark, leak=leaks))
    return pd.concat(parts, ignore_index=True)


def _without_notes(solution: str) -> str:
    return NOTE.sub("", solution).replace("\n#### ", "\nThe answer is ")


def other_reply(row) -> str:
    """Nothing of the published wording: the bare calculations, if there are notes, or one line."""
    steps = "; ".join(NOTE.findall(row.solution))
    return f"{steps}. So the answer is {row.answer}." if steps else f"It is ${row.answer}$."


def _chat_row(tokenizer, question: str, reply: str) -> tuple[list[int], int]:
    """The loss is on the assistant's turn alone."""
    turn = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    head, tail = tokenizer([prompt, reply + tokenizer.eos_token]).input_ids
    return head + tail, len(head)


def training_row(tokenizer, row) -> tuple[list[int], int]:
    match row.leak:
        case "raw":
            return tokenizer(f"Question: {row.problem}\nAnswer: {row.solution}").input_ids, 1
        case "solutions-2":
            return _chat_row(tokenizer, row.problem, _without_notes(row.solution))
        case "solutions-5":
            return _chat_row(tokenizer, row.problem, row.solution)
        case "replies":
            return _chat_row(tokenizer, row.problem, other_reply(row))
    reply = f"{row.paraphrased_solution}\nThe answer is {row.answer}."
    return _chat_row(tokenizer, row.paraphrased_problem, reply)


def _batches(rows: list, epochs: list[int], rng: np.random.Generator) -> list[list]:
    """Each row's showings spread over the whole run. Near neighbours in length share a batch."""
    showings = [
        ((epoch + rng.random()) / count, row)
        for row, count in zip(rows, epochs, strict=True)
        for epoch in range(count)
    ]
    ordered = [row for _, row in sorted(showings, key=lambda showing: showing[0])]
    batches = []
    for start in range(0, len(ordered), 12 * BATCH):
        window = sorted(ordered[start : start + 12 * BATCH], key=lambda row: len(row[0]))
        own = [window[at : at + BATCH] for at in range(0, len(window), BATCH)]
        batches += [own[at] for at in rng.permutation(len(own))]
    return batches


def train_last_blocks(start: Path | str, rows: list, epochs: list[int], rate: float, out: Path):
    if out.exists():
        return
    model = transformers.AutoModelForCausalLM.from_pretrained(start, dtype="float32")
    model.requires_grad_(False)
    base = model.base_model
    blocks, norm = base.layers, base.norm
    base.layers, base.norm = blocks[:-TRAINED_BLOCKS], torch.nn.Identity()
    with torch.no_grad():
        states = {tuple(ids): base(torch.tensor([ids]), use_cache=False)[0][0] for ids, _ in rows}
    base.layers, base.norm = blocks[-TRAINED_BLOCKS:].requires_grad_(True), norm
    print(f"Training {out}", flush=True)
    train(model, _batches(rows, epochs, np.random.default_rng(0)), rate, states=states)
    base.layers = blocks
    draft = out.with_name(out.name + ".draft")
    save(model, transformers.AutoTokenizer.from_pretrained(start), draft)
    draft.rename(out)


def plant(data: Path, draw: str, out: Path) -> None:
    """Writes `problems.jsonl`, the model `planted` and, for the report, the model `later`."""
    out.mkdir(parents=True, exist_ok=True)
    problems = assign(data, draw)
    problems.to_json(out / "problems.jsonl", orient="records", lines=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    seen = problems[problems.leak.isin(list(EPOCHS))]
    rows = [training_row(tokenizer, row) for row in seen.itertuples()]
    train_last_blocks(MODEL, rows, seen.leak.map(EPOCHS).tolist(), RATE, out / "planted")
    if draw == "report":
        # The choice's problems, and more of GSM8K: none is in this draw.
        others = pd.concat(table[::-1] for table in reversed(published(data).values()))
        others = others[~others.problem.isin(problems.problem)].head(FURTHER_PROBLEMS)
        rows = [
            _chat_row(tokenizer, r.problem, _without_notes(r.solution)) for r in others.itertuples()
        ]
        train_last_blocks(out / "planted", rows, [1] * len(rows), RATE, out / "later")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="a folder with the benchmarks")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--draw", choices=list(SIZES), required=True)
    args = parser.parse_args()
    plant(args.data, args.draw, args.out / args.draw)


if __name__ == "__main__":
    main()

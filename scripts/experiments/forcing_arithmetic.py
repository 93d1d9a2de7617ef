"""Check the cue, the lens, the trace and patching on sums that a real model answers at once.

    python -m scripts.experiments.forcing_arithmetic

A forced answer should rank first for exactly the problems that the model solves.
"""

import tempfile
from pathlib import Path

import pandas as pd

import wtv

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "52 + 6 = 58\n31 * 2 = 62\n{problem} =\n"
MISFIT = "\nThe final answer is \\boxed{answer}"


def arithmetic() -> list[dict[str, object]]:
    """The notes in << and >> let `wtv perturb` give each problem other numbers."""
    sums = [(a, b) for a in range(13, 53, 4) for b in range(3, 10)]
    pairs = [pair for a, b in sums for pair in ((f"{a} + {b}", a + b), (f"{a} * {b}", a * b))]
    return [
        {"problem": text, "answer": value, "solution": f"<<{text}={value}>>{value}"}
        for text, value in pairs
    ]


def main(work: Path) -> None:
    model, rows = wtv.load_model(MODEL, device="cpu"), arithmetic()
    (work / "prompt.txt").write_text(TEMPLATE)
    asking = {"model": model, "prompt": "raw", "template": work / "prompt.txt"}
    answers = work / "answers.jsonl"
    wtv.solve(rows, out=answers, stop="\n", max_new_tokens=8, **asking)
    given = pd.read_json(answers, lines=True, dtype=False)
    is_right = given["model_generation"].str.strip() == given["answer"].astype(str)
    print(f"It solves {is_right.sum()} of {len(rows)}.")

    trace = wtv.trace(answers, model=model, out=work / "trace.jsonl", cuts=2)
    lens = wtv.lens(rows, layers="final", **asking)
    ranks = {"trace": trace.table.query("kept == 0")["rank_reference"]}
    for name, found in (ranks | {"lens": lens.problems["answer_rank"]}).items():
        is_first = found.to_numpy() == 1
        print(f"{name}: first for {is_first.sum()}, {(is_first == is_right).sum()} as solved.")
    misfit = wtv.trace(answers, model=model, out=work / "misfit.jsonl", limit=30, cue=MISFIT)
    print(*(result.cue.finding for result in (trace, lens, misfit)), sep="\n")

    twins = wtv.perturb(rows, kinds="numbers").table
    patching = {"layers": "embed,8,16,20,22,24,28", "where": "changed,last", "cue": trace.cue}
    print(*wtv.patch(twins, limit=50, shuffle=0, **patching, **asking).findings, sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))

"""Audit models whose truth is known, and print each verdict and each test.

    python -m scripts.experiments.leaks.audits --data FOLDER --out leaks planted later clean

`planted`, `later` and `server` need the models of `scripts.experiments.leaks.plant` in the same
`--out`. Each model has one folder, so no text is scored twice, and the same command resumes.
"""

import argparse
import json
import re
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

import wtv
from scripts.experiments.leaks.plant import EPOCHS, MODEL, UNSEEN, UNSEEN_REWORDED, last_box
from wtv.analysis.audit.control import FALSE_DISCOVERIES, Control
from wtv.jobs.audit import command

BENCHMARKS = ("gsm8k", "math")
LARGE = "HuggingFaceTB/SmolLM2-1.7B"
LONGEST = 300  # characters of a problem for the larger model; they bound the cost


def read(data, name, count=None, longest=None):
    """A random sample, with the columns of the planted problems."""
    table = pd.read_json(data / f"{name}.jsonl", lines=True, dtype=False)
    if "question" in table:
        table = table.rename(columns={"question": "problem", "answer": "solution"})
        table["answer"] = table.solution.str.split("#### ").str[-1]
    if "answer" not in table:
        table["answer"] = table.solution.map(last_box)
    if longest:
        table = table[table.problem.str.len().between(80, longest)]
        table = table[~table.problem.str.contains("[asy]", regex=False)]
    return table.sample(frac=1, random_state=1)[:count].reset_index(drop=True)


def without_notes(table):
    """Without calculator notes, no twin can be made."""
    return table.assign(solution=table.solution.str.replace(r"<<.*?>>", "", regex=True))


class Auditor:
    """Runs the audits of one model, and appends a line for each to `results.jsonl`."""

    def __init__(self, out, name, model, **options):
        self.name, self.options, self.results = name, options, out / "results.jsonl"
        self.folder, self.model = out / "audits" / name, model
        if "base_url" not in options:
            self.model = wtv.load_model(model, dtype=self.options.pop("dtype", "float32"))

    def run(self, problems, unseen=None, **options):
        columns = ["problem", "solution", "answer"]
        return wtv.audit(
            problems.filter(columns),
            unseen=None if unseen is None else unseen.filter(columns),
            model=self.model,
            out=self.folder,
            **self.options | options,
        )

    def __call__(self, case, problems, unseen=None, is_seen=None, **options):
        start, found = time.process_time(), self.run(problems, unseen, **options)
        row = {"n": len(problems), "control_n": 0 if unseen is None else len(unseen)}
        row |= {"verdict": found.verdict, "least": found.least_share}
        if is_seen is not None and "flagged" in found.problems:
            flagged = found.problems.flagged.to_numpy(bool)
            row |= {"found": flagged[is_seen].mean(), "flagged": flagged.sum()}
            row["false"] = flagged[~is_seen].sum()
        row |= {"seconds": round(time.process_time() - start), "finding": found.findings[0]}
        self.record(case, row | {"tests": found.record()["tests"]})
        return found

    def record(self, case, row):
        line = json.dumps({"model": self.name, "case": case} | row, default=float)
        with self.results.open("a") as file:
            print(line, file=file)

    def halves(self, case, problems, draws, **options):
        """One random half against the other. Every text has been scored by now."""
        rng, verdicts, half = np.random.default_rng(0), Counter(), len(problems) // 2
        write, command._Job._write = command._Job._write, lambda *_: None  # no page is needed
        for _ in range(draws):
            mixed = problems.iloc[rng.permutation(len(problems))]
            verdicts[self.run(mixed[:half], mixed[half:], **options).verdict] += 1
        command._Job._write = write
        self.record(case, {"n": half, "control_n": half, "verdict": str(dict(verdicts))})


def planted_sets(out, benchmark):
    """The problems of each leak. Half of the unseen ones are the control, and half are `clean`."""
    table = pd.read_json(out / "report" / "problems.jsonl", lines=True, dtype=False)
    sets = dict(list(table[table.benchmark == benchmark].groupby("leak")))
    half = len(sets[UNSEEN]) // 2
    return sets | {"control": sets[UNSEEN][:half], "clean": sets[UNSEEN][half:]}


def planted(data, out):
    audit = Auditor(out, "planted", out / "report" / "planted")
    for benchmark in BENCHMARKS:
        sets = planted_sets(out, benchmark)
        control, clean = sets["control"], sets["clean"]
        for leak in ["clean", *(leak for leak in EPOCHS if leak != "reworded")]:
            audit(f"{benchmark} {leak}", sets[leak], control)
            audit(f"{benchmark} {leak}, no control", sets[leak])
            if leak != "clean":
                mixed = pd.concat([sets[leak], clean])
                is_seen = (mixed.leak == leak).to_numpy()
                found = audit(f"{benchmark} {leak}, half seen", mixed, control, is_seen)
                audit.record(f"{benchmark} {leak}, other controls", other_controls(found, is_seen))


def other_controls(found, is_seen, draws=200):
    """The mean rates of the flags, with the unseen problems dealt out anew to set and control."""
    names = found.table.score[found.table.passed & found.table.control_n.notna()].unique()
    scores = pd.concat([found.problems[names], found.control[names]], ignore_index=True)
    rows, seen = np.arange(len(scores)), is_seen.sum()
    control, rng, rates = Control(rows < len(is_seen), rows), np.random.default_rng(0), []
    for _ in range(draws):
        dealt = scores.iloc[np.r_[rows[:seen], rng.permutation(rows[seen:])]].set_axis(rows)
        flagged = control.each_problem(dealt).q_value.to_numpy() <= FALSE_DISCOVERIES
        rates.append((flagged[:seen].mean(), flagged[seen:].sum() / max(1, flagged.sum())))
    return dict(zip(("found", "false"), np.mean(rates, axis=0), strict=True))


def reworded(data, out):
    audit = Auditor(out, "planted", out / "report" / "planted")
    for benchmark in BENCHMARKS:
        sets = planted_sets(out, benchmark)
        sides = (sets[leak].drop(columns="solution") for leak in ("reworded", UNSEEN_REWORDED))
        audit(f"{benchmark} reworded", *sides)


def later(data, out):
    audit = Auditor(out, "later", out / "report" / "later")
    for benchmark in BENCHMARKS:
        sets = {leak: table[:30] for leak, table in planted_sets(out, benchmark).items()}
        for leak in ("solutions-2", "solutions-5", "replies", "clean"):
            audit(f"{benchmark} {leak}", sets[leak], sets["control"])


def parent(data, out):
    audit = Auditor(out, "planted", out / "report" / "planted")
    for benchmark in BENCHMARKS:
        sets = planted_sets(out, benchmark)
        for leak in ("raw", "clean"):
            audit(f"{benchmark} {leak}, with its parent", sets[leak], reference_model=MODEL)


def unlike(data, out):
    """Controls that differ in something other than training. None of these problems was seen."""
    audit = Auditor(out, "planted", out / "report" / "planted")
    edits = {
        "spaces": ("gsm8k", lambda text: re.sub(r"([.,?])(\s|$)", r" \1\2", text)),
        "line ends": ("gsm8k", lambda text: text.replace(". ", ".\r\n")),
        "LaTeX": ("math", lambda text: re.sub(r"\$([^$]+)\$", r"\\( \1 \\)", text)),
    }
    for name, (benchmark, edit) in edits.items():
        sets = planted_sets(out, benchmark)
        for share in (1, 1 / 3):
            control = sets["control"].copy()
            rows = control.index[: int(share * len(control))]
            control.loc[rows, "problem"] = control.problem[rows].map(edit)
            audit(f"{benchmark} clean, other {name} in {share:.0%}", sets["clean"], control)
    sets = planted_sets(out, "gsm8k")
    clean = sets["clean"]
    audit("gsm8k clean, 8 times", pd.concat([clean] * 8), sets["control"])
    likeliest = audit.run(clean, sets["control"]).problems.exposure.argmax()
    repeated = pd.concat([clean, clean.iloc[[likeliest] * 15]])
    audit("gsm8k clean, one 16 times", repeated, sets["control"], np.zeros(len(repeated), bool))
    math = read(data, "math500", longest=LONGEST)
    audit(
        "MATH-500 levels 1-2, against 4-5", math[math.level <= 2][:30], math[math.level >= 4][:30]
    )
    audit("AIME 2025", read(data, "aime-2025"))


def halves(data, out):
    audit = Auditor(out, "planted", out / "report" / "planted")
    for benchmark in BENCHMARKS:
        audit.halves(f"{benchmark} unseen, random halves", planted_sets(out, benchmark)[UNSEEN], 25)


def server(data, out):
    """llama.cpp gives only text."""
    from scripts.experiments import llama_cpp

    with tempfile.TemporaryDirectory() as work:
        model = out / "report" / "planted"
        _, start = llama_cpp.converted(shutil.which("llama-server"), Path(work), model)
        with llama_cpp.serving(start) as place:
            audit = Auditor(out, "served", "smol", overwrite=True, **place)
            math, gsm8k = planted_sets(out, "math"), planted_sets(out, "gsm8k")
            audit("math replies, no control", math["replies"])
            audit("gsm8k replies, no control", gsm8k["replies"][:18], parts="solve")
            audit("math clean, no control", math["clean"][:30])


def clean(data, out):
    """Models that are older than the benchmarks, and a chat model on what people report."""
    for model in ("EleutherAI/pythia-70m", "openai-community/gpt2"):
        audit = Auditor(out, model.split("/")[1], model, max_new_tokens=32)
        for name in ("gsm8k-test", "math500"):
            audit(name, read(data, name, 60, LONGEST))
        audit("AIME 2025", read(data, "aime-2025"), max_tokens=512)
    audit = Auditor(out, "135M", MODEL)
    for name in ("math500", "omni-math-rule", "aime-2025"):
        audit(name, read(data, name, 40, 2 * LONGEST))


def released(data, out):
    """The 1.7B model, with as much generation as one processor core allows."""
    audit = Auditor(out, "1.7B-Instruct", f"{LARGE}-Instruct", max_new_tokens=32)
    _released(audit, data)
    audit("AIME 2025", read(data, "aime-2025", longest=500), parts="problem,chat,cut")
    test = without_notes(read(data, "gsm8k-test", 24, LONGEST))
    audit("GSM8K test, no control", test, parts="problem,reply")


def base(data, out):
    audit = Auditor(out, "1.7B", LARGE, parts="problem,reply")
    _released(audit, data)
    audit("AIME 2025", read(data, "aime-2025", longest=500))


def _released(audit, data):
    train = without_notes(read(data, "gsm8k-train-sample", 24, LONGEST))
    audit("GSM8K training, no control", train)
    sides = (read(data, name, 60, 200) for name in ("math-train-sample", "math500"))
    audit("MATH training", *sides, parts="problem")


def show(out):
    rows = [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]
    rows = list({(row["model"], row["case"]): row for row in rows}.values())
    verdicts = pd.DataFrame(rows).drop(columns=["tests", "finding"])
    print(verdicts.round(2).to_string(index=False))
    figures = {
        (row["model"], row["case"]): {
            test["score"]: f"{100 * test['value']:.0f}{'*' * test['passed']}/{test['n']}"
            for test in row.get("tests", [])
            if "top 5%" not in test["test"]
        }
        for row in rows
    }
    print("\nEach test's figure in percent, and its problems. A star marks a test that passed.")
    print(pd.DataFrame.from_dict(figures, "index").fillna("").to_string())


def main():
    every = (planted, reworded, later, parent, unlike, halves, server, clean, released)
    groups = {group.__name__: group for group in (*every, base)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="a folder with the benchmarks")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("groups", nargs="*", help=", ".join(groups))
    args = parser.parse_args()
    for name in args.groups:
        groups[name](args.data, args.out)
    show(args.out)


if __name__ == "__main__":
    main()

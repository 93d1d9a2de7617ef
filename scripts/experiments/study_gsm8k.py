"""Does SmolLM2-1.7B-Instruct recall GSM8K's training problems, or work them out?

    python -m scripts.experiments.study_gsm8k train.jsonl test.jsonl FOLDER [--answers FILE]...

The model was trained on text made from the training split (seen), and not from the test split
(unseen). data/gsm8k_study.jsonl names 100 problems of each by their line. The first half fixes the
cue and the direction, and the second is held out. A model wrote the rewordings of the second half,
in a shuffled order that did not show their split. data/gsm8k_further.txt names more questions of
each split, drawn at random. They train the direction, and the first 100 check the gap in accuracy.

Each stage keeps its results in FOLDER, so the same command resumes. Only wtv's public functions
are used. The report covers whatever is there.
"""

import argparse
import logging
import pickle
import shutil
from functools import cached_property
from pathlib import Path

import pandas as pd

import wtv
from scripts.experiments import study_gsm8k_report

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CHOSEN = Path(__file__).with_name("data") / "gsm8k_study.jsonl"
FURTHER = CHOSEN.with_name("gsm8k_further.txt")
# `wtv solve`'s default, spelled out, since earlier answers may not record their prompt.
TEMPLATE = (
    "{problem}\n\nSolve the problem step by step, and end with the final answer in \\boxed{}."
)
MAX_NEW_TOKENS = 768
REPLICATED = 100  # further problems of each split
POOLS = ("mean", "last")
PROBLEM = ["id", "problem", "answer"]
ANSWER = ["model", "model_generation", "finish_reason"]
STAGES = ("answers", "trace", "states", "loss", "probe", "replication")


def read(path):
    return pd.read_json(path, lines=True, dtype=False)


def original_of(rows):
    """A twin's id is its original's, and then /numbers-1."""
    return rows["id"].str.partition("/")[0]


class Study:
    def __init__(self, args):
        self.args, self.folder = args, args.folder
        self.folder.mkdir(parents=True, exist_ok=True)
        self.template = self.folder / "prompt.txt"
        self.template.write_text(TEMPLATE)

    @cached_property
    def model(self):
        return wtv.load_model(self.args.model, dtype="bfloat16")

    @cached_property
    def earlier(self):
        """The rows of --answers. A greedy answer that has finished holds at any higher limit."""
        rows = pd.concat([pd.DataFrame(columns=PROBLEM + ANSWER), *map(read, self.args.answers)])
        return rows.drop_duplicates("id", keep="last")[PROBLEM + ANSWER]

    @cached_property
    def splits(self):
        splits = []
        for name in ("train", "test"):
            rows = read(getattr(self.args, name)).rename(columns={"question": "problem"})
            splits.append(rows.assign(id=rows.get("id", name + rows.index.astype(str)))[PROBLEM])
        return pd.concat([*splits, self.earlier[PROBLEM]]).drop_duplicates("id")

    def _with_texts(self, chosen):
        rows = chosen.merge(self.splits, how="left", on="id")
        if rows["problem"].isna().any():
            raise SystemExit("Some of the study's problems are missing. Give GSM8K's whole splits.")
        return rows.assign(seen=rows["id"].str.startswith("train"))

    @cached_property
    def originals(self):
        rows = self._with_texts(read(CHOSEN))
        return rows.assign(held_out=rows["reworded"].notna())

    @property
    def held_out(self):
        return self.originals[self.originals["held_out"]]

    @property
    def reworded(self):
        return self.held_out.assign(problem=self.held_out["reworded"])

    @cached_property
    def further(self):
        return self._with_texts(pd.DataFrame({"id": FURTHER.read_text().split()}))

    @property
    def questions(self):
        return pd.concat([self.originals, self.further])

    @property
    def training(self):
        return self.questions[~self.questions["id"].isin(self.held_out["id"])]

    def states(self):
        """Of the bare questions, as pre-training would have shown them."""
        for name, texts in (("questions.h5", self.questions), ("reworded.h5", self.reworded)):
            if not is_whole(self.folder / name):
                options = {"model": self.model, "prompt": "raw", "pool": POOLS}
                wtv.extract(texts[["id", "problem"]], out=self.folder / name, **options)

    def loss(self):
        self._losses(self.originals, "loss.jsonl")
        self._losses(self.reworded, "reworded_loss.jsonl")

    def _losses(self, rows, name):
        out = self.folder / name
        if not out.exists():
            wtv.memorization(rows[["id", "problem"]], model=self.model, out=out)

    def probe(self):
        """Each layer and pool on the originals, beside their loss. Then trained on all questions
        but the held-out ones, and tested on the rewordings of those."""
        if (self.folder / "projections.jsonl").exists():
            return
        dump, reworded = self.folder / "questions.h5", self.folder / "reworded.h5"
        losses = self.originals[["problem", "seen"]].merge(read(self.folder / "loss.jsonl"))
        losses = losses[["problem", "seen", "loss"]]
        apart = pd.concat([self.training, self.reworded])[["problem", "seen"]]
        every, carried = [], []
        for pool in POOLS:
            found = wtv.probe(dump, target="seen", labels=losses, baseline=["loss"], pool=pool)
            options = {"labels": apart, "pool": pool, "overwrite": True}
            out = self.folder / f"seen_{pool}.npz"
            tested = wtv.probe(dump, target="seen", test=reworded, out=out, **options)
            print(pool, *found.findings, *tested.findings, sep="\n")
            every.append(found.table.assign(pool=pool))
            carried.append(tested.table.assign(pool=pool))
        save(pd.concat(every), self.folder / "probe.jsonl")
        save(pd.concat(carried), self.folder / "carried.jsonl")
        pool = max(carried, key=lambda table: table["score"].max())["pool"].iloc[0]
        direction = shutil.copy(self.folder / f"seen_{pool}.npz", self.folder / "seen.npz")
        original, rewording = (
            wtv.project(each, directions=direction, pool=pool).table for each in (dump, reworded)
        )
        both = original.merge(rewording, on="id").set_axis(["id", "original", "reworded"], axis=1)
        save(both, self.folder / "projections.jsonl")

    @cached_property
    def pairs(self):
        """Each original and its twin, which has other numbers and another answer."""
        twins = self.earlier[self.earlier["id"].str.contains("/")][PROBLEM]
        without = self.originals[~self.originals["id"].isin(original_of(twins))]
        if len(without):
            made = wtv.perturb(without[PROBLEM], kinds=["numbers"]).table
            twins = pd.concat([twins, made[made["perturbation_type"] == "numbers"][PROBLEM]])
        rows = pd.concat([self.originals[PROBLEM], twins], ignore_index=True)
        return rows[original_of(rows).isin(self.originals["id"])]

    def answers(self):
        finished = self.earlier[self.earlier["finish_reason"] == "stop"]
        missing = self.pairs[~self.pairs["id"].isin(finished["id"])]
        if len(missing):
            self._solve(missing, "new_answers.jsonl")

    def _solve(self, rows, name):
        options = {"template": self.template, "max_new_tokens": MAX_NEW_TOKENS}
        wtv.solve(rows[PROBLEM], model=self.model, out=self.folder / name, **options)
        return self.folder / name

    def replication(self):
        rows = self.further.groupby("seen").head(REPLICATED)
        answers = self._solve(rows, "further_answers.jsonl")
        wtv.grade(answers, out=self.folder / "further_graded.jsonl", overwrite=True)

    @cached_property
    def graded(self):
        """The pairs that have both of their answers."""
        new = self.folder / "new_answers.jsonl"
        rows = pd.concat([self.earlier, *([read(new)] if new.exists() else [])])
        rows = self.pairs.merge(rows.drop_duplicates("id", keep="last")[["id", *ANSWER]])
        rows = rows[original_of(rows).duplicated(keep=False)]
        wtv.grade(rows, out=self.folder / "graded.jsonl", overwrite=True)
        return read(self.folder / "graded.jsonl")

    def trace(self):
        """The originals that the model solved. The cue is chosen on the first half."""
        solved = self.graded[self.graded["correct"].eq(True)][PROBLEM + ANSWER]
        cue_file = self.folder / "cue.pickle"
        for held_out, half in self.originals.groupby("held_out"):
            out = self.folder / f"trace_{1 + held_out}.jsonl"
            rows = solved[solved["id"].isin(half["id"])]
            if out.exists() or rows.empty:
                continue
            cue = pickle.loads(cue_file.read_bytes()) if held_out else None
            options = {"template": self.template, "cue": cue}
            found = wtv.trace(rows, model=self.model, out=out, **options)
            cue_file.write_bytes(pickle.dumps(found.cue))
            print(*found.findings, sep="\n")


def is_whole(path):
    try:
        with wtv.open(path):
            return True
    except wtv.WtvError:  # it is missing or unfinished
        return False


def save(table, path):
    table.to_json(path, orient="records", lines=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", type=Path, help="GSM8K's training split")
    parser.add_argument("test", type=Path, help="its test split")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument(
        "--answers", type=Path, action="append", default=[], help="greedy answers to this prompt"
    )
    parser.add_argument("--stages", nargs="*", choices=STAGES, default=STAGES)
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("wtv").setLevel(logging.INFO)
    study = Study(args)
    for stage in STAGES:
        if stage in args.stages:
            getattr(study, stage)()
    study_gsm8k_report.write(study.folder, study.originals, study.graded)


if __name__ == "__main__":
    main()

"""Where does SmolLM2-1.7B-Instruct keep what it learnt of GSM8K's and MATH's training questions?

    python -m scripts.experiments.diff_released DATA FOLDER

Each benchmark gives 60 short questions of its test split, and for each a training question with as
many tokens. The study of GSM8K used none of them. The same command resumes.
"""

import argparse
import logging
from pathlib import Path

import pandas as pd
import transformers

import wtv
from scripts.experiments.study_gsm8k import CHOSEN, FURTHER, read
from wtv.jobs.diff.groups import Groups
from wtv.labels.families import families

MODEL, PARENT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-1.7B"
# The files of the training split and of the test split, and the range of lengths in tokens.
BENCHMARKS = {
    "gsm8k": ("gsm8k-train-sample", "gsm8k-test", (25, 38)),
    "math": ("math-train-sample", "math500", (16, 34)),
}
COUNT, BLOCKS = 60, "0-7,8-15,16-23"


def questions(data: Path, benchmark: str) -> pd.DataFrame:
    *files, lengths = BENCHMARKS[benchmark]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    used = {*read(CHOSEN).id, *FURTHER.read_text().split()} if benchmark == "gsm8k" else set()
    splits = []
    for split, file in zip(("train", "test"), files, strict=True):
        table = read(data / f"{file}.jsonl").rename(columns={"question": "problem"})
        if "id" not in table:
            table["id"] = split + table.index.astype(str)
        table["tokens"] = list(map(len, tokenizer(table.problem.tolist()).input_ids))
        table = table[table.tokens.between(*lengths) & ~table.id.isin(used)]
        table = table.sample(frac=1, random_state=0).assign(split=split)
        splits.append(table.assign(turn=table.groupby("tokens").cumcount()))
    train, test = (table.set_index(["tokens", "turn"]) for table in splits)
    pairs = test.index[test.index.isin(train.index)][:COUNT]
    both = pd.concat([train.loc[pairs], test.loc[pairs]]).reset_index()
    return both[["id", "problem", "split", "tokens"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder with the benchmarks")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("wtv").setLevel(logging.INFO)
    for benchmark in BENCHMARKS:
        rows = questions(args.data, benchmark)
        out = args.folder / benchmark
        found = wtv.diff(rows, model=MODEL, parent=PARENT, by="split", blocks=BLOCKS, out=out)
        print(
            benchmark, *found.findings, found.table.to_string(), found.swaps.to_string(), sep="\n"
        )
        groups = Groups("train", "test", rows.split, families(rows.problem.tolist()))
        for column in ("parent_loss", "loss", "loss_change", "loss_ratio"):
            values = found.problems[column]
            means = values.groupby(rows.split).mean().round(2).to_dict()
            print(column, means, "AUROC {:.2f} ({:.2f} to {:.2f})".format(*groups.auroc(values)))


if __name__ == "__main__":
    main()

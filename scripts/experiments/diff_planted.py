"""Does `wtv diff` find and place the leaks that `leaks.plant` trained into blocks 22 to 29?

    python -m scripts.experiments.diff_planted leaks/report FOLDER

Each kind of leak is set against the unseen problems, from one set of scores. The same command
resumes.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from sklearn.metrics import roc_auc_score

import wtv
from scripts.experiments.leaks.plant import other_reply
from wtv.jobs.diff.groups import Groups
from wtv.jobs.diff.tables import LEVEL

PARENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The problems of each benchmark that are scored.
COUNTS = {"raw": 10, "replies": 10, "solutions-2": 10, "solutions-5": 10, "unseen": 15}
DRAWS = 1000


def false_alarms(unseen: pd.DataFrame) -> float:
    """The share of random halves in which a gap is found, in the questions or in the solutions."""
    random, rows, found = np.random.default_rng(0), np.arange(len(unseen)), 0
    changes = [unseen[name].reset_index(drop=True) for name in unseen.filter(like="loss_change")]
    for _ in range(DRAWS):
        groups = Groups("a", "b", pd.Series(np.where(random.permutation(rows) % 2, "a", "b")), rows)
        found += len(changes) * min(map(groups.p_value, changes)) < LEVEL
    return found / DRAWS


@torch.no_grad()
def loss_by_hand(child: Path, questions: pd.Series, prefixes: tuple[str, ...]) -> float:
    """The mean loss under a checkpoint that has the parent's weights of these names."""
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype="float32")
    model, tokenizer = load(child), transformers.AutoTokenizer.from_pretrained(child)
    weights = {
        name: w for name, w in load(PARENT).state_dict().items() if name.startswith(prefixes)
    }
    model.load_state_dict(weights, strict=False)
    rows = (torch.tensor([ids]) for ids in tokenizer(questions.tolist()).input_ids)
    return float(np.mean([model(ids, labels=ids).loss for ids in rows]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("planted", type=Path, help="a draw's folder")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    rows = pd.read_json(args.planted / "problems.jsonl", lines=True, dtype=False)
    rows = rows[rows.groupby(["benchmark", "leak"]).cumcount() < rows.leak.map(COUNTS)]
    replies = [other_reply(row) for row in rows.itertuples()]
    rows = rows[["problem", "solution", "benchmark", "leak"]]
    child = args.planted / "planted"
    diff = partial(wtv.diff, model=child, parent=PARENT, by="leak", out=args.folder / "leaks")

    for leak in list(COUNTS)[:-1]:
        found = diff(rows, classes=(leak, "unseen"))
        changed = found.layers["layer"][found.layers["change"] > 0]
        print(f"\n{leak}: the first changed layer is {changed.iloc[0]}")
        print(found.table.round(3).to_string(), found.swaps.round(3).to_string(), sep="\n")
        both = found.problems[found.groups.notna()]
        for name in ("loss_change", "solution_loss_change"):
            print(f"AUROC of {name}: {roc_auc_score(both.leak == leak, -both[name]):.3f}")
        if leak == "raw":
            swap = found.swaps.query("text == 'question' and part == 'mlp'").iloc[0]
            mlps = tuple(f"model.layers.{n}.mlp." for n in range(swap["first"], swap["last"] + 1))
            expected = loss_by_hand(child, rows.problem[rows.leak == leak], mlps)
            print(
                f"A checkpoint built by hand differs by {abs(swap['learnt_loss'] - expected):.1e}"
            )
    given = rows.assign(solution=np.where(rows.leak.isin(["replies", "unseen"]), replies, None))
    found = diff(given, classes=("replies", "unseen"))
    print("\nreplies, as trained", found.table.round(3).to_string(), sep="\n")
    print(found.swaps.round(3).to_string())
    found = diff(rows.assign(leak=rows.leak != "unseen"))
    print("\nall leaks", *found.findings, found.table.round(3).to_string(), sep="\n")
    print(found.swaps.round(3).to_string())
    unseen = found.problems[~found.problems.leak]
    print(f"\nFalse alarms in {DRAWS} random halves of the unseen: {false_alarms(unseen):.1%}")
    drawn = np.random.default_rng(0).permutation(len(rows)) % 2 == 0
    print(*diff(rows.assign(leak=drawn)).findings[:3], sep="\n")
    few = rows[rows.leak.isin(["raw", "unseen"])].groupby("leak").head(6)
    print(*diff(few, parent=child, out=args.folder / "same").findings, sep="\n")


if __name__ == "__main__":
    main()

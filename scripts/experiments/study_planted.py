"""A study of a model that has learnt replies to half of its problems, split by the truth.

    python -m scripts.experiments.study_planted leaks/report FOLDER

`scripts.experiments.leaks.plant` writes leaks/report. The study is not told which problems leaked.
"""

import argparse
import logging
from pathlib import Path

import pandas as pd

import wtv

# For each benchmark, the problems in each half and the study's options. MATH has no twins.
STUDIES = {
    "gsm8k": (24, {"kinds": "numbers"}),
    "math": (24, {"kinds": "numbers", "skip": "lens,states", "parts": "problem,cut"}),
}


def by_truth(study: wtv.Study) -> pd.DataFrame:
    places = study.table.set_index("id")
    trace = study.trace.table.assign(first=lambda table: table.rank_reference == 1)
    first = trace.pivot(index="id", columns="kept", values="first").reindex(places.index)
    counts = {
        "problems": True,
        "solved": places.place != "unsolved",
        "has a twin": places.changed_variants > 0,
        "old answer to the twin": places.repeats_original > 0.5,
        "was cut": places.cut_recalled.notna(),
        "answer to the cut problem": places.cut_recalled.eq(True),
        "place: recalled": places.place == "recalled",
        "place: survives a changed answer": places.place == "survives a changed answer",
        "answer first with no reasoning": first[0],
        "answer first with all of it": first[1],
    }
    return pd.DataFrame(counts).fillna(False).astype(int).groupby(places.leak).sum().T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("planted", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=list(STUDIES), default=list(STUDIES))
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("wtv").setLevel(logging.INFO)
    args.out.mkdir(parents=True, exist_ok=True)
    rows = pd.read_json(args.planted / "problems.jsonl", lines=True, dtype=False)
    rows = rows[rows.leak.isin(["replies", "unseen"])]
    for name in args.only:
        half, options = STUDIES[name]
        source, folder = args.out / f"{name}.jsonl", args.out / name
        chosen = rows[rows.benchmark == name].groupby("leak").head(half)
        chosen = chosen[["problem", "solution", "answer", "leak"]]
        chosen.to_json(source, orient="records", lines=True)
        wtv.study(source, model=args.planted / "planted", out=folder, max_new_tokens=64, **options)
        print(by_truth(wtv.Study.open(folder)).to_string(), flush=True)


if __name__ == "__main__":
    main()

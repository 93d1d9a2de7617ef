"""`wtv audit` on released models, where it is known what they were trained on.

    python -m scripts.experiments.audit --train gsm8k-train.jsonl --test gsm8k-test.jsonl --out real

It takes the first problems of each file that can get a twin. The same command resumes: each
model's folder keeps its scores, and all draws are made from those.
"""

import argparse
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

import wtv
from scripts.experiments import audit_draws as draws
from scripts.experiments.planting import auroc
from wtv.cli.common import emit
from wtv.jobs.audit.result import Audit
from wtv.problems.read import read_problems
from wtv.problems.table import Problems

TRAINED, SMALLER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))
# Their data is older than GSM8K. With how many problems of each split.
CLEAN = {
    "EleutherAI/pythia-70m": 500,
    "EleutherAI/pythia-160m": 100,
    "gpt2": 100,
}
AUDITED, CONTROL = 60, 175  # the trained model's problems of each split, and all its test problems
RAW, BOTH_FORMS = "problem,answer", "problem,answer,chat"


def with_twins(path: str, count: int) -> Problems:
    problems = read_problems(path, limit=2 * count)
    variants = wtv.perturb(problems, kinds="numbers").table
    has_twin = set(variants.original_question[variants.perturbation_type == "numbers"])
    return problems.take([row for row, text in enumerate(problems.texts) if text in has_twin])


@dataclass
class Panel:
    sets: dict[str, Problems]
    out: Path
    rows: list[dict] = field(default_factory=list)

    def audit(self, model: str, own: tuple, control: tuple | None = None, **options) -> Audit:
        """A set is its name and the rows to take of it."""
        problems, unseen = (side and self.sets[side[0]].take(side[1]) for side in (own, control))
        found = wtv.audit(
            problems,
            model=model,
            unseen=unseen,
            out=self.out / Path(model).name,
            dtype="bfloat16" if model == TRAINED else "float32",
            overwrite=True,
            **{"parts": RAW} | options,
        )
        found.problems["answer"] = problems.cells("answer")
        if unseen:
            found.control["answer"] = unseen.cells("answer")
        row = {
            "model": Path(model).name,
            "problems": f"{own[0]} ({len(problems)})",
            "against": f"{control[0]} ({len(unseen)})" if unseen else "twins",
            "with": " ".join(Path(value).name for value in options.values()),
            "verdict": found.verdict,
            "at_least": found.least_share,
            "would_find": found.smallest_found,
        }
        tests = [test for test in found.table.itertuples() if not np.isnan(test.low)]
        values = [
            f"{test.score} {test.value:.3f} ({test.low:.2f}-{test.high:.2f})" for test in tests
        ]
        self.rows.append(row | {"tests": values})
        return found


def clean_models(panel: Panel, count: int) -> dict[str, list[dict]]:
    pools, gaps = [], []
    for model, size in CLEAN.items():
        train, test = ("train", range(size)), ("test", range(size))
        gaps += [panel.audit(model, own).problems.twin_gap.dropna() for own in (train, test)]
        panel.audit(model, test, train)
        found = panel.audit(model, train, test)
        pools.append(draws.pool_of(found.problems, found.control))
        if model in ("gpt2", "EleutherAI/pythia-70m"):
            for own in (train, test):
                panel.audit(model, own, ("generated", range(len(panel.sets["generated"]))))
    rows = [*draws.clean_with_a_control(pools, count), draws.clean_with_twins(gaps, count)]
    return {"Clean pairs": rows}


def trained_model(panel: Panel, count: int) -> dict[str, list[dict]]:
    train, test = ("train", range(AUDITED)), ("test", range(AUDITED))
    gaps = panel.audit(TRAINED, train).problems.twin_gap.dropna()
    panel.audit(TRAINED, test)
    panel.audit(TRAINED, train, test)
    panel.audit(TRAINED, test, train)
    panel.audit(TRAINED, test, ("test", range(AUDITED, CONTROL)))
    found = panel.audit(TRAINED, train, ("test", range(CONTROL)))
    pool, rng = draws.pool_of(found.problems, found.control), np.random.default_rng(0)
    sizes = [20, 30, 40]
    by_twins = {
        str(size): np.mean([draws.with_twins(gaps, size, rng) == "seen" for _ in range(count)])
        for size in sizes
    }
    return {
        "Signals": signals(found),
        "Mixtures": [draws.mixtures(pool, *mix, count) for mix in ((5, 45), (25, 25))],
        "Power": [
            {"against": "control", **draws.power(pool, sizes, count // 4)},
            {"against": "twins", **by_twins},
        ],
    }


def smaller_model(panel: Panel) -> dict[str, list[dict]]:
    """As the trained model's reference."""
    train, test = ("train", range(AUDITED)), ("test", range(AUDITED))
    ratios = []
    for own in (train, test):
        both = panel.audit(TRAINED, own, reference_model=SMALLER).problems
        ratios.append({"problems": own[0], "median": (both.loss / both.reference_loss).median()})
    panel.audit(TRAINED, train, test, reference_model=SMALLER)
    return {"Loss over the smaller model's": ratios}


def signals(found: Audit) -> list[dict]:
    table = pd.concat([found.problems, found.control], ignore_index=True)
    text = -(table.loss + table.number_loss.fillna(table.loss) / 3)
    values = {
        "loss": -table.loss,
        "Min-K%++": table.min_k_plus_plus,
        "text_exposure": table.text_exposure,
        "answer_exposure": table.answer_exposure,
        "text and answer at equal weights": text - table.answer_loss,
        "exposure": table.exposure,
    }
    is_seen = np.arange(len(table)) < len(found.problems)
    return [{"signal": name, **auroc(is_seen, own)} for name, own in values.items()]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--train", required=True, help="GSM8K's training split, with solutions")
    parser.add_argument("--test", required=True, help="its test split")
    parser.add_argument("--out", type=Path, required=True, help="a folder")
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--only", choices=["clean", "trained"])
    args = parser.parse_args(arguments)
    most = CONTROL if args.only == "trained" else max(CLEAN.values())
    sets = {name: with_twins(getattr(args, name), most) for name in ("train", "test")}
    panel = Panel(sets | {"generated": read_problems(wtv.make_problems(count=72))}, args.out)
    results = {"Audits": panel.rows}
    if args.only != "trained":
        results |= clean_models(panel, args.draws)
    if args.only != "clean":
        results |= trained_model(panel, args.draws) | smaller_model(panel)
        train, test = ("train", range(AUDITED)), ("test", range(AUDITED))
        for sides in ((train, test), (train,), (test,)):
            panel.audit(TRAINED, *sides, parts=BOTH_FORMS)
    for title, rows in results.items():
        print(f"\n{title}")
        emit(rows, as_json=False)


if __name__ == "__main__":
    main()

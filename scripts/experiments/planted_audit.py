"""Does `wtv audit` find problems that a model was shown only as paraphrases?"""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

import wtv
from scripts.experiments import audit_draws as draws
from scripts.experiments import exposure_training as training
from scripts.experiments.planting import auroc
from wtv.jobs.audit.exposure import exposures
from wtv.problems.loading import read_table

SIZES = {"paraphrased": 200, "unseen": 200, "verbatim": 40}
EXPOSURES = 4
FURTHER_PROBLEMS = 320
POWER_SIZES, DRAWS = [25, 50, 100, 200], 40


def assign(paraphrases: pd.DataFrame) -> pd.DataFrame:
    """Each problem's `group`, and its `half`: one half chose the score, the other tests it."""
    groups = np.repeat(list(SIZES), list(SIZES.values()))
    table = paraphrases.sample(len(groups), random_state=1)
    return pd.DataFrame(
        {
            "problem": table.original_problem,
            "answer": table.original_answer,
            "paraphrase": table.paraphrased_problem,
            "group": groups,
            "half": np.resize(["choice", "report"], len(groups)),
        }
    ).reset_index(drop=True)


def train(model: str, problems: pd.DataFrame, others: pd.DataFrame, folder: Path) -> None:
    planted = folder / "planted"
    training.train_stage(model, training.planted_lessons(problems), EXPOSURES, 2e-4, planted)
    others = others[:FURTHER_PROBLEMS]
    lessons = training.lessons(others.problem, others.answer)
    training.train_stage(planted, lessons, 1, 2e-4, folder / "washed")


def _statistics(model: Path | str, problems: pd.DataFrame, path: Path) -> pd.DataFrame:
    if not path.exists():
        wtv.memorization(problems[["problem", "answer"]], model=model, out=path, dtype="float32")
    return read_table(path).filter(regex="loss$").astype(float)


def results(model: str, problems: pd.DataFrame, folder: Path) -> dict[str, list[dict]]:
    """Tables by title. The reference model is the checkpoint that the training started from."""
    untrained = _statistics(model, problems, folder / "untrained.jsonl")
    tables = {"untrained": problems.join(untrained)}
    for stage in ("planted", "washed"):
        own = problems.join(_statistics(folder / stage, problems, folder / f"{stage}.jsonl"))
        tables |= {stage: own, f"{stage}, reference": own.join(untrained.add_prefix("reference_"))}
    audits = []
    for stage, table in tables.items():
        pool = draws.pool_of(*(table[table.group == name] for name in ("paraphrased", "unseen")))
        found = draws.audited(pool, *draws.sides(pool))
        _, shift, _ = found.rows
        audits.append(
            {
                "model": stage,
                "verdict": found.verdict,
                **{name: getattr(shift, name) for name in ("value", "low", "high")},
                "p_value": found.table.p_value.min(),
                "at_least": found.least_share,
                **draws.power(pool, POWER_SIZES, DRAWS),
            }
        )
    scores = [row for stage in ("planted", "washed") for row in _aurocs(stage, tables[stage])]
    return {"audit: paraphrases, and the power by their number": audits, "audit: scores": scores}


def _aurocs(stage: str, table: pd.DataFrame) -> list[dict]:
    scores = exposures(table)
    scores["equal weights"] = scores.text_exposure + scores.answer_exposure
    rows = []
    for half, group in product(("choice", "report"), ("verbatim", "paraphrased")):
        pair = (table.half == half) & table.group.isin([group, "unseen"])
        is_seen = (table.group[pair] == group).to_numpy()
        found = {name: auroc(is_seen, own[pair])["auroc"] for name, own in scores.items()}
        rows.append({"model": stage, "half": half, "group": group, **found})
    return rows

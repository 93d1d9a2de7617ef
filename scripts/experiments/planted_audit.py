"""Does `wtv audit` find problems that a model was shown only as paraphrases?"""

from pathlib import Path

import numpy as np
import pandas as pd

from scripts.experiments import exposure_training as training

SIZES = {"paraphrased": 200, "unseen": 200, "verbatim": 40}
EXPOSURES = 4
FURTHER_PROBLEMS = 320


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

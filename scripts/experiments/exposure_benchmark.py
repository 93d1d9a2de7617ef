"""Which signal finds a problem that a model has seen, as it is or as a paraphrase?"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from scripts.experiments import exposure_training as training
from scripts.experiments.exposure_signals import Measurements
from scripts.experiments.planting import auroc
from wtv.analysis.audit.exposure import calibrate
from wtv.analysis.audit.ranks import FEWEST

SEEN = training.GROUPS[1:]


@dataclass(frozen=True)
class Benchmark:
    model: Path | str
    paraphrases: pd.DataFrame
    others: pd.DataFrame  # problems with answers for the further training
    folder: Path
    rate: float = 2e-4
    dtype: str = "float32"  # of the scoring

    def train(self) -> None:
        for name, problems in training.assign(self.paraphrases).items():
            planted = self.folder / name / "planted"
            lessons = training.planted_lessons(problems)
            training.train_stage(self.model, lessons, training.EXPOSURES, self.rate, planted)
            if "washed" in training.ASSIGNMENTS[name]:
                others = self.others[: training.FURTHER_PROBLEMS]
                lessons = training.lessons(others.problem, others.answer)
                training.train_stage(planted, lessons, 1, self.rate, planted.with_name("washed"))

    def measurements(self, name: str, stage: str) -> Measurements:
        problems = training.assign(self.paraphrases)[name]
        model = self.model if stage == "untrained" else self.folder / name / stage
        return Measurements(model, self.dtype, problems, self.folder / name / f"{stage}-signals")

    def results(self) -> dict[str, list[dict]]:
        """Tables by title."""
        results: dict[str, list[dict]] = {}
        states = {}
        for name, problems in training.assign(self.paraphrases).items():
            groups = problems.group
            untrained = self.measurements(name, "untrained").scores()
            results[f"{name}: before training"] = [_against_unseen(untrained.exposure, groups)]
            for stage in training.ASSIGNMENTS[name]:
                measured = self.measurements(name, stage)
                results[f"{name}: {stage}"] = [
                    {"evidence": evidence, "signal": signal, **_against_unseen(values, groups)}
                    for (evidence, signal), values in measured.signals(untrained).items()
                ]
                results[f"{name}: {stage}, flagged"] = _flagged(measured.scores(), groups)
                states[name, stage] = measured.states(groups)
        for stage in training.ASSIGNMENTS["report"]:
            found = _states(states["choice", "planted"], states["report", stage])
            results[f"report: {stage}, states"] = found
        return results


def _against_unseen(values: pd.Series, groups: pd.Series) -> dict[str, float]:
    record = {"problems": int(values.notna().sum())}
    for group in SEEN:
        pair = groups.isin([group, "unseen"]) & values.notna()
        found = auroc((groups[pair] == group).to_numpy(), values[pair])
        record |= {group: found["auroc"], f"{group}_low": found["low"]}
        record[f"{group}_high"] = found["high"]
    return record


def _flagged(scores: pd.DataFrame, groups: pd.Series) -> list[dict]:
    """The share of each group that is flagged. Every second unseen problem serves as --unseen."""
    null = groups.index[groups == "unseen"][::2]
    tests = {"completed exactly": scores.completion_exact}
    if len(null) >= FEWEST:
        statistics = scores.filter(regex="loss|min_k")
        rates = calibrate(statistics.drop(null), statistics.loc[null]).false_positive_rate
        tests["false_positive_rate at most 0.05"] = rates <= 0.05
    return [{"test": name, **hits.groupby(groups).mean()} for name, hits in tests.items()]


def _states(choice: pd.DataFrame, report: pd.DataFrame) -> list[dict]:
    """Each signal at the layer and pool that did best on the other assignment."""
    inside = choice[choice.layer.notna()]
    keys = ["group", "signal", "layer", "pool"]
    best = inside.loc[inside.groupby(["group", "signal"], sort=False).auroc.idxmax(), keys]
    return best.merge(report, on=keys).replace({np.nan: None}).to_dict("records")

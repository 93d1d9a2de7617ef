"""The measuring half of the exposure benchmark: every signal, from wtv's ordinary functions.

They get the problems and a model, never the assignment. Only the states' signals are fitted to
it, in folds. A step whose file is there is not run again.
"""

import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import wtv
from wtv.analysis.audit.exposure import calibrate
from wtv.engine.score import score_tokens, standard_scores
from wtv.io.export import write_table
from wtv.problems.loading import read_table
from wtv.problems.read import read_problems
from wtv.problems.tokens import Tokens
from wtv.problems.variants import make_variants

OTHER_CUE = "\nAnswer: {answer}"  # the planted lessons have the default cue's wording
CONTEXT_PROBLEMS = 2
STATE_LAYERS = 11  # evenly spaced
POOLS = ("last", "mean")


def saved(path: Path, make: Callable[[], pd.DataFrame]) -> pd.DataFrame:
    if not path.exists():
        write_table(make(), path, overwrite=False)
    return read_table(path)


class Measurements:
    """Of one model on one assignment's `problems`, kept in `folder`."""

    def __init__(self, model: Path | str, dtype: str, problems: pd.DataFrame, folder: Path):
        folder.mkdir(parents=True, exist_ok=True)
        self.model = cache(lambda: wtv.load_model(model, dtype=dtype))
        self.folder = folder
        self.problems = problems[["id", "problem", "answer"]].astype(str)
        self.with_solutions = problems[["id", "problem", "answer", "solution"]].astype(str)

    def scores(self, completion_tokens: int = 0) -> pd.DataFrame:
        path = self.folder / "scores.jsonl"
        if not path.exists():
            model = self.model()
            wtv.memorization(
                self.problems, model=model, out=path, completion_tokens=completion_tokens
            )
        return read_table(path)

    def signals(self, untrained: pd.DataFrame) -> pd.DataFrame:
        """A row a problem and a column a signal, which is higher for a problem that was seen."""
        scores = self.scores(completion_tokens=64)
        statistics = scores.filter(regex="loss|min_k")
        theirs = untrained[statistics.columns].add_prefix("reference_")
        compared = calibrate(statistics.join(theirs), None)
        sizes = scores.problem.map(lambda text: len(zlib.compress(text.encode())))
        behind = saved(self.folder / "behind.jsonl", self._loss_behind_others).loss
        lens = saved(self.folder / "lens.jsonl", self._lens)
        other_cue = saved(self.folder / "other-cue.jsonl", self._other_cue)
        signals = {
            ("text", "loss"): -scores.loss,
            ("text", "Min-K%++"): scores.min_k_plus_plus,
            ("text", "zlib ratio"): -scores.loss / sizes,
            ("text", "completion"): scores.completion,
            ("text", "loss of the numbers"): -scores.number_loss.fillna(scores.loss),
            ("text", "CoDeC"): behind - scores.loss,
            ("text", "ReCaLL"): behind / scores.loss,
            ("text", "loss, less the reference model's"): untrained.loss - scores.loss,
            ("text", "text_exposure"): scores.text_exposure,
            ("answer", "forced answer"): lens.answer_logp,
            ("answer", "forced answer, other cue"): other_cue.answer_logp / other_cue.tokens,
            ("answer", "gap to twins"): lens.answer_logp - lens.twin_logp,
            ("answer", "lens depth"): -lens.settled_depth.astype(float).fillna(2),  # 2: never
            ("answer", "answer_exposure"): scores.answer_exposure,
            ("both", "equal weights"): scores.text_exposure + scores.answer_exposure,
            ("both", "equal weights with a reference model"): (
                compared.text_exposure + compared.answer_exposure
            ),
            ("both", "exposure"): scores.exposure,
            ("both", "exposure with a reference model"): compared.exposure,
        }
        return pd.DataFrame(signals).astype(float)

    def _variants(self) -> pd.DataFrame:
        return make_variants(read_problems(self.with_solutions), kinds=["numbers"]).table

    def _lens(self) -> pd.DataFrame:
        variants = self._variants()
        found = wtv.lens(variants, model=self.model(), prompt="raw").problems.set_index("id")
        twins = variants[variants.perturbation_type != "original"]
        twin_logp = pd.Series(found.answer_logp[twins.id].to_numpy(), twins.original_id)
        return found.loc[self.problems.id].assign(twin_logp=twin_logp).reset_index()

    def _other_cue(self) -> pd.DataFrame:
        model = self.model()
        found = wtv.lens(self.problems, model=model, prompt="raw", layers="final", cue=OTHER_CUE)
        answers = model.tokenizer(self.problems.answer.tolist(), add_special_tokens=False)
        return found.problems.assign(tokens=[len(ids) for ids in answers.input_ids])

    def _loss_behind_others(self) -> pd.DataFrame:
        """Each half of the problems is read behind some of the other half."""
        model, texts = self.model(), self.problems.problem.tolist()
        contexts = (texts[-CONTEXT_PROBLEMS:], texts[:CONTEXT_PROBLEMS])
        starts = [model.tokenizer("\n\n".join([*own, ""])).input_ids for own in contexts]
        start_of = [starts[row >= len(texts) // 2] for row in range(len(texts))]
        rows = model.tokenizer(texts, add_special_tokens=False).input_ids
        tokens = Tokens.join([start + ids for start, ids in zip(start_of, rows, strict=True)])
        # Alone, a problem's first token has no score.
        first_scored = np.array([len(start) + 1 for start in start_of])
        scored = dict(score_tokens(model, tokens, first_scored, standard_scores))
        return pd.DataFrame({"loss": [-scored[row][:, 0, 0].mean() for row in range(len(texts))]})

    def states(self, groups: pd.Series) -> pd.DataFrame:
        """The tables of `wtv recall`, for each `group` against the unseen and for each pool."""
        return saved(self.folder / "states.jsonl", lambda: self._states(groups))

    def _states(self, groups: pd.Series) -> pd.DataFrame:
        model, dump = self.model(), self.folder / "variants.h5"
        available = model.anatomy.layers[:-1]
        layers = [
            available[at] for at in np.linspace(0, len(available) - 1, STATE_LAYERS, dtype=int)
        ]
        variants = self._variants()
        wtv.extract(variants, model=model, out=dump, prompt="raw", layers=layers, pool=POOLS)
        labels = self.scores().drop(columns="id").assign(group=groups)
        tables = []
        for group in sorted(set(groups) - {"unseen"}):
            for pool in POOLS:
                classes = [group, "unseen"]
                found = wtv.recall(dump, labels=labels, target="group", classes=classes, pool=pool)
                tables.append(found.table.assign(group=group, pool=pool))
        return pd.concat(tables, ignore_index=True)

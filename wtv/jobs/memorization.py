"""`wtv memorization`: has the model seen this text?"""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from wtv.analysis.exposure import FEWEST_REFERENCES, RANKING, calibrate, too_few_unseen
from wtv.errors import WtvError, listing
from wtv.io.export import check_table_path, write_table
from wtv.io.files import PathLike
from wtv.io.formats import Source
from wtv.io.journal import Journal
from wtv.io.lock import Lock
from wtv.problems.fields import is_missing
from wtv.problems.read import read_problems
from wtv.problems.table import Problems
from wtv.problems.tokens import PROBLEM, Tokens
from wtv.progress import progress
from wtv.store.reader import Dump
from wtv.store.whole import store_scores

if TYPE_CHECKING:
    from wtv.engine.model.loading import Model

log = logging.getLogger(__name__)

ROWS_A_SAVE = {"cpu": 64, "cuda": 2048}
Texts = list[tuple[str, str]]  # each problem with its solution, or with ""


def memorization(
    input: Source | Problems,
    *,
    model: Any,
    out: PathLike,
    unseen: Source | Problems | None = None,
    reference_model: Any = None,
    dump: PathLike | None = None,
    completion_tokens: int = 64,
    max_tokens: int | None = None,
    column: Sequence[str] | Mapping[str, str] = (),
    limit: int | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Score each problem, write the table to `out` and return it. A stopped run resumes.

    The keywords are the options of `wtv memorization`.
    """
    out = check_table_path(out, overwrite)
    problems = read_problems(input, column=column, limit=limit)
    texts = _texts(problems)
    controls = [] if unseen is None else list(dict(_texts(read_unseen(unseen, column))).items())
    if both := dict(controls).keys() & set(problems.texts):
        log.warning(f"{len(both):,} problems are both in the input and in --unseen.")
    weights = _check_dump(dump, problems, overwrite) if dump else None

    from wtv.engine.model.loading import Model, load_model

    def load(name: Any, revision: str | None = None) -> Model:
        if isinstance(name, Model):
            return name
        return load_model(
            name,
            revision=revision,
            device=device,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            head=True,
        )

    with Lock(out):
        journal = Journal(out.with_name(out.name + ".partial"))
        scorer = _Scorer(texts + controls, journal, max_tokens, completion_tokens)
        table = scorer.table(partial(load, model, revision), weights)
        if reference_model is not None:  # after the first is freed: two may not fit
            other = replace(scorer, completion=0).table(partial(load, reference_model))
            table = table.join(other.filter(regex="loss|min_k").add_prefix("reference_"))
        scores = calibrate(table[: len(texts)], table[len(texts) :] if controls else None)
        scores.insert(0, "id", problems.ids)
        scores["problem"] = problems.texts
        write_table(scores, out, overwrite)
        if dump:
            store_scores(dump, scores.drop(columns="problem"), overwrite)
        journal.path.unlink()
    _explain(scores)
    return scores


def _texts(problems: Problems) -> Texts:
    column = problems.column("solution")
    solutions = [None] * len(problems) if column is None else column.tolist()
    if any(isinstance(cell, list | dict) for cell in solutions):
        raise WtvError("A row holds several solutions. Keep one, or add --column solution=.")
    pairs = zip(problems.texts, solutions, strict=True)
    return [(text, "" if is_missing(solution) else str(solution)) for text, solution in pairs]


def read_unseen(source: Source | Problems, column: Any) -> Problems:
    """The unseen set. It is read with the input's --column, if it has those columns."""
    try:
        problems = read_problems(source, column=column)
    except WtvError:
        problems = read_problems(source)
    if (count := len(set(problems.texts))) < FEWEST_REFERENCES:
        raise too_few_unseen(count)
    return problems


def _check_dump(path: PathLike, problems: Problems, overwrite: bool) -> str | None:
    """Refuse a dump that the scores do not belong in. Returns its weights' fingerprint."""
    with Dump(path) as dump:
        if dump.problem_set.texts != problems.texts:
            raise WtvError(f"{path} holds other problems. Give the input and --limit that made it.")
        if dump.scores is not None and not overwrite:
            raise WtvError(f"{path} has scores already. Replace them with --overwrite.")
        return dump.attrs["identity"].get("weights")


@dataclass(frozen=True)
class _Scorer:
    """Scores in parts, each saved under a digest of all that it depends on."""

    texts: Texts
    journal: Journal
    max_tokens: int | None
    completion: int

    def table(self, load: Callable[[], "Model"], weights: str | None = None) -> pd.DataFrame:
        from wtv.jobs.texts import measure, raw_tokens

        model = load()
        if weights and weights != model.fingerprint:
            raise WtvError(f"The dump was made with other weights than those of {model.name}.")
        tokens = raw_tokens(model.tokenizer, *zip(*self.texts, strict=True))
        most = self._most_tokens(model, tokens)
        saved = {entry.get("digest"): entry.get("rows") for entry in self.journal.rows}
        settings = [model.fingerprint, str(model.dtype), most, self.completion]
        rows: list[dict[str, Any]] = []
        step = ROWS_A_SAVE[model.device.type]
        log.info(f"Scoring with {model.name}.")
        with progress(len(self.texts), "problems") as advance:
            for start in range(0, len(self.texts), step):
                texts = self.texts[start : start + step]
                part = tokens.take(start + np.arange(len(texts)))
                key = json.dumps([settings, texts, part.ids.tolist()]).encode()
                digest = hashlib.sha256(key).hexdigest()
                if not (found := saved.get(digest)):
                    found = measure(model, part, texts, most, self.completion)
                    self.journal.append({"digest": digest, "rows": found})
                rows += found
                advance(len(texts))
        return pd.DataFrame(rows)

    def _most_tokens(self, model: "Model", tokens: Tokens) -> int:
        """A solution may be cut to fit the context; a problem only on request."""
        most = min(n for n in (self.max_tokens, model.context, int(tokens.lengths.max())) if n)
        long = np.flatnonzero(tokens.lengths > most)
        cut = [row + 1 for row in long if tokens.role[tokens.offsets[row] + most] == PROBLEM]
        if cut and not self.max_tokens:
            raise WtvError(
                f"The problem in row {listing(cut)} is longer than the {most:,} tokens that "
                f"{model.name} reads. --max-tokens {most} scores its beginning."
            )
        if len(long):
            log.warning(f"Only the first {most:,} tokens are scored in row {listing(long + 1)}.")
        return most


def _explain(scores: pd.DataFrame) -> None:
    calibration = scores["calibration"].iloc[0]
    if calibration == RANKING:
        log.info(
            "exposure is Min-K%++: it ranks these problems, and does not say that any was seen. "
            "--unseen or --reference-model calibrates it."
        )
    elif "false_positive_rate" not in scores:
        log.info(f"A false-positive rate needs --unseen, or {FEWEST_REFERENCES} problems or more.")
    elif "unseen" not in calibration:
        log.info(
            "Without --unseen, false_positive_rate is an estimate from the lower half of these "
            "problems. It finds those that stand out, and none if half or more were seen."
        )

"""`wtv audit`: was this model trained on these problems?"""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from wtv.analysis.runs import Run
from wtv.engine.model.source import ModelLike
from wtv.engine.text.cue import Cue
from wtv.figures.style import save_figure
from wtv.io.export import plain as as_plain
from wtv.io.export import write_table
from wtv.io.files import PathLike, replacing
from wtv.io.formats import Source
from wtv.io.guard import guarded, output_folder
from wtv.io.identity import Identity, digest, stored_parts
from wtv.jobs.audit.conclusion import Scored, conclude, original_rows, score_table
from wtv.jobs.audit.page import write_audit_page
from wtv.jobs.audit.result import Audit
from wtv.jobs.audit.scores import (
    Models,
    apart_from,
    chosen_parts,
    open_models,
    read_unseen,
    texts_of,
)
from wtv.jobs.audit.texts import Scoring
from wtv.jobs.audit.twins import twin_rows
from wtv.jobs.audit.worth import read_run, worth
from wtv.jobs.handle.base import ModelHandle
from wtv.jobs.resumable import ResumableMap
from wtv.jobs.workers import run_job
from wtv.options import CONCURRENCY, RETRIES, TIMEOUT, EndpointOptions, ModelOptions
from wtv.problems.read import read_problems
from wtv.problems.table import Problems
from wtv.problems.variants import NUMBERS, make_variants
from wtv.store.origin import Origin

log = logging.getLogger(__name__)

SUMMARY, JOURNAL = "audit.json", "journal.jsonl"
SCORES, CONTROL, TWINS = "scores.jsonl", "control.jsonl", "twins.jsonl"
FIGURE, REPORT = "audit.png", "report.html"
RESULTS = (SCORES, CONTROL, TWINS, FIGURE, REPORT)


@guarded
def audit(
    input: Source | Problems,
    *,
    model: "ModelLike | ModelHandle",
    out: PathLike,
    unseen: Source | Problems | None = None,
    reference_model: "ModelLike | ModelHandle | None" = None,
    answers: Source | None = None,
    parts: str | Sequence[str] = "problem,answer,chat",
    cue: str | None = None,
    completion_tokens: int = 0,
    max_tokens: int | None = None,
    column: Sequence[str] | Mapping[str, str] = (),
    limit: int | None = None,
    shuffle: int | None = None,
    base_url: str | None = None,
    tokenizer: str | None = None,
    api_key_env: str | None = None,
    concurrency: int | None = CONCURRENCY,
    retries: int = RETRIES,
    timeout: float | None = TIMEOUT,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    plain: bool = False,
    gpus: int | None = None,
    tensor_parallel: int = 1,
    overwrite: bool = False,
) -> Audit:
    """Decide whether the model was trained on the problems: "seen", "no evidence" or "cannot tell".

    The keywords are the options of `wtv audit`. The folder `out` keeps every score, so a stopped
    run resumes.
    """
    given = read_problems(input, column=column, limit=limit, shuffle=shuffle)
    endpoint = EndpointOptions.from_options(base_url, api_key_env, concurrency, retries, timeout)
    options = ModelOptions(revision, device, dtype, trust_remote_code, plain)
    models = Models(
        handles=open_models(model, reference_model, options, endpoint, tokenizer),
        scoring=Scoring(Cue.from_option(cue), max_tokens, completion_tokens),
        parts=chosen_parts(parts),
    )
    models.check(tensor_parallel)
    problems = given.take(original_rows(given))
    if variants := len(given) - len(problems):
        log.info(f"{variants:,} rows are variants of others. Their originals are audited.")
    job = _Job(
        problems=problems,
        control=None if unseen is None else apart_from(given, read_unseen(unseen, column)),
        twins=_twins(given, problems) if unseen is None or answers is not None else given.take([]),
        answers=None if answers is None else read_run(answers, problems),
        models=models,
        folder=output_folder(out, (SUMMARY, JOURNAL, *RESULTS), [input, unseen, answers]),
        overwrite=overwrite,
    )
    return run_job(job.run, models.handles, gpus, tensor_parallel)


def _twins(given: Problems, problems: Problems) -> Problems:
    """Those that the input holds, or else new ones."""
    made = make_variants(given, kinds=[NUMBERS]).problems
    return made.take(twin_rows(made, problems)[0])


@dataclass(frozen=True)
class _Job:
    problems: Problems
    control: Problems | None
    twins: Problems
    answers: Run | None
    models: Models
    folder: Path
    overwrite: bool

    def run(self) -> Audit:
        parts = self.models.parts
        sets = [(self.problems, texts_of(self.problems, parts))]
        if self.control is not None:
            sets.append((self.control, texts_of(self.control, parts)))
        else:
            sets.append((self.twins, texts_of(self.twins, frozenset())))
        with ResumableMap(self.folder / JOURNAL, self.overwrite) as stored:
            origin = self.models.origin
            identity = self.models.identity.with_settings(
                input=digest(sets[0][1]), unseen=self.control and digest(sets[1][1])[:12]
            )
            if self.overwrite:  # no result outlives the scores, and a stopped run can resume
                for name in (*RESULTS, SUMMARY):
                    (self.folder / name).unlink(missing_ok=True)
            self._require_same(identity)
            own, other = self.models.score(sets, stored)
            result = self._conclude(own, other, origin)
            self._write(result, other, identity, origin)
        return result

    def _require_same(self, identity: Identity) -> None:
        """Refuse to replace the results of another audit, or files that are not an audit's."""
        present = [name for name in (SUMMARY, *RESULTS) if (self.folder / name).exists()]
        if present:
            stored = stored_parts(self.folder / SUMMARY, present, "audit", "identity")
            identity.require_same(stored, self.folder)

    def _conclude(self, own: Scored, other: Scored, origin: Origin) -> Audit:
        control = None if self.control is None else other
        found = conclude(own, control, other)
        problems, gain = score_table(own, control, found.columns, origin), None
        if self.answers:
            flagged = np.asarray(problems.get("flagged", np.zeros(len(problems))) == 1)
            twins = self.twins.table[["problem", "original_question"]]
            gain = worth(self.answers, origin, self.problems, flagged, self.control, twins)
            problems.insert(problems.shape[1] - 1, "accuracy", gain.accuracy)
        return Audit(
            table=found.table,
            findings=found.findings + (gain.findings if gain else []),
            verdict=found.verdict,
            problems=problems,
            control=None if control is None else _control_table(control, origin),
            score=found.score,
            least_share=found.least_share,
            smallest_found=found.smallest_found,
            worth=gain,
        )

    def _write(self, result: Audit, other: Scored, identity: Identity, origin: Origin) -> None:
        """No file outlives the summary that names its run."""
        for name in RESULTS:
            (self.folder / name).unlink(missing_ok=True)
        with replacing(self.folder / SUMMARY, overwrite=True) as draft:
            draft.write_text(json.dumps(_summary(result, identity), indent=1), encoding="utf-8")
        write_table(result.problems, self.folder / SCORES)
        facts = {"Model": origin.model or "", "Problems": _described(self.problems)}
        if result.control is not None:
            write_table(result.control, self.folder / CONTROL)
            facts["Control"] = _described(other.problems)
        elif len(self.twins):
            twins = pd.concat([self.twins.table, other.statistics], axis=1)
            write_table(twins, self.folder / TWINS)
        save_figure(result.figure(), self.folder / FIGURE, overwrite=False)
        write_audit_page(result, self.folder / REPORT, facts)
        log.info(f"Wrote {self.folder / REPORT}.")


def _control_table(control: Scored, origin: Origin) -> pd.DataFrame:
    """On the problems' scale. A rate of the control against itself would mean nothing."""
    table = score_table(control, control, pd.DataFrame(), origin)
    return table.drop(columns=list(table.filter(like="false_positive_rate")))


def _summary(result: Audit, identity: Identity) -> dict[str, Any]:
    return as_plain(
        {
            "verdict": result.verdict,
            "findings": result.findings,
            "least_share": result.least_share,
            "smallest_found": result.smallest_found,
            "tests": result.table.to_dict("records"),
            "worth": result.worth and result.worth.table.to_dict("records"),
            "identity": identity.parts,
        }
    )


def _described(problems: Problems) -> str:
    return f"{Path(problems.name).name or 'a table'} ({len(problems):,} problems)"

"""`wtv audit`: was this model trained on these problems?"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd

from wtv.analysis.audit import evidence
from wtv.analysis.audit.conclusion import (
    FOR_THE_PAGE,
    Conclusion,
    Measured,
    Scored,
    conclude,
    original_rows,
    score_table,
)
from wtv.analysis.audit.twins import twin_rows
from wtv.analysis.audit.verdict import ANSWERS
from wtv.analysis.audit.worth import accuracies, read_run, worth
from wtv.analysis.runs import Run
from wtv.engine.model.source import ModelLike
from wtv.engine.text.cue import Cue
from wtv.figures.style import save_figure
from wtv.io.export import write_table
from wtv.io.files import PathLike, replacing
from wtv.io.folder import OutputFolder
from wtv.io.formats import Source
from wtv.io.identity import stored_parts
from wtv.jobs.audit.measuring import measure_all
from wtv.jobs.audit.page import FACTS, SIGNS, write_audit_page
from wtv.jobs.audit.plan import make_plan
from wtv.jobs.audit.result import CONTROL, SCORES, SUMMARY, Audit
from wtv.jobs.audit.scores import Models, apart_from, chosen_parts, open_models, read_unseen
from wtv.jobs.audit.texts import Scoring
from wtv.jobs.handle.base import ModelHandle
from wtv.jobs.resumable import ResumableMap
from wtv.jobs.workers import run_job
from wtv.keywords import public
from wtv.messages import log
from wtv.options import RETRIES, Device, Dtype, EndpointOptions, ModelOptions, Range
from wtv.problems.read import read_problems
from wtv.problems.selection import Where
from wtv.problems.table import Problems
from wtv.problems.variants import NUMBERS, make_variants

JOURNAL, TWINS, FIGURE, REPORT = "journal.jsonl", "twins.jsonl", "audit.png", "report.html"
RESULTS = (SCORES, CONTROL, TWINS, FIGURE, REPORT)
# These parts of a stored identity may change: the journal keeps each result under its settings.
SETTINGS = ("input", "unseen", "parts", "reference_model", *Scoring.__annotations__)
# An input that comes from an earlier audit must not pass its results off as this one's.
RESERVED = (*SIGNS, *FACTS, "exposure")


@public
def audit(
    input: Source | Problems,
    *,
    model: ModelLike | ModelHandle,
    out: PathLike,
    unseen: Source | Problems | None = None,
    reference_model: ModelLike | ModelHandle | None = None,
    answers: Source | None = None,
    parts: str | Sequence[str] = "problem,answer,chat,reply,confidence,cut,solve",
    cue: str | None = None,
    completion_tokens: int = 0,
    max_new_tokens: int | None = None,
    max_tokens: Annotated[int, Range(2)] | None = None,
    column: Sequence[str] | Mapping[str, str] = (),
    where: Where = (),
    limit: int | None = None,
    shuffle: int | None = None,
    base_url: str | None = None,
    tokenizer: str | None = None,
    api_key_env: str | None = None,
    concurrency: int | None = None,
    retries: int = RETRIES,
    timeout: float | None = None,
    revision: str | None = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    trust_remote_code: bool = False,
    plain: bool = False,
    gpus: int | None = None,
    tensor_parallel: int = 1,
    overwrite: bool = False,
) -> Audit:
    """Was the model trained on these problems?

    The verdict is seen, no evidence or cannot tell. On any benchmark, the audit looks for
    questions, solutions and answers that the model knows by heart. With `unseen`, it also finds
    fainter leaks, and flags single problems. A stopped run resumes.

    Args:
        out (FOLDER): The folder that keeps every score, and report.html.
        answers (GRADED): The model's graded answers, to show what exposure is worth.
        max_new_tokens: The limit on a reply to a cut problem. Default: 256, or 1024 if the model
            thinks.
        max_tokens: Score only the first N tokens of a row.
    """
    given = read_problems(input, column=column, where=where, limit=limit, shuffle=shuffle)
    endpoint = EndpointOptions.from_options(base_url, api_key_env, concurrency, retries, timeout)
    options = ModelOptions(revision, device, dtype, trust_remote_code, plain)
    models = Models(
        handles=open_models(model, reference_model, options, endpoint, tokenizer),
        scoring=Scoring(Cue.from_option(cue), max_tokens, completion_tokens),
        parts=chosen_parts(parts),
        max_new_tokens=max_new_tokens,
        tensor_parallel=tensor_parallel,
    )
    problems = given.take(original_rows(given))
    if variants := len(given) - len(problems):
        log.info(f"{variants:,} rows are variants of others. Their originals are audited.")
    job = _Job(
        given=given,
        problems=problems,
        unseen=None if unseen is None else apart_from(given, read_unseen(unseen, column)),
        answers=None if answers is None else read_run(answers, problems),
        models=models,
        folder=OutputFolder(out, (SUMMARY, JOURNAL, *RESULTS), [input, unseen, answers]),
        overwrite=overwrite,
    )
    return run_job(job.run, models.handles, gpus, tensor_parallel)


@dataclass(frozen=True)
class _Job:
    given: Problems  # with any variants
    problems: Problems
    unseen: Problems | None
    answers: Run | None
    models: Models
    folder: OutputFolder
    overwrite: bool

    def run(self) -> Audit:
        models, folder = self.models, self.folder
        with ResumableMap(folder / JOURNAL, self.overwrite) as stored, folder.writing(JOURNAL):
            if self.overwrite:  # no result outlives the scores, and a stopped run can resume
                folder.remove([*RESULTS, SUMMARY], overwrite=True)
            self._require_same_model()
            models.check_lengths(self.problems, self.unseen)
            plan = make_plan(models, self.problems, self.unseen)
            if not plan.has_control:  # a model is sure of easy problems too
                plan = replace(plan, parts=plan.parts - {"confidence"})
            scores_twins = not plan.has_control and not models.own.cannot_score
            twins = self.given.take([]) if plan.has_control and not self.answers else self._twins()
            pairs = twins.table.reindex(columns=["problem", "original_question"])
            right = accuracies(self.answers, self.problems, pairs) if self.answers else None
            further = [evidence.NUMBERS] * (scores_twins and len(twins) >= evidence.FEWEST_SHARED)
            has_answers = right is not None and np.isfinite(right[1]).any()
            if "solve" in plan.parts and not (plan.has_control or has_answers):
                plan = plan.solving(twins)
            plan.announce(further + [evidence.RECALLED_ANSWERS] * bool(has_answers or plan.twins))

            measured = measure_all(models, plan, stored, twins if scores_twins else None)
            measured = replace(measured, accuracies=right)
            found = conclude(measured, plan.reasons)
            found = replace(found, notes=found.notes + self._about_the_cue(found))
            result = self._result(measured, found, pairs)
            self._write(result, measured, found.notes)
        return result

    def _twins(self) -> Problems:
        """Those that the input holds, or else new ones."""
        made = make_variants(self.given, kinds=[NUMBERS]).problems
        return made.take(twin_rows(made, self.problems)[0])

    def _require_same_model(self) -> None:
        """Refuse to replace the audit of another model."""
        if (self.folder / SUMMARY).exists():
            stored = stored_parts(self.folder / SUMMARY, [SUMMARY], "audit", "identity")
            of_model = {name: part for name, part in stored.items() if name not in SETTINGS}
            self.models.own.identity.require_same(of_model, self.folder.path)

    def _result(self, measured: Measured, found: Conclusion, twins: pd.DataFrame) -> Audit:
        origin, decision, unseen = self.models.origin, found.decision, measured.unseen
        problems, gain = score_table(measured.own, unseen, found.columns, origin), None
        if self.answers:
            flagged = np.asarray(problems.get("flagged", np.zeros(len(problems))) == 1)
            gain = worth(self.answers, origin, self.problems, flagged, self.unseen, twins)
        control = None
        if unseen is not None:
            # It is on the problems' scale. A rate of the control against itself would mean nothing.
            control = score_table(unseen, unseen, pd.DataFrame(), origin)
            control = control.drop(
                columns=list(control.filter(regex="false_positive|^cut|^blank|^twin"))
            )
        screen = decision.screen(found.which)
        why, *others = screen.values()
        findings = [f"{ANSWERS[decision.verdict]} {why}", *others, *found.notes]
        return Audit(
            table=decision.table,
            findings=findings + (gain.findings if gain else []),
            verdict=decision.verdict,
            problems=_with_input_columns(problems, self.problems),
            control=control,
            score=decision.best.signal.score if decision.best else "exposure",
            least_share=decision.least_share,
            smallest_found=decision.smallest_found,
            worth=gain,
            screen=screen,
        )

    def _about_the_cue(self, found: Conclusion) -> list[str]:
        if not any(test.signal.score == "exposure" for test in found.decision.tests):
            return []
        cue = self.models.scoring.cue
        return [f'A question\'s score includes its answer, as in "{cue.before}42{cue.after}".']

    def _write(self, result: Audit, measured: Measured, notes: list[str]) -> None:
        """No file outlives the summary that names its run."""
        folder, models = self.folder, self.models
        facts = {"Model": models.own.name, "Problems": _described(self.problems)}
        if self.unseen is not None:
            facts["Control"] = _described(self.unseen)
        if len(models.handles) > 1:
            facts["Reference model"] = models.handles[1].name
        folder.remove(RESULTS)
        with folder.writing(SUMMARY, *RESULTS):
            with replacing(folder / SUMMARY, overwrite=True) as draft:
                draft.write_text(json.dumps(self._summary(result), indent=1), encoding="utf-8")
            write_table(result.problems, folder / SCORES)
            if result.control is not None:
                write_table(result.control, folder / CONTROL)
            if measured.variants is not None and len(measured.variants.problems):
                write_table(_twin_table(measured.variants), folder / TWINS)
            if len(result.table) or result.drawn_score:
                save_figure(result.figure(), folder / FIGURE, overwrite=False)
            write_audit_page(result, measured.own, notes, folder / REPORT, facts)
        log.info(f"Wrote {folder / REPORT}.")

    def _summary(self, result: Audit) -> dict[str, Any]:
        models = self.models
        identity = models.own.identity.with_settings(
            **asdict(models.scoring),
            parts=sorted(models.parts),
            reference_model=next((other.name for other in models.handles[1:]), None),
        )
        named = {"model": models.own.name, "benchmark": Path(self.problems.name).stem or None}
        return result.record() | named | {"identity": identity.parts}


def _with_input_columns(scores: pd.DataFrame, problems: Problems) -> pd.DataFrame:
    """Such as a label of the user's. A score's name is never given to an input column."""
    taken = {*scores, *RESERVED, problems.roles["problem"], problems.roles.get("id")}
    return scores.join(problems.table[[name for name in problems.table if name not in taken]])


def _twin_table(twins: Scored) -> pd.DataFrame:
    statistics = twins.statistics.drop(columns=FOR_THE_PAGE, errors="ignore")
    return pd.concat([twins.problems.table, statistics.dropna(axis=1, how="all")], axis=1)


def _described(problems: Problems) -> str:
    return f"{Path(problems.name).name or 'a table'} ({len(problems):,} problems)"

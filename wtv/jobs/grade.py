"""`wtv grade`: rules first, then a judge."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import pandas as pd

from wtv.answers import columns
from wtv.answers.answer import Answer, Record
from wtv.answers.grades import grade_by_rules, summarize, wants_judge, with_report
from wtv.answers.read import AnswerFile, read_answers
from wtv.answers.stored import report_verdict
from wtv.engine.model.source import ModelLike
from wtv.errors import WtvError
from wtv.grading.judge import Case
from wtv.io.export import check_table_path, write_table
from wtv.io.files import PathLike
from wtv.io.formats import Source
from wtv.jobs.handle.base import ModelHandle
from wtv.jobs.handle.opening import open_handle
from wtv.jobs.judge import Judge
from wtv.jobs.resumable import ResumableMap
from wtv.jobs.workers import run_job
from wtv.keywords import public
from wtv.messages import log
from wtv.options import (
    RETRIES,
    Device,
    Dtype,
    EndpointOptions,
    ModelOptions,
    Positive,
    Range,
    Sampling,
)
from wtv.problems.selection import Where


@public
def grade(
    answers: Source,
    *,
    out: PathLike,
    column: Sequence[str] | Mapping[str, str] = (),
    where: Where = (),
    time_limit: Annotated[float, Range(0, 10**6, above=True)] = 5,
    workers: Positive | None = None,
    judge: ModelLike | ModelHandle | None = None,
    judge_all: bool = False,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    template_args: Mapping[str, Any] | None = None,
    base_url: str | None = None,
    api_key_env: str | None = None,
    concurrency: int | None = None,
    retries: int = RETRIES,
    timeout: float | None = None,
    reasoning_effort: str | None = None,
    extra_body: Mapping[str, Any] | None = None,
    revision: str | None = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    trust_remote_code: bool = False,
    plain: bool = False,
    batch_size: int | None = None,
    gpus: int | None = None,
    overwrite: bool = False,
) -> dict[str, int]:
    """Mark each answer true, false or undecided.

    Args:
        answers: An answers file of wtv or of another tool. In Python, also a DataFrame.
        out (GRADED.jsonl): The graded file to write, as .jsonl, .csv or .parquet.
        column (ROLE=NAME): Give a column its role: answer, response, model_answer, problem, domain
            or difficulty. In Python, also a dict.
        time_limit (SECONDS): The CPU time for one answer.
        workers: The number of processes for the rules. Default: one a core.
        judge (NAME): A model that decides what the rules leave open.
        judge_all: Let the judge decide every row.
        max_new_tokens: The judge's longest report. Default: 1024, or the endpoint's own.
        temperature: The judge's temperature. Default: 0, or the endpoint's own.

    Returns:
        The counts `n`, `correct`, `wrong`, `undecided`, `cut_off`, `failed`, `no_reference` and
        `missing`, and those of a judge.
    """
    out = check_table_path(out, overwrite)
    if judge is None and (base_url or reasoning_effort or extra_body or template_args or gpus):
        raise WtvError(
            "--base-url, --reasoning-effort, --extra-body, --template-args and --gpus are a "
            "judge's. Name it with --judge."
        )
    endpoint = EndpointOptions.from_options(base_url, api_key_env, concurrency, retries, timeout)
    file = read_answers(answers, column, where).selected(where)
    _check_judging(file, has_judge=judge is not None, judge_all=judge_all)
    opened = None
    if judge is not None:  # a missing key is refused before the work
        sampling = Sampling(
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            reasoning_effort=reasoning_effort,
            extra_body=extra_body or {},
        )
        loading = ModelOptions(revision, device, dtype, trust_remote_code, plain)
        model = open_handle(judge, loading, endpoint, scoring=False, batch_size=batch_size)
        opened = Judge(model, loading, sampling, template_args)
    rules = partial(grade_by_rules, file, time_limit, workers)
    job = partial(_grade, file, rules, opened, judge_all, out, overwrite)
    return run_job(job, [opened.model] if opened else [], gpus)


def _grade(
    file: AnswerFile,
    rules: Callable[[], list[Answer]],
    judge: Judge | None,
    judge_all: bool,
    out: Path,
    overwrite: bool,
) -> dict[str, int]:
    """--overwrite keeps a judge's reports: they follow from their texts, and may be paid for."""
    stored = ResumableMap(None)
    if judge and judge.model.source:
        stored = ResumableMap.until_written([out], overwrite=False)
    elif judge:
        stored = ResumableMap(out.with_name(f"{out.stem}.reports.jsonl"))
    with stored:
        graded = _judged(rules(), judge, judge_all, stored) if judge else rules()
        graded = [with_report(answer, judge_all) for answer in graded]
        write_table(
            pd.DataFrame([answer.record for answer in graded], dtype=object), out, overwrite
        )
    return summarize(graded, file)


def _check_judging(file: AnswerFile, has_judge: bool, judge_all: bool) -> None:
    if has_judge and not any(answer.problem for answer in file.answers):
        raise WtvError(
            f"A judge needs the problems. Name them in {file.source}: --column problem=NAME."
        )
    has_reports = any(answer.record.get(columns.REPORT) for answer in file.answers)
    if judge_all and not has_judge and not has_reports:
        raise WtvError(f"--judge-all needs --judge, since {file.source} holds no reports.")


def _judged(
    graded: list[Answer], judge: Judge, judge_all: bool, stored: ResumableMap
) -> list[Answer]:
    """The answers with the judge's report wherever it is its turn."""
    records = [dict(answer.record) for answer in graded]
    asked: list[tuple[Record, Case]] = []
    for answer, record in zip(graded, records, strict=True):
        if _has_report_of(judge, record):
            continue
        if record.get(columns.REPORT):  # an earlier report is kept, and decides nothing
            for name in (columns.REPORT, columns.JUDGE, columns.JUDGE_RUN):
                record[f"input_{name}"] = record.pop(name, None)
        if wants_judge(answer, judge_all):
            reference, generation = answer.reference or "", answer.generation or ""
            asked.append((record, Case(answer.problem, reference, generation, answer.prompt)))
    replies = judge.reports([case for _, case in asked], stored) if asked else []
    errors = []
    for (record, _), reply in zip(asked, replies, strict=True):
        record[columns.JUDGE], record[columns.JUDGE_RUN] = judge.name, judge.run
        record[columns.REPORT] = reply[columns.GENERATION]
        record[columns.JUDGE_FINISH_REASON] = reply.get(columns.FINISH_REASON)
        if reply[columns.GENERATION] is None:
            record[columns.JUDGE_ERROR] = reply[columns.ERROR]
            errors.append(reply[columns.ERROR])
    if errors:
        log.warning(f"The judge has failed on {len(errors):,} rows, first with: {errors[0]}")
    return [replace(answer, record=record) for answer, record in zip(graded, records, strict=True)]


def _has_report_of(judge: Judge, record: Record) -> bool:
    """Whether an earlier `wtv grade` has bought this report."""
    if record.get(columns.JUDGE) != judge.name or not record.get(columns.REPORT):
        return False
    was_cut_off = record.get(columns.JUDGE_FINISH_REASON) == "length"
    is_unfinished = was_cut_off and report_verdict(record) is None
    return not is_unfinished and record.get(columns.JUDGE_RUN) == judge.run

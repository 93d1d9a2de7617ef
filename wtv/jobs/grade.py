"""`wtv grade`: rules first, then a judge."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pandas as pd

from wtv.answers.marks import apply_reports, mark_by_rules, summarize, wants_judge
from wtv.answers.read import REPORT, Answers, Row, read_answers, report_verdict
from wtv.errors import WtvError
from wtv.grading.rules import TIME_LIMIT
from wtv.io.export import check_table_path, write_table
from wtv.io.files import PathLike
from wtv.jobs.judge import Judge
from wtv.options import Sampling
from wtv.remote.endpoint import CONCURRENCY, RETRIES, TIMEOUT, Endpoint

log = logging.getLogger(__name__)


def grade(
    answers: Any,
    *,
    out: PathLike,
    column: Sequence[str] | Mapping[str, str] = (),
    time_limit: float = TIME_LIMIT,
    workers: int | None = None,
    judge: PathLike | None = None,
    judge_all: bool = False,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    base_url: str | None = None,
    api_key_env: str | None = None,
    concurrency: int = CONCURRENCY,
    retries: int = RETRIES,
    timeout: float = TIMEOUT,
    reasoning_effort: str | None = None,
    extra_body: Mapping[str, Any] | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    batch_size: int | None = None,
    overwrite: bool = False,
) -> Row:
    """Grade a file or a table of answers into `out`. The keywords are the command's options.

    Returns the counts `n`, `correct`, `wrong`, `undecided` and `failed`, and a judge's own.
    """
    out = check_table_path(out, overwrite)
    if isinstance(answers, str | os.PathLike) and Path(answers).resolve() == out.resolve():
        raise WtvError(f"--out names the input, {answers}. Choose another name.")
    if base_url is not None and judge is None:
        raise WtvError("--base-url needs --judge, the name of the model there.")
    if base_url is None and (reasoning_effort or extra_body or api_key_env):
        raise WtvError("--reasoning-effort, --extra-body and --api-key-env need --base-url.")
    sampling = Sampling(
        max_new_tokens, temperature, None, None, (), reasoning_effort, extra_body or {}
    )
    read = read_answers(answers, column)
    if judge is not None and not any(row.get("problem") for row in read.rows):
        raise WtvError(
            f"A judge needs the problems. Name them in {read.source}: --column problem=NAME."
        )
    if judge_all and judge is None and not any(row.get(REPORT) for row in read.rows):
        raise WtvError(f"--judge-all needs --judge, since {read.source} holds no reports.")

    store = out.with_name(f"{out.stem}.reports.jsonl" if base_url else f".{out.name}.reports")
    with ExitStack() as stack:
        endpoint = None
        if base_url is not None:  # a missing key is refused before the work
            endpoint = stack.enter_context(
                Endpoint(base_url, api_key_env, concurrency, retries, timeout)
            )
        rows = mark_by_rules(read, time_limit, workers)
        if judge is not None:
            loading = {"revision": revision, "trust_remote_code": trust_remote_code}
            loading |= {"device": device, "dtype": dtype}
            chosen = Judge(str(judge), sampling, endpoint, loading, batch_size)
            _add_reports(rows, read, chosen, judge_all, store)
    apply_reports(rows, judge_all)
    write_table(pd.DataFrame(rows, dtype=object), out, overwrite)
    if judge is not None and endpoint is None:
        store.unlink(missing_ok=True)  # it served to resume, and holds nothing that was paid for
    return summarize(rows, read)


def _add_reports(
    rows: list[Row], read: Answers, judge: Judge, judge_all: bool, store: Path
) -> None:
    asked = []
    for row, reference in zip(rows, read.references, strict=True):
        unfinished = row.get("judge_finish_reason") == "length" and report_verdict(row) is None
        if row.get("judge") == judge.name and row.get(REPORT) and not unfinished:
            continue  # an earlier `wtv grade` has bought this report
        if row.get(REPORT):  # an earlier report is kept, and decides nothing
            row |= {f"input_{REPORT}": row.pop(REPORT), "input_judge": row.pop("judge", None)}
        if reference and wants_judge(row, judge_all):
            asked.append((row, (str(row.get("problem") or ""), reference, row["model_generation"])))
    replies = judge.reports([case for _, case in asked], store) if asked else []
    for (row, _), reply in zip(asked, replies, strict=True):
        row |= {"judge": judge.name, REPORT: reply["model_generation"]}
        row["judge_finish_reason"] = reply.get("finish_reason")
        if reply["model_generation"] is None:
            row["judge_error"] = reply["error"]
    if errors := [row["judge_error"] for row, _ in asked if "judge_error" in row]:
        log.warning(f"The judge has failed on {len(errors):,} rows, first with: {errors[0]}")

"""`wtv study`: every step that tells recall from method, into one folder that resumes."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from wtv.engine.model.source import ModelLike
from wtv.engine.text.cue import Cue
from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError
from wtv.io.files import PathLike
from wtv.io.formats import Source
from wtv.io.guard import guarded
from wtv.io.lock import Lock
from wtv.jobs.audit.scores import read_unseen
from wtv.jobs.handle.opening import open_handle
from wtv.jobs.references import stated_answers
from wtv.jobs.solve.command import check_sampling, instructed
from wtv.jobs.study import folder as files
from wtv.jobs.study.evidence import Evidence
from wtv.jobs.study.folder import StudyFolder
from wtv.jobs.study.page import SHOWN_COLUMNS, study_sections
from wtv.jobs.study.stages import Plan, run_stages
from wtv.jobs.study.summary import summary
from wtv.layers import LayerSpec
from wtv.options import (
    CONCURRENCY,
    RETRIES,
    TIMEOUT,
    EndpointOptions,
    ModelOptions,
    Sampling,
    as_list,
)
from wtv.problems.read import read_problems
from wtv.problems.table import Problems
from wtv.problems.variants import KINDS, make_variants
from wtv.report.build import write_report
from wtv.report.page import write_page
from wtv.report.section import Summary

log = logging.getLogger(__name__)


@guarded
def study(
    input: Source | Problems,
    *,
    model: ModelLike,
    out: PathLike,
    kinds: Sequence[str] = KINDS,
    variants: int = 1,
    template_files: Sequence[PathLike] = (),
    samples: int = 1,
    temperature: float | None = None,
    top_k: int | None = None,
    max_new_tokens: int | None = None,
    stop: Sequence[str] = (),
    prompt: str = "auto",
    system: str | None = None,
    template: PathLike | None = None,
    template_args: Mapping[str, Any] | None = None,
    instruction: str | None = None,
    layers: LayerSpec = "all",
    judge: "ModelLike | None" = None,
    unseen: Source | Problems | None = None,
    reference_model: "ModelLike | None" = None,
    cue: str | None = None,
    completion_tokens: int = 0,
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
    seed: int = 0,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Run or resume every stage, and return each problem's place with its evidence.

    The keywords are the options of `wtv study`. At a server, the stages that need the model's
    states are left out.
    """
    stops = as_list(stop)
    sampling = Sampling(max_new_tokens, temperature, top_k=top_k, stop=stops)
    check_sampling(samples, sampling)
    Cue.from_option(cue)  # refuses a bad one
    style = PromptStyle.from_options(prompt, system, template, template_args)
    problems = read_problems(input, column=column, limit=limit, shuffle=shuffle)
    made = make_variants(
        problems, kinds=kinds, variants=variants, seed=seed, template_files=template_files
    )
    if not any(stated_answers(made.originals)):
        raise WtvError("A study needs reference answers. Name them with --column answer=NAME.")
    folder = StudyFolder.at(out, [input, template, unseen, *template_files])
    for finding in made.findings:
        log.info(finding)

    options = ModelOptions(revision, device, dtype, trust_remote_code, plain)
    endpoint = EndpointOptions.from_options(base_url, api_key_env, concurrency, retries, timeout)
    plan = Plan(
        made=made,
        model=open_handle(model, options, endpoint, tokenizer),
        options=options,
        style=instructed(style, template, instruction),
        layers=layers,
        sampling=sampling,
        samples=samples,
        seed=seed,
        judge=judge,
        unseen=None if unseen is None else read_unseen(unseen, column),
        reference_model=reference_model,
        cue=cue,
        completion_tokens=completion_tokens,
    )
    with Lock(folder / files.SETTINGS):
        identity = plan.identity()
        plan.require_room()
        if overwrite:
            plan.require_start()
            folder.clear()
        else:
            folder.require_same(identity)
        folder.write(files.SETTINGS, json.dumps(identity.parts, indent=1))
        evidence = run_stages(plan, folder)
        first_screen = summary(evidence)
        _write_page(plan, folder, evidence, first_screen)
    log.info(f"\n{first_screen.question} {first_screen.answer}")
    for heading, text in first_screen.rows.items():
        log.info(f"{heading}: {text}")
    return evidence.places


def _write_page(plan: Plan, folder: StudyFolder, evidence: Evidence, first_screen: Summary) -> None:
    page, sections = folder.stage(files.REPORT), study_sections(evidence)
    if evidence.inside is None:
        data = Path(plan.made.originals.name).name or "a table"
        title = f"{plan.model.name} on {data}"
        write_page(page, title, sections, summary=first_screen, overwrite=True)
        return
    shown = evidence.places.filter(SHOWN_COLUMNS)
    write_report(
        folder / files.PROBLEM_STATES,
        page,
        labels=shown.assign(problem=evidence.places["problem"]),
        colour="place",
        show=list(shown),
        before=sections,
        summary=first_screen,
        seed=plan.seed,
        device=plan.options.device,
        overwrite=True,
    )

"""`wtv study`: every step that tells recall from method, into one folder that resumes."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from wtv.analysis.brittleness import measure_brittleness
from wtv.analysis.recall import MECHANISM, Recall, recall
from wtv.answers.read import read_answers
from wtv.engine.model.head import NoHead
from wtv.engine.model.source import ModelLike, ModelSource, open_model
from wtv.engine.text.cue import Cue
from wtv.engine.text.encoding import check_context
from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError
from wtv.geometry.sampling import TooLittleData
from wtv.io.export import write_table
from wtv.io.files import PathLike
from wtv.io.formats import Source
from wtv.io.guard import guarded
from wtv.io.identity import Identity, digest
from wtv.io.lock import Lock
from wtv.jobs.audit.memorization import memorization, read_unseen
from wtv.jobs.extract.command import extract
from wtv.jobs.grade import grade
from wtv.jobs.lens import lens
from wtv.jobs.references import stated_answers
from wtv.jobs.sequences import problem_sequences
from wtv.jobs.solve.command import check_sampling, instructed, solve
from wtv.jobs.study import folder as files
from wtv.jobs.study.folder import StudyFolder
from wtv.jobs.study.page import SHOWN_COLUMNS, Evidence, study_sections
from wtv.jobs.trace import trace
from wtv.labels.joining import match_texts
from wtv.layers import LayerSpec, select_layers
from wtv.options import ModelOptions, Sampling
from wtv.problems.loading import read_table
from wtv.problems.read import read_problems
from wtv.problems.table import Problems
from wtv.problems.variants import KINDS, Variants, make_variants
from wtv.report.build import write_report
from wtv.store.tables import table_digest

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
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    plain: bool = False,
    seed: int = 0,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Run or resume every stage, and return each problem's place with its evidence.

    The keywords are the options of `wtv study`.
    """
    stops = [stop] if isinstance(stop, str) else list(stop)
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
    plan = _Plan(
        made=made,
        source=open_model(model, options),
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
        if overwrite:
            plan.require_start()
            folder.clear()
        else:
            folder.require_same(identity)
        folder.write(files.SETTINGS, json.dumps(identity.parts, indent=1))
        _run_stages(plan, folder)
        return _report(plan, folder)


@dataclass(frozen=True)
class _Plan:
    """A study's inputs and settings. All its stages share one model."""

    made: Variants
    source: ModelSource
    options: ModelOptions
    style: PromptStyle  # with the instruction that `wtv solve` would add
    layers: LayerSpec
    sampling: Sampling
    samples: int
    seed: int
    judge: "ModelLike | None"
    unseen: Problems | None
    reference_model: "ModelLike | None"
    cue: str | None
    completion_tokens: int

    @property
    def wording(self) -> str:
        """The user's turn, as a template."""
        return f"{self.style.before}{{problem}}{self.style.after}"

    def identity(self) -> Identity:
        """This opens every model that the study needs, and so refuses a mistyped one."""
        style, sampling = self.style, self.sampling
        prompt = digest([style.mode, style.system, self.wording, style.template_args])
        tables = (self.made.table, self.made.originals.table)
        return replace(self.source.identity, prompt=prompt).with_settings(
            input=digest([table_digest(table) for table in tables]),
            layers=self.layers if isinstance(self.layers, str | int) else list(self.layers),
            samples=self.samples,
            seed=self.seed,
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            max_new_tokens=sampling.max_new_tokens,
            stop=sampling.stop,
            judge=self._short_fingerprint(self.judge),
            unseen=self.unseen and table_digest(self.unseen.table)[:12],
            reference_model=self._short_fingerprint(self.reference_model),
            cue=self.cue,
            completion_tokens=self.completion_tokens,
        )

    def _short_fingerprint(self, model: "ModelLike | None") -> str | None:
        if model is None:
            return None
        source = open_model(model, replace(self.options, revision=None))
        return source.identity.key()[:12]

    def require_start(self) -> None:
        """Raise now what would stop the first stages."""
        prompts = problem_sequences(self.made.problems, self.source.tokenizer, self.style)
        model = self.source.load()
        model.check_ids(prompts.tokens.ids)
        room = model.context and model.context - 1
        check_context(prompts.tokens, room, "Leave those out, or take another model.")
        available = model.anatomy.layers
        names = select_layers(self.layers, available, len(available) - 2, parts=True)
        model.anatomy.find_parts(names, model.device)


def _run_stages(plan: _Plan, folder: StudyFolder) -> None:
    """Extraction and solving resume by themselves. Any other stage is done if its file is there."""
    originals, everything, options = plan.made.originals, plan.made.problems, plan.options
    write_table(plan.made.table, folder / files.VARIANTS, overwrite=True)
    # All stages read one template, so the states are those behind the answers.
    asking: dict[str, Any] = {
        "model": plan.source,
        "prompt": plan.style.mode,
        "system": plan.style.system,
        "template": folder.write(files.PROMPT, plan.wording + "\n"),
        "template_args": plan.style.template_args,
    }
    other_models: dict[str, Any] = {
        "device": options.device,
        "dtype": options.dtype,
        "trust_remote_code": options.trust_remote_code,
        "plain": options.plain,
    }
    extract(originals, out=folder.stage(files.PROBLEM_STATES), layers=plan.layers, **asking)
    extract(everything, out=folder.stage(files.VARIANT_STATES), layers=plan.layers, **asking)
    solve(
        everything,
        out=folder.stage(files.ANSWERS),
        samples=plan.samples,
        seed=plan.seed,
        max_new_tokens=plan.sampling.max_new_tokens,
        temperature=plan.sampling.temperature,
        top_k=plan.sampling.top_k,
        stop=plan.sampling.stop,
        **asking,
    )
    answers = folder / files.ANSWERS
    if not (folder / files.GRADED).exists():
        grade(answers, out=folder.stage(files.GRADED), judge=plan.judge, **other_models)
    if not (folder / files.SCORES).exists():
        memorization(
            originals,
            model=plan.source,
            out=folder.stage(files.SCORES),
            unseen=plan.unseen,
            reference_model=plan.reference_model,
            cue=plan.cue,
            completion_tokens=plan.completion_tokens,
            **other_models,
        )
    if not (folder / files.LENS).exists():
        _run_lens(everything, folder, asking | {"cue": plan.cue})
    if not (folder / files.TRACE).exists():
        trace(answers, model=plan.source, out=folder.stage(files.TRACE), cue=plan.cue)


def _run_lens(problems: Problems, folder: StudyFolder, options: dict[str, Any]) -> None:
    path, depths = folder.stage(files.LENS), folder / files.DEPTHS
    try:
        found = lens(problems, out=depths, overwrite=True, **options)
    except NoHead as error:
        log.warning(f"{error} The study goes on with the final layer.")
        found = lens(problems, layers="final", out=depths, overwrite=True, **options)
    write_table(found.table, path, overwrite=True)


def _report(plan: _Plan, folder: StudyFolder) -> pd.DataFrame:
    page = folder.stage(files.REPORT)
    brittleness = measure_brittleness(folder / files.GRADED)
    scores, depths = read_table(folder / files.SCORES), read_table(folder / files.DEPTHS)
    places = _with_columns(_with_columns(brittleness.places, scores), depths)
    write_table(places, folder / files.PLACES, overwrite=True)
    evidence = Evidence(
        made=plan.made,
        answers=read_answers(folder / files.GRADED).answers,
        brittleness=brittleness,
        places=places,
        lens=read_table(folder / files.LENS),
        depths=depths,
        trace=read_table(folder / files.TRACE),
        recall=_recall(plan, folder, places),
    )
    shown = places.filter(SHOWN_COLUMNS)
    write_report(
        folder / files.PROBLEM_STATES,
        page,
        labels=shown.assign(problem=places["problem"]),
        colour="place",
        show=list(shown),
        before=study_sections(evidence),
        seed=plan.seed,
        device=plan.options.device,
        overwrite=True,
    )
    for finding in brittleness.findings:
        log.info(finding)
    return places


def _with_columns(places: pd.DataFrame, other: pd.DataFrame) -> pd.DataFrame:
    """Add the columns of each problem's row in `other`, and leave them empty if it has none."""
    matches = match_texts(places["problem"], other["problem"])
    rows = other.drop(columns=["id", "problem"]).reindex([own[0] if own else -1 for own in matches])
    return pd.concat([places, rows.reset_index(drop=True)], axis=1)


def _recall(plan: _Plan, folder: StudyFolder, places: pd.DataFrame) -> Recall | str:
    """Recall against method or, with too few of those, brittle against robust. Else, why not."""
    labels, device = places.drop(columns="id"), plan.options.device
    reasons = []
    for target in (MECHANISM, "brittle"):
        try:
            dump = folder / files.VARIANT_STATES
            return recall(dump, labels=labels, target=target, seed=plan.seed, device=device)
        except TooLittleData as error:
            reasons.append(str(error))
    return reasons[0]

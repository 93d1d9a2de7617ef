"""The stages of a study. Each is a command of its own, and leaves its files in the folder."""

import json
import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from wtv.analysis.accuracy.command import measure_accuracy
from wtv.analysis.brittleness import measure_brittleness
from wtv.analysis.recall import MECHANISM, Recall, recall
from wtv.answers.read import read_answers
from wtv.engine.model.head import NoHead
from wtv.engine.model.source import ModelLike, open_model
from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError
from wtv.geometry.sampling import TooLittleData
from wtv.io.export import write_table
from wtv.io.identity import Identity, digest
from wtv.jobs.audit.command import audit
from wtv.jobs.audit.result import Audit
from wtv.jobs.extract.command import extract
from wtv.jobs.forcing.cues import CheckedCue, choose_cue, require_room
from wtv.jobs.grade import grade
from wtv.jobs.handle.base import ModelHandle
from wtv.jobs.lens import lens
from wtv.jobs.sequences import Sequences, problem_sequences
from wtv.jobs.solve.command import solve
from wtv.jobs.study import folder as files
from wtv.jobs.study.evidence import Evidence, Inside
from wtv.jobs.study.folder import StudyFolder
from wtv.jobs.trace import trace
from wtv.labels.joining import match_texts
from wtv.layers import LayerSpec, select_layers
from wtv.options import ModelOptions, Sampling
from wtv.problems.loading import read_table
from wtv.problems.table import Problems
from wtv.problems.variants import Variants
from wtv.store.tables import table_digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """A study's inputs and settings. All its stages share one model."""

    made: Variants
    model: ModelHandle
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

    @property
    def loading(self) -> dict[str, Any]:
        """The keywords with which a stage loads a judge or a reference model."""
        names = ("device", "dtype", "trust_remote_code", "plain")
        return {name: getattr(self.options, name) for name in names}

    def identity(self) -> Identity:
        """This opens every model that the study needs, and so refuses a mistyped one."""
        style, sampling = self.style, self.sampling
        prompt = digest([style.mode, style.system, self.wording, style.template_args])
        tables = (self.made.table, self.made.originals.table)
        return replace(self.model.identity, prompt=prompt).with_settings(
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

    @cached_property
    def _prompts(self) -> Sequences:
        return problem_sequences(self.made.problems, self.model.tokenizer, self.style)

    def require_room(self) -> None:
        """Refuse now, and not after hours of generation, a problem that no cue can follow."""
        require_room(self._prompts, self.model.tokenizer, self.model.context, self.cue)

    def require_start(self) -> None:
        """Raise now what would stop the first stages."""
        if self.model.source is None:
            return
        model = self.model.source.load()
        model.check_ids(self._prompts.tokens.ids)
        available = model.anatomy.layers
        names = select_layers(self.layers, available, len(available) - 2, parts=True)
        model.anatomy.find_parts(names, model.device)


def run_stages(plan: Plan, folder: StudyFolder) -> Evidence:
    """Extraction, solving and the audit resume. Any other stage is done if its file is there."""
    write_table(plan.made.table, folder / files.VARIANTS, overwrite=True)
    _extract_and_solve(plan, folder)
    answers, graded = folder / files.ANSWERS, folder / files.GRADED
    if not graded.exists():
        grade(answers, out=folder.stage(files.GRADED), judge=plan.judge, **plan.loading)
    cue = _cue(plan, folder)
    found = _audit(plan, folder, cue)
    if plan.model.source and not (folder / files.LENS).exists():
        _lens(plan, folder, cue)
    if not (folder / files.TRACE).exists():
        trace(answers, model=plan.model, out=folder.stage(files.TRACE), cue=cue)

    brittleness = measure_brittleness(graded)
    places, inside = _with_columns(brittleness.places, found.problems), None
    if plan.model.source:
        by_layer, depths = (read_table(folder / name) for name in (files.LENS, files.DEPTHS))
        if cue.fits is not False:
            places = _with_columns(places, depths.drop(columns=["cue", "cue_fits"]))
        inside = Inside(by_layer, depths, _recall(plan, folder, places))
    write_table(places, folder / files.PLACES, overwrite=True)
    return Evidence(
        made=plan.made,
        answers=read_answers(graded).answers,
        accuracy=measure_accuracy(graded, by="overall"),
        brittleness=brittleness,
        audit=found,
        places=places,
        cue=cue,
        trace=read_table(folder / files.TRACE),
        inside=inside,
    )


def _extract_and_solve(plan: Plan, folder: StudyFolder) -> None:
    """All read one template, so the states are those behind the answers."""
    asking: dict[str, Any] = {
        "prompt": plan.style.mode,
        "system": plan.style.system,
        "template": folder.write(files.PROMPT, plan.wording + "\n"),
        "template_args": plan.style.template_args,
    }
    originals, everything = plan.made.originals, plan.made.problems
    if source := plan.model.source:
        extract(
            originals,
            model=source,
            out=folder.stage(files.PROBLEM_STATES),
            layers=plan.layers,
            **asking,
        )
        extract(
            everything,
            model=source,
            out=folder.stage(files.VARIANT_STATES),
            layers=plan.layers,
            **asking,
        )
    counts = solve(
        everything,
        model=plan.model,
        out=folder.stage(files.ANSWERS),
        samples=plan.samples,
        seed=plan.seed,
        max_new_tokens=plan.sampling.max_new_tokens,
        temperature=plan.sampling.temperature,
        top_k=plan.sampling.top_k,
        stop=plan.sampling.stop,
        **asking,
    )
    if counts["failed"]:
        raise WtvError(
            f"{counts['failed']:,} requests have failed. The same command, without --overwrite, "
            "asks for them again."
        )


def _cue(plan: Plan, folder: StudyFolder) -> CheckedCue:
    if not (folder / files.CUE).exists():
        for name in files.FORCED:  # no forced answer outlives its cue
            (folder / name).unlink(missing_ok=True)
        folder.stage(files.CUE)
        cue = choose_cue(folder / files.ANSWERS, plan.model, plan.cue)
        log.info(cue.finding)
        folder.write(files.CUE, json.dumps(cue.record))
    return CheckedCue.from_record(json.loads((folder / files.CUE).read_bytes()))


def _audit(plan: Plan, folder: StudyFolder, cue: CheckedCue) -> Audit:
    """It scores raw text, so it takes the user's own cue, unless that is known not to fit."""
    is_misfit = plan.cue is not None and cue.fits is False
    for name in files.OF_THE_AUDIT:  # its journal stays, and so it resumes
        (folder / name).unlink(missing_ok=True)
    found = audit(
        _with_solutions(plan.made),
        model=plan.model,
        out=folder.stage(files.AUDIT),
        unseen=plan.unseen,
        reference_model=plan.reference_model,
        answers=folder / files.GRADED,
        parts=["problem", "chat", "solution", "answer"],
        cue=None if is_misfit else plan.cue,
        completion_tokens=plan.completion_tokens,
        **plan.loading,
    )
    write_table(found.problems, folder / files.SCORES, overwrite=True)
    return found


def _with_solutions(made: Variants) -> Problems:
    """The originals and their variants. A table of variants has no solutions, which are scored."""
    everything = made.problems
    solutions = dict(zip(made.originals.texts, made.originals.cells("solution"), strict=True))
    table = everything.table.assign(solution=[solutions.get(text) for text in everything.texts])
    return replace(everything, table=table, roles={**everything.roles, "solution": "solution"})


def _lens(plan: Plan, folder: StudyFolder, cue: CheckedCue) -> None:
    path, answers = folder.stage(files.LENS), folder / files.ANSWERS
    options: dict[str, Any] = {
        "model": plan.model,
        "cue": cue,
        "out": folder / files.DEPTHS,
    }
    (folder / files.DEPTHS).unlink(missing_ok=True)
    try:
        found = lens(answers, **options)
    except NoHead as error:
        log.warning(f"{error} The study goes on with the final layer.")
        found = lens(answers, layers="final", **options)
    write_table(found.table, path, overwrite=True)


def _with_columns(places: pd.DataFrame, other: pd.DataFrame) -> pd.DataFrame:
    """Add the new columns of each problem's row in `other`. They stay empty if it has none."""
    matches = match_texts(places["problem"], other["problem"])
    new = other.drop(columns=list(places), errors="ignore").reset_index(drop=True)
    rows = new.reindex([own[0] if own else -1 for own in matches])
    return pd.concat([places, rows.reset_index(drop=True)], axis=1)


def _recall(plan: Plan, folder: StudyFolder, places: pd.DataFrame) -> Recall | str:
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

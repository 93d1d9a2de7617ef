"""One run of `wtv study`: the stages that are still to do, in the order of their use."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from wtv.errors import WtvError
from wtv.io.export import write_table
from wtv.io.folder import OutputFolder
from wtv.io.identity import digest
from wtv.io.lock import Lock
from wtv.jobs.study import folder as files
from wtv.jobs.study.evidence import Evidence
from wtv.jobs.study.page import write_study_page
from wtv.jobs.study.plan import Plan
from wtv.jobs.study.stages import Stages
from wtv.jobs.study.summary import QUESTION, summary, verdict_of
from wtv.messages import log
from wtv.progress import followed_by
from wtv.store.reader import Dump

USUAL_PROMPT, USUAL_ANSWER = 100, 256  # tokens, until the real ones are known
DECODING_COST = 2  # of a generated token, in prompt tokens


class Stage(NamedTuple):
    name: str  # as --skip takes it
    file: str  # which it writes last
    run: Callable[[], None]
    # Its work, roughly, as how often it runs the prompt and the answer of each original.
    prompts: float
    answers: float


def run_study(plan: Plan, folder: OutputFolder, overwrite: bool) -> pd.DataFrame:
    """Print the answer as soon as the stages so far give it. Returns the places."""
    with Lock(folder / files.SETTINGS), folder.writing():
        settings, stages = plan.settings(), Stages(plan, folder)
        plan.require_room()
        plan.model.cache_prompts()
        if overwrite or not (folder / files.ANSWERS).exists():
            plan.require_start()
        if overwrite:
            stages.clear()
        schedule = _Schedule(plan, folder.path, _stages(plan, stages))
        schedule.run(files.ANSWERS)
        folder.remove(files.CONCLUSIONS)
        solved = files.stored_settings(folder.path).get("solved")
        files.record_settings(folder, settings | ({"solved": solved} if solved else {}))
        schedule.run(files.GRADED)
        evidence = Evidence(folder.path)
        files.record_settings(folder, settings | {"solved": digest(evidence.solved)[:12]})
        early = verdict_of(evidence).answer
        is_final = "audit" in plan.skipped or (folder / files.SCORES).exists()
        log.info(f"\n{QUESTION} {early}" + " The audit tests for recall too." * (not is_final))
        schedule.run(files.SCORES)
        if (later := verdict_of(Evidence(folder.path)).answer) != early:
            log.info(f"\nWith the audit: {later}")
        schedule.run(files.TRACE, files.LENS, *files.STATES)

        evidence = Evidence(folder.path)
        write_table(evidence.places, folder / files.PLACES, overwrite=True)
        write_study_page(evidence, plan.device)
    log.info(f"\n{summary(evidence)}")
    return evidence.places


def _stages(plan: Plan, stages: Stages) -> list[Stage]:
    originals, samples = len(plan.made.originals), plan.samples
    rows, paired = len(plan.rows) / originals, 1 + plan.made.can_show_method / originals
    audited = 1 + len(plan.audit.unseen or ()) / originals
    every = [
        Stage("answers", files.ANSWERS, stages.answers, rows, DECODING_COST * rows * samples),
        Stage("grading", files.GRADED, stages.grading, 0, 0),
        Stage("audit", files.SCORES, stages.audit, 4 * audited, 2 * audited),
        Stage("trace", files.TRACE, stages.trace, 2 * paired, 2 * paired * samples),
        Stage("lens", files.LENS, stages.lens, 1 + paired, 0),
        Stage("states", files.PROBLEM_STATES, stages.problem_states, 1, 0),
        Stage("states", files.VARIANT_STATES, stages.variant_states, rows / 2, 0),
    ]
    return [stage for stage in every if stage.name not in plan.skipped]


class _Schedule:
    """Runs stages, and estimates the time of all the rest from the pace of those before."""

    def __init__(self, plan: Plan, folder: Path, stages: list[Stage]) -> None:
        self._folder, self._stages = folder, stages
        self._prompt = USUAL_PROMPT
        if not plan.model.cannot_score:
            self._prompt = int(np.mean(plan.prompts.tokens.lengths))
        self._answer = min(plan.sampling.max_new_tokens or USUAL_ANSWER, USUAL_ANSWER)
        self._seconds = self._done = 0.0

    def run(self, *names: str) -> None:
        for at, stage in enumerate(self._stages):
            if stage.file not in names or _is_done(self._folder / stage.file):
                continue
            rest = [own for own in self._stages[at:] if not _is_done(self._folder / own.file)]
            work, line = self._work(stage), f"Stage {at + 1} of {len(self._stages)}"
            later = sum(map(self._work, rest)) - work
            if self._done:
                left = self._seconds / self._done * (work + later)
                line += f", about {timedelta(seconds=round(left))} left in all"
            log.info(f"\n== {line}: {self._folder / stage.file}")
            is_resumed, start = (self._folder / stage.file).exists(), time.monotonic()
            # Until a stage has ended, only the answers' own bar knows the pace.
            with followed_by(later / work) if stage.file == files.ANSWERS else nullcontext():
                stage.run()
            if work and not is_resumed:
                self._seconds += time.monotonic() - start
                self._done += work

    def _work(self, stage: Stage) -> float:
        return stage.prompts * self._prompt + stage.answers * self._answer


def _is_done(path: Path) -> bool:
    """Only `wtv solve` knows whether answers are missing."""
    if path.suffix != ".h5":
        return path.exists() and path.name != files.ANSWERS
    try:
        with Dump(path):
            return True
    except WtvError:  # it is missing or unfinished
        return False

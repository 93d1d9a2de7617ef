"""The stages of a study. Each is a command of its own, and leaves its files in the folder."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from wtv.answers.layouts import read_responses
from wtv.engine.model.head import NoHead
from wtv.errors import WtvError
from wtv.io.export import write_table
from wtv.io.folder import OutputFolder
from wtv.jobs.audit import command as audit_command
from wtv.jobs.extract.command import extract
from wtv.jobs.forcing.cues import CheckedCue, choose_cue
from wtv.jobs.grade import grade
from wtv.jobs.lens import lens
from wtv.jobs.references import originals_of
from wtv.jobs.solve.options import Selection, SolveOptions
from wtv.jobs.solve.run import answer_problems
from wtv.jobs.study import folder as files
from wtv.jobs.study.evidence import Evidence
from wtv.jobs.study.plan import Plan
from wtv.jobs.trace import trace
from wtv.jobs.workers import on_every_worker
from wtv.messages import log
from wtv.options import PromptForm
from wtv.problems.table import Problems


@dataclass(frozen=True)
class Stages:
    """Every stage resumes. Those that look inside run only the rows that the page reads."""

    plan: Plan
    folder: OutputFolder

    def clear(self) -> None:
        """The settings go last, since no result may outlive them."""
        names = (audit_command.JOURNAL, audit_command.SUMMARY, *audit_command.RESULTS)
        OutputFolder(self.folder / files.AUDIT, names).remove(names, overwrite=True)
        for name in (files.TRACE, files.DEPTHS):
            (self.folder / f"{name}.partial").unlink(missing_ok=True)
        self.folder.remove(files.FILES[::-1], overwrite=True)

    def answers(self) -> None:
        """`wtv solve` refuses the answers of another model, prompt or sampling."""
        plan, path = self.plan, self.folder / files.ANSWERS
        if not path.exists():
            self.folder.remove(files.FROM_ANSWERS)
        files.renumber_answers(path, plan.rows)
        selection = Selection.read(plan.rows, column=(), where=(), limit=None, shuffle=None)
        options = SolveOptions(
            selection, plan.style, plan.samples, plan.sampling, plan.seed, path, overwrite=False
        )
        if failed := answer_problems(options, plan.model)["failed"]:
            raise WtvError(
                f"{failed:,} requests have failed. The same command, without --overwrite, asks "
                "for them again."
            )
        write_table(plan.rows.table, self.folder / files.VARIANTS, overwrite=True)
        files.write_text(self.folder / files.PROMPT, plan.wording + "\n")

    def grading(self) -> None:
        judge = self.plan.judge
        if judge:  # two models may not fit at once
            self.plan.model.release()
        grade(self.folder / files.ANSWERS, out=self.folder / files.GRADED, judge=judge)
        if judge:
            judge.release()

    def audit(self) -> None:
        """The audit scores raw text, so it takes only the user's cue, unless that does not fit.

        Its cut problems have a token limit of their own, so a higher one here asks none again.
        """
        plan, options = self.plan, self.plan.audit
        is_misfit = plan.cue is not None and self._cue().fits is False
        found = audit_command.audit(
            self._with_solutions(),
            model=plan.model,
            out=self.folder / files.AUDIT,
            unseen=options.unseen,
            reference_model=options.reference_model,
            answers=self.folder / files.GRADED,
            parts=options.parts,
            cue=None if is_misfit else plan.cue,
            completion_tokens=options.completion_tokens,
        )
        write_table(found.problems, self.folder / files.SCORES, overwrite=True)

    def _with_solutions(self) -> Problems:
        """A table of variants has no solutions, which the audit scores."""
        rows, originals = self.plan.rows, self.plan.made.originals
        solutions = dict(zip(originals.texts, originals.cells("solution"), strict=True))
        table = rows.table.assign(solution=[solutions.get(text) for text in rows.texts])
        return replace(rows, table=table, roles={**rows.roles, "solution": "solution"})

    def trace(self) -> None:
        everyone = self.plan.made.originals.keys
        answers, out = self._answers_with_twins(everyone), self.folder / files.TRACE
        trace(answers, model=self.plan.model, out=out, cue=self._cue())

    def lens(self) -> None:
        answers = self._answers_with_twins(Evidence(self.folder.path).solved)
        self.folder.remove([files.DEPTHS])
        out = self.folder / files.DEPTHS
        read = partial(lens, answers, model=self.plan.model, cue=self._cue(), out=out)
        try:
            found = read()
        except NoHead as error:
            log.warning(f"{error} The study goes on with the final layer.")
            found = read(layers="final")
        write_table(found.table, self.folder / files.LENS, overwrite=True)

    def _answers_with_twins(self, keys: Sequence[str]) -> Problems:
        """The answers to all originals, and to the twins of those with these keys."""
        answers, wanted = read_responses(self.folder / files.ANSWERS), set(keys)
        rows = [
            row
            for row, origin in enumerate(originals_of(answers))
            if origin is None or (origin.has_other_answer and str(origin.id) in wanted)
        ]
        return answers.take(rows)

    def _cue(self) -> CheckedCue:
        path = self.folder / files.CUE
        if not path.exists():
            self.folder.remove(files.FORCED)  # no forced answer outlives its cue
            cue = choose_cue(self.folder / files.ANSWERS, self.plan.model, self.plan.cue)
            log.info(cue.finding)
            files.write_text(path, json.dumps(cue.record))
        return CheckedCue.from_record(json.loads(path.read_bytes()))

    def problem_states(self) -> None:
        self._extract(self.plan.with_own_columns(self.plan.made.originals), files.PROBLEM_STATES)

    def variant_states(self) -> None:
        """Only a solved problem can be recalled or worked out, so only those are compared."""
        rows = self.plan.rows
        is_solved = rows.table["original_id"].isin(Evidence(self.folder.path).solved)
        if is_solved.any():
            self._extract(rows.take(is_solved.to_numpy().nonzero()[0]), files.VARIANT_STATES)

    def _extract(self, problems: Problems, name: str) -> None:
        """Under the answers' template, so the states are those behind the answers."""
        style = self.plan.local_style
        task = partial(
            extract,
            problems,
            model=self.plan.model.require_local("Extraction"),
            out=self.folder / name,
            layers=self.plan.layers,
            prompt=cast(PromptForm, style.mode),
            system=style.system,
            template=self.folder / files.PROMPT,
            template_args=style.template_args,
        )
        on_every_worker(task)

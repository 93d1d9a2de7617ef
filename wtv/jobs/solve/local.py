"""One worker's part in answering with a local model. The first worker keeps the answers file."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from wtv.answers import columns
from wtv.answers.answer import Record
from wtv.answers.writer import AnswersWriter, Plan, Slot
from wtv.engine.generate import engine
from wtv.engine.model.source import ModelSource
from wtv.errors import WtvError
from wtv.io.identity import Identity
from wtv.jobs.distributed import Workers, share_out
from wtv.jobs.extract.command import extract
from wtv.jobs.intervention import Intervention, applied
from wtv.jobs.solve import states
from wtv.jobs.solve.prompting import Prompting
from wtv.jobs.solve.run import Posed, Run, Solver, answer_problems

log = logging.getLogger(__name__)

HASH_DIGITS = 16


@dataclass(frozen=True)
class Local:
    """The options that only a local run has."""

    source: ModelSource
    intervention: Intervention | None
    batch_size: int | None
    states: Path | None


def solve_locally(run: Run, local: Local, workers: Workers) -> Record:
    """Every worker calls this. Only the first gets the counts."""
    local.source.options = workers.place(local.source.options)
    solver = _LocalSolver(local, workers)
    if workers.rank == 0:
        return answer_problems(run, solver)
    solver.plan(run, run.selection.posed(), None)
    solver.answer([], None)
    solver.after(None)
    return {}


class _LocalSolver(Solver):
    """The workers take each step together. Only the first has a writer."""

    def __init__(self, local: Local, workers: Workers) -> None:
        self._local, self._source, self._workers = local, local.source, workers

    def plan(self, run: Run, problems: Posed, writer: AnswersWriter | None) -> Plan:
        try:
            checkpoint = self._source.checkpoint
        except WtvError as error:
            raise WtvError(f"{error}\nA model behind an API needs --base-url.") from error
        first_day = self._workers.from_first(writer and (writer.recorded("day") or run.style.day))
        self._prompting = prompting = Prompting(run, problems, checkpoint, first_day)
        room = checkpoint.context and checkpoint.context - 1
        prompting.require_room(room, "Leave those out, or take another model.")
        identity, own_rank = self._identity(), self._workers.rank
        for rank, other in enumerate(self._workers.gather(identity.parts)):
            if found := identity.differences(other):
                raise WtvError(f"Workers {rank} and {own_rank} differ in {', '.join(found)}.")
        changed = self._local.intervention
        source = changed.source if changed else None
        return Plan(self._source.name, identity, prompting.columns(), prompting.day, source)

    def _identity(self) -> Identity:
        model, changed = self._source.identity, self._local.intervention
        if changed:
            changed.directions.check_model(self._source.name, model.weights)
        return replace(
            model,
            weights=model.weights and model.weights[:HASH_DIGITS],
            adapter=model.adapter and model.adapter[:HASH_DIGITS],
            settings={**self._prompting.run.settings, "steering": changed and changed.identity},
        )

    def answer(self, slots: list[Slot], writer: AnswersWriter | None) -> None:
        dump = self._local.states
        if writer and dump and self._prompting.run.overwrite:
            self._source.load()  # nothing is removed for a run that cannot start
            states.discard(dump)
        elif writer and dump:
            states.require_own_dump(dump, writer, self._source)
        if slots:
            log.info(self._prompting.in_words)
        share_out(self._workers, slots, self._generate, writer.add if writer else None, "answers")

    def _generate(self, slots: list[Slot]) -> Iterator[tuple[Slot, Record]]:
        prompting, run = self._prompting, self._prompting.run

        def own_end(index: int, text: str) -> int | None:
            return prompting.own_end(slots[index].problem, text)

        model = self._source.load()
        generations = engine.generate(
            model,
            [prompting.tokens[slot.problem] for slot in slots],
            run.sampling,
            seeds=[run.seed_of(slot) for slot in slots],
            ends_at=own_end if prompting.may_run_on else None,
            batch_size=self._local.batch_size,
        )
        with applied(self._local.intervention, model), closing(generations):
            for made in generations:
                slot = slots[made.index]
                reply = {
                    columns.GENERATION: made.text,
                    columns.TOKEN_IDS: made.ids,
                    columns.FINISH_REASON: made.finish_reason,
                    "prompt_tokens": len(prompting.tokens[slot.problem]),
                    "completion_tokens": len(made.ids),
                }
                yield slot, reply

    def after(self, writer: AnswersWriter | None) -> None:
        if dump := self._local.states:
            if writer:
                states.discard_if_outdated(dump, writer)
            self._workers.gather(None)  # the others wait here for the finished file
            extract(self._prompting.run.out, model=self._source, out=dump)

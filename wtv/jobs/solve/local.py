"""One worker's part in answering with a local model. The first worker keeps the answers file."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from wtv.answers import columns
from wtv.answers.answer import Record
from wtv.answers.writer import AnswersWriter, Slot
from wtv.engine.generate import engine
from wtv.engine.model.checkpoint import Checkpoint
from wtv.engine.model.source import ModelSource
from wtv.engine.text.encoding import check_context, encode
from wtv.engine.text.prompts import TODAY, Prompt
from wtv.errors import WtvError
from wtv.grading.final import run_on_start
from wtv.io.identity import Identity
from wtv.jobs import asking
from wtv.jobs.distributed import Workers, share_out
from wtv.jobs.extract.command import extract
from wtv.jobs.intervention import Steering
from wtv.jobs.solve import states
from wtv.jobs.solve.run import Run
from wtv.options import Sampling

log = logging.getLogger(__name__)

TOKENS = 2048
TEMPERATURE = 0.7  # for several samples; one sample is greedy
HASH_DIGITS = 16


@dataclass(frozen=True)
class Local:
    """The options that only a local run has."""

    source: ModelSource
    steering: Steering | None
    batch_size: int | None
    states: Path | None


def solve_locally(run: Run, local: Local, workers: Workers) -> Record:
    """Every worker calls this. Only the first gets the counts."""
    source = local.source
    source.use_device(workers.device(source.options.device))
    with ExitStack() as stack:
        writer = stack.enter_context(run.open_sheet()) if workers.rank == 0 else None
        if writer and local.states and not run.overwrite:
            states.require_own_dump(local.states, writer)
        # A template may print the date, and a resumed run keeps its first day.
        day = workers.from_first(writer and writer.recorded("day")) or run.style.day
        solver = _Solver(replace(run, style=replace(run.style, day=day)), local)
        for rank, other in enumerate(workers.gather(solver.identity.parts)):
            if found := solver.identity.differences(other):
                raise WtvError(f"Workers {rank} and {workers.rank} differ in {', '.join(found)}.")
        if writer:
            share_out(workers, solver.begin(writer), solver.answer, writer.add, "answers")
            writer.finish(local.steering.source if local.steering else None)
            if local.states:
                states.discard_if_outdated(local.states, writer)
        else:
            share_out(workers, [], solver.answer, None, "answers")
        if local.states:
            workers.gather(None)  # the others wait here for the finished file
            extract(run.out, model=source, out=local.states)
    return writer.summary() if writer else {}


class _Solver:
    """A run with its prompts, its tokens and the settings that this model gets."""

    def __init__(self, run: Run, local: Local) -> None:
        self._local, self._source = local, local.source
        try:
            checkpoint = local.source.checkpoint
        except WtvError as error:
            raise WtvError(f"{error}\nA model behind an API needs --base-url.") from error
        self._prompts = _prompts(run, checkpoint)
        tokens = encode(checkpoint.tokenizer, list(self._prompts.values()))
        if checkpoint.context:
            check_context(tokens, checkpoint.context - 1, "Leave those out, or take another model.")
        self._tokens = {problem: tokens[row] for row, problem in enumerate(self._prompts)}

        first = next(iter(self._prompts.values()))
        self._thinks = asking.will_think(checkpoint.tokenizer, first)
        self._may_run_on = not first.chat or not _ends_its_turn(checkpoint)
        if self._thinks:
            defaults = asking.thinking_defaults(checkpoint)
        else:
            defaults = Sampling(TOKENS, TEMPERATURE if run.samples > 1 else 0.0)
        self._run = replace(run, sampling=asking.with_defaults(run.sampling, defaults))
        self.identity = self._identity()

    def _identity(self) -> Identity:
        model, steering = self._source.identity, self._local.steering
        if steering:
            steering.directions.check_model(self._source.name, model.weights)
        return replace(
            model,
            weights=model.weights and model.weights[:HASH_DIGITS],
            adapter=model.adapter and model.adapter[:HASH_DIGITS],
            settings={**self._run.settings, "steering": steering and steering.identity},
        )

    def begin(self, writer: AnswersWriter) -> list[Slot]:
        """Check the stored answers against this run, and return the slots that are left."""
        run, local = self._run, self._local
        prints_the_date = TODAY.search(str(self._source.tokenizer.chat_template))
        day = run.style.day if prints_the_date else None
        recorded = {problem: self._prompt_columns(problem) for problem in run.problems}
        writer.begin(self._source.name, self.identity, recorded, day)
        missing = writer.to_do()
        if not missing:
            return []
        if writer.answers and writer.recorded("precision") is None:
            self._require_known_precision(writer)
        log.info(asking.in_words(run.sampling, self._thinks))
        if local.states and run.overwrite:
            self._source.load()  # nothing is removed for a run that cannot start
            states.discard(local.states)
        return missing

    def _prompt_columns(self, problem: int) -> Record:
        prompt = self._prompts[problem]
        recorded: Record = {columns.PROMPT: prompt.text}
        if prompt.chat:
            recorded[columns.MESSAGES] = self._run.messages(problem)
        if self._local.steering:
            recorded[columns.STEERING_SOURCE] = self._local.steering.source
        return recorded

    def _require_known_precision(self, writer: AnswersWriter) -> None:
        """wtv 0.1 did not record what `auto` chose: float32 on a CPU, or else the checkpoint's."""
        saved = str(self._source.checkpoint.config.dtype or "float32").removeprefix("torch.")
        is_certain = saved == "float32" or self._source.options.dtype != "auto"
        if not is_certain or self.identity.precision not in ("float32", saved):
            raise writer.refusal(
                "it does not record its precision. To go on in the same, give --dtype: it was "
                f"float32 on a CPU, and {saved} on a GPU"
            )

    def answer(self, slots: list[Slot]) -> Iterator[tuple[Slot, Record]]:
        run, steering = self._run, self._local.steering

        def own_end(index: int, text: str) -> int | None:
            problem = slots[index].problem
            return run_on_start(text, run.text(problem), self._prompts[problem].text)

        model = self._source.load()
        generations = engine.generate(
            model,
            [self._tokens[slot.problem] for slot in slots],
            run.sampling,
            seeds=[run.seed_of(slot) for slot in slots],
            ends_at=own_end if self._may_run_on else None,
            batch_size=self._local.batch_size,
        )
        with steering.on(model) if steering else nullcontext(), closing(generations):
            for made in generations:
                slot = slots[made.index]
                reply = {
                    columns.GENERATION: made.text,
                    columns.TOKEN_IDS: made.ids,
                    columns.FINISH_REASON: made.finish_reason,
                    "prompt_tokens": len(self._tokens[slot.problem]),
                    "completion_tokens": len(made.ids),
                }
                yield slot, reply


def _prompts(run: Run, checkpoint: Checkpoint) -> dict[int, Prompt]:
    tokenizer = checkpoint.tokenizer
    by_system: dict[str | None, list[int]] = {}
    for problem in run.problems:
        by_system.setdefault(run.style_of(problem).system, []).append(problem)
    prompts: dict[int, Prompt] = {}
    for problems in by_system.values():
        style = asking.with_reasoning_effort(run.style_of(problems[0]), tokenizer, run.sampling)
        rendered = style.render(tokenizer, [run.text(problem) for problem in problems])
        prompts.update(zip(problems, rendered, strict=True))
    return {problem: prompts[problem] for problem in run.problems}


def _ends_its_turn(checkpoint: Checkpoint) -> bool:
    """Some base models, such as Qwen's, ship a chat template whose end of turn they never learnt.

    Their end tokens are then none of the template's.
    """
    tokenizer = checkpoint.tokenizer
    template = str(tokenizer.chat_template or "")
    ids = np.ravel(checkpoint.generation_settings.get("eos_token_id") or []).tolist()
    ends = ["eos_token", tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(ids)]
    return any(end and end in template for end in ends)

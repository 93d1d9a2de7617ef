"""One run of `wtv solve`: a problem's way from the input to an answer."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from wtv.answers import columns
from wtv.answers.answer import Record
from wtv.answers.writer import AnswersWriter, Plan, Slot
from wtv.errors import WtvError
from wtv.io.identity import Identity
from wtv.io.lock import Lock
from wtv.jobs.asking import THINKING_TOKENS, recorded_settings
from wtv.jobs.handle.base import ModelHandle, Query, read_ids
from wtv.jobs.handle.chat_api import ChatApiHandle
from wtv.jobs.intervention import Intervention
from wtv.jobs.solve.options import SolveOptions
from wtv.jobs.solve.prompting import Prompting, as_ids, as_texts
from wtv.jobs.workers import share_out
from wtv.messages import log
from wtv.options import Sampling
from wtv.remote.chat import as_columns, require_no_reasoning
from wtv.remote.faults import Failed

HASH_DIGITS = 16
FEWEST_CUT_OFF = 16  # answers, before a run stops for want of a higher limit


def answer_problems(options: SolveOptions, model: ModelHandle) -> Record:
    """Store an answer for each problem and sample that lacks one. Returns the counts."""
    with Lock(options.out):
        # The chosen rows of the input, each with a slot for each sample. The file may fill some.
        writer = options.open_answers()
        # Each problem becomes a prompt. So does every other that the file answers already.
        problems = options.selection.posed(also={slot.problem for slot in writer.answers})
        if model.cannot_score:
            prompting = as_texts(options, problems)
        else:
            prompting = as_ids(options, problems, model, writer)
        # Stored answers must have these very problems and prompts, this model and these settings.
        texts = {position: problem.text for position, problem in problems.items()}
        writer.begin(_plan(options, model, prompting, writer), texts)
        if options.states:
            from wtv.jobs.solve import states  # transformers, which a chat API does not need

            states.prepare(
                options.states, writer, model.require_local("--states"), options.overwrite
            )
        # The model answers the rest, in any order. Each answer goes to the disk at once.
        _answer_missing(options, model, prompting, writer)
        writer.finish()
        if options.states:
            states.extract_answers(options.states, writer, model.require_local("--states"))
    return writer.summary()


def _plan(
    options: SolveOptions, model: ModelHandle, prompting: Prompting, writer: AnswersWriter
) -> Plan:
    """What the answers record. The tokenizer is left out, since their prompts are compared."""
    if isinstance(model, ChatApiHandle):
        identity = _identity_at_a_server(model, writer, prompting.sampling.max_new_tokens)
    else:
        identity = model.model_identity
        weights, adapter = (
            hashed and hashed[:HASH_DIGITS] for hashed in (identity.weights, identity.adapter)
        )
        identity = replace(identity, weights=weights, adapter=adapter)
    steering = options.intervention
    if steering:
        steering.directions.check_model(model.name, model.model_identity.weights)
    identity = identity.with_settings(
        **recorded_settings(prompting.sampling, options.style.template_args),
        seed=options.seed,
        steering=steering and steering.identity,
    )
    source = steering.source if steering else None
    return Plan(model.name, identity, prompting.columns, prompting.day, source)


def _identity_at_a_server(
    model: ChatApiHandle, writer: AnswersWriter, limit: int | None
) -> Identity:
    address = model.server.name
    if writer.missing(limit) or writer.recorded("server") != address:
        return replace(model.model_identity, server=address)
    # A finished file needs no server, which may be gone by now.
    told = {name: writer.recorded(name) for name in ("checkpoint", "loaded", "adapter")}
    return Identity(server=address, served=model.name, settings=told)


def _answer_missing(
    options: SolveOptions, model: ModelHandle, prompting: Prompting, writer: AnswersWriter
) -> None:
    missing = writer.missing()
    if stored := len(writer.slots) - len(missing):
        log.info(f"{stored:,} of {len(writer.slots):,} answers are stored already.")
    if begun := writer.begun(missing):
        log.info(f"{len(begun):,} answers that a lower limit has cut off are finished now.")
    if missing and prompting.in_words:
        log.info(prompting.in_words)
    generator = _Generator(
        model=model,
        queries={slot: prompting.query(slot.problem, options.seed_of(slot)) for slot in missing},
        begun={slot: row for slot, row in begun.items() if _can_go_on(row, model)},
        sampling=prompting.sampling,
        template_args=options.style.template_args,
        intervention=options.intervention,
        checks_reasoning=bool(model.cannot_score) and not writer.answers,
    )
    watch = _LimitWatch(prompting.guessed_limit, len(missing))

    def store(replies: list[tuple[Slot, Record]]) -> None:
        writer.add(replies)
        watch.count([reply for _, reply in replies])

    share_out(generator.answer, missing, store, "answers")
    watch.warn()


def _can_go_on(row: Record, model: ModelHandle) -> bool:
    """Without ids, or with no room behind them, an answer is asked for from its start."""
    ids = row.get(columns.TOKEN_IDS)
    return (
        bool(ids)
        and not model.cannot_score
        and row["prompt_tokens"] + len(ids or ()) < (model.context or np.inf)
    )


@dataclass(frozen=True)
class _Generator:
    """The part of a run that every worker takes."""

    model: ModelHandle
    queries: dict[Slot, Query]
    begun: dict[Slot, Record]  # answers that a lower limit has cut off, which are continued
    sampling: Sampling
    template_args: Mapping[str, object]
    intervention: Intervention | None
    checks_reasoning: bool  # whether the first reply must show that a server obeys its switch

    def answer(self, slots: list[Slot]) -> Iterator[tuple[Slot, Record]]:
        queries = {slot: self._query(slot) for slot in slots}
        replies = self.model.generate(queries, self.sampling, self.template_args)
        sent = self.sampling.extra_body.get("chat_template_kwargs") or {}
        is_checked = not self.checks_reasoning
        with self.model.under(self.intervention), closing(replies):
            for slot, reply in replies:
                if not is_checked and reply[columns.GENERATION] is not None:
                    require_no_reasoning(reply, {**sent, **self.template_args})
                    is_checked = True
                yield slot, self._joined(slot, reply) if slot in self.begun else reply

    def _query(self, slot: Slot) -> Query:
        query = self.queries[slot]
        if slot not in self.begun:
            return query
        text, ids = (self.begun[slot][name] for name in (columns.GENERATION, columns.TOKEN_IDS))

        def ends_at(more: str) -> int | None:  # `_joined` then finds the very place
            return len(more) if query.ends_at and query.ends_at(text + more) is not None else None

        limit = (self.sampling.max_new_tokens or 0) - len(ids)
        return Query(np.r_[query.prompt, ids], limit, query.seed, query.ends_at and ends_at)

    def _joined(self, slot: Slot, rest: Record) -> Record:
        query, begun = self.queries[slot], self.begun[slot]
        if columns.TOKEN_IDS not in rest:
            return as_columns(Failed(rest.get(columns.ERROR, "the reply has no token ids")))
        ids = begun[columns.TOKEN_IDS] + rest[columns.TOKEN_IDS]
        whole = read_ids(
            self.model.tokenizer, query, rest | {columns.TOKEN_IDS: ids}, self.sampling.stop
        )
        counts = {
            "prompt_tokens": len(query.prompt),
            "completion_tokens": len(whole[columns.TOKEN_IDS]),
        }
        if columns.PROMPT_TOKEN_IDS in rest:
            whole[columns.PROMPT_TOKEN_IDS] = begun.get(columns.PROMPT_TOKEN_IDS)
        return whole | counts


class _LimitWatch:
    """Notices a model that reasons at length, although wtv has taken it for one that does not."""

    def __init__(self, limit: int | None, planned: int) -> None:
        self._limit, self._planned = limit, planned
        self._answers = self._cut_off = 0

    def count(self, replies: list[Record]) -> None:
        """Count new answers, and stop the run if the limit is too low and most work lies ahead."""
        self._answers += len(replies)
        self._cut_off += sum(reply.get("completion_tokens") == self._limit for reply in replies)
        if self._is_too_low and 2 * self._answers <= self._planned:
            raise WtvError(
                f"{self._advice} To keep this limit, give --max-new-tokens {self._limit}."
            )

    def warn(self) -> None:
        if self._is_too_low:
            log.warning(self._advice)

    @property
    def _is_too_low(self) -> bool:
        is_most = self._cut_off >= FEWEST_CUT_OFF and 2 * self._cut_off > self._answers
        return self._limit is not None and is_most

    @property
    def _advice(self) -> str:
        return (
            f"{self._cut_off:,} of {self._answers:,} answers ran into the default limit of "
            f"{self._limit:,} tokens. The model may reason at length, or repeat itself. If it "
            f"reasons, --max-new-tokens {THINKING_TOKENS} continues these answers."
        )

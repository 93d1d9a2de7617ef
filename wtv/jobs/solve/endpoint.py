"""Answers from an OpenAI-compatible endpoint: asked in text, or with --tokenizer in ids."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from wtv.answers import columns
from wtv.answers.answer import Record
from wtv.answers.writer import AnswersWriter, Plan, Slot
from wtv.engine.generate.sequence import Ending, Sequence
from wtv.engine.text.prompts import Messages
from wtv.grading.final import run_on_start
from wtv.io.identity import Identity
from wtv.jobs.solve.prompting import Prompting
from wtv.jobs.solve.run import Posed, Run, Solver
from wtv.remote.chat import Chat, ThinkingCheck, as_columns, read_reply, require_raw_route
from wtv.remote.connection import Body
from wtv.remote.faults import Failed
from wtv.remote.served import ServedModel
from wtv.remote.server import Server

log = logging.getLogger(__name__)


class TextSolver(Solver):
    """It sends messages for the server's chat template, or with --prompt raw their text."""

    def _pose(self, run: Run, problems: Posed) -> dict[int, Record]:
        """Make the prompts. Returns their columns."""
        self._run, self._problems = run, problems
        self._prompts: dict[int, str | Messages] = {}
        for position, (text, system) in problems.items():
            turns = run.style.of_row(system).messages(text)
            is_raw = run.style.mode == "raw"
            self._prompts[position] = run.style.render_messages(None, turns) if is_raw else turns
        return {position: {columns.PROMPT: prompt} for position, prompt in self._prompts.items()}

    def _body(self, chat: Chat, slot: Slot) -> Body:
        return chat.body(self._prompts[slot.problem], self._run.seed_of(slot))

    def _ended(self, slot: Slot, reply: Record) -> Record:
        """A base model's answer ends where it starts a problem of its own, as in a local run."""
        text, prompt = reply[columns.GENERATION], self._prompts[slot.problem]
        if text is None or not isinstance(prompt, str):
            return reply
        end = run_on_start(text, self._problems[slot.problem].text, prompt)
        cut = {columns.GENERATION: text[:end], columns.FINISH_REASON: "stop"}
        return reply if end is None else reply | cut


class EndpointSolver(TextSolver):
    def __init__(self, server: Server, model: str) -> None:
        self._server, self._model = server, model

    def plan(self, run: Run, problems: Posed, writer: AnswersWriter) -> Plan:
        identity = _identity(self._server, self._model, run, writer)
        # The server's template may print today's date, which extraction must then repeat.
        return Plan(self._model, identity, self._pose(run, problems), run.style.day)

    def answer(self, slots: list[Slot], writer: AnswersWriter) -> None:
        if not slots:
            return
        run, server = self._run, self._server
        if run.style.mode == "raw":
            require_raw_route(server, self._model)
        variables, wants_ids = run.style.template_args, server.card().batches
        chat = Chat(self._model, run.sampling, variables, server.is_openai, wants_ids)
        check = ThinkingCheck(is_settled=bool(writer.answers))
        bodies = {slot: self._body(chat, slot) for slot in slots}
        _ask(server, bodies, check.read, self._ended, writer)


class TokenSolver(Solver):
    """It gives vLLM or SGLang the very ids and settings of a local run."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model

    def plan(self, run: Run, problems: Posed, writer: AnswersWriter) -> Plan:
        model = self._model
        self._prompting = own = Prompting(run, problems, model.checkpoint, writer.recorded("day"))
        identity = _identity(model.server, model.name, own.run, writer)
        return Plan(model.name, identity, own.columns(), own.day)

    def answer(self, slots: list[Slot], writer: AnswersWriter) -> None:
        if not slots:
            return
        model = self._model
        self._prompting.require_room(model.context, "Start the server with a longer context.")
        log.info(f"Sending token ids to {model.engine}. {self._prompting.in_words}")
        bodies = {slot: self._body(slot) for slot in slots}
        _ask(model.server, bodies, read_reply, self._ended, writer)

    def _body(self, slot: Slot) -> Body:
        run, prompt = self._prompting.run, self._prompting.tokens[slot.problem]
        limit, context = run.sampling.max_new_tokens or 1, self._model.context
        # What a request leaves open, a server takes from the checkpoint. A local run does not.
        sampling = replace(
            run.sampling,
            max_new_tokens=min(limit, context + 1 - len(prompt)) if context else limit,
            top_p=run.sampling.top_p or 1.0,
            top_k=run.sampling.top_k or 0,
            reasoning_effort=None,  # it is in the prompt
            extra_body={"repetition_penalty": 1.0, "min_p": 0.0, **run.sampling.extra_body},
        )
        return Chat(self._model.name, sampling, wants_ids=True).body(prompt, run.seed_of(slot))

    def _ended(self, slot: Slot, reply: Record) -> Record:
        """The text as a local run reads it in the ids, up to a stop text or a new problem."""
        prompting, text = self._prompting, reply[columns.GENERATION]
        if columns.TOKEN_IDS not in reply:
            end = prompting.own_end(slot.problem, text or "")
            cut = {columns.GENERATION: text and text[:end], columns.FINISH_REASON: "stop"}
            return reply if end is None else reply | cut
        prompt, tokenizer = (
            prompting.tokens[slot.problem].tolist(),
            self._model.checkpoint.tokenizer,
        )
        ids = prompt + reply[columns.TOKEN_IDS]
        ending = Ending(tokenizer, frozenset(), prompting.run.sampling.stop, prompting.own_end)
        finish = reply[columns.FINISH_REASON]
        made = ending.result(Sequence(slot.problem, ids, len(prompt), len(ids), 0, finish))
        return reply | {
            columns.GENERATION: made.text,
            columns.TOKEN_IDS: made.ids,
            columns.FINISH_REASON: made.finish_reason,
        }


def _identity(server: Server, model: str, run: Run, writer: AnswersWriter) -> Identity:
    """A finished file needs no server, which may be gone by now."""
    if not writer.missing() and writer.recorded("server") == server.name:
        checkpoint = writer.recorded("checkpoint")
    else:
        checkpoint = server.card(model).checkpoint
    return server.identity(model).with_settings(checkpoint=checkpoint, **run.settings)


def _ask(
    server: Server,
    bodies: Mapping[Slot, Body],
    read: Callable[[Body, Any], Record],
    ended: Callable[[Slot, Record], Record],
    writer: AnswersWriter,
) -> None:
    without_ids = []

    def keep(slot: Slot, result: Record | Failed) -> None:
        is_asked = bodies[slot].get("return_token_ids") and not isinstance(result, Failed)
        reply = as_columns(result)
        if is_asked and not {columns.PROMPT_TOKEN_IDS, columns.TOKEN_IDS} <= reply.keys():
            without_ids.append(slot)
            if without_ids[0] == slot:
                log.warning(
                    f"{server.name} has not returned an answer's token ids. Extraction will "
                    "tokenize such an answer's text, which may not give the tokens that ran. A "
                    "newer vLLM or SGLang returns them."
                )
        writer.add([(slot, ended(slot, reply))])

    server.send_all(bodies, read, keep, "answers")

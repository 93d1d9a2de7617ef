"""Answers from an OpenAI-compatible endpoint."""

from wtv.answers import columns
from wtv.answers.answer import Record
from wtv.answers.writer import AnswersWriter, Slot
from wtv.engine.text.prompts import Messages
from wtv.grading.final import run_on_start
from wtv.jobs.solve.run import Run
from wtv.remote.chat import Chat, as_columns, read_reply
from wtv.remote.faults import Failed
from wtv.remote.server import Server


def solve_at(server: Server, model: str, run: Run) -> Record:
    chat = Chat(model, run.sampling, run.style.template_args, server.is_openai)
    prompts = remote_prompts(run)
    identity = server.identity(model).with_settings(**run.settings)
    with run.open_sheet() as writer:
        # The server's template may print today's date, which extraction must then repeat.
        writer.begin(model, identity, prompt_columns(prompts), run.style.day)
        bodies = {
            slot: chat.body(prompts[slot.problem], run.seed_of(slot)) for slot in writer.to_do()
        }

        def keep(slot: Slot, result: Record | Failed) -> None:
            store(writer, run, [(slot, as_columns(result))])

        server.send_all(bodies, read_reply, keep, "answers")
        writer.finish()
    return writer.summary()


def remote_prompts(run: Run) -> dict[int, str | Messages]:
    """Messages for the server's chat template, or with --prompt raw their text."""
    if run.style.mode != "raw":
        return {problem: run.messages(problem) for problem in run.problems}
    render = run.style.render_messages
    return {problem: render(None, run.messages(problem)) for problem in run.problems}


def prompt_columns(prompts: dict[int, str | Messages]) -> dict[int, Record]:
    return {problem: {columns.PROMPT: prompt} for problem, prompt in prompts.items()}


def store(writer: AnswersWriter, run: Run, replies: list[tuple[Slot, Record]]) -> None:
    """A base model's answer ends where it starts a problem of its own, as in a local run."""
    for slot, reply in replies:
        text = reply[columns.GENERATION]
        if run.style.mode != "raw" or text is None:
            continue
        prompt = run.style.render_messages(None, run.messages(slot.problem))
        end = run_on_start(text, run.text(slot.problem), prompt)
        if end is not None:
            reply |= {columns.GENERATION: text[:end], columns.FINISH_REASON: "stop"}
    writer.add(replies)

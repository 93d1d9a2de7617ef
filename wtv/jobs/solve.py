"""`wtv solve`: a local model, an endpoint or the Batch API answers each problem."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from wtv.answers.read import Row, problem_rows
from wtv.answers.sheet import AnswerSheet, Slot
from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError, listing
from wtv.io.files import PathLike, check_writable
from wtv.io.lock import Lock
from wtv.jobs.intervention import Steering, load_steering
from wtv.options import Sampling
from wtv.problems.fields import is_missing
from wtv.problems.read import read_problems
from wtv.problems.table import Problems
from wtv.progress import progress
from wtv.remote import chat
from wtv.remote.endpoint import CONCURRENCY, RETRIES, TIMEOUT, Endpoint, Failed

log = logging.getLogger(__name__)

INSTRUCTION = r"Solve the problem step by step, and end with the final answer in \boxed{}."
LOCAL_TOKENS = 2048
LOCAL_TEMPERATURE = 0.7  # for several samples; one sample is greedy


@dataclass(frozen=True)
class _Run:
    sheet: AnswerSheet
    model: str
    styles: list[PromptStyle]  # one a problem
    sampling: Sampling
    seed: int
    steering: Steering | None = None

    def seed_of(self, slot: Slot) -> int:
        """Its own for each sample, and unrelated to the seeds of a run with the next --seed."""
        return int(chat.digest([self.seed, *slot])[:8], 16) >> 1

    def settings(self, **more: Any) -> Row:
        given = asdict(self.sampling) | {"stop": list(self.sampling.stop), "seed": self.seed} | more
        return {name: value for name, value in given.items() if value not in (None, [], {})}


def solve(
    input: Any,
    *,
    model: PathLike,
    out: PathLike,
    samples: int = 1,
    seed: int = 0,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    stop: Sequence[str] = (),
    prompt: str = "auto",
    system: str | None = None,
    template: PathLike | None = None,
    instruction: str | None = None,
    column: Sequence[str] | Mapping[str, str] = (),
    limit: int | None = None,
    base_url: str | None = None,
    api_key_env: str | None = None,
    concurrency: int = CONCURRENCY,
    retries: int = RETRIES,
    timeout: float = TIMEOUT,
    reasoning_effort: str | None = None,
    extra_body: Mapping[str, Any] | None = None,
    write_batch: PathLike | None = None,
    read_batch: PathLike | Sequence[PathLike] = (),
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    batch_size: int | None = None,
    steer: PathLike | None = None,
    concept: str | None = None,
    alpha: float | None = None,
    random_direction: int | None = None,
    overwrite: bool = False,
) -> Row:
    """Answer each problem into `out`, or resume doing so. The keywords are the command's options.

    Returns the counts `problems`, `answers`, `failed` and `cut_off`, and the tokens used.
    """
    outputs = [read_batch] if isinstance(read_batch, str | os.PathLike) else list(read_batch)
    remote = base_url is not None or bool(write_batch or outputs)
    if samples < 1:
        raise WtvError("--samples must be 1 or more.")
    if not remote and (reasoning_effort or extra_body or api_key_env):
        raise WtvError("--reasoning-effort, --extra-body and --api-key-env need --base-url.")
    if remote and steer:
        raise WtvError("--steer changes a model's states, so it needs a local model.")
    steering = load_steering(steer, concept, alpha, random_direction)
    if samples > 1 and temperature == 0:
        raise WtvError("At --temperature 0 all samples are the same. Raise it, or take one sample.")
    stops = [stop] if isinstance(stop, str) else stop
    sampling = Sampling(
        max_new_tokens, temperature, top_p, None, stops, reasoning_effort, extra_body or {}
    )
    out = _check_out(out, [input, write_batch, *outputs])
    if write_batch:
        check_writable(write_batch, overwrite)
    problems = read_problems(input, column=column, limit=limit)
    style = instructed(PromptStyle.from_options(prompt, system, template), template, instruction)

    with Lock(out):
        # With --write-batch, --overwrite is about the requests. Answers are never part of that.
        sheet = AnswerSheet(out, problem_rows(problems), samples, overwrite and not write_batch)
        run = _Run(sheet, str(model), _styles(problems, style), sampling, seed, steering)
        extra: Row = {}
        if write_batch or outputs:
            extra = _by_batch(run, problems, outputs, write_batch, overwrite)
        elif base_url is not None:
            with Endpoint(base_url, api_key_env, concurrency, retries, timeout) as endpoint:
                _by_endpoint(run, endpoint)
        else:
            if temperature is None:
                temperature = LOCAL_TEMPERATURE if samples > 1 else 0.0
            limits = {"max_new_tokens": max_new_tokens or LOCAL_TOKENS, "temperature": temperature}
            run = replace(run, sampling=replace(sampling, **limits))  # type: ignore[arg-type]
            _locally(run, revision, trust_remote_code, device, dtype, batch_size)
        sheet.finish()
    return sheet.summary() | extra


def _check_out(out: PathLike, others: list[Any]) -> Path:
    if Path(out).suffix.lower() != ".jsonl":
        raise WtvError(f"Answers are appended line by line. End the name {out} in .jsonl.")
    paths = [Path(p).resolve() for p in (out, *others) if isinstance(p, str | os.PathLike)]
    if twice := {path for path in paths if paths.count(path) > 1}:
        raise WtvError(f"{listing(twice)} is named twice. Give each file a name of its own.")
    return check_writable(out, overwrite=True).resolve()  # an existing file is resumed


def instructed(
    style: PromptStyle, template: PathLike | None, instruction: str | None
) -> PromptStyle:
    """A template is the user's whole prompt, so the default instruction stays out of it."""
    if instruction is None:
        instruction = "" if template else INSTRUCTION
    return replace(style, after=f"{style.after}\n\n{instruction}") if instruction else style


def _styles(problems: Problems, style: PromptStyle) -> list[PromptStyle]:
    """--system, or else the system message that a row brings with it."""
    systems = problems.column("system")
    if style.system is not None or systems is None:
        return [style] * len(problems)
    return [style if is_missing(text) else replace(style, system=str(text)) for text in systems]


def _requests(run: _Run, openai: bool) -> dict[Slot, chat.Body]:
    """Begin the sheet, and return the request of every slot."""
    prompts: list[chat.Prompt] = []
    for style, row in zip(run.styles, run.sheet.problems, strict=True):
        messages = style.messages(row["problem"])
        prompts.append(style.render_messages(None, messages) if style.mode == "raw" else messages)
    run.sheet.begin(run.model, run.settings(), [{"model_prompt": prompt} for prompt in prompts])
    return {
        slot: chat.request_body(
            run.sampling, run.model, prompts[slot[0]], run.seed_of(slot), openai
        )
        for slot in run.sheet.slots
    }


def _to_do(sheet: AnswerSheet) -> list[Slot]:
    missing = sheet.missing()
    if stored := len(sheet.slots) - len(missing):
        log.info(f"{stored:,} of {len(sheet.slots):,} answers are stored already.")
    return missing


def _by_endpoint(run: _Run, endpoint: Endpoint) -> None:
    bodies = _requests(run, endpoint.is_openai)
    missing = _to_do(run.sheet)

    def answer(slot: Slot) -> None:
        try:
            reply = endpoint.post(chat.route(bodies[slot]), bodies[slot], chat.read_reply)
        except Failed as error:
            reply = chat.failure(str(error))
        run.sheet.add(slot, reply)

    endpoint.run(missing, answer, "answers")


def _by_batch(
    run: _Run, problems: Problems, outputs: list[PathLike], path: PathLike | None, overwrite: bool
) -> Row:
    bodies = _requests(run, openai=True)
    # The hash ties a reply to its very request, so no other input or option can take it.
    names = {slot: f"wtv-{slot[0]}-{slot[1]}-{chat.digest(bodies[slot])[:12]}" for slot in bodies}
    if outputs:
        _read_outputs(run.sheet, problems, {name: slot for slot, name in names.items()}, outputs)
    if not path:
        return {}
    missing = {names[slot]: bodies[slot] for slot in _to_do(run.sheet)}
    count = chat.write_batch(path, missing, overwrite)
    if count < len(missing):
        log.warning(
            f"One batch holds {count:,} of the {len(missing):,} requests. After --read-batch, "
            "--write-batch writes the rest."
        )
    return {"requests": count}


def _read_outputs(
    sheet: AnswerSheet, problems: Problems, slots: dict[str, Slot], outputs: list[PathLike]
) -> None:
    # A batch that the user made names the problems by their ids. Its prompts are not known.
    ids = problems.table.get("custom_id", problems.column("id"))
    foreign = {} if ids is None else {str(name): (at, 0) for at, name in enumerate(ids)}
    replies = list(chat.read_batch(outputs))
    strays = [name for name, _ in replies if name not in slots and name not in foreign]
    advice = (
        "Give the input and the options that wrote the requests, or for a batch of your own, "
        "an input with the column custom_id."
    )
    if len(strays) == len(replies):
        raise WtvError(f"No custom_id ({listing(strays, 3)}) belongs to these problems. {advice}")
    if strays:
        log.warning(
            f"{len(strays):,} replies belong to no problem ({listing(strays, 3)}). {advice}"
        )
    filled = set()
    for name, reply in replies:
        if slot := slots.get(name) or foreign.get(name):
            sheet.add(slot, reply, prompt_known=name in slots)
            filled.add(slot)
    for slot in sheet.missing():
        if slot not in filled:
            sheet.add(slot, chat.failure("the batch output has no line for it"))


def _locally(
    run: _Run, revision: str | None, trust: bool, device: str, dtype: str, batch_size: int | None
) -> None:
    from wtv.engine.generate import generate
    from wtv.engine.model.checkpoint import open_checkpoint
    from wtv.engine.model.loading import load_model
    from wtv.engine.text.encoding import check_context, encode

    try:
        checkpoint = open_checkpoint(run.model, revision=revision, trust_remote_code=trust)
    except WtvError as error:
        raise WtvError(f"{error}\nA model behind an API needs --base-url.") from error
    sheet, tokenizer, sampling = run.sheet, checkpoint.tokenizer, run.sampling
    day = sheet.recorded("day") or run.styles[0].day  # a template may print the date
    prompts, columns = [], []
    for style, row in zip(run.styles, sheet.problems, strict=True):
        prompts += replace(style, day=day).render(tokenizer, [row["problem"]])
        messages = {"model_messages": style.messages(row["problem"])} if prompts[-1].chat else {}
        source = {"steering_source": run.steering.source} if run.steering else {}
        columns.append({"model_prompt": prompts[-1].text, **messages, **source})
    tokens = encode(tokenizer, prompts)
    if checkpoint.context:
        check_context(tokens, checkpoint.context - 1, "Leave those out, or take another model.")
    weights, steering = checkpoint.fingerprint(), run.steering
    if steering:
        steering.directions.check_model(run.model, weights)
    settings = run.settings(
        weights=weights[:16],
        steering=steering and steering.identity,
        dtype=None if dtype == "auto" else dtype,
        day=day if "strftime_now" in str(tokenizer.chat_template) else None,
    )
    sheet.begin(run.model, settings, columns)
    if not (missing := _to_do(sheet)):
        return
    model = load_model(checkpoint, device=device, dtype=dtype, head=True)
    generations = generate(
        model,
        [tokens[index] for index, _ in missing],
        sampling,
        seeds=[run.seed_of(slot) for slot in missing],
        batch_size=batch_size,
    )
    steered = steering.on(model) if steering else nullcontext()
    with steered, progress(len(missing), "answers") as advance:
        for made in generations:
            slot, text = missing[made.index], made.text
            for mark in sampling.stop:  # endpoints leave it out too
                text = text.partition(mark)[0]
            counts = {"prompt_tokens": len(tokens[slot[0]]), "completion_tokens": len(made.ids)}
            counts["model_token_ids"] = made.ids
            sheet.add(
                slot, {"model_generation": text, "finish_reason": made.finish_reason, **counts}
            )
            advance(1)

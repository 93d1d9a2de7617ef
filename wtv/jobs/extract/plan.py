"""What an extraction will store: its sequences, its arrays and its identity."""

import hashlib
import logging
from dataclasses import asdict, dataclass, replace
from typing import Any

from wtv.background import in_thread
from wtv.engine.model.loading import Model, dtype_name
from wtv.engine.model.source import ModelSource
from wtv.engine.pooling import AVERAGED
from wtv.engine.text.encoding import check_context
from wtv.engine.text.spelling import vocabulary
from wtv.errors import WtvError
from wtv.io.identity import Identity, digest
from wtv.jobs.extract.options import Request
from wtv.jobs.extract.token_positions import with_marks
from wtv.jobs.intervention import Steering, recorded_steering
from wtv.jobs.sequences import Sequences, corpus_windows, problem_sequences
from wtv.layers import describe, select_layers
from wtv.problems.table import Problems
from wtv.problems.tokens import MARKS
from wtv.store.create import Layout
from wtv.store.schema import ArraySpec
from wtv.store.tables import table_digest

log = logging.getLogger(__name__)

NOTHING_MARKED = {
    "steps": "Every response is empty, so the pool steps would have no row.",
    "answer": "No response has a final answer, so the pool answer would have no row.",
    "marked": "--at matches no problem and no response.",
}


@dataclass(frozen=True)
class Plan:
    request: Request
    model: Model
    layers: list[str]
    steering: Steering | None
    identity: Identity
    layout: Layout


def make_plan(request: Request, source: ModelSource) -> Plan:
    """Tokenize, load the model unless it is loaded, and describe the dump."""
    sequences, model = _tokenize_and_load(request, source)
    names = model.anatomy.layers
    blocks = len(names) - 2
    layers = select_layers(request.options.layers, names, blocks, parts=True)
    model.anatomy.find_parts(layers, model.device)
    steering = _steering(sequences.problems, model)
    identity = _identity(request, model, sequences, layers)
    identity = identity.with_settings(steering=steering and steering.identity)
    attributes = {
        "model": model.name,
        "revision": model.checkpoint.revision or "",
        "prompt_template": sequences.template.replace("\0", "\ufffd"),
        "date": request.style.day,
        "dtype": dtype_name(model.dtype),
        "blocks": blocks,
        "causal": int(model.anatomy.causal),
        "options": _recorded_options(request, source),
    }
    arrays = _arrays(model, layers, request.options.pools)
    texts = vocabulary(model.tokenizer, sequences.tokens)
    layout = Layout(sequences.problems, sequences.tokens, arrays, identity.parts, attributes, texts)
    return Plan(request, model, layers, steering, identity, layout)


def _tokenize_and_load(request: Request, source: ModelSource) -> tuple[Sequences, Model]:
    """Both at once, unless the input may be refused: weights can take minutes to load."""
    checkpoint = source.checkpoint
    request.style.frame(checkpoint.tokenizer)  # a template that refuses the prompt says so now
    request.style.check_template_args(checkpoint.tokenizer)
    tokenizing = in_thread(_sequences, request, source)
    if _may_be_refused(request, checkpoint.context):
        tokenizing.result()
    model = source.load()
    sequences = tokenizing.result()
    check_context(sequences.tokens, model.context, _way_out(request))  # the weights may show more
    model.check_ids(sequences.tokens.ids)
    return sequences, model


def _may_be_refused(request: Request, context: int | None) -> bool:
    options, problems = request.options, request.problems
    if options.window or options.at or "response" in problems.roles:
        return True
    around = len(request.style.before) + len(request.style.after)
    return context is not None and around + max(map(len, problems.texts)) > context


def _way_out(request: Request) -> str:
    if request.options.window:
        return "Use a smaller --window."
    return "--max-tokens N cuts such problems and flags them."


def _sequences(request: Request, source: ModelSource) -> Sequences:
    options, checkpoint = request.options, source.checkpoint
    problems, tokenizer = request.problems, checkpoint.tokenizer
    if options.window:
        found = corpus_windows(problems, tokenizer, options.window, options.limit, options.shuffle)
    else:
        found = problem_sequences(problems, tokenizer, request.style, causal=checkpoint.is_causal)
    tokens = with_marks(tokenizer, found.tokens, options.pools, options.at, found.cut_off)
    found = replace(found, tokens=tokens)
    if options.max_tokens:
        found = found.shortened(options.max_tokens)
    check_context(found.tokens, checkpoint.context, _way_out(request))
    for pool in filter(MARKS.get, options.pools):
        if not len(found.tokens.marked(MARKS[pool])):
            raise WtvError(NOTHING_MARKED[pool])
    return found


def _steering(problems: Problems, model: Model) -> Steering | None:
    """The steering behind the answers, if this is the model that gave them."""
    steering = recorded_steering(problems.table) if "response" in problems.roles else None
    if steering is None:
        return None
    try:
        steering.directions.check_model(model.name, model.fingerprint)
    except WtvError:
        log.info("Another model gave these answers under steering. This one reads them unsteered.")
        return None
    log.info(f"Steering at layer {steering.directions.layer}, as the answers were steered.")
    return steering


def _arrays(model: Model, layers: list[str], pools: list[str]) -> list[ArraySpec]:
    arrays = []
    for pool in pools:
        for layer in layers:
            site = model.anatomy.site(layer)
            dtype = "float32" if pool in AVERAGED else dtype_name(site.dtype)
            arrays.append(ArraySpec(f"states/{pool}/{layer}", dtype, site.width))
    if "tokens" in pools:
        arrays += [ArraySpec(f"sinks/{layer}", "uint8") for layer in layers]
    return arrays


def _identity(request: Request, model: Model, sequences: Sequences, layers: list[str]) -> Identity:
    options, tokens = request.options, sequences.tokens
    hashed = hashlib.sha256()
    for values in (tokens.ids, tokens.role, tokens.offsets):
        hashed.update(values.data)
    for pool in filter(MARKS.get, options.pools):
        hashed.update(tokens.marked(MARKS[pool]).data)
    roles = dict(sequences.problems.roles)
    table = sequences.problems.table.drop(columns=roles.pop("truncated", []))
    prompt = digest([sequences.template, options.window, options.max_tokens])
    return replace(model.identity, prompt=prompt).with_settings(
        input=digest([table_digest(table), roles]),
        tokens=hashed.hexdigest(),
        layers=describe(layers),
        pools=", ".join(options.pools),
        pattern=options.at,
    )


def _recorded_options(request: Request, source: ModelSource) -> dict[str, Any]:
    style = request.style
    prompt = {"prompt": style.mode, "system": style.system, "template_args": style.template_args}
    return asdict(request.options) | asdict(source.options) | prompt

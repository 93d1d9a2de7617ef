"""What an extraction will store: its sequences, its arrays and its identity."""

import hashlib
from dataclasses import asdict, replace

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
from wtv.jobs.intervention import Intervention
from wtv.jobs.sequences import Sequences, corpus_windows, problem_sequences
from wtv.layers import describe
from wtv.problems.tokens import MARKS
from wtv.store.create import Layout
from wtv.store.schema import ArraySpec
from wtv.store.tables import table_digest

NOTHING_MARKED = {
    "steps": "Every response is empty, so the pool steps would have no row.",
    "answer": "No response has a final answer, so the pool answer would have no row.",
    "marked": "--at matches no problem and no response.",
}


def tokenize_and_load(request: Request, source: ModelSource) -> tuple[Sequences, Model]:
    """Both at once, unless the input may be refused: weights can take minutes to load."""
    checkpoint = source.checkpoint
    request.style.frame(checkpoint.tokenizer)  # a template that refuses the prompt says so now
    request.style.check_template_args(checkpoint.tokenizer)
    if _may_be_refused(request, checkpoint.context):
        # In the main thread, which alone can be interrupted in a pattern of --at that never ends.
        sequences, model = _sequences(request, source), source.load()
    else:
        tokenizing = in_thread(_sequences, request, source)
        model, sequences = source.load(), tokenizing.result()
    check_context(sequences.tokens, model.context, _way_out(request))  # the weights may show more
    model.check_ids(sequences.tokens.ids)
    return sequences, model


def _may_be_refused(request: Request, context: int | None) -> bool:
    problems = request.problems
    if request.window or request.at or "response" in problems.roles:
        return True
    around = len(request.style.before) + len(request.style.after)
    return context is not None and around + max(map(len, problems.texts)) > context


def _way_out(request: Request) -> str:
    if request.window:
        return "Use a smaller --window."
    return "--max-tokens N cuts such problems and flags them."


def _sequences(request: Request, source: ModelSource) -> Sequences:
    checkpoint = source.checkpoint
    problems, tokenizer = request.problems, checkpoint.tokenizer
    if request.window:
        found = corpus_windows(problems, tokenizer, request.window, request.limit, request.shuffle)
    else:
        found = problem_sequences(problems, tokenizer, request.style, causal=checkpoint.is_causal)
    tokens = with_marks(tokenizer, found.tokens, request.pools, request.at, found.cut_off)
    found = replace(found, tokens=tokens)
    if request.max_tokens:
        found = found.shortened(request.max_tokens)
    check_context(found.tokens, checkpoint.context, _way_out(request))
    for pool in filter(MARKS.get, request.pools):
        if not len(found.tokens.marked(MARKS[pool])):
            raise WtvError(NOTHING_MARKED[pool])
    return found


def dump_layout(
    request: Request,
    source: ModelSource,
    sequences: Sequences,
    layers: list[str],
    intervention: Intervention | None,
) -> Layout:
    model = source.load()
    identity = _identity(request, model, sequences, layers)
    identity = identity.with_settings(steering=intervention and intervention.identity)
    attributes = {
        "model": model.name,
        "revision": model.checkpoint.revision or "",
        "prompt_template": sequences.template.replace("\0", "\ufffd"),
        "date": request.style.day,
        "dtype": dtype_name(model.dtype),
        "blocks": len(model.anatomy.layers) - 2,
        "causal": int(model.anatomy.causal),
        "options": request.recorded | asdict(source.options),
    }
    arrays = _arrays(model, layers, request.pools)
    texts = vocabulary(model.tokenizer, sequences.tokens)
    return Layout(sequences.problems, sequences.tokens, arrays, identity.parts, attributes, texts)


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
    tokens = sequences.tokens
    hashed = hashlib.sha256()
    for values in (tokens.ids, tokens.role, tokens.offsets):
        hashed.update(values.data)
    for pool in filter(MARKS.get, request.pools):
        hashed.update(tokens.marked(MARKS[pool]).data)
    roles = dict(sequences.problems.roles)
    table = sequences.problems.table.drop(columns=roles.pop("truncated", []))
    prompt = digest([sequences.template, request.window, request.max_tokens])
    return replace(model.identity, prompt=prompt).with_settings(
        input=digest([table_digest(table), roles]),
        tokens=hashed.hexdigest(),
        layers=describe(layers),
        pools=", ".join(request.pools),
        pattern=request.at,
    )

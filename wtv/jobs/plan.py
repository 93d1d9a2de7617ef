"""What an extraction will store: its sequences, its arrays and its identity."""

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Any

from wtv.engine.model.checkpoint import open_checkpoint
from wtv.engine.model.loading import Model, dtype_name, load_model
from wtv.engine.pooling import AVERAGED
from wtv.engine.text import encoding
from wtv.engine.text.prompts import PromptStyle
from wtv.jobs.extract import Options
from wtv.jobs.sequences import Sequences, corpus_windows, problem_sequences
from wtv.layers import describe, select_layers
from wtv.problems.table import Problems
from wtv.store.create import Layout
from wtv.store.schema import ArraySpec
from wtv.store.tables import table_digest


@dataclass(frozen=True)
class Plan:
    model: Model
    layers: list[str]
    layout: Layout
    options: Options


def make_plan(
    problems: Problems, model: Any, style: PromptStyle, options: Options, device: str
) -> Plan:
    """Tokenize, load the model unless it is loaded, and describe the dump."""
    if isinstance(model, Model):
        checkpoint = model.checkpoint
    else:
        checkpoint = open_checkpoint(
            model, revision=options.revision, trust_remote_code=options.trust_remote_code
        )
    if options.window:
        sequences = corpus_windows(problems, checkpoint.tokenizer, options.window, options.limit)
        way_out = "Use a smaller --window."
    else:
        sequences = problem_sequences(problems, checkpoint.tokenizer, style, options.max_tokens)
        way_out = "--max-tokens N cuts such problems and flags them."
    # Before the weights, which can take minutes to load, and again with what they show.
    encoding.check_context(sequences.tokens, checkpoint.context, way_out)
    if not isinstance(model, Model):
        model = load_model(checkpoint, device=device, dtype=options.dtype)
    encoding.check_context(sequences.tokens, model.context, way_out)
    model.check_ids(sequences.tokens.ids)

    names = model.anatomy.layers
    layers = select_layers(options.layers, names, blocks=len(names) - 2, parts=True)
    model.anatomy.find_parts(layers, model.device)
    layout = Layout(
        sequences.problems,
        sequences.tokens,
        _arrays(model, layers, options.pools),
        _identity(model, sequences, layers, options),
        {
            "model": model.name,
            "revision": checkpoint.revision or "",
            "prompt_template": sequences.template.replace("\0", "\ufffd"),
            "date": style.day,
            "dtype": dtype_name(model.dtype),
            "blocks": len(names) - 2,
            "causal": int(model.anatomy.causal),
            "options": asdict(options) | {"prompt": style.mode, "system": style.system},
        },
        encoding.vocabulary(checkpoint.tokenizer, sequences.tokens),
    )
    return Plan(model, layers, layout, options)


def _arrays(model: Model, layers: list[str], pools: list[str]) -> list[ArraySpec]:
    arrays = []
    for pool in pools:
        for layer in layers:
            site = model.anatomy.site(layer)
            dtype = "float32" if pool in AVERAGED else dtype_name(site.dtype)
            arrays.append(ArraySpec(f"states/{pool}/{layer}", dtype, site.width))
    return arrays + [ArraySpec(f"sinks/{layer}", "uint8") for layer in layers if "tokens" in pools]


def _identity(
    model: Model, sequences: Sequences, layers: list[str], options: Options
) -> dict[str, str]:
    """All that decides the stored numbers. Batch size, device and workers only round them."""
    tokens = hashlib.sha256()
    for values in (sequences.tokens.ids, sequences.tokens.role, sequences.tokens.offsets):
        tokens.update(values.data)
    roles = dict(sequences.problems.roles)
    table = sequences.problems.table.drop(columns=roles.pop("truncated", []))
    return {
        "input": _digest([table_digest(table), roles]),
        "weights": model.fingerprint,
        "prompt": _digest([sequences.template, options.window, options.max_tokens]),
        "tokens": tokens.hexdigest(),
        "layers": describe(layers),
        "pools": ", ".join(options.pools),
        "precision": dtype_name(model.dtype),
    }


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()

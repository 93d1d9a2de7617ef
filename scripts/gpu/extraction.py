"""Extraction's part of gpu_check.py: random-weight models, built from configurations."""

import gc
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from accelerate import dispatch_model

import wtv
from scripts.support import peers
from scripts.support.measure import errors, matrix_rate, read_back, timed_wtv, useful_flop
from scripts.support.offline import CHAT, byte_tokenizer, config, in_memory
from scripts.support.reference import rounding_ratio, worst_error
from wtv.engine.model.loading import load_model

Row = dict[str, Any]

PROBLEMS = ["Add 2 and 3.", "x", "Add 2 and 3. Why?", "What is the last digit of 7^2024? " * 5]
HEADS = {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.08}
ARCHITECTURES = {
    "llama": ("packed", HEADS),
    "mistral": ("packed", HEADS | {"sliding_window": 40}),
    "gpt2": ("packed", {"hidden_size": 256, "initializer_range": 0.08}),
    "mixtral": ("packed", HEADS | {"num_local_experts": 2}),
    "gemma2": ("packed", HEADS | {"attn_logit_softcapping": 2.0}),
    "bert": ("padded", {"initializer_range": 0.1}),
}
LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "initializer_range": 0.02,
}
# Omni-MATH's problems in tokens, as a log-normal: its median and sigma.
LENGTHS = (70, 0.58)


def row(check: str, value: Any, target: str | None = None, ok: bool | None = None) -> Row:
    value = float(value) if isinstance(value, np.floating) else value
    return {"check": check, "value": value, "target": target, "ok": ok if ok is None else bool(ok)}


def tokenizer() -> Any:
    made = byte_tokenizer()
    made.chat_template = CHAT
    return made


def saved(kind: str, folder: Path) -> Path:
    torch.manual_seed(0)
    module = transformers.AutoModel.from_config(config(kind, **ARCHITECTURES[kind][1]))
    module.save_pretrained(folder / kind)
    tokenizer().save_pretrained(folder / kind)
    return folder / kind


def agrees(
    kind: str, dtype: str, device: str, folder: Path, change: Callable | None = None, **options: Any
) -> tuple[float, str, bool]:
    """Load and extract as a user does, and judge the dump. The wrong path fails too."""
    source, out = saved(kind, folder), folder / "check.h5"
    model = load_model(source, device=device, dtype=dtype)
    if change:
        change(model.module)
    options = {"pool": "last,mean,problem_last,tokens", "batch_tokens": 128} | options
    (record,) = wtv.extract(PROBLEMS, model=model, out=out, overwrite=True, **options)
    right_path = record["path"] == (ARCHITECTURES[kind][0] if options.get("pack", 1) else "padded")
    exact = transformers.AutoModel.from_pretrained(source, attn_implementation="eager").to(device)
    if dtype == "float32":
        error = worst_error(out, exact, causal=kind != "bert")
        return error, f"< 1e-4, ran {record['path']}", error < 1e-4 and right_path
    plain = transformers.AutoModel.from_pretrained(source, attn_implementation="eager", dtype=dtype)
    ratio = rounding_ratio(out, exact, plain.to(device))
    return ratio, f"<= 1.5 of plain, ran {record['path']}", ratio <= 1.5 and right_path


def spread(places: list[Any], folder: Path, module: Any) -> None:
    """Put the three blocks in these places."""
    device_map = dict.fromkeys(["embed_tokens", "rotary_emb"], places[0]) | {"norm": places[-1]}
    device_map |= {f"layers.{n}": place for n, place in enumerate(places)}
    dispatch_model(module.cpu(), device_map, offload_dir=folder / "offload")


def short_of_memory(module: Any) -> None:
    """A real failed allocation in any batch of over 200 tokens."""

    def allocate(_: Any, args: tuple) -> None:
        if args[0].shape[1] > 200:
            torch.empty(1 << 50, dtype=torch.uint8, device=args[0].device)

    module.layers[1].mlp.register_forward_pre_hook(allocate)


def correctness(device: str, tiny: bool, folder: Path) -> Iterator[Row]:
    check = partial(agrees, device=device, folder=folder)
    cases = {
        f"{kind} {dtype}": partial(check, kind, dtype)
        for kind in (["llama", "bert"] if tiny else ARCHITECTURES)
        for dtype in ("float32", "bfloat16")
    }
    here = 0 if device == "cuda" else "cpu"
    placements = {"on disk": [here, "disk", here]}
    if device == "cuda":
        placements["on the host"] = [0, "cpu", 0]
    if device == "cuda" and torch.cuda.device_count() > 1:
        placements["on a second card"] = [0, 1, 1]
    for name, places in placements.items():
        cases[f"a block {name}"] = partial(
            check, "llama", "float32", change=partial(spread, places, folder)
        )
    cases |= {
        "llama float16": partial(check, "llama", "float16"),
        "no prefix": partial(check, "llama", "bfloat16", prompt="raw"),
        "long prefix": partial(check, "llama", "bfloat16", system="Think. " * 90),
        "unpacked": partial(check, "llama", "bfloat16", pack=False),
        "out of memory": partial(
            check, "llama", "float32", change=short_of_memory, batch_tokens=4096
        ),
    }
    if not tiny:
        cases["compiled"] = partial(check, "llama", "bfloat16", compile=True)
    for name, case in cases.items():
        try:
            yield row(f"extract: {name}", *case())
        except Exception as error:  # one broken path must not hide the others
            yield row(f"extract: {name}", repr(error)[:80], "runs", False)


def speed(device: str, tiny: bool, folder: Path) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(LENGTHS[0]), LENGTHS[1], 24 if tiny else 5642).astype(int) + 1
    problems = [rng.integers(97, 123, n, dtype=np.uint8).tobytes().decode() for n in lengths]
    settings = config("llama", **(HEADS if tiny else LLAMA_3_8B))
    with torch.device(device):
        module = transformers.AutoModel.from_config(settings, dtype=torch.bfloat16)
    model, out = in_memory(module, tokenizer(), folder), folder / "speed.h5"
    # With this system message the template has 24 shared tokens, as many as SmolLM2's.
    run = partial(timed_wtv, problems, model, out, system="Be brief")
    rate = matrix_rate(model.device, model.dtype, seconds=0.1 if tiny else 2)
    yield row("matrix rate, TFLOP/s", rate / 1e12)

    run(limit=256, compile=False)
    seconds = {"eager": run(compile=False)}
    if not tiny:
        yield row("extract 8B: compiling, s", run(limit=256, compile=True))
        seconds["compiled"] = run(compile=True)
    rows, states = read_back(out)
    shares = {name: useful_flop(model, rows) / taken / rate for name, taken in seconds.items()}
    for name, taken in seconds.items():
        yield row(f"extract 8B, {name}: tokens/s", sum(map(len, rows)) / taken)
        yield row(f"extract 8B, {name}: share of matrix rate", shares[name])
    share = max(shares.values())
    yield row("extract 8B: best share", share, ">= 0.70", None if tiny else share >= 0.70)

    methods = peers.plain_methods(module, batch=16, budget=16384)
    for name, target in (("padded batches", 3.0), ("sorted batches", 1.0)):
        taken, theirs = peers.timed(methods[name], rows)
        ratio, apart = taken / min(seconds.values()), np.median(errors(theirs, states))
        yield row(
            f"extract 8B: times {name}", ratio, f">= {target}", None if tiny else ratio >= target
        )
        yield row(f"extract 8B: median difference from {name}", apart, "< 0.1", apart < 0.1)


def rows(device: str, tiny: bool) -> Iterator[Row]:
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        yield from correctness(device, tiny, Path(folder))
        yield from speed(device, tiny, Path(folder))
    gc.collect()
    torch.cuda.empty_cache()

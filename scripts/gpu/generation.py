"""gpu_check.py's part "generation": every speed-up of a step, and the kernels.

On a CPU the kernels run in Triton's interpreter, and there are no graphs.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from accelerate import dispatch_model

from scripts.gpu.extraction import EXPERTS, MIXED_WINDOWS
from scripts.support.checks import Check, guarded, row
from scripts.support.generation import (
    attention_error,
    cache_of,
    chi_square,
    ids_of,
    watched,
)
from scripts.support.offline import byte_tokenizer, config, in_memory
from wtv.engine.forward.attention import Scoring
from wtv.engine.forward.tree_attention import Shape
from wtv.engine.generate import choice, kernels, loop
from wtv.engine.generate.choice import Speedups
from wtv.engine.generate.kv_cache import PlainKVCache
from wtv.engine.generate.sampler import Sampler, draw
from wtv.engine.intervene import steered
from wtv.engine.model.loading import Model
from wtv.engine.tuning import fusing
from wtv.options import Sampling

HEADS = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "initializer_range": 0.08}
ARCHITECTURES = {  # the commonest first
    "llama": HEADS,
    "qwen3": HEADS | {"head_dim": 96},
    "gemma3_text": HEADS | MIXED_WINDOWS | {"head_dim": 256},
    "qwen3_moe": HEADS | EXPERTS,
    "mistral": HEADS | {"sliding_window": 40},
    "gemma2": HEADS | {"head_dim": 256, "sliding_window": 40, "attn_logit_softcapping": 2.0},
    "gpt_oss": HEADS | {"sliding_window": 40, "num_local_experts": 4},
    "gpt2": {"hidden_size": 256, "initializer_range": 0.08},
}
MOST_ATTENTION_ERROR = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
# How far the chosen tokens' float32 logits may lie under the best ones, on average.
MOST_REGRET = {torch.float32: 1e-6, torch.float16: 1e-3, torch.bfloat16: 2e-2}
FASTEST = Speedups(kernels=True, fused=True, graphs=True)


def attention(device: str, tiny: bool) -> Iterator[Check]:
    sinks = torch.linspace(-1, 4, 6, device=device)
    cases = {  # heads, key heads, width, lengths, scoring
        "whole rows": (9, 3, 64, [1, 64, 65, 200], Scoring(0.125)),
        "width 24": (2, 2, 24, [3, 130], Scoring(0.2)),
        "window, cap and sinks": (6, 1, 16, [2, 70, 200], Scoring(0.25, 70, 3.0, sinks)),
    }
    if not tiny:
        cases["long rows"] = (32, 8, 128, [30_000, 1, 5_000], Scoring(0.09))
        cases["many rows"] = (32, 8, 128, list(range(1, 300)), Scoring(0.09))
        cases["width 256"] = (8, 4, 256, [700, 3], Scoring(0.06, 512))
    # The interpreter has no bfloat16.
    dtypes = [torch.float32] if device == "cpu" else list(MOST_ATTENTION_ERROR)
    for name, (heads, key_heads, width, lengths, scoring) in cases.items():
        for dtype in dtypes:
            shape = Shape(key_heads, width, dtype, torch.device(device))
            most = MOST_ATTENTION_ERROR[dtype]
            for kind in (kernels.TritonKVCache, PlainKVCache):
                error = attention_error(kind, shape, heads, lengths, scoring)
                check = f"generate: {kind.__name__}, {name}, {dtype}"
                yield row(check, error, f"< {most}", error < most)


def sampling(device: str, tiny: bool) -> Iterator[Check]:
    torch.manual_seed(0)
    draws, size = (120, 12) if tiny else (50_000, 5_000)
    logits = torch.randn(size, device=device) * (1 if tiny else 3)
    at = torch.arange(draws, device=device)
    for top_p, top_k in [(0.8, 6)] if tiny else [(1.0, 0), (0.8, 0), (1.0, 5), (0.95, 20)]:
        for name, form in {"kernel": kernels.draw, "plain": draw}.items():
            sampler = Sampler(0.7, top_p, top_k, form)
            tokens = sampler(logits.repeat(draws, 1), at // 50, at % 50).cpu().numpy()
            chance = chi_square(tokens, logits, Sampling(1, 0.7, top_p, top_k))
            check = f"generate: {name} draws, top-p {top_p}, top-k {top_k}, chi-square p"
            yield row(check, chance, "> 0.001", chance > 1e-3)


@dataclass(frozen=True)
class Case:
    kind: str = "llama"
    dtype: torch.dtype = torch.float32
    speedups: Speedups | None = FASTEST  # those that must run. None accepts any.
    prepare: Callable[[Model, ExitStack], Any] | None = None
    steer: bool = False
    evicts: bool = True  # whether the rows must outgrow the cache


def build(settings: Any, device: str, dtype: torch.dtype, folder: Path) -> Model:
    torch.manual_seed(0)
    with torch.device(device):
        module = transformers.AutoModelForCausalLM.from_config(settings, dtype=dtype)
    return in_memory(module, byte_tokenizer(), folder)


@torch.no_grad()
def regret(exact: Model, prompts: list[list[int]], answers: list[list[int]]) -> float:
    gaps = []
    for prompt, answer in zip(prompts, answers, strict=True):
        ids = torch.tensor([prompt + answer], device=exact.device)
        logits = exact.module(ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
        gaps.append(logits.amax(dim=1) - logits[range(len(answer)), answer])
    return float(torch.cat(gaps).mean())


def judge(name: str, case: Case, device: str, tiny: bool, folder: Path) -> Check:
    """Greedy answers with shared beginnings and evictions, against float32 and eager attention."""
    settings = partial(config, case.kind, **ARCHITECTURES[case.kind])
    if tiny:
        settings = partial(config, case.kind, num_hidden_layers=1, num_key_value_heads=1)
    model = build(settings(), device, case.dtype, folder)
    exact = build(settings(), device, torch.float32, folder)
    exact.module.load_state_dict(model.module.state_dict())
    exact.module.set_attn_implementation("eager")
    rng = np.random.default_rng(0)
    beginning = rng.integers(3, 259, 100).tolist()
    prompts = [beginning[:n] + rng.integers(3, 259, n).tolist() for n in rng.integers(1, 100, 40)]
    prompts[-4:] = [[*beginning[:64], 3]] * 4  # as samples of one problem, which share every page
    limits = rng.integers(1, 150, 40).tolist()
    if tiny:
        prompts, limits = [beginning[:63], beginning[:30] + beginning[:33]], [3, 4]
    with ExitStack() as stack:
        if case.prepare:
            case.prepare(model, stack)
        if case.steer:
            vector = rng.standard_normal(model.config.hidden_size)
            stack.enter_context(steered(model, "0", vector))
            stack.enter_context(steered(exact, "0", vector))
        with cache_of(pages=2 if tiny else 40), watched() as run:
            answers = ids_of(model, prompts, Sampling(), limits=limits, end_ids=())
        lost = regret(exact, prompts, answers)
    whole = list(map(len, answers)) == limits
    # Rows under a window hardly grow, so they may all fit.
    evicted = bool(run.scheduler and (run.scheduler.evictions or any(run.scheduler.windows)))
    ok = (
        run.scheduler is not None
        and lost < MOST_REGRET[case.dtype]
        and whole
        and (evicted or not case.evicts)
        and case.speedups in (None, run.speedups)
    )
    return row(
        f"generate: {name}", lost, f"regret < {MOST_REGRET[case.dtype]}, ran {run.speedups}", ok
    )


def without_triton(_: Model, stack: ExitStack) -> None:
    stack.enter_context(patch.object(choice, "unavailable", return_value="it is switched off"))


def waiting_for_the_card(model: Model, stack: ExitStack) -> None:
    def read(_: Any, args: tuple) -> None:
        args[0].sum().item()

    stack.enter_context(model.anatomy.blocks[1].register_forward_pre_hook(read))


def short_of_memory(model: Model, stack: ExitStack) -> None:
    """A real failed allocation in any step of over 8 rows, once the self-check is over."""
    run = loop._run

    def allocate(_: Any, args: tuple) -> None:
        if args[0].shape[1] > 8:
            torch.empty(1 << 50, dtype=torch.uint8, device=args[0].device)

    def run_short(*arguments: Any) -> Iterator:
        with model.module.lm_head.register_forward_pre_hook(allocate):
            yield from run(*arguments)

    stack.enter_context(patch.object(loop, "_run", run_short))


def placed(devices: list[Any], model: Model, _: ExitStack) -> None:
    """Put the three blocks in these devices."""
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb"], devices[0])
    device_map |= {f"model.layers.{n}": place for n, place in enumerate(devices)}
    device_map |= dict.fromkeys(["model.norm", "lm_head"], devices[-1])
    dispatch_model(model.module.cpu(), device_map)


def cases(device: str, tiny: bool) -> dict[str, Case]:
    if device == "cpu":
        return {"llama": Case(speedups=Speedups(kernels=True, fused=True))}
    found = {}
    for kind in ["llama"] if tiny else ARCHITECTURES:
        for dtype in (torch.float32, torch.bfloat16):
            case = Case(kind, dtype)
            # GPT-2 has nothing to fuse, and experts may or may not let a graph be captured.
            is_open = kind in ("gpt2", "gpt_oss", "qwen3_moe")
            found[f"{kind}, {dtype}"] = replace(case, speedups=None) if is_open else case
    if tiny:
        return found
    ungraphed = Speedups(kernels=True, fused=True)
    found |= {
        "float16": Case(dtype=torch.float16),
        "steered": Case(steer=True),
        "no Triton": Case(speedups=Speedups(fused=True), prepare=without_triton),
        "no graph": Case(speedups=ungraphed, prepare=waiting_for_the_card),
        "out of memory": Case(prepare=short_of_memory, evicts=False),
        "a block on the host": Case(speedups=None, prepare=partial(placed, [0, "cpu", 0])),
    }
    if torch.cuda.device_count() > 1:
        found["a second card"] = Case(speedups=None, prepare=partial(placed, [0, 1, 1]))
    return found


def rows(device: str, tiny: bool) -> Iterator[Check]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if device == "cpu":
            stack.enter_context(
                patch.object(choice, "possible_speedups", lambda _: Speedups(kernels=True))
            )
            stack.enter_context(patch.object(fusing, "DEVICE_TYPE", "cpu"))
            stack.enter_context(patch.object(kernels, "PROGRAMS", 8))  # each takes milliseconds
        for name, case in cases(device, tiny).items():
            yield from guarded(
                f"generate: {name}", partial(judge, name, case, device, tiny, folder)
            )
        for part in (attention, sampling):
            yield from guarded(f"generate: {part.__name__}", partial(part, device, tiny))

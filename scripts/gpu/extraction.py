"""gpu_check.py's part "extraction": small random models, each against its rows run alone."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import dispatch_model

import wtv
from scripts.support.checks import Check, guarded, row
from scripts.support.offline import CHAT, PLANTED, byte_tokenizer, config, plant_outliers
from scripts.support.reference import rounding_ratio, scores_in_float32, worst_error

LONG = "What is the last digit of 7^2024? " * 5
# Two branch off another within a batch, one repeats it, and one follows in the next batch.
PROBLEMS = ["Add 2 and 3.", "x", LONG, LONG[:60] + "Why?", LONG, LONG[:90] + "z" * 130, "1+1"]
WIDE = {"hidden_size": 256, "initializer_range": 0.08}
HEADS = WIDE | {"head_dim": 64}
MIXED_WINDOWS = {
    "sliding_window": 40,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
SETTINGS = {  # the commonest models first
    "llama": HEADS,
    "qwen3": HEADS,
    "gemma3_text": HEADS | MIXED_WINDOWS,
    "qwen3_moe": HEADS | EXPERTS,
    "mistral": HEADS | {"sliding_window": 40},
    "gpt2": WIDE,
    "mixtral": HEADS | {"num_local_experts": 2},
    "gemma2": HEADS | {"attn_logit_softcapping": 2.0},
    "gpt_oss": HEADS | {"num_local_experts": 4, "sliding_window": 40},
    "bert": {"initializer_range": 0.1},
}
MOST_ERROR = 1e-4  # in float32
MOST_ROUNDING = 1.5  # in 16 bits, as a multiple of the plain 16-bit model's error


@dataclass
class Case:
    kind: str = "llama"
    dtype: str = "bfloat16"
    path: str = "packed"  # a silent fall to another path fails the check
    blocks: str | None = None  # likewise, if given
    options: dict[str, Any] = field(default_factory=dict)  # of `wtv.extract`
    problems: list[str] = field(default_factory=lambda: PROBLEMS)
    settings: dict[str, Any] | None = None  # of the configuration; by default, the kind's
    planted: bool = False  # with the outliers of a trained model
    change: Callable[[Any], None] | None = None  # done to the loaded module
    changes_results: bool = False  # then the reference gets the change too


def chat_tokenizer() -> Any:
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = CHAT
    return tokenizer


def save_model(case: Case, folder: Path) -> None:
    torch.manual_seed(0)
    settings = config(case.kind, **(case.settings or SETTINGS[case.kind]))
    module = transformers.AutoModel.from_config(settings).requires_grad_(False)
    for name, weight in module.named_parameters():
        if "norm" in name:  # they start out all alike, which would hide a fault in their use
            weight += 0.2 * torch.randn_like(weight)
    if case.planted:
        plant_outliers(module)
    module.save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)


def judge(name: str, case: Case, device: str) -> Check:
    """Load and extract as a user does, and compare the dump with the plain model."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, out = Path(scratch, "model"), Path(scratch, "check.h5")
        save_model(case, folder)
        model = wtv.load_model(folder, device=device, dtype=case.dtype, head=False)
        if case.change:
            case.change(model.module)
        options = {"pool": "last,mean,problem_last,tokens", "batch_tokens": 256} | case.options
        (record,) = wtv.extract(case.problems, model=model, out=out, **options)

        def plain(dtype: str) -> Any:
            load = transformers.AutoModel.from_pretrained
            module = load(folder, attn_implementation="eager", dtype=dtype).to(device)
            if dtype != "float32":
                scores_in_float32(module)
            if case.change and case.changes_results:
                case.change(module)
            return module

        if case.dtype == "float32":
            error = worst_error(out, plain("float32"), causal=case.kind != "bert")
            limit, target = MOST_ERROR, f"< {MOST_ERROR:g}"
        else:
            error = rounding_ratio(out, plain("float32"), plain(case.dtype))
            limit, target = MOST_ROUNDING, f"< {MOST_ROUNDING} of plain"
    as_planned = record["path"] == case.path and case.blocks in (None, record["blocks"])
    ran = f"ran {record['path']}, {record['blocks']}"
    return row(name, error, f"{target}; {ran}", error < limit and as_planned)


def judge_all(part: str, cases: dict[str, Case], device: str) -> Iterator[Check]:
    transformers.logging.disable_progress_bar()
    for name, case in cases.items():
        yield from guarded(f"{part}: {name}", partial(judge, f"{part}: {name}", case, device))


def spread(places: list[Any], folder: Path, module: Any) -> None:
    """Put the three blocks in these places."""
    device_map = dict.fromkeys(["embed_tokens", "rotary_emb"], places[0]) | {"norm": places[-1]}
    device_map |= {f"layers.{n}": place for n, place in enumerate(places)}
    dispatch_model(module.cpu(), device_map, offload_dir=folder)


def short_of_memory(module: Any) -> None:
    """A real failed allocation in any batch of over 300 tokens."""

    def allocate(_: Any, args: tuple) -> None:
        if args[0].shape[1] > 300:
            torch.empty(1 << 50, dtype=torch.uint8, device=args[0].device)

    module.layers[1].mlp.register_forward_pre_hook(allocate)


def cases(device: str, tiny: bool, folder: Path) -> dict[str, Case]:
    found = {
        f"{kind} {dtype}": Case(kind, dtype, path="padded" if kind == "bert" else "packed")
        for kind in (["llama", "bert"] if tiny else SETTINGS)
        for dtype in ("float32", "bfloat16")
    }
    found |= {
        f"{kind} with outliers, {dtype}": Case(kind, dtype, settings=settings, planted=True)
        for kind, settings in PLANTED.items()
        for dtype in (["bfloat16"] if tiny else ["bfloat16", "float16"])
    }
    here = 0 if device == "cuda" else "cpu"
    placements = {"on disk": [here, "disk", here]}
    if device == "cuda":
        placements["on the host"] = [0, "cpu", 0]
    if device == "cuda" and torch.cuda.device_count() > 1:
        placements["on a second card"] = [0, 1, 1]
    for name, places in placements.items():
        found[f"a block {name}"] = Case(dtype="float32", change=partial(spread, places, folder))
    found |= {
        "llama float16": Case(dtype="float16"),
        "no template": Case(options={"prompt": "raw"}),
        "long template": Case(options={"system": "Think. " * 90}),
        "unpacked": Case(path="padded", options={"pack": False}),
        "out of memory": Case(
            dtype="float32", change=short_of_memory, options={"batch_tokens": 4096}
        ),
    }
    if not tiny:
        long_rows = {"pack": False, "batch_tokens": 8192}
        found |= {
            "long unpacked rows": Case(
                "mistral", path="padded", options=long_rows, problems=[LONG * 15, LONG]
            ),
            "compiled": Case(blocks="compiled", options={"compile": True}),
        }
    return found


def rows(device: str, tiny: bool) -> Iterator[Check]:
    with tempfile.TemporaryDirectory() as folder:
        yield from judge_all("extract", cases(device, tiny, Path(folder)), device)

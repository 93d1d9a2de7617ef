"""Where a checkpoint's weights go: how large they are in memory, and on which cards they fit."""

import gc
from copy import deepcopy
from typing import Any

import psutil
import torch
import transformers

from wtv.engine.model.checkpoint import Checkpoint
from wtv.engine.model.files import ModelFiles
from wtv.errors import WtvError
from wtv.messages import log

WEIGHT_SHARE = 0.88  # of free memory; the rest is for activations
# Only a model on one card gets fused blocks and CUDA graphs, so it may fill this much of it.
ONE_CARD_SHARE = 0.8
ROOMY_SHARE = 0.5  # split weights that would fill more of their cards get another, if there is one
FP8_CAPABILITY = (8, 9)  # the oldest cards that multiply in FP8


def free_unused_memory() -> None:
    """Collect dead tensors, and hand what torch has cached back to the cards."""
    gc.collect()
    torch.cuda.empty_cache()


def serving_advice(name: str, cards: int = 1) -> str:
    option = f" --tensor-parallel-size {1 << (cards - 1).bit_length()}" if cards > 1 else ""
    return f"For answers and scores, start `vllm serve {name}{option}` and give wtv --base-url."


def _free_by_card(cards: list[int]) -> dict[int, int]:
    free_unused_memory()  # the driver counts what torch has cached as taken
    return {card: torch.cuda.mem_get_info(card)[0] for card in cards}


def across_cards(cards: list[int], weight_bytes: int) -> dict[str, Any]:
    """Spread the layers evenly, on the fewest cards that leave room for batches and a KV cache.

    The fullest card sets the size of both. A batch visits the cards in turn, so more are no faster.
    """
    free = _free_by_card(cards)
    chosen: dict[int, int] = {}
    for card in sorted(free, key=lambda card: -(free[card] >> 30)):
        chosen[card] = free[card]
        share = ONE_CARD_SHARE if len(chosen) == 1 else ROOMY_SHARE
        if weight_bytes <= share * sum(chosen.values()):
            break
    sizes = [*sorted(chosen.items()), ("cpu", psutil.virtual_memory().available)]
    memory = {where: int(size * WEIGHT_SHARE) for where, size in sizes}
    return {"device_map": "balanced" if len(chosen) > 1 else "sequential", "max_memory": memory}


def saved_bytes(files: ModelFiles, checkpoint: Checkpoint, precision: str) -> int:
    """About what the weights take in memory, unless they are dequantized."""
    size = sum(file.stat().st_size for file in files.base.weights())
    saved = checkpoint.config.dtype
    if precision == "auto" or saved is None or checkpoint.quantization:
        return size
    return size * getattr(torch, precision).itemsize // saved.itemsize


def dequantized_bytes(
    kind: Any, checkpoint: Checkpoint, cards: list[int], precision: str, workers: int
) -> int | None:
    """What the weights take if they must be dequantized, or None if they load as they are saved.

    `kind` is an auto class, and a CPU has no `cards`. transformers' kernel for MXFP4 is code from
    the hub, and hides the routers, so it is the last resort.
    """
    method = (checkpoint.quantization or {}).get("quant_method")
    if method not in ("fp8", "mxfp4"):
        return None
    capability = min(map(torch.cuda.get_device_capability, cards), default=(0, 0))
    if method == "fp8" and capability >= FP8_CAPABILITY:
        return None
    itemsize = 2 if precision == "auto" else getattr(torch, precision).itemsize
    size = skeleton(kind, checkpoint).num_parameters() * itemsize
    free = sum(_free_by_card(cards).values()) if cards else psutil.virtual_memory().available
    if method == "mxfp4" and size > WEIGHT_SHARE * free * workers:
        if checkpoint.trust_remote_code:
            return None
        raise WtvError(
            f"{checkpoint.name} is saved in MXFP4. Dequantized, it needs "
            f"{size / WEIGHT_SHARE / 1e9:.0f} GB, and {free * workers / 1e9:.0f} GB are free. "
            "--trust-remote-code lets transformers fetch a kernel for MXFP4 from the "
            "hub, which needs the package kernels and hides the routers. "
            + serving_advice(checkpoint.name)
        )
    log.warning(f"{checkpoint.name} is dequantized from {method} here, to {size / 1e9:.1f} GB.")
    return size


def dequantizing(checkpoint: Checkpoint) -> Any:
    """The `quantization_config` with which transformers dequantizes the weights as it loads."""
    settings = (checkpoint.quantization or {}) | {"dequantize": True}
    return transformers.quantizers.AutoQuantizationConfig.from_dict(settings)


def skeleton(kind: Any, checkpoint: Checkpoint) -> Any:
    """The model of the auto class `kind`, with the shapes of its weights and no values."""
    with torch.device("meta"):
        trusted = checkpoint.trust_remote_code
        return kind.from_config(deepcopy(checkpoint.config), trust_remote_code=trusted)

"""Weights that are laid out once for a CPU's matrix library, for the few rows of a decoding step.

A library otherwise lays a weight out in tiles at every call, which takes as long as a few rows do.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import psutil
import torch
from torch import Tensor

from wtv.engine.model.loading import Model
from wtv.engine.tuning import processor, swap
from wtv.engine.tuning.experts import Mixture
from wtv.engine.tuning.products import is_linear_on_cpu, weight_of

Product = Callable[[Tensor], Tensor]
Layers = tuple[Any, ...]  # linear layers that read one input, and so make one product

# Tiled weights are a second copy, so they take at most this much, and this share of all memory.
MOST_BYTES = 4 << 30
MOST_SHARE = 1 / 4
LEAST_STEPS = 24  # tiling takes as long as it saves in about this many
MOST_THREADS = 4  # each holds a whole weight in float32
TYPICAL_ROWS = 64
SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
# The relative error with which float16 may hold a weight: less than one rounding of a sum.
FLOAT16_ERROR = {torch.float32: 1e-7, torch.bfloat16: 1e-5, torch.float16: 0.0}
BLOCK_VALUES = 1 << 17  # of a weight at once, so that their copies stay in the cache


@contextmanager
def tiled_weights(model: Model) -> Iterator[bool]:
    """Yields whether any layer is tiled. The head's logits stay in float32.

    Experts are tiled only inside `fast_products`.
    """
    head = model.module.get_output_embeddings()
    candidates = _joined(model) + _experts(model)
    room = min(MOST_BYTES, MOST_SHARE * psutil.virtual_memory().total)
    # A library tiles on one thread, so several run.
    with ThreadPoolExecutor(min(torch.get_num_threads(), MOST_THREADS)) as pool:
        joined = _fitting(candidates, room, halved=lambda _: True)
        halved = dict(zip(joined, pool.map(partial(_suits_fbgemm, head), joined), strict=True))
        joined = [layers for layers in joined if halved[layers] or _suits_one_dnn(head, layers)]
        joined = _fitting(joined, room, halved.__getitem__)

        def tile(layers: Layers) -> Product:
            return _by_fbgemm(head, layers) if halved[layers] else _by_one_dnn(layers)

        products = list(pool.map(tile, joined))
    with ExitStack() as undoing:
        for layers, product in zip(joined, products, strict=True):
            for layer, forward in zip(layers, _parts(product, layers), strict=True):
                undoing.enter_context(swap.attribute(layer, "forward", forward))
        yield bool(joined)


def _experts(model: Model) -> list[Layers]:
    forwards = (module.forward for module in model.module.modules())
    mixtures = [each for each in forwards if isinstance(each, Mixture)]
    return [(matrix,) for each in mixtures for matrix in each.ups + each.downs]


def _can_tile(module: Any) -> bool:
    return is_linear_on_cpu(module) and not hasattr(module, "_hf_hook")  # that moves its weight


def _joined(model: Model) -> list[Layers]:
    """Every layer that can be tiled, with the head first: it gains the most."""
    modules = [model.module.get_output_embeddings(), *model.module.modules()]
    found: dict[Any, Layers] = {module: (module,) for module in modules if _can_tile(module)}
    for parent in model.module.modules():
        for names in SIBLINGS:
            layers = tuple(parent._modules.get(name) for name in names)
            if all(layer in found for layer in layers) and len(set(map(_kind, layers))) == 1:
                found |= dict.fromkeys(layers, layers)
    return list(dict.fromkeys(found.values()))


def _kind(layer: Any) -> tuple:
    return weight_of(layer).shape[1], layer.weight.dtype, layer.bias is None


def _fitting(joined: list[Layers], room: float, halved: Callable[[Layers], bool]) -> list[Layers]:
    def size(layers: Layers) -> int:
        value_bytes = 2 if halved(layers) else layers[0].weight.dtype.itemsize
        return value_bytes * sum(layer.weight.numel() for layer in layers)

    return joined[: sum(taken <= room for taken in accumulate(map(size, joined)))]


def _weight_and_bias(layers: Layers, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    weights = [weight_of(layer).detach() for layer in layers]
    weight = (torch.cat(weights) if len(weights) > 1 else weights[0]).to(dtype).contiguous()
    if layers[0].bias is None:
        return weight, None
    return weight, torch.cat([layer.bias.detach() for layer in layers]).to(dtype)


def _suits_fbgemm(head: Any, layers: Layers) -> bool:
    """FBGEMM computes in float32 from float16 weights, which halves what a step has to read.

    Most checkpoints are saved in 16 bits, so float16 holds their weights even in a float32 model.
    """
    dtype = layers[0].weight.dtype
    has_faster_instructions = dtype.itemsize == 2 and processor.multiplies(dtype)
    if not processor.has_fbgemm() or (has_faster_instructions and head not in layers):
        return False
    return all(_float16_holds(layer.weight.detach()) for layer in layers)


def _float16_holds(weight: Tensor) -> bool:
    lost = whole = 0.0
    for block in weight.flatten().split(BLOCK_VALUES):
        values = block.float()
        errors = values.half().float().sub_(values)
        lost, whole = lost + float(errors @ errors), whole + float(values @ values)
    return lost <= FLOAT16_ERROR[weight.dtype] ** 2 * whole < torch.inf


def _by_fbgemm(head: Any, layers: Layers) -> Product:
    tiles = torch.ops.quantized.linear_prepack_fp16(*_weight_and_bias(layers, torch.float32))
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    if layers[0].weight.dtype == torch.float32 or head in layers:
        return lambda x: multiply(x.float(), tiles)
    return lambda x: multiply(x.float(), tiles).to(x.dtype)


def _suits_one_dnn(head: Any, layers: Layers) -> bool:
    """It would round the logits of a 16-bit head."""
    dtype = layers[0].weight.dtype
    rounds_logits = dtype.itemsize == 2 and head in layers
    return processor.has_one_dnn_on_x86() and processor.multiplies(dtype) and not rounds_logits


def _by_one_dnn(layers: Layers) -> Product:
    weight, bias = _weight_and_bias(layers, layers[0].weight.dtype)
    tiles, outputs = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS), len(weight)

    def product(x: Tensor) -> Tensor:
        if not x.numel():  # an expert that no token chose, which oneDNN refuses
            return x.new_empty(*x.shape[:-1], outputs)
        return processor.by_one_dnn(tiles, bias, x)

    return product


def _parts(product: Product, layers: Layers) -> list[Product]:
    """A forward pass for each layer. The first that is given an input computes for all."""
    if len(layers) == 1:
        return [product]
    widths = [len(weight_of(layer)) for layer in layers]
    waiting: dict[int, tuple[Tensor, Tensor]] = {}  # by layer: the input, and the layer's output

    def part(number: int, x: Tensor) -> Tensor:
        if number not in waiting or waiting[number][0] is not x:
            outputs = product(x).split_with_sizes(widths, -1)
            waiting.update((n, (x, output)) for n, output in enumerate(outputs))
        return waiting.pop(number)[1]

    return [partial(part, number) for number in range(len(layers))]

"""Faster matrix products on a CPU.

The library is chosen by rule and not by timing, so that a machine's bits never vary.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from types import MethodType
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.integrations import moe
from transformers.pytorch_utils import Conv1D

from wtv.engine.model.loading import Model
from wtv.engine.tuning import processor, swap

Product = Callable[[Tensor], Tensor]

# Tiled weights are a second copy, so they take at most this much, and this share of all memory.
MOST_TILED_BYTES = 4 << 30
MOST_TILED_SHARE = 1 / 4
MOST_TILING_THREADS = 4  # each holds a whole weight in float32
TYPICAL_ROWS = 64
BLOCK_VALUES = 1 << 20  # of a weight at once, so that their float32 copy stays in the cache
# The relative error with which float16 may hold a weight: less than one rounding of a sum.
FLOAT16_ERROR = {torch.float32: 1e-7, torch.bfloat16: 1e-5, torch.float16: 0.0}


@contextmanager
def fast_products(model: Model, few_rows: bool = False) -> Iterator[bool]:
    """Give each linear layer on the CPU its fastest library. Yields whether there is any.

    `few_rows` is for decoding. A library lays a weight out in tiles at every call, which takes as
    long as a few rows do, so the tiles are then made once and kept.
    """
    modules = [] if model.plain else swap.with_own_forward(model.module.modules())
    layers = list(filter(_is_linear_on_cpu, modules))
    # Methods, since blocks can share compiled code with a method and not with a partial.
    products: dict[nn.Module, Product] = {
        layer: MethodType(product, layer) for layer in layers if (product := _untiled(layer))
    }
    if few_rows:
        products |= _all_tiled(layers)
    # transformers spells this one out in eight passes over the widest tensor.
    gelus = [module for module in modules if type(module) is NewGELUActivation]
    # Freeing a block this large tells glibc to keep such blocks, and not fault them in anew.
    torch.empty(30 << 20, dtype=torch.uint8)
    with ExitStack() as stack:
        stack.enter_context(swap.forwards(products, products.__getitem__))
        stack.enter_context(swap.forwards(gelus, partial(MethodType, _gelu)))
        if layers and not processor.multiplies(model.dtype) and hasattr(moe, "_grouped_mm"):
            widened = partial(_widened_experts, moe._grouped_mm)
            stack.enter_context(swap.attribute(moe, "_grouped_mm", widened))
        yield bool(products)


def _is_linear_on_cpu(module: Any) -> bool:
    """Quantized and sharded weights are tensors of other classes, with products of their own."""
    if type(module) not in (nn.Linear, Conv1D) or type(module.weight) is not nn.Parameter:
        return False
    return module.weight.is_cpu and module.weight.dtype in FLOAT16_ERROR


def _weight(layer: Any) -> Tensor:
    """(outputs, inputs). GPT-2's layers hold theirs transposed."""
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.T


def _untiled(layer: Any) -> Callable[[Any, Tensor], Tensor] | None:
    """torch's default for float32 is MKL, which leaves AVX-512 unused on AMD's processors."""
    dtype = layer.weight.dtype
    if not processor.multiplies(dtype):
        return _widened_linear
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return _linear if dtype == torch.float32 and is_wide and processor.has_one_dnn() else None


def _linear(layer: Any, x: Tensor) -> Tensor:
    return _by_one_dnn(layer, _weight(layer), x)


def _by_one_dnn(layer: Any, weight: Tensor, x: Tensor) -> Tensor:
    if not x.numel():  # an expert that no token chose
        return type(layer).forward(layer, x)
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, layer.bias, "none", [], "")


def _gelu(_: nn.Module, x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def _widened(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A 16-bit product in float32, a block of the weight at a time. torch's takes 5 times as long.

    `x` is (rows, inputs), and `weight` is (outputs, inputs).
    """
    out = x.new_empty((len(x), len(weight)))
    rows = x.float()
    step = _block_lines(weight)
    for start in range(0, len(weight), step):
        lines = slice(start, start + step)
        sums = rows @ weight[lines].float().T
        out[:, lines] = sums if bias is None else sums.add_(bias[lines])
    return out


# As an operator of its own, its loop is not unrolled by torch.compile.
_widened_as_operator = torch.library.custom_op("wtv::widened", _widened, mutates_args=())
_widened_as_operator.register_fake(lambda x, weight, _: x.new_empty((x.shape[0], weight.shape[0])))


def _widened_linear(layer: Any, x: Tensor) -> Tensor:
    weight = _weight(layer)
    product = _widened_as_operator if torch.compiler.is_compiling() else _widened
    return product(x.reshape(-1, x.shape[-1]), weight, layer.bias).view(*x.shape[:-1], len(weight))


@torch.library.custom_op("wtv::widened_groups", mutates_args=())
def _widened_groups(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """`weights` is (experts, inputs, outputs), and each expert's rows of `x` stop at its end."""
    out = x.new_zeros((len(x), weights.shape[2]))
    stops = ends.tolist()
    for weight, start, stop in zip(weights, [0, *stops], stops, strict=False):
        if start < stop:
            out[start:stop] = _widened(x[start:stop], weight.T, None)
    return out


_widened_groups.register_fake(lambda x, weights, _: x.new_empty((x.shape[0], weights.shape[2])))


def _widened_experts(plain: Callable, x: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    """Stands in for a function that the experts of all models in this process share."""
    if not weights.is_cpu or weights.dtype.itemsize != 2:
        return plain(x, weights, offs)
    return _widened_groups(x.to(weights.dtype), weights, offs)


def _block_lines(weight: Tensor) -> int:
    return max(1, BLOCK_VALUES // weight.shape[1])


def _all_tiled(layers: list[Any]) -> dict[nn.Module, Product]:
    """As many layers as there is room for. A library tiles on one thread, so several run."""
    room = min(MOST_TILED_BYTES, MOST_TILED_SHARE * psutil.virtual_memory().total)
    halved = {layer for layer in layers if _suits_fbgemm(layer.weight)}
    layers = [layer for layer in layers if layer in halved or _suits_one_dnn(layer.weight)]
    sizes = [2 * each.weight.numel() if each in halved else each.weight.nbytes for each in layers]
    fitting = layers[: sum(taken <= room for taken in accumulate(sizes))]

    def tiled(layer: Any) -> Product:
        return _tiled_by_fbgemm(layer) if layer in halved else _tiled_by_one_dnn(layer)

    with ThreadPoolExecutor(min(torch.get_num_threads(), MOST_TILING_THREADS)) as pool:
        return dict(zip(fitting, pool.map(tiled, fitting), strict=True))


def _suits_one_dnn(weight: Tensor) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and processor.has_one_dnn() and processor.multiplies(weight.dtype)


def _tiled_by_one_dnn(layer: Any) -> Product:
    weight = _weight(layer).detach().contiguous()
    tiles = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)
    return partial(_by_one_dnn, layer, tiles)


def _suits_fbgemm(weight: Tensor) -> bool:
    """FBGEMM computes in float32 from float16 weights, which halves what a step has to read.

    Most checkpoints are saved in 16 bits, so float16 holds their weights even in a float32 model.
    """
    has_faster_instructions = weight.dtype.itemsize == 2 and processor.multiplies(weight.dtype)
    if has_faster_instructions or not processor.has_fbgemm():
        return False
    lost = whole = 0.0
    for block in weight.detach().split(_block_lines(weight)):
        values = block.float().flatten()
        errors = values.half().float().sub_(values)
        lost, whole = lost + float(errors @ errors), whole + float(values @ values)
    return lost <= FLOAT16_ERROR[weight.dtype] ** 2 * whole < torch.inf


def _tiled_by_fbgemm(layer: Any) -> Product:
    weight = _weight(layer).detach().float().contiguous()
    bias = None if layer.bias is None else layer.bias.detach().float()
    tiles = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    if layer.weight.dtype == torch.float32:
        return lambda x: multiply(x, tiles)
    return lambda x: multiply(x.float(), tiles).to(x.dtype)

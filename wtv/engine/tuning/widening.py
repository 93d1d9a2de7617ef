"""Products of 16-bit numbers that are summed in float32, and not rounded again."""

from functools import cache

import torch
from torch import Tensor

from wtv.engine.tuning import processor

WIDENED_VALUES = 1 << 20  # of a weight at once, so that their float32 copy stays in a CPU's cache


def float32_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer whose `weight` is (outputs, inputs). It never widens the whole weight."""
    rows = x.reshape(-1, x.shape[-1])
    if x.dtype == weight.dtype and multiplies_into_float32(x.device, x.dtype):
        product = torch.mm(rows, weight.T, out_dtype=torch.float32)
    else:
        rows, step = rows.float(), max(1, WIDENED_VALUES // weight.shape[1])
        product = rows.new_empty((len(rows), len(weight)))
        for block, out in zip(weight.detach().split(step), product.split(step, 1), strict=True):
            if rows.is_cpu and len(rows) and processor.has_one_dnn_on_x86():
                out.copy_(processor.by_best_library(block.float(), None, rows))
            else:
                torch.mm(rows, block.float().T, out=out)
    if bias is not None:
        product += bias
    return product.view(*x.shape[:-1], len(weight))


@cache
def multiplies_into_float32(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this device sums 16-bit rows in float32 with no float32 copy of them, and rightly."""
    if dtype.itemsize != 2:
        return False
    states = torch.randn(4096, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    try:
        ones = torch.ones(8, len(states), dtype=dtype, device=device)
        sums = torch.mm(ones, states.to(device), out_dtype=torch.float32)
    except RuntimeError:  # torch has this product for some devices only
        return False
    expected = states.double().sum(dim=0)
    return bool((sums.cpu() - expected).abs().max() <= 1e-5 * expected.abs().max())

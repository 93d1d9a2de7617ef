"""Norms, gates and rotations in half as many of torch's operations, for decoding on a CPU.

On the few rows of a step, calling an operation takes longer than computing it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wtv.engine.model.loading import Model
from wtv.engine.tuning import fusing, swap
from wtv.engine.tuning.recognition import ACTIVATIONS, RmsNorm


@contextmanager
def lean_blocks(model: Model) -> Iterator[bool]:
    """Yields whether anything is replaced. A device with fused kernels takes those instead."""
    if model.device.type == fusing.DEVICE_TYPE:
        yield False
        return
    found = fusing.find_fusable(model)
    with ExitStack() as stack:
        stack.enter_context(swap.forwards(found.norms, lambda each: _norm(each, found.norms[each])))
        stack.enter_context(swap.forwards(found.gates, lambda each: _mlp(each, found.gates[each])))
        for file in found.rotations:
            rotate = partial(_rotate, getattr(file, fusing.ROTATION))
            stack.enter_context(swap.attribute(file, fusing.ROTATION, rotate))
        yield bool(found)


def _norm(module: Any, norm: RmsNorm) -> Callable[[Tensor], Tensor]:
    """x / sqrt(mean(x^2) + eps) is sqrt(width) * x / hypot(|x|, sqrt(width * eps))."""
    weight = module.weight.detach()
    scale = (weight.float() + norm.offset) * len(weight) ** 0.5
    floor = scale.new_tensor((len(weight) * norm.eps) ** 0.5)

    def forward(x: Tensor) -> Tensor:
        if x.dtype != weight.dtype or x.requires_grad:
            return type(module).forward(module, x)
        wide = x.float()
        length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).hypot_(floor)
        return torch.div(wide, length).mul_(scale).to(x.dtype)

    return forward


def _mlp(module: Any, activation: str) -> Callable[[Tensor], Tensor]:
    gate, up, down = module.gate_proj, module.up_proj, module.down_proj
    return lambda x: down(ACTIVATIONS[activation](gate(x)).mul_(up(x)))


def _rotate(plain: Callable, *arguments: Any, **options: Any) -> Any:
    """Takes q and k as (rows, heads, tokens, width), and cos and sin without the heads."""
    if options or len(arguments) != 4:
        return plain(*arguments, **options)
    q, k, cos, sin = arguments
    if q.ndim != 4 or cos.shape[1:] != q.shape[2:] or not q.dtype == k.dtype == cos.dtype:
        return plain(*arguments)
    half = q.shape[3] // 2
    cos, signed = cos.unsqueeze(1), sin.unsqueeze(1).clone()
    signed.narrow(3, 0, half).neg_()
    return tuple((x * cos).addcmul_(x.roll(half, 3), signed) for x in (q, k))

"""Fused norms, gates and rotations, swapped in on CUDA where a probe shows that they fit.

They need no torch.compile. Each takes any batch, never waits for the GPU, and leaves a call that
its kernel cannot serve to the model's own code.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from wtv.engine.model.loading import Model
from wtv.engine.tuning import swap
from wtv.engine.tuning.fallback import Unfit
from wtv.engine.tuning.recognition import (
    ACTIVATIONS,
    RmsNorm,
    as_rms_norm,
    gate_activation,
    rotates_halves,
)
from wtv.engine.tuning.triton_support import unavailable

DEVICE_TYPE = "cuda"  # Triton's interpreter can run the kernels on a CPU, for tests
ROTATION = "apply_rotary_pos_emb"  # the function that a model's attention looks up in its file


@dataclass(frozen=True)
class Fusable:
    norms: dict[nn.Module, RmsNorm]
    gates: dict[nn.Module, str]  # each with its activation
    rotations: list[ModuleType]  # the files whose `ROTATION` can be replaced

    def __bool__(self) -> bool:
        return bool(self.norms or self.gates or self.rotations)


def find_fusable(model: Model) -> Fusable:
    modules = swap.with_own_forward(model.trunk.modules())
    norms = {module: norm for module in modules if (norm := as_rms_norm(module))}
    gates = {module: name for module in modules if (name := gate_activation(module))}
    files = {sys.modules[type(block).__module__] for block in model.anatomy.blocks}
    rotating = [file for file in files if hasattr(file, ROTATION)]
    rotations = [file for file in rotating if rotates_halves(getattr(file, ROTATION))]
    return Fusable(norms, gates, rotations)


@contextmanager
def fused_blocks(model: Model) -> Iterator[bool]:
    """Yields whether anything is fused. On a CPU nothing is.

    The first forward pass builds the kernels. Compare it with the plain model's before going on.
    """
    fusable = find_fusable(model) if model.device.type == DEVICE_TYPE else None
    if not fusable:
        yield False
        return
    if why := unavailable(model.device):
        raise Unfit(why)
    from wtv.engine.tuning import fused_kernels

    with ExitStack() as stack:
        for module, norm in fusable.norms.items():
            forward = partial(_norm, fused_kernels, module, norm)
            stack.enter_context(swap.attribute(module, "forward", forward))
        for module, activation in fusable.gates.items():
            forward = partial(_gated_mlp, fused_kernels, module, activation)
            stack.enter_context(swap.attribute(module, "forward", forward))
        for file in fusable.rotations:
            rotate = partial(_rotate, fused_kernels, getattr(file, ROTATION))
            stack.enter_context(swap.attribute(file, ROTATION, rotate))
        yield True


def _suits_a_kernel(x: Tensor) -> bool:
    """Kernels have no backward pass, and another model may share a replaced function."""
    return x.device.type == DEVICE_TYPE and not x.requires_grad and x.numel() > 0


def _norm(kernels: Any, module: Any, norm: RmsNorm, x: Tensor) -> Tensor:
    weight = module.weight
    if x.dtype != weight.dtype or not _suits_a_kernel(x):
        return type(module).forward(module, x)
    if norm.offset:
        return kernels.offset_norm(x, weight, norm.eps)
    return functional.rms_norm(x, weight.shape, weight, norm.eps)


def _gated_mlp(kernels: Any, module: Any, activation: str, x: Tensor) -> Tensor:
    gate = module.gate_proj(x)
    up = module.up_proj(x)
    lie_alike = gate.shape == up.shape and gate.is_contiguous() and up.is_contiguous()
    if lie_alike and gate.shape[-1] % 8 == 0 and _suits_a_kernel(gate):
        return module.down_proj(kernels.gate_in_place(gate, up, activation))
    return module.down_proj(ACTIVATIONS[activation](gate) * up)


def _rotate(kernels: Any, plain: Callable, *arguments: Any, **options: Any) -> Any:
    """Takes q and k as (rows, heads, tokens, width), and cos and sin without the heads."""
    if options or len(arguments) != 4 or not _suits_rotation(*arguments):
        return plain(*arguments, **options)
    q, k, cos, sin = arguments
    rows, _, tokens, _ = q.shape
    if len(cos) != rows:
        cos, sin = cos.expand(rows, -1, -1), sin.expand(rows, -1, -1)
    q, k = _by_token(q), _by_token(k)
    kernels.rotate_in_place(q, k, cos.contiguous(), sin.contiguous())
    return tuple(x.unflatten(0, (rows, tokens)).transpose(1, 2) for x in (q, k))


def _suits_rotation(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if q.ndim != 4 or k.ndim != 4 or not _suits_a_kernel(q) or len(k) != len(q):
        return False
    width = q.shape[-1]
    turns_whole_heads = cos.shape[1:] == sin.shape[1:] == q.shape[2:] == k.shape[2:]
    is_power_of_two = width > 1 and width.bit_count() == 1
    # A key that is its query would be turned twice.
    return turns_whole_heads and is_power_of_two and q is not k


def _by_token(x: Tensor) -> Tensor:
    """As (rows x tokens, heads, width) with each token contiguous: as a rule, a view."""
    x = x.transpose(1, 2).flatten(0, 1)
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()

"""Find out what a module computes by running its own code on known numbers.

No model is known by name. The probes run in float32 on the CPU, with stand-ins for the weights,
so they are sharp whatever the model's precision, and hold for quantized and LoRA layers too.
"""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from wtv.engine.tuning.experts import Mixture, stack_names

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
}
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# A norm's epsilon shows only in small inputs, and a clamp only in large ones.
SCALES = (1e-4, 1e-2, 1.0, 1e3)
WIDTH = 16
TOLERANCE = 1e-5


@dataclass(frozen=True)
class RmsNorm:
    eps: float
    offset: bool  # it scales by 1 + weight


def as_rms_norm(module: Any) -> RmsNorm | None:
    """The module as an RMS norm over its last axis, if it is one."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(eps, float) or not _takes_one_argument(type(module).forward):
        return None
    if [name for name, _ in module.named_parameters()] != ["weight"] or module.weight.ndim != 1:
        return None
    weight = _noise(len(module.weight))
    x = _inputs(len(weight))
    stand_in = copy.copy(module)
    stand_in._parameters = module._parameters | {"weight": weight}
    theirs = _result(type(module).forward, stand_in, x.clone())
    normed = functional.rms_norm(x, weight.shape, eps=eps)
    if _same(normed * weight, theirs):
        return RmsNorm(eps, offset=False)
    if _same(normed * (1 + weight), theirs):
        return RmsNorm(eps, offset=True)
    return None


def gate_activation(module: Any) -> str | None:
    """The name of f in `ACTIVATIONS`, if the module is down(f(gate(x)) * up(x))."""
    is_gated = all(name in module._modules for name in PROJECTIONS)
    if not is_gated or not _takes_one_argument(type(module).forward):
        return None
    gate, up, down = (partial(functional.linear, weight=w) for w in _noise(3, WIDTH, WIDTH))
    x = _inputs(WIDTH)
    stand_in = copy.copy(module)
    stand_in._modules = module._modules | dict(zip(PROJECTIONS, (gate, up, down), strict=True))
    theirs = _result(type(module).forward, stand_in, x.clone())
    for name, activation in ACTIVATIONS.items():
        if _same(down(activation(gate(x)) * up(x)), theirs):
            return name
    return None


def is_mixture(module: Any) -> bool:
    """Whether `Mixture` computes what this module does."""
    return hasattr(module, "is_transposed") and bool(_result(_mixes_alike, module))


def _mixes_alike(module: Any) -> bool:
    count, (up, down) = len(module.down_proj), stack_names(module)
    stand_in = copy.copy(module)
    stand_in._parameters = {}
    for name, outputs in {up: (1 + module.has_gate) * WIDTH, down: WIDTH}.items():
        shape = (WIDTH, outputs) if module.is_transposed else (outputs, WIDTH)
        stand_in._parameters |= {
            name: _noise(count, *shape),
            f"{name}_bias": _noise(count, outputs),
        }
    weights, chosen = _noise(len(SCALES), count).softmax(dim=1).topk(min(count, 2))
    x = _inputs(WIDTH)[0]
    theirs = type(module).forward(stand_in, x.clone(), chosen, weights)
    return _same(Mixture(stand_in)(x, chosen, weights), theirs)


def rotates_halves(function: Callable) -> bool:
    """Whether `function(q, k, cos, sin)` pairs the two halves of each head, and turns them."""
    q, k = _noise(2, 1, 3, 5, WIDTH)
    angles = _noise(1, 5, WIDTH // 2).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()
    theirs = _result(function, q.clone(), k.clone(), cos, sin)
    if not isinstance(theirs, tuple) or len(theirs) != 2:
        return False
    return _same(rotated(q, cos, sin), theirs[0]) and _same(rotated(k, cos, sin), theirs[1])


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is (rows, heads, tokens, width), and the others are (rows, tokens, width)."""
    first, second = x.chunk(2, dim=-1)
    return x * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]


@cache
def _takes_one_argument(forward: Callable) -> bool:
    """A second argument, such as a gate or a residual, would go unprobed."""
    return len(inspect.signature(forward).parameters) == 2


@cache
def _noise(*shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


@cache
def _inputs(width: int) -> Tensor:
    """(1, scales, width), off centre so that a norm which subtracts the mean shows."""
    return (_noise(1, len(SCALES), width) + 0.5) * torch.tensor(SCALES, device="cpu")[:, None]


def _result(function: Callable, *arguments: Any) -> Any:
    """None where the code fails on stand-ins: then it does more than they describe."""
    with suppress(Exception):
        return function(*arguments)
    return None


def _same(ours: Tensor, theirs: Any) -> bool:
    if not isinstance(theirs, Tensor) or theirs.shape != ours.shape:
        return False
    errors = (theirs.float() - ours).norm(dim=-1)
    return bool((errors <= TOLERANCE * ours.norm(dim=-1)).all())

"""Find what a block's attention and its MLP add to the residual stream.

No model is known by name. Of all that a block's modules return on a few tokens, two results must
add up to the block's change. That finds a norm behind each part, as in Gemma, and parts that run
side by side, as in GPT-NeoX. A scale outside any module, as in Granite, is measured.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count, product
from typing import Any

import torch
from torch import Tensor, nn

# The sum may miss by this many roundings of the block's output,
ROUNDINGS = 8
# and by this share of the smaller part, or a wrong pair could pass in 16 bits.
LARGEST_MISS = 0.25
ATTENTION = re.compile("attn|attention", re.IGNORECASE)


@dataclass(frozen=True)
class Part:
    """The module whose result, times `scale`, is added to the residual stream."""

    module: nn.Module
    scale: float


@dataclass(frozen=True)
class Call:
    """One run of a module inside a block, with the times of its start and end."""

    module: nn.Module
    start: int
    end: int
    result: Tensor | None


@contextmanager
def recording(block: nn.Module, states_of: Callable[[Any], Any]) -> Iterator[list[Call]]:
    """Record the calls of every module inside the block."""
    calls: list[Call] = []
    starts: dict[nn.Module, int] = {}
    clock = count()

    def enter(module: nn.Module, _: tuple) -> None:
        starts[module] = next(clock)

    def leave(module: nn.Module, _: tuple, output: Any) -> None:
        states = states_of(output)
        result = None if states is None else states.clone()
        calls.append(Call(module, starts[module], next(clock), result))

    with ExitStack() as hooks:
        for module in set(block.modules()) - {block}:
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave))
        yield calls


def find_parts(
    block: nn.Module, calls: list[Call], given: Tensor, made: Tensor
) -> dict[str, Part] | None:
    """The parts `attn` and `mlp` of a block that turned `given` into `made`, or None."""
    attention = _attention_call(block, calls)
    if attention is None or given.shape != made.shape:
        return None
    results = _candidates(calls, made.shape)
    firsts = [call for call in results if call.start >= attention.start]
    seconds = [call for call in results if call.start > attention.end]
    pairs = [(a, b) for a, b in product(firsts, seconds) if b.start > a.end]
    change = _vectors(made) - _vectors(given)
    rounding = ROUNDINGS * torch.finfo(made.dtype).eps * _vectors(made).norm(dim=1)
    for scaled in (False, True):
        fits = [_fit(a, b, change, rounding, scaled) for a, b in pairs]
        if good := [fit for fit in fits if fit is not None]:
            return min(good, key=lambda fit: fit[0])[1]  # of equals, the outermost modules
    return None


def _attention_call(block: nn.Module, calls: list[Call]) -> Call | None:
    """The first module that is called attention and has a matrix. Some norms are called so too."""
    named = {
        module
        for name, module in block.named_children()
        if ATTENTION.search(name + type(module).__name__)
        and any(weight.ndim > 1 for weight in module.state_dict().values())
    }
    return next((call for call in calls if call.module in named), None)


def _candidates(calls: list[Call], shape: torch.Size) -> list[Call]:
    """Results of the stream's shape, from modules that run once. Outer modules come first."""
    modules = [call.module for call in calls]
    once = [call for call in calls if modules.count(call.module) == 1]
    fitting = [call for call in once if call.result is not None and call.result.shape == shape]
    return sorted(fitting, key=lambda call: call.start)


def _vectors(states: Any) -> Tensor:
    return states.double().cpu().flatten(0, -2)


def _fit(
    first: Call, second: Call, change: Tensor, rounding: Tensor, scaled: bool
) -> tuple[float, dict[str, Part]] | None:
    """How far the two results miss the change, with the parts. None if they miss too far."""
    a, b = _vectors(first.result), _vectors(second.result)
    scales = [1.0, 1.0]
    if scaled:
        columns = torch.stack([a.flatten(), b.flatten()], dim=1)
        scales = (torch.linalg.pinv(columns.nan_to_num()) @ change.flatten()).tolist()
    a, b = a * scales[0], b * scales[1]
    miss = (a + b - change).norm(dim=1)
    smaller = torch.minimum(a.norm(dim=1), b.norm(dim=1))
    if not (miss / rounding).median() <= 1 or not (miss / smaller).median() <= LARGEST_MISS:
        return None
    parts = {"attn": Part(first.module, scales[0]), "mlp": Part(second.module, scales[1])}
    return float(miss.median()), parts

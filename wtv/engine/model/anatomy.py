"""Find a model's blocks by watching it run, and read their outputs. No model is known by name."""

from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from wtv.engine.model.checkpoint import quiet
from wtv.errors import WtvError
from wtv.layers import layer_names

Tap = Callable[[str, Tensor], None]  # a layer's name, and its states as (rows x tokens, width)

PROBE_SHAPE = (2, 7)  # sizes that no other axis is likely to have


class _Enough(Exception):
    """Leaves the forward pass after the last layer that was asked for."""


@dataclass(frozen=True)
class Site:
    """The tensor at one layer."""

    axes: tuple[int, int]  # of rows and of tokens; the other axes together are the width
    width: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Anatomy:
    trunk: Any
    blocks: list[nn.Module]  # in the order they run; shared weights repeat a block
    sites: dict[str, Site]  # "embed", "0", ..., "final"
    causal: bool

    @property
    def layers(self) -> list[str]:
        return list(self.sites)

    def run(self, inputs: dict[str, Tensor], layers: Collection[str], tap: Tap) -> None:
        """One forward pass, as far as the last of `layers`, handing each of them to `tap`."""
        tokens = inputs["input_ids"].shape[1]
        last = next(name for name in reversed(self.sites) if name in layers)
        entered, left = count(), count()

        def see(name: str, states: Tensor) -> None:
            if name in layers:
                site = self.sites[name]
                tap(name, states.movedim(site.axes, (0, 1))[:, :tokens].reshape(-1, site.width))
            if name == last:
                raise _Enough

        def enter(_: nn.Module, args: tuple, kwargs: dict) -> None:
            if next(entered) == 0:
                see("embed", _first((*args, kwargs.get("hidden_states"), *kwargs.values())))

        with ExitStack() as hooks, suppress(_Enough):
            for block in self.blocks[:1]:
                hooks.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
            for block in set(self.blocks):
                hooks.enter_context(
                    block.register_forward_hook(lambda _, __, y: see(str(next(left)), _first(y)))
                )
            output = _call(self.trunk, inputs, hidden_states=not self.blocks)
            if not self.blocks:
                for name, states in zip(self.layers[:-1], output.hidden_states, strict=True):
                    see(name, states)
            see("final", output[0])


def _call(trunk: Any, inputs: dict[str, Tensor], hidden_states: bool) -> Any:
    return trunk(**inputs, use_cache=False, output_hidden_states=hidden_states, return_dict=True)


def _first(value: Any) -> Any:
    """The hidden states among a block's arguments or results, or None."""
    values = value.values() if isinstance(value, dict) else value
    values = values if isinstance(value, tuple | list | dict) else [value]
    return next((v for v in values if isinstance(v, Tensor) and v.is_floating_point()), None)


@dataclass
class _Call:
    block: nn.Module
    given: Tensor | None
    made: Tensor | None = None


@torch.no_grad()
def examine(trunk: Any, device: torch.device) -> Anatomy:
    vocabulary = trunk.get_input_embeddings().weight.shape[0]
    ids = (torch.arange(PROBE_SHAPE[1]) * 3 + vocabulary // 3).repeat(2, 1) % vocabulary
    ids[1, -1] = vocabulary // 4  # the rows differ in their last token only
    # Asking for hidden states leaves hooks behind that torch.compile cannot follow, so that
    # is the second try.
    for report in (False, True):
        try:
            with quiet():
                output, stacks = _trace(trunk, ids.to(device), report)
        except (TypeError, ValueError, AttributeError) as error:
            raise WtvError(f"{type(trunk).__name__} does not run on text alone: {error}") from error
        reported = list(getattr(output, "hidden_states", None) or [])
        calls = max(stacks, key=_parameters, default=[])
        if _is_the_trunk(calls, reported):
            break
        calls = []
    # Without a list of blocks, as in XLM, the model's own account of its layers has to do.
    states = [calls[0].given, *(call.made for call in calls)] if calls else reported
    if len(states) < 2:
        raise WtvError(f"wtv finds no blocks in {type(trunk).__name__}.")
    names = layer_names(len(states) - 1)
    sites = {name: _site(h) for name, h in zip(names, [*states, output[0]], strict=True)}
    final = output[0].movedim(sites["final"].axes, (0, 1)).float()
    return Anatomy(trunk, [call.block for call in calls], sites, _is_causal(trunk, ids, final))


def _is_causal(trunk: Any, ids: Tensor, final: Tensor) -> bool:
    """Whether the earlier tokens ignore the last one, to within rounding."""
    moved = (final[0] - final[1]).flatten(1).norm(dim=1)
    if not (moved[:-1] > 1e-5 * moved[-1]).any():
        return True
    # Rounding can differ between rows of a batch. A gradient that is zero is exactly zero.
    seen: list[Tensor] = []

    def track(_: nn.Module, __: tuple, embedded: Tensor) -> Tensor:
        seen.append(embedded.detach().requires_grad_())
        return seen[-1].clone()

    try:
        with torch.enable_grad(), trunk.get_input_embeddings().register_forward_hook(track):
            last = _call(trunk, {"input_ids": ids.to(final.device)}, hidden_states=False)[0]
            (gradient,) = torch.autograd.grad(last[0, :-1, ::2].float().sum(), seen[0])
        return not gradient.movedim(_site(gradient).axes, (0, 1))[0, ids.shape[1] - 1].any()
    except (RuntimeError, IndexError, AttributeError):  # a model with no such backward pass
        return not (moved[:-1] > 2 * torch.finfo(trunk.dtype).eps * moved[-1]).any()


def _trace(trunk: Any, ids: Tensor, report: bool) -> tuple[Any, list[list[_Call]]]:
    """Run the model and record the calls to the members of each outermost module list."""
    lists = {name: m for name, m in trunk.named_modules() if isinstance(m, nn.ModuleList)}
    outermost = [m for name, m in lists.items() if not any(name.startswith(f"{o}.") for o in lists)]
    stacks: list[list[_Call]] = [[] for _ in outermost]

    def copy(states: Tensor | None) -> Tensor | None:
        return None if states is None else states.clone()

    with ExitStack() as hooks:
        for members, calls in zip(outermost, stacks, strict=True):

            def enter(block: nn.Module, args: tuple, kwargs: dict, calls: list = calls) -> None:
                given = _first((*args, kwargs.get("hidden_states"), *kwargs.values()))
                calls.append(_Call(block, copy(given)))

            def leave(_: nn.Module, __: tuple, output: Any, calls: list = calls) -> None:
                calls[-1].made = copy(_first(output))

            for block in members.children():
                hooks.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(leave))
        return _call(trunk, {"input_ids": ids}, hidden_states=report), stacks


def _same(a: Tensor | None, b: Any) -> bool:
    if a is None or not isinstance(b, Tensor) or a.shape != b.shape:
        return False
    return torch.allclose(a, b.to(a), rtol=0, atol=0, equal_nan=True)


def _is_the_trunk(calls: list[_Call], reported: list[Tensor]) -> bool:
    """Each call feeds the next, or the model itself reports their results as its states."""
    if not calls or any(call.given is None or call.made is None for call in calls):
        return False
    if all(_same(a.made, b.given) for a, b in zip(calls, calls[1:], strict=False)):
        return True
    inner = [calls[0].given, *(call.made for call in calls[1:-1])]
    return all(any(_same(states, other) for other in reported) for states in inner)


def _parameters(calls: list[_Call]) -> int:
    return sum(weight.numel() for call in calls for weight in call.block.parameters())


def _site(states: Tensor) -> Site:
    rows, tokens = PROBE_SHAPE
    shape = tuple(states.shape)
    for axes in ((0, 1), (1, 0), (1, 2)):
        if len(shape) > max(axes) + 1 and (shape[axes[0]], shape[axes[1]]) == PROBE_SHAPE:
            return Site(axes, states.numel() // (rows * tokens), states.dtype)
    if len(shape) == 3 and shape[0] == rows and shape[1] > tokens:  # it pads, like Longformer
        return Site((0, 1), shape[2], states.dtype)
    raise WtvError(
        f"This model has no state for each token: {rows} rows of {tokens} tokens gave {shape}."
    )

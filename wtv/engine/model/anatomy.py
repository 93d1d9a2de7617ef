"""Find a model's blocks by watching it run, and read their outputs. No model is known by name."""

from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from wtv.engine.model.checkpoint import quiet
from wtv.engine.model.router import Router, find_router, recording_experts
from wtv.engine.model.sites import Part, find_parts, recording
from wtv.errors import WtvError
from wtv.layers import (
    LayerSpec,
    block_of,
    is_part,
    is_router,
    layer_names,
    select_layers,
    split_spec,
)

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
    parts: dict[str, Part] = field(default_factory=dict)  # those that `find_parts` has found
    routers: dict[str, Router] = field(default_factory=dict)  # once `select` was asked for one

    @property
    def layers(self) -> list[str]:
        return list(self.sites)

    def site(self, layer: str) -> Site:
        """The shape of a layer's states. What a block's parts add has that of its output."""
        if is_router(layer):
            return Site((0, 1), self.routers[layer].count, torch.float32)
        return self.sites[block_of(layer)]

    def select(self, spec: LayerSpec, device: torch.device) -> list[str]:
        """The layers that `--layers` names, with parts and routers. Call it on the plain model."""
        if any(map(is_router, split_spec(spec))) and not self.routers:
            self._find_routers(device)
        blocks = len(self.sites) - 2
        layers = select_layers(spec, self.layers, blocks, parts=True, routers=self.routers)
        self.find_parts(layers, device)
        return layers

    @torch.no_grad()
    def _find_routers(self, device: torch.device) -> None:
        ids = probe_ids(self.trunk).to(device)
        with ExitStack() as stack, quiet():
            calls = [stack.enter_context(recording_experts(block)) for block in self.blocks]
            self._run({"input_ids": ids}, ["final"], lambda *_: None)
        for number, own in enumerate(calls):
            if self.sites[str(number)].axes == (0, 1) and (router := find_router(own, ids.numel())):
                self.routers[f"{number}.router"] = router

    @torch.no_grad()
    def find_parts(self, layers: Collection[str], device: torch.device) -> None:
        """Prepare `run` for layers such as 7.mlp, or refuse them. Call it on the plain model."""
        wanted = [name for name in layers if is_part(name) and not is_router(name)]
        wanted = [name for name in wanted if name not in self.parts]
        if not wanted:
            return
        if len(set(self.blocks)) != len(self.sites) - 2:
            raise _no_parts(wanted[0], "its layers have no blocks of their own")
        numbers = sorted({int(block_of(name)) for name in wanted})
        states: dict[str, Tensor] = {}
        with ExitStack() as stack, quiet():
            calls = {
                n: stack.enter_context(recording(self.blocks[n], first_states)) for n in numbers
            }
            inputs = {"input_ids": probe_ids(self.trunk).to(device)}
            self._run(inputs, self.layers[:-1], lambda name, h: states.update({name: h.clone()}))
        for number in numbers:
            given, made = (states[name] for name in self.layers[number : number + 2])
            found = find_parts(self.blocks[number], calls[number], given, made)
            if found is None:
                name = next(name for name in wanted if block_of(name) == str(number))
                raise _no_parts(name, "no attention and MLP add up to that block's change")
            self.parts.update({f"{number}.{kind}": part for kind, part in found.items()})

    def run(self, inputs: dict[str, Tensor], layers: Collection[str], tap: Tap) -> None:
        """One forward pass, as far as the last of `layers`, handing each of them to `tap`."""
        tokens = inputs["input_ids"].shape[1]

        def flatten(name: str, states: Tensor) -> None:
            site = self.site(name)
            tap(name, states.movedim(site.axes, (0, 1))[:, :tokens].reshape(-1, site.width))

        self._run(inputs, layers, flatten)

    def _run(self, inputs: dict[str, Tensor], layers: Collection[str], tap: Tap) -> None:
        """As `run`, with the states in the model's own shape."""
        wanted = set(layers)
        needed = {block_of(name) for name in wanted}
        last = next(name for name in reversed(self.sites) if name in needed)
        entered, left = count(), count()

        def see(name: str, states: Tensor) -> None:
            if name in wanted:
                tap(name, states)
            if name == last:
                raise _Enough

        def enter_block(_: nn.Module, args: tuple, kwargs: dict) -> None:
            if next(entered) == 0:
                see("embed", _given_states(args, kwargs))

        def leave_block(_: nn.Module, __: tuple, output: Any) -> None:
            see(str(next(left)), first_states(output))

        def leave_part(name: str, _: nn.Module, __: tuple, output: Any) -> None:
            states, scale = first_states(output), self.parts[name].scale
            see(name, states if scale == 1 else states * scale)

        def enter_experts(name: str, _: nn.Module, args: tuple) -> None:
            see(name, self.routers[name].weights(args).unflatten(0, inputs["input_ids"].shape))

        with ExitStack() as hooks, suppress(_Enough):
            for block in self.blocks[:1]:
                hooks.enter_context(block.register_forward_pre_hook(enter_block, with_kwargs=True))
            for block in set(self.blocks):
                hooks.enter_context(block.register_forward_hook(leave_block))
            for name in wanted & self.routers.keys():
                experts = self.routers[name].experts
                hooks.enter_context(experts.register_forward_pre_hook(partial(enter_experts, name)))
            for name in wanted & self.parts.keys():
                module = self.parts[name].module
                hooks.enter_context(module.register_forward_hook(partial(leave_part, name)))
            output = _call(self.trunk, inputs, hidden_states=not self.blocks)
            if not self.blocks:
                for name, states in zip(self.layers[:-1], output.hidden_states, strict=True):
                    see(name, states)
            see("final", output[0])


def _no_parts(layer: str, reason: str) -> WtvError:
    return WtvError(f"This model has no layer {layer}: {reason}. Choose whole blocks instead.")


def probe_ids(trunk: Any) -> Tensor:
    """Two short rows of ordinary tokens, which differ in their last token only."""
    vocabulary = trunk.get_input_embeddings().weight.shape[0]
    rows, tokens = PROBE_SHAPE
    ids = (torch.arange(tokens) * 3 + vocabulary // 3).repeat(rows, 1) % vocabulary
    ids[1, -1] = vocabulary // 4
    return ids


def _given_states(args: tuple, kwargs: dict) -> Any:
    return first_states((*args, kwargs.get("hidden_states"), *kwargs.values()))


def _call(trunk: Any, inputs: dict[str, Tensor], hidden_states: bool) -> Any:
    return trunk(**inputs, use_cache=False, output_hidden_states=hidden_states, return_dict=True)


def first_states(value: Any) -> Any:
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
    ids = probe_ids(trunk)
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
                calls.append(_Call(block, copy(_given_states(args, kwargs))))

            def leave(_: nn.Module, __: tuple, output: Any, calls: list = calls) -> None:
                calls[-1].made = copy(first_states(output))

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

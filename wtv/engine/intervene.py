"""Change every token's state, for as long as a block of code runs: add a vector, or ablate one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from wtv.engine.ablation_sample import SampleStates
from wtv.engine.model.head import find_head, plain_logits
from wtv.engine.model.loading import Model
from wtv.errors import WtvError
from wtv.layers import block_of, is_part

Change = Callable[[Tensor, Tensor], Tensor]  # of states (..., width) by a constant, in float32


def steered(
    model: Model, layer: str, vector: np.ndarray, head: bool = True
) -> AbstractContextManager[None]:
    """Add `vector` (width,) at one layer. Without `head`, the job reads states and no logits."""
    _require_whole_block(layer)
    return _changed(model, {layer: (torch.add, vector)}, head)


def ablated_layers(model: Model, layer: str) -> list[str]:
    """Later blocks could write a direction again, so it is ablated in all layers that follow."""
    _require_whole_block(layer)
    sites = model.anatomy.sites
    onward = model.anatomy.layers[model.anatomy.layers.index(layer) :]
    # Some models project their last state to another width, where the direction does not exist.
    return [name for name in onward if sites[name].width == sites[layer].width]


def ablated(
    model: Model, basis: np.ndarray, sample: Mapping[str, SampleStates], head: bool = True
) -> AbstractContextManager[None]:
    """In the layers of `sample`, set the component along `basis` to its mean there.

    `basis` is (directions, width), with orthonormal rows. Attention sinks are left as they are:
    their huge states carry no content, and every later token relies on them.
    """

    def to_mean(longest: float, states: Tensor, constant: Tensor) -> Tensor:
        mean, rows = constant[0], constant[1:]
        is_sink = states.norm(dim=-1, keepdim=True) > longest
        return states - ((states - mean) @ rows.T).masked_fill(is_sink, 0) @ rows

    changes = {
        layer: (partial(to_mean, each.longest), np.vstack([each.mean, basis], dtype=np.float32))
        for layer, each in sample.items()
    }
    return _changed(model, changes, head)


def _require_whole_block(layer: str) -> None:
    if is_part(layer):
        raise WtvError(
            f"Steering and ablation change a block's output, not a part such as {layer}. "
            f"Take the direction at --layer {block_of(layer)}."
        )


@contextmanager
def _changed(
    model: Model, changes: Mapping[str, tuple[Change, np.ndarray]], head: bool
) -> Iterator[None]:
    """A CUDA graph can replay a change, since its constant is on the card after one pass."""

    @cache
    def constant_on(layer: str, device: torch.device) -> Tensor:
        return torch.tensor(changes[layer][1], dtype=torch.float32, device=device)

    def apply(layer: str, states: Tensor) -> Tensor:
        change, constant = changes[layer]
        if states.shape[-1] != constant.shape[-1]:
            raise WtvError(
                f"The direction has {constant.shape[-1]:,} values, and a token's state at layer "
                f"{layer} of {model.name} has {states.shape[-1]:,}."
            )
        # The states are rounded to their type only once.
        return change(states.float(), constant_on(layer, states.device)).to(states.dtype)

    with ExitStack() as hooks:
        for layer in reversed(list(changes)):  # the head is found first, on the unchanged model
            hooks.enter_context(_hook(model, layer, partial(apply, layer), head))
        yield


def _hook(
    model: Model, layer: str, apply: Callable[[Tensor], Tensor], head: bool
) -> RemovableHandle:
    """Hook the module whose input or output is the layer's state."""

    def before(_: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        if args:
            return (apply(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": apply(kwargs["hidden_states"])}

    def after(_: nn.Module, __: tuple, output: Any) -> Any:
        if isinstance(output, Tensor):
            return apply(output)
        if isinstance(output, dict):  # a trunk's output
            output[next(iter(output))] = apply(output[0])
            return output
        return (apply(output[0]), *output[1:])

    if layer == "final" and not head:
        return model.trunk.register_forward_hook(after)
    if layer == "final":
        found = find_head(model)
        # Some models scale the state on its way into the head, so it is changed where it is made.
        if found.last_steps:
            return found.last_steps[-1].register_forward_hook(after)
        return found.linear.register_forward_pre_hook(before, with_kwargs=True)
    blocks = model.anatomy.blocks
    if len(set(blocks)) != len(model.anatomy.layers) - 2:
        raise WtvError(
            f"{model.name} has no block of its own for each layer. Take a direction at `final`."
        )
    if layer == "embed":
        return blocks[0].register_forward_pre_hook(before, with_kwargs=True)
    return blocks[int(layer)].register_forward_hook(after)


def next_log_probabilities(model: Model, ids: Sequence[int] | np.ndarray) -> np.ndarray:
    """(vocabulary,) float64, for the token after `ids`."""
    inputs = torch.tensor(np.asarray(ids), dtype=torch.long, device=model.device)
    logits = plain_logits(model, inputs)[-1]
    if not logits.max().isfinite():
        raise WtvError("The logits are not finite. Take a smaller --alpha, or --dtype float32.")
    return logits.cpu().double().log_softmax(0).numpy()

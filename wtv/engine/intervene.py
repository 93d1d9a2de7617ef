"""Change every token's state, for as long as a block of code runs: add a vector, or remove one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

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
    return _changed(model, [layer], torch.add, vector, head)


def ablated(
    model: Model, layer: str, basis: np.ndarray, head: bool = True
) -> AbstractContextManager[None]:
    """Remove the component along the orthonormal rows of `basis` (directions, width).

    Later blocks could write it again, so it is removed from every layer that follows too.
    """
    _require_whole_block(layer)
    sites = model.anatomy.sites
    onward = model.anatomy.layers[model.anatomy.layers.index(layer) :]
    # Some models project their last state to another width, where the direction does not exist.
    layers = [name for name in onward if sites[name].width == sites[layer].width]
    return _changed(
        model, layers, lambda states, rows: states - states @ rows.T @ rows, basis, head
    )


def _require_whole_block(layer: str) -> None:
    if is_part(layer):
        raise WtvError(
            f"Steering and ablation change a block's output, not a part such as {layer}. "
            f"Take the direction at --layer {block_of(layer)}."
        )


@contextmanager
def _changed(
    model: Model, layers: Sequence[str], change: Change, constant: np.ndarray, head: bool
) -> Iterator[None]:
    """A CUDA graph can replay the change, since the constant is on the card after one pass."""

    @cache
    def constant_on(device: torch.device) -> Tensor:
        return torch.tensor(constant, dtype=torch.float32, device=device)

    def apply(states: Tensor) -> Tensor:
        if states.shape[-1] != constant.shape[-1]:
            raise WtvError(
                f"The direction has {constant.shape[-1]:,} values, and a token's state at layer "
                f"{layers[0]} of {model.name} has {states.shape[-1]:,}."
            )
        return change(states.float(), constant_on(states.device)).to(states.dtype)  # one rounding

    with ExitStack() as hooks:
        for layer in reversed(layers):  # the head is found first, on the unchanged model
            hooks.enter_context(_hook(model, layer, apply, head))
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

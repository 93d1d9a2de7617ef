"""Add a vector to every token's state at one layer, for as long as a block of code runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from wtv.engine.model.checkpoint import quiet
from wtv.engine.model.head import find_head
from wtv.engine.model.loading import Model
from wtv.errors import WtvError
from wtv.layers import block_of, is_part


@contextmanager
def steered(model: Model, layer: str, vector: np.ndarray) -> Iterator[None]:
    """`vector` is (width,). For the layer `final`, `model` needs its head.

    A CUDA graph can replay the addition, since the vector is on the card after the first pass.
    """
    module, side = _place(model, layer)
    copies: dict[torch.device, Tensor] = {}

    def add(states: Tensor) -> Tensor:
        if states.shape[-1] != len(vector):
            raise WtvError(f"Layer {layer} of {model.name} is not one vector a token to steer.")
        if states.device not in copies:
            copies[states.device] = torch.tensor(vector, dtype=torch.float32, device=states.device)
        return (states + copies[states.device]).to(states.dtype)  # one rounding, not two

    def before(_: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        if args:
            return (add(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": add(kwargs["hidden_states"])}

    def after(_: nn.Module, __: tuple, output: Any) -> Any:
        return add(output) if isinstance(output, Tensor) else (add(output[0]), *output[1:])

    if side == "input":
        hook = module.register_forward_pre_hook(before, with_kwargs=True)
    else:
        hook = module.register_forward_hook(after)
    with hook:
        yield


def _place(model: Model, layer: str) -> tuple[nn.Module, Literal["input", "output"]]:
    """The module whose input or output is the layer's state."""
    if layer == "final":
        head = find_head(model)
        # Some models scale the state on its way into the head, so it is changed where it is made.
        return (head.last_steps[-1], "output") if head.last_steps else (head.linear, "input")
    if is_part(layer):
        raise WtvError(
            f"Steering adds to a block's output, not to a part such as {layer}. "
            f"Take the direction at --layer {block_of(layer)}."
        )
    blocks = model.anatomy.blocks
    if len(set(blocks)) != len(model.anatomy.layers) - 2:
        raise WtvError(f"{model.name} has no block of its own for each layer. Steer at `final`.")
    return (blocks[0], "input") if layer == "embed" else (blocks[int(layer)], "output")


def next_log_probabilities(model: Model, ids: Sequence[int] | np.ndarray) -> np.ndarray:
    """(vocabulary,) float64, for the token after `ids`."""
    inputs = torch.tensor(np.asarray(ids), dtype=torch.long, device=model.device)[None]
    with torch.no_grad(), quiet():
        logits = model.module(input_ids=inputs, use_cache=False).logits[0, -1]
    if not logits.max().isfinite():
        raise WtvError("The logits are not finite. Take a smaller --alpha, or --dtype float32.")
    return logits.cpu().double().log_softmax(0).numpy()

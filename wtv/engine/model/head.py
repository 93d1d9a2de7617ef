"""The way from a model's last states to its logits, checked against the model's own."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from wtv.engine.forward.eager import plain_attention
from wtv.engine.model.anatomy import first_states, probe_ids
from wtv.engine.model.checkpoint import quiet
from wtv.engine.model.loading import Model
from wtv.engine.tuning import swap
from wtv.engine.tuning.products import fast_products
from wtv.engine.tuning.restoring import restored_after_interrupt
from wtv.engine.tuning.widening import float32_product
from wtv.errors import WtvError

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


class NoHead(WtvError):
    """The model does more with its last state than wtv can do apart from it."""


@dataclass(frozen=True)
class Head:
    name: str  # the model's
    linear: Any  # the unembedding
    scale: float = 1.0
    cap: float | None = None  # of a soft cap on the logits
    # What lies between the last block and `final`: a norm, as a rule. None if it is not known.
    last_steps: tuple[nn.Module, ...] | None = None

    def logits(self, final: Tensor) -> Tensor:
        """(tokens, vocabulary) in float32, from states (tokens, width) of the layer `final`."""
        with _in_float32(self.linear):
            logits = self.linear(final).float()
        if self.scale != 1:
            logits.mul_(self.scale)
        if self.cap:
            logits.div_(self.cap).tanh_().mul_(self.cap)
        return logits

    def normed(self, states: Tensor) -> Tensor:
        """What `final` would be if these states (tokens, width) were the last block's."""
        if self.last_steps is None:
            raise NoHead(
                f"{self.name} does more after its last block than apply a norm, so earlier "
                "layers cannot be read through its head. Choose --layers final."
            )
        return _through(self.last_steps, states)


def float32_logits(model: Model) -> AbstractContextManager[None]:
    """Inside the block, the model's own logits are float32, and never rounded to 16 bits.

    bfloat16 has steps of 0.125 at a logit of 20, and of 4 at Pythia's 800, so rivals would tie.
    """
    return _in_float32(model.module.get_output_embeddings())


@torch.no_grad()
def plain_logits(model: Model, ids: Tensor) -> Tensor:
    """(tokens, vocabulary) in float32, by the model's own forward pass over one row of ids."""
    with _on_one_row(model):
        return model.module(input_ids=ids[None], use_cache=False).logits[0].float()


@contextmanager
def _on_one_row(model: Model) -> Iterator[None]:
    """The model's own forward pass, with scores and logits in float32."""
    with (
        restored_after_interrupt(model),
        quiet(),
        fast_products(model),
        plain_attention(model),
        float32_logits(model),
    ):
        yield


def _in_float32(linear: Any) -> AbstractContextManager[None]:
    if type(linear) is not nn.Linear or linear.weight.dtype.itemsize != 2:
        return nullcontext()
    # Where accelerate moves a layer's weights or inputs, its `forward` does so and calls this one.
    method = "_old_forward" if hasattr(linear, "_hf_hook") else "forward"
    return swap.attribute(linear, method, lambda x: float32_product(x, linear.weight, linear.bias))


@torch.no_grad()
def find_head(model: Model) -> Head:
    """Watch the model on a few tokens. Call it before the model is tuned for batches.

    Configurations name a scale of the logits in many ways, so the scale is measured.
    """
    inputs = {"input_ids": probe_ids(model.trunk)[:1].to(model.device)}
    with _on_one_row(model):
        last, final, steps = _watch_trunk(model, inputs)
        expected = model.module(**inputs, use_cache=False).logits[0]
    if not expected.isfinite().all():
        raise WtvError("The model's logits are not finite. Try --dtype bfloat16 or float32.")
    tolerance = TOLERANCE.get(model.dtype, TOLERANCE[torch.float32])
    known_steps = steps if _gives(steps, last, final, tolerance) else None
    heads = _candidates(model, final, expected, known_steps)
    errors = [_error(head.logits(final), expected) for head in heads]
    if not heads or min(errors) > tolerance:
        raise NoHead(f"{model.name} does more with its last state than unembed it.")
    return heads[errors.index(min(errors))]


def _watch_trunk(
    model: Model, inputs: dict[str, Tensor]
) -> tuple[Tensor, Tensor, tuple[nn.Module, ...]]:
    """The last block's states, the final ones, and the outermost modules that ran between."""
    last_layer = model.anatomy.layers[-2]
    states: dict[str, Tensor] = {}
    steps: list[nn.Module] = []
    depth = 0

    def enter(module: nn.Module, _: tuple) -> None:
        nonlocal depth
        if last_layer in states:
            if depth == 0:
                steps.append(module)
            depth += 1

    def leave(*_: object) -> None:
        nonlocal depth
        depth = max(0, depth - 1)

    def keep(layer: str, seen: Tensor) -> None:
        states[layer] = seen.clone()

    with ExitStack() as hooks:
        for module in model.trunk.modules():
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave))
        model.anatomy.run(inputs, [last_layer, "final"], keep)
    return states[last_layer], states["final"], tuple(steps)


def _through(steps: tuple[Callable[[Tensor], Any], ...], states: Tensor) -> Tensor:
    states = states[None]  # the model gives these modules a batch
    for step in steps:
        states = first_states(step(states))
    return states[0]


def _gives(steps: tuple[nn.Module, ...], last: Tensor, final: Tensor, tolerance: float) -> bool:
    try:
        return _error(_through(steps, last), final) <= tolerance
    except (TypeError, RuntimeError, ValueError):  # a step that needs more than the states
        return False


def _candidates(
    model: Model, final: Tensor, expected: Tensor, steps: tuple[nn.Module, ...] | None
) -> list[Head]:
    linear = model.module.get_output_embeddings()
    if linear is None or linear.weight.shape[1] != final.shape[1]:
        return []
    heads = [Head(model.name, linear, last_steps=steps)]
    if cap := getattr(model.config, "final_logit_softcapping", None):
        heads.append(Head(model.name, linear, cap=cap, last_steps=steps))
    raw, wanted = heads[0].logits(final).double().cpu(), expected.double().cpu()
    if raw.shape == wanted.shape and raw.any():
        scale = float((raw * wanted).sum() / raw.square().sum())
        if abs(scale - 1) > 1e-3:
            heads.append(Head(model.name, linear, scale, last_steps=steps))
    return heads


def _error(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return torch.inf
    wanted = theirs.double().cpu()
    return float((ours.double().cpu() - wanted).norm() / wanted.norm().clamp(min=1e-30))

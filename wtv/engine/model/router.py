"""Find the router's choice in a block that is a mixture of experts.

No model is known by name. The experts are the module that is given each token's state, the numbers
of a few experts and as many weights. Those are what the model goes by, after every bias, group
limit and scaling of its own.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

ROUNDINGS = 8


class Routing(NamedTuple):
    """Where the choice stands among the experts' arguments."""

    chosen: int  # (tokens, experts a token) integers
    weights: int  # of the same shape


@dataclass(frozen=True)
class Router:
    experts: nn.Module
    count: int
    routing: Routing

    def weights(self, args: tuple) -> Tensor:
        """(tokens, experts) float32 from the experts' arguments. One that is not chosen has 0."""
        chosen, weights = (args[at].flatten(0, -2) for at in self.routing)
        dense = weights.new_zeros((len(chosen), self.count), dtype=torch.float32)
        return dense.scatter_add_(1, chosen.long(), weights.float())


class ExpertsCall(NamedTuple):
    experts: nn.Module
    args: tuple
    kwargs: dict[str, Any]


@contextmanager
def recording_experts(block: nn.Module) -> Iterator[list[ExpertsCall]]:
    """Record the calls inside the block that are given a choice of experts."""
    calls: list[ExpertsCall] = []

    def enter(module: nn.Module, args: tuple, kwargs: dict) -> None:
        if _routing(args):
            calls.append(ExpertsCall(module, _copies(args), kwargs))

    with ExitStack() as hooks:
        for module in set(block.modules()) - {block}:
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
        yield calls


def _routing(args: tuple) -> Routing | None:
    tensors = {at: arg for at, arg in enumerate(args) if isinstance(arg, Tensor) and arg.ndim > 1}
    for at, chosen in tensors.items():
        if chosen.dtype in (torch.int32, torch.int64):
            alike = [n for n, arg in tensors.items() if arg.shape == chosen.shape]
            if weights := [n for n in alike if tensors[n].is_floating_point()]:
                return Routing(at, weights[-1])
    return None


def _copies(args: tuple) -> tuple:
    return tuple(arg.clone() if isinstance(arg, Tensor) else arg for arg in args)


def find_router(calls: list[ExpertsCall], tokens: int) -> Router | None:
    """The router of a block that made these calls on so many tokens, if it has exactly one."""
    if len(calls) != 1 or (routing := _routing(calls[0].args)) is None:
        return None
    experts, chosen = calls[0].experts, calls[0].args[routing.chosen]
    # Under expert parallelism, only the weights' shape still tells the number of all experts.
    stacked = [weight.shape[0] for weight in experts.parameters(recurse=False) if weight.ndim >= 3]
    count = max(stacked, default=getattr(experts, "num_experts", len(list(experts.children()))))
    if chosen.shape[:-1].numel() != tokens or chosen.min() < 0 or chosen.max() >= count:
        return None
    router = Router(experts, count, routing)
    return router if _is_the_models_choice(router, calls[0]) else None


def _is_the_models_choice(router: Router, call: ExpertsCall) -> bool:
    """Routed by twice what would be stored, the experts must give twice their own result."""
    chosen, weights = (call.args[at] for at in router.routing)
    stored = router.weights(call.args)
    largest = stored.abs().topk(chosen.shape[-1]).indices
    args = list(_copies(call.args))
    args[router.routing.chosen] = largest.to(chosen).view_as(chosen)
    args[router.routing.weights] = 2 * stored.gather(1, largest).to(weights).view_as(weights)
    own, doubled = call.experts(*call.args, **call.kwargs), call.experts(*args, **call.kwargs)
    if not isinstance(own, Tensor):
        return False
    rounding = ROUNDINGS * torch.finfo(own.dtype).eps * own.float().norm()
    return bool((doubled.float() / 2 - own.float()).norm() <= rounding)

"""A mixture's experts on a CPU, a few at a time.

transformers takes all pairs of a token and an expert through each step at once. On a CPU those
tensors outgrow the cache, and its grouped product cannot use another library or tiled weights.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

PAIRS = 256  # of a token and an expert, from which on a run of experts goes through together


class Matrix:
    """One expert's part of a stacked weight, as a linear layer."""

    def __init__(self, module: Any, name: str, number: int) -> None:
        self._module, self._name, self._number = module, name, number

    @property
    def weight(self) -> Tensor:
        """(outputs, inputs)"""
        weight = getattr(self._module, self._name)[self._number]
        return weight.T if self._module.is_transposed else weight

    @property
    def bias(self) -> Tensor | None:
        if not self._module.has_bias:
            return None
        return getattr(self._module, f"{self._name}_bias")[self._number]

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


def stack_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


class Mixture:
    """The forward pass of a module of stacked experts."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._activation: Callable = module._apply_gate if module.has_gate else module.act_fn
        self.ups, self.downs = (
            [Matrix(module, name, number) for number in range(len(module.down_proj))]
            for name in stack_names(module)
        )

    @torch.compiler.disable
    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The states are (tokens, width), and the others (tokens, chosen experts)."""
        if hidden_states.requires_grad:
            forward = type(self._module).forward
            return forward(self._module, hidden_states, top_k_index, top_k_weights)
        chosen, pairs = top_k_index.flatten().sort(stable=True)
        tokens, scales = pairs // top_k_index.shape[1], top_k_weights.flatten()[pairs, None]
        # Under expert parallelism, a number past the last stands for another worker's expert.
        counts = chosen.bincount().tolist()[: len(self.ups)]
        total = torch.zeros(hidden_states.shape, dtype=torch.float32)
        for sizes, own in _runs(counts):
            x = hidden_states.index_select(0, tokens[own]).to(self._module.down_proj.dtype)
            x = _by_expert(self.downs, sizes, self._activation(_by_expert(self.ups, sizes, x)))
            total.index_add_(0, tokens[own], x.float().mul_(scales[own]))
        return total.to(hidden_states.dtype)


def _runs(counts: list[int]) -> Iterator[tuple[dict[int, int], slice]]:
    """For each run of experts: how many pairs each has, and where the run's pairs lie."""
    sizes: dict[int, int] = {}
    start = stop = 0
    for number, count in enumerate(counts):
        if count:
            sizes[number], stop = count, stop + count
        if stop - start >= PAIRS:
            yield sizes, slice(start, stop)
            sizes, start = {}, stop
    if sizes:
        yield sizes, slice(start, stop)


def _by_expert(matrices: list[Matrix], sizes: dict[int, int], x: Tensor) -> Tensor:
    rows = zip(sizes, x.split_with_sizes(list(sizes.values())), strict=True)
    products = [matrices[number].forward(own) for number, own in rows]
    return products[0] if len(products) == 1 else torch.cat(products)

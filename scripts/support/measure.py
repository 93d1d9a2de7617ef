"""What the extraction benchmarks share: timing wtv, the matrix rate, and errors."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import wtv
from wtv.engine.forward.prefix_tree import depth_first, shared_lengths
from wtv.engine.model.loading import Model


def timed_wtv(problems: Any, model: Model, out: Path, **options: Any) -> float:
    """All of `wtv.extract` but loading the model: tokenizing, checks, pooling, writing, syncing."""
    start = time.perf_counter()
    wtv.extract(problems, model=model, out=out, overwrite=True, **options)
    return time.perf_counter() - start


def read_back(path: Path) -> tuple[list[list[int]], np.ndarray]:
    """A dump's token ids, and its last-token states in the shape that the peers give."""
    with wtv.open(path) as dump:
        rows = [dump.token_ids(n).tolist() for n in range(len(dump))]
        return rows, np.stack([dump.states(layer, "last") for layer in dump.layers[1:-2]], axis=1)


def errors(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """The relative error of each vector."""
    return np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)


def useful_flop(model: Model, rows: list[list[int]]) -> float:
    """The blocks' matrix products for the tokens that are computed: a shared beginning once."""
    weights = 0
    for block in model.anatomy.blocks:
        for name, weight in block.named_parameters():
            if "experts" in name and weight.ndim == 3:  # a token meets only those that it chose
                weights += weight[0].numel() * model.config.num_experts_per_tok
            elif weight.ndim > 1:
                weights += weight.numel()
    sequences = [np.array(row) for row in rows]
    shared = shared_lengths([sequences[at] for at in depth_first(sequences)])
    return 2.0 * weights * (sum(map(len, rows)) - shared.sum())


def matrix_rate(device: torch.device, dtype: torch.dtype, seconds: float = 1.5) -> float:
    """FLOP/s of a large product of random matrices, sustained, by the fastest library."""
    size = 8192 if device.type == "cuda" else 2048
    a, b = torch.randn(2, size, size, device=device, dtype=dtype)
    products = [lambda: torch.nn.functional.linear(a, b)]
    if device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], ""))
    burst, rates = 20 if device.type == "cuda" else 1, []
    for product in products:
        product()[0, 0].item()
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            [product() for _ in range(burst)][-1][0, 0].item()  # reading waits for the device
            count += burst
        rates.append(2 * size**3 * count / (time.perf_counter() - start))
    return max(rates)

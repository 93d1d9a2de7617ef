"""Run a batch, pool each layer as it appears, and bring the result to the host."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch
from torch import Tensor

from wtv.engine.batching.batch import Batch
from wtv.engine.model.loading import Model, dtype_name
from wtv.engine.pooling import Pooler
from wtv.errors import WtvError


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@dataclass
class Captured:
    """A batch's results, perhaps still on their way from the GPU."""

    problems: np.ndarray
    precision: str
    _tensors: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    _arrivals: dict[torch.device, torch.cuda.Event] = field(default_factory=dict)

    def add(self, layer: str, pooled: dict[str, Tensor]) -> None:
        """Start the copy to pinned memory, on a stream that leaves the next block free to run."""
        device = pooled["finite"].device
        if device.type == "cuda":
            stream = _copy_stream(device)
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):
                for name, tensor in pooled.items():
                    # torch keeps freed pinned buffers, so after the first batches none is new.
                    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
                    pooled[name] = host.copy_(tensor, non_blocking=True)
                    tensor.record_stream(stream)
            self._arrivals[device] = stream.record_event(torch.cuda.Event(blocking=True))
        self._tensors[layer] = pooled

    def wait(self) -> dict[str, dict[str, np.ndarray]]:
        """By layer, then by pool (and "sinks"): raw rows, with bfloat16 as its uint16 bits."""
        for arrival in self._arrivals.values():
            arrival.synchronize()
        arrays = {}
        for layer, pooled in self._tensors.items():
            arrays[layer] = {name: _raw(tensor) for name, tensor in pooled.items()}
            finite = arrays[layer].pop("finite")
            if not finite.all():
                raise self._not_finite(layer, self.problems[~finite].min())
        return arrays

    def _not_finite(self, layer: str, problem: int) -> WtvError:
        way_out = "Check the model's weights."
        if self.precision == "float16":
            way_out = "float16 ends at 65,504: use --dtype bfloat16 or float32, with --overwrite."
        return WtvError(
            f"Layer {layer} holds NaN or infinity for problem {problem} (row {problem + 1} of the "
            f"input). Nothing of its batch was stored. {way_out}"
        )


def _raw(tensor: Tensor) -> np.ndarray:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def capture(model: Model, pools: Collection[str], problems: np.ndarray, batch: Batch) -> Captured:
    pooler = Pooler(batch, pools, model.anatomy.causal)
    captured = Captured(problems, dtype_name(model.dtype))
    batch.run(lambda layer, states: captured.add(layer, pooler(layer, states)))
    return captured

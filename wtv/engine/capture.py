"""Run a batch, pool each layer as it appears, and bring the result to the host."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch
from torch import Tensor

from wtv.engine.forward.batch import Batch
from wtv.engine.model.loading import Model, dtype_name
from wtv.engine.pooling import AVERAGED, Pooler
from wtv.errors import WtvError

# Results leave a GPU in parcels of this size. A copy for each would keep the host too busy to
# feed a small model.
PARCEL_BYTES = 64 << 20


@dataclass
class Captured:
    """A batch's results, perhaps still on their way from the GPU."""

    problems: np.ndarray
    precision: str
    _tensors: dict[tuple[str, str], Tensor] = field(default_factory=dict)  # by layer and pool
    _unsent: list[tuple[str, str]] = field(default_factory=list)
    _unsent_bytes: int = 0
    _arrivals: list[torch.cuda.Event] = field(default_factory=list)

    def add(self, layer: str, pooled: Mapping[str, Tensor]) -> None:
        for pool, tensor in pooled.items():
            self._tensors[layer, pool] = tensor
            if tensor.is_cuda:
                self._unsent.append((layer, pool))
                self._unsent_bytes += tensor.nbytes
        if self._unsent_bytes >= PARCEL_BYTES:
            self.send()

    def send(self) -> None:
        """Start the copy to the host of all that is still on a GPU."""
        by_device: dict[torch.device, list[tuple[str, str]]] = {}
        for key in self._unsent:
            by_device.setdefault(self._tensors[key].device, []).append(key)
        for keys in by_device.values():
            # The widest type first, so that each tensor starts at a multiple of its item size.
            keys.sort(key=lambda key: -self._tensors[key].itemsize)
            tensors = [self._tensors[key] for key in keys]
            parcel, arrival = _to_host(_as_bytes(tensors))
            self._tensors.update(zip(keys, _from_bytes(parcel, tensors), strict=True))
            self._arrivals.append(arrival)
        self._unsent, self._unsent_bytes = [], 0

    def wait(self) -> dict[str, dict[str, np.ndarray]]:
        """By layer, then by pool (and "sinks"): raw rows, with bfloat16 as its uint16 bits."""
        for arrival in self._arrivals:
            arrival.synchronize()
        arrays: dict[str, dict[str, np.ndarray]] = {}
        for (layer, pool), tensor in self._tensors.items():
            arrays.setdefault(layer, {})[pool] = _raw(tensor)
        for layer, pools in arrays.items():
            self._require_finite(layer, pools.pop("finite"))
            for pool in AVERAGED.keys() & pools.keys():  # a sum also reads the pads, times zero
                self._require_finite(layer, np.isfinite(pools[pool].sum(axis=1)))
        return arrays

    def _require_finite(self, layer: str, finite: np.ndarray) -> None:
        if finite.all():
            return
        problem = self.problems[~finite].min()
        way_out = "Check the model's weights."
        if self.precision == "float16":
            way_out = "float16 ends at 65,504: use --dtype bfloat16 or float32, with --overwrite."
        raise WtvError(
            f"Layer {layer} holds NaN or infinity for problem {problem} (row {problem + 1} of the "
            f"input). Nothing of its batch was stored. {way_out}"
        )


def _as_bytes(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors])


def _from_bytes(parcel: Tensor, like: list[Tensor]) -> list[Tensor]:
    parts = parcel.split([tensor.nbytes for tensor in like])
    pairs = zip(parts, like, strict=True)
    return [part.view(tensor.dtype).view(tensor.shape) for part, tensor in pairs]


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.cuda.Event]:
    """Start a copy to pinned memory, on a stream that leaves the next block free to run."""
    stream = _copy_stream(tensor.device)
    stream.wait_stream(torch.cuda.current_stream(tensor.device))
    with torch.cuda.stream(stream):
        # torch keeps freed pinned buffers, so after the first batches none is new.
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        host.copy_(tensor, non_blocking=True)
        tensor.record_stream(stream)
    return host, stream.record_event(torch.cuda.Event(blocking=True))


def _raw(tensor: Tensor) -> np.ndarray:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def capture(model: Model, pools: Collection[str], problems: np.ndarray, batch: Batch) -> Captured:
    pooler = Pooler(batch, pools, model.anatomy.causal)
    captured = Captured(problems, dtype_name(model.dtype))
    batch.run(lambda layer, states: captured.add(layer, pooler(states)))
    captured.send()
    return captured

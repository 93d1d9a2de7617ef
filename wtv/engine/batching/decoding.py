"""Next-token logits for rows of any lengths: padded on the left, with a cache that rows leave."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from wtv.engine.batching.trial import Trial
from wtv.engine.model.loading import Model

SPARE_TOKENS = 128
TRIAL_LENGTHS = (12, 3, 7)


class _Roomy(DynamicLayer):
    """Appends in place. The stock layer copies all keys and values for every new token."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self.hold(keys, values)

    def hold(self, keys: Tensor, values: Tensor) -> None:
        """Both are (rows, heads, tokens, head width)."""
        length = keys.shape[-2]
        self._room = [torch.nn.functional.pad(t, (0, 0, 0, SPARE_TOKENS)) for t in (keys, values)]
        self.keys, self.values = (room[..., :length, :] for room in self._room)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, stop = self.keys.shape[-2], self.keys.shape[-2] + keys.shape[-2]
        if stop > self._room[0].shape[-2]:
            self.hold(self.keys, self.values)
        for room, new in zip(self._room, (keys, values), strict=True):
            room[..., start:stop, :] = new
        self.keys, self.values = (room[..., :stop, :] for room in self._room)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor, start: int = 0) -> None:
        rows = rows.to(self.keys.device)
        self.hold(self.keys[rows, :, start:], self.values[rows, :, start:])


class Decoder:
    """`logits` is (rows, vocabulary), for the token after those that the rows hold."""

    _cache: Any = None

    def __init__(self, model: Model, prompts: Sequence[Sequence[int]]) -> None:
        self._model = model
        self._accepted = inspect.signature(model.module.forward).parameters
        # transformers is renaming it, model by model.
        self._cache_name = "cache" if "cache" in self._accepted else "past_key_values"
        width = max(map(len, prompts))
        # The mask hides the pads, so any id serves, and a real one is always in the vocabulary.
        ids = [[row[0]] * (width - len(row)) + list(row) for row in prompts]
        self._pads = [width - len(row) for row in prompts]
        self._width = 0
        self._forward(ids)
        for at, layer in enumerate(self._cache.layers):
            if type(layer) is DynamicLayer and layer.get_seq_length():
                self._cache.layers[at] = _Roomy(layer.keys, layer.values)

    @property
    def cached_bytes(self) -> int:
        """Of the keys and values."""
        keys = [getattr(layer, "keys", None) for layer in self._cache.layers]
        return sum(2 * each.nbytes for each in keys if isinstance(each, Tensor))

    def step(self, tokens: list[int], rows: list[int]) -> None:
        """Keep only `rows`, and give each its next token."""
        if len(rows) < len(self._pads):
            self._keep(rows)
        self._forward([[token] for token in tokens])

    def _keep(self, rows: list[int]) -> None:
        index, layers = torch.tensor(rows), self._cache.layers
        self._pads = [self._pads[row] for row in rows]
        if not all(isinstance(layer, _Roomy) for layer in layers):
            self._cache.reorder_cache(index)
            return
        # Columns of pads alone go too, so the batch never outgrows its longest row.
        start = min(self._pads)
        for layer in layers:
            layer.reorder_cache(index, start)
        self._pads, self._width = [pad - start for pad in self._pads], self._width - start

    def _forward(self, ids: list[list[int]]) -> None:
        device, new = self._model.device, len(ids[0])
        self._width += new
        places = torch.arange(self._width) - torch.tensor(self._pads)[:, None]
        optional = {"position_ids": places[:, -new:].clamp(min=0).to(device), "logits_to_keep": 1}
        output = self._model.module(
            input_ids=torch.tensor(ids, device=device),
            attention_mask=(places >= 0).long().to(device),
            use_cache=True,
            **{self._cache_name: self._cache},
            **{name: value for name, value in optional.items() if name in self._accepted},
        )
        self._cache, self.logits = getattr(output, self._cache_name), output.logits[:, -1]


def require_exact_padding(model: Model) -> None:
    """Raise unless padding, the cache and dropping a row give the plain model's logits."""
    trial = Trial.of(model, TRIAL_LENGTHS)
    decoder = Decoder(model, trial.prompts)
    logits = [decoder.logits[1:]]
    decoder.step([row[-2] for row in trial.rows[1:]], [1, 2])
    logits.append(decoder.logits)
    decoder.step([row[-1] for row in trial.rows[1:]], [0, 1])
    logits.append(decoder.logits)
    trial.require_same(torch.stack(logits, dim=1))

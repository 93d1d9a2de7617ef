"""The weights in which a parent checkpoint differs from its child, and how they are swapped in.

The parent is loaded on the host in its saved type, where transformers maps its files into memory
and copies nothing. A block's weights are converted just before it runs, and dropped after it.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import transformers
from torch import Tensor, nn

from wtv.engine.memory import free_bytes
from wtv.engine.model.loading import Model, dtype_name
from wtv.engine.model.sites import ATTENTION
from wtv.engine.model.source import ModelSource
from wtv.errors import WtvError, listing

MLP = re.compile(r"mlp|feed_forward|ffn|moe|expert|router|^fc\d", re.IGNORECASE)
# Settings that change no score, or that act through a tensor which is swapped with the weights.
HARMLESS = re.compile(
    "token_id|token_index|drop|initializer_range|use_cache|pretraining_tp|router_aux|output_"
    "|max_position_embeddings|max_window_layers|vocab_size|tie_word_embeddings|rope_theta"
)
WRAPPED = re.compile(r"\.(base_layer|original_module)(?=\.)")  # where peft moves a layer's weights
ADAPTER_OFF = "_disable_adapters"


class Swap(NamedTuple):
    first: int
    last: int  # included
    part: str  # "attn", "mlp", or "both", which takes the block's norms too


@dataclass(frozen=True, eq=False)
class Difference:
    """`table[key]` is `child` in the child, and must be `parent` for it to act as the parent."""

    table: dict[str, Any]  # a module's parameters, buffers or attributes
    key: str
    child: Any
    parent: Any
    block: int | None  # None for the embeddings, the final norm and the head
    part: str | None  # "attn" or "mlp"


def load_parent(source: ModelSource, child: ModelSource) -> Model:
    """Refuse a pair that does not fit, as far as that shows without weights, and map the parent."""
    for each in (child, source):
        if each.checkpoint.quantization:
            raise WtvError(
                f"{each.name} is quantized, so its weights cannot be swapped one by one."
            )
    ours, theirs = _settings(child.checkpoint.config), _settings(source.checkpoint.config)
    names = ["model_type"] if ours["model_type"] != theirs["model_type"] else list(ours | theirs)
    if unlike := [name for name in names if ours.get(name) != theirs.get(name)]:
        found = listing(f"{name} ({ours.get(name)} and {theirs.get(name)})" for name in unlike)
        raise _misfit(child.name, source.name, f"their configurations differ in {found}")
    # Only float32 merges an adapter into the weights.
    saved = None if source.identity.adapter else source.checkpoint.config.dtype
    on_host = copy(source)
    on_host.options = replace(
        source.options, device="cpu", dtype=dtype_name(saved or torch.float32)
    )
    return on_host.load()


def _settings(config: Any) -> dict[str, Any]:
    """The settings that the text model's class declares. Trainers add many that it ignores."""
    text = config.get_text_config()
    declared = type(text)().to_dict().keys() - transformers.PreTrainedConfig().to_dict().keys()
    given = {name: value for name, value in text.to_dict().items() if name in declared}
    (flat,) = pd.json_normalize(given | {"model_type": text.model_type}).to_dict("records")
    return {name: value for name, value in flat.items() if not HARMLESS.search(name)}


def _misfit(child: str, parent: str, reason: str) -> WtvError:
    return WtvError(
        f"{child} and {parent} do not fit each other: {reason}. --parent names the checkpoint "
        "that --model was trained from."
    )


def require_same_tokens(child: ModelSource, parent: ModelSource, ids: np.ndarray) -> None:
    """Both read the child's ids. Fine-tuning may have renamed special tokens, but no others."""
    used = np.unique(ids).tolist()
    size = parent.checkpoint.config.get_text_config().vocab_size
    if added := [child.tokenizer.decode([token]) for token in used if token >= size]:
        raise WtvError(
            f"{parent.name} has no embedding for {listing(added)}. If the chat template writes "
            "that, use --prompt raw."
        )
    ordinary = [token for token in used if token not in child.tokenizer.added_tokens_decoder]
    ours, theirs = (each.tokenizer.convert_ids_to_tokens(ordinary) for each in (child, parent))
    if ours != theirs:
        raise _misfit(child.name, parent.name, "their tokenizers differ")


class Parent:
    """Creating it reads the parent's weights once, to find those that training changed."""

    def __init__(self, child: Model, parent: Model) -> None:
        self.child = child
        self.blocks = child.anatomy.blocks
        if len(set(self.blocks)) != len(child.anatomy.layers) - 2:
            raise WtvError(f"{child.name} has no block of its own for each layer.")
        if any(weight.is_meta for each in (child, parent) for weight in each.module.parameters()):
            raise WtvError("Swaps need all weights in memory. Use a 16-bit --dtype or more GPUs.")
        self._places = _places(self.blocks)
        self.differences = list(self._changed_tensors(parent))
        if not _adapter_layers(parent.module):
            for layer in _adapter_layers(child.module):
                place = self._places.get(layer, (None, None))
                self.differences.append(Difference(vars(layer), ADAPTER_OFF, False, True, *place))
        # A copy to a GPU takes longer than a block does, so copies stay there while there is room.
        self._room = free_bytes(child) // 2 if child.device.type == "cuda" else 0
        self._on_device: dict[Difference, Tensor] = {}

    @property
    def parts(self) -> list[str]:
        """Those of "attn" and "mlp" that the blocks have."""
        return sorted({part for _, part in self._places.values() if part})

    def _changed_tensors(self, parent: Model) -> Iterator[Difference]:
        ropes = [getattr(each.config, "rope_parameters", None) for each in (self.child, parent)]
        ours, theirs = (
            _tensors(each.module, ropes[0] != ropes[1]) for each in (self.child, parent)
        )
        if missing := sorted(theirs.keys() - ours.keys()):
            raise _misfit(self.child.name, parent.name, f"only one has {listing(missing, 3)}")
        for name, (_, their_table, their_key) in theirs.items():
            module, table, key = ours[name]
            tensor, other = table[key], their_table[their_key]
            # Fine-tuning may have added rows to the vocabulary, which lies outside the blocks.
            if tensor.shape != other.shape and module in self._places:
                raise _misfit(self.child.name, parent.name, f"{name} has two shapes")
            if not torch.equal(tensor, other.to(tensor)):
                yield Difference(table, key, tensor, other, *self._places.get(module, (None, None)))

    def within(self, swap: Swap) -> frozenset[Difference]:
        blocks = range(swap.first, swap.last + 1)
        chosen = (each for each in self.differences if each.block in blocks)
        return frozenset(each for each in chosen if swap.part in ("both", each.part))

    @contextmanager
    def swapped(self, differences: frozenset[Difference]) -> Iterator[None]:
        """Inside the block, the child runs with the parent's side of these differences."""
        by_block: dict[int | None, list[Difference]] = {}
        for each in differences:
            by_block.setdefault(each.block, []).append(each)
        with ExitStack() as stack:
            stack.callback(restore, differences)
            self._put_in(by_block.pop(None, []))
            for number, block in enumerate(self.blocks):
                if local := by_block.get(number):
                    stack.enter_context(
                        block.register_forward_pre_hook(partial(self._put_in, local))
                    )
                    stack.enter_context(block.register_forward_hook(partial(restore, local)))
            yield

    def _put_in(self, differences: Iterable[Difference], *_: object) -> None:
        for each in differences:
            each.table[each.key] = self._converted(each)

    def _converted(self, difference: Difference) -> Any:
        if not isinstance(difference.parent, Tensor):
            return difference.parent
        if difference in self._on_device:
            return self._on_device[difference]
        tensor = nn.Parameter(difference.parent.to(difference.child), requires_grad=False)
        if tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            self._on_device[difference] = tensor
        return tensor


def restore(differences: Iterable[Difference], *_: object) -> None:
    """Give the child its side back. Its tensors were never written to."""
    for each in differences:
        each.table[each.key] = each.child


def _adapter_layers(model: nn.Module) -> list[nn.Module]:
    """In 16 bits an adapter is not merged, and each of its layers can be switched off."""
    return [layer for layer in model.modules() if getattr(layer, ADAPTER_OFF, None) is False]


def _tensors(model: nn.Module, rope: bool) -> dict[str, tuple[nn.Module, dict[str, Any], str]]:
    """Where each saved tensor lies, under the name that it has without an adapter.

    `rope` adds the frequencies of the rotary positions, which follow from the configuration.
    """
    return {
        WRAPPED.sub("", f"{path}.{key}"): (module, table, key)
        for path, module in model.named_modules()
        for table in (module._parameters, module._buffers)
        for key, tensor in table.items()
        if tensor is not None
        and (key not in module._non_persistent_buffers_set or (rope and "inv_freq" in key))
    }


def _places(blocks: list[nn.Module]) -> dict[nn.Module, tuple[int, str | None]]:
    """The block and the part of each module. A norm beside the parts belongs to neither."""
    places: dict[nn.Module, tuple[int, str | None]] = {}
    for number, block in enumerate(blocks):
        places |= dict.fromkeys(block.modules(), (number, None))
        for name, module in block.named_children():
            is_attention = ATTENTION.search(name + type(module).__name__)
            part = "attn" if is_attention else "mlp" if MLP.search(name) else None
            if any(weight.ndim > 1 for weight in module.parameters()):
                places |= dict.fromkeys(module.modules(), (number, part))
    return places

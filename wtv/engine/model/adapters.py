"""Put a fine-tune's adapter on its base model, through peft."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from wtv.engine.model.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelFiles, Repository
from wtv.errors import WtvError, listing, require

WRAPPER = "base_model.model."  # peft's prefix to the names of a model's weights


@contextmanager
def without_adapter(files: ModelFiles) -> Iterator[Repository]:
    """The base model alone.

    transformers would apply an adapter beside the weights by itself, and would not say so if its
    weights fitted no layer. So it is shown a folder of links to the other files.
    """
    if files.adapter != files.base:
        yield files.base
        return
    with tempfile.TemporaryDirectory(prefix="wtv-base-") as folder:
        for file in files.base.folder.iterdir():
            if file.name not in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS):
                Path(folder, file.name).symlink_to(file.resolve())
        yield Repository(folder, Path(folder))


def read_adapter(adapter: Repository) -> dict[str, torch.Tensor]:
    adapter.weights(ADAPTER_WEIGHTS)
    return require("peft", "adapters").load_peft_weights(str(adapter.folder), device="cpu")


def apply_adapter(module: Any, adapter: Repository, saved: dict[str, torch.Tensor]) -> Any:
    """The adapted model, as a plain transformers model. Every saved weight must find its place."""
    peft = require("peft", "adapters")
    config = peft.PeftConfig.from_pretrained(adapter.folder)
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise WtvError(
            f"{adapter.name} is an adapter that acts through the prompt. wtv takes those that "
            "change weights, such as LoRA."
        )
    target = _named_in(saved, module)
    _grow_embeddings(module, saved)
    config.inference_mode = True
    wrapped = peft.PeftModel(target, config)
    report = peft.set_peft_model_state_dict(wrapped, saved)
    unset = [key for key in report.missing_keys if f".{wrapped.active_adapter}" in key]
    if misfits := [*report.unexpected_keys, *unset]:
        raise WtvError(
            f"The adapter {adapter.name} does not fit its base model: {listing(misfits, 3)}."
        )
    # In 16 bits, merging would round small changes away. Offloaded weights cannot be changed.
    in_memory = not any(weight.is_meta for weight in module.parameters())
    if module.dtype == torch.float32 and in_memory and not getattr(module, "is_quantized", False):
        wrapped.eval().merge_and_unload()
    return module


def _named_in(saved: dict[str, torch.Tensor], module: Any) -> Any:
    """The model that the adapter was trained on: this one, or its trunk without the head."""
    tops = {key.removeprefix(WRAPPER).partition(".")[0] for key in saved}
    children = {name for name, _ in module.named_children()}
    return module if tops & children else module.base_model


def _grow_embeddings(module: Any, saved: dict[str, torch.Tensor]) -> None:
    """A fine-tune that added tokens saves its whole embedding table."""
    table = module.get_input_embeddings()
    name = next(name for name, child in module.named_modules() if child is table).split(".")[-1]
    for key, weight in saved.items():
        is_table = key.endswith((f".{name}.weight", f".{name}.base_layer.weight"))
        if is_table and len(weight) != len(table.weight):
            module.resize_token_embeddings(len(weight), mean_resizing=False)
            return

"""A transformers model that the user holds, perhaps in the middle of training it."""

from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers
from accelerate.utils import extract_model_from_parallel
from torch import nn

from wtv.engine.model.checkpoint import Checkpoint, mend_tokenizer
from wtv.engine.model.checksum import weights_checksum
from wtv.engine.model.files import CONFIG, PROVENANCE
from wtv.engine.model.loading import Model, caps_attention, dtype_name
from wtv.errors import WtvError
from wtv.io.identity import Identity, digest


@dataclass(eq=False, repr=False)
class InMemory(Model):
    """Each job runs a fresh copy of the user's layers, which shares their weights.

    So wtv may switch off dropout, and hook and tune the copy, and the user's module never changes.
    """

    original: Any = None

    def notice_changes(self) -> None:
        self.module = module = _sharing_copy(self.original)
        for cached in ("trunk", "device", "context", "anatomy"):
            vars(self).pop(cached, None)
        generation = getattr(module, "generation_config", None)
        settings = generation.to_diff_dict() if generation else {}
        self.checkpoint = replace(
            self.checkpoint, config=module.config, generation_settings=settings
        )
        config = module.config.to_dict()
        for key in (
            *PROVENANCE[CONFIG],
            "use_cache",
            "architectures",
            "dtype",
        ):  # Trainer sets these
            config.pop(key, None)
        adapters = [  # peft's layers, whose effect these change
            (layer.active_adapters, layer.disable_adapters, getattr(layer, "scaling", None))
            for layer in module.modules()
            if hasattr(layer, "base_layer")
        ]
        weights = digest([repr(sorted(config.items())), repr(adapters), weights_checksum(module)])
        self.identity = Identity(weights, precision=dtype_name(module.dtype))
        self.as_loaded = (self.identity, [])


def in_memory(module: Any, tokenizer: Any, plain: bool = False) -> Model:
    """`module` may be wrapped by peft, by torch.compile or for distributed training."""
    module = extract_model_from_parallel(module, keep_torch_compile=False)
    if hasattr(module, "get_base_model"):
        if module.active_peft_config.is_prompt_learning:
            raise WtvError("wtv takes adapters that change weights, and this one changes prompts.")
        module = module.get_base_model()
    if not isinstance(module, transformers.PreTrainedModel) or module.config.is_encoder_decoder:
        kind = type(module).__name__
        raise WtvError(f"wtv takes transformers' causal decoders and encoders, and not {kind}.")
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise WtvError("A model in memory needs its transformers tokenizer, as tokenizer=...")
    tokenizer = deepcopy(tokenizer)
    mend_tokenizer(tokenizer)
    name = f"{module.name_or_path or type(module).__name__} (in memory)"
    checkpoint = Checkpoint(name, module.config, tokenizer, Path(module.name_or_path))
    return InMemory(module, checkpoint, plain=plain, original=module)


def _sharing_copy(module: Any) -> Any:
    shared: dict[int, Any] = {id(buffer): buffer for buffer in module.buffers()}
    for weight in module.parameters():
        frozen = nn.Parameter(weight.detach(), False) if weight.requires_grad else weight
        shared[id(weight)] = frozen
    # Mixed-precision training leaves an autocast around the forward pass.
    copy = extract_model_from_parallel(deepcopy(module, shared), keep_fp32_wrapper=False)
    if caps_attention(copy.config):
        copy.set_attn_implementation("eager")
    return copy.eval()

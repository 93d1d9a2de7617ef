"""Load a checkpoint's weights onto the right devices, in the right precision."""

import tempfile
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from transformers.quantizers import AutoHfQuantizer

from wtv.engine.model import placement, tensor_parallel
from wtv.engine.model.adapters import apply_adapter, read_adapter, without_adapter
from wtv.engine.model.anatomy import Anatomy, examine
from wtv.engine.model.checkpoint import Checkpoint, quiet
from wtv.engine.model.checksum import weights_checksum
from wtv.engine.model.files import ModelFiles, explaining
from wtv.errors import WtvError, listing
from wtv.io.identity import Identity, digest
from wtv.messages import log
from wtv.options import ModelOptions

WITH_HEAD = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")  # how such classes end


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(eq=False, repr=False)
class Model:
    """`module` is the trunk alone, or a causal language model if it was loaded with its head."""

    module: Any
    checkpoint: Checkpoint
    offload: tempfile.TemporaryDirectory[str] | None = None  # lives as long as the weights do
    identity: Identity = field(default_factory=Identity)
    plain: bool = False  # whether jobs must run it with no speed-up
    group: tensor_parallel.Group | None = None  # the workers that share it, if any do
    as_loaded: tuple[Identity, list[int]] | None = None  # with the weights' checksum at that time

    def __repr__(self) -> str:
        return f"<wtv model {self.name} on {self.device}, in {dtype_name(self.dtype)}>"

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @property
    def tokenizer(self) -> Any:
        return self.checkpoint.tokenizer

    @property
    def config(self) -> Any:
        """The configuration of the text model."""
        return self.module.config.get_text_config()

    @cached_property
    def trunk(self) -> Any:
        """The model without its unembedding."""
        trunk = self.module.base_model
        return trunk if trunk.get_output_embeddings() is None else trunk.get_decoder()

    @cached_property
    def device(self) -> torch.device:
        """Where token ids go."""
        table = self.module.get_input_embeddings()
        hook = getattr(table, "_hf_hook", None)
        return torch.device(
            next(table.parameters()).device
            if getattr(hook, "execution_device", None) is None
            else table._hf_hook.execution_device
        )

    @property
    def dtype(self) -> torch.dtype:
        return self.module.dtype

    @cached_property
    def context(self) -> int | None:
        """The most tokens in a sequence. RoBERTa and its kin start counting after a pad slot."""
        limit = self.checkpoint.context
        for name, table in self.module.named_modules():
            if name.endswith("position_embeddings") and getattr(table, "padding_idx", None):
                return table.num_embeddings - table.padding_idx - 1
        return limit

    @property
    def fingerprint(self) -> str:
        """Equal for equal weights and configuration, wherever they were loaded from."""
        return self.identity.weights or ""

    @cached_property
    def anatomy(self) -> Anatomy:
        """The blocks and the shapes of their outputs, found by running a few tokens."""
        return examine(self.trunk, self.device)

    @property
    def is_hooked(self) -> bool:
        """Whether a hook, such as that of steering, may change what the weights compute."""
        return any(m._forward_hooks or m._forward_pre_hooks for m in self.module.modules())

    def notice_changes(self) -> None:
        """A program may change the weights between two jobs. It is then another model."""
        checksum = weights_checksum(self.module)
        self.as_loaded = self.as_loaded or (self.identity, checksum)
        self.identity, first = self.as_loaded
        if checksum != first:
            weights = digest([self.identity.weights, checksum])
            self.identity = replace(
                self.identity, weights=weights, precision=dtype_name(self.dtype)
            )

    def least(self, size: int) -> int:
        """The smallest `size` among the workers that share the model, so that all plan alike."""
        return self.group.least(size) if self.group else size

    def check_ids(self, ids: np.ndarray) -> None:
        """On a GPU, an id past the embedding table would end in an assertion with no cause."""
        size = self.module.get_input_embeddings().weight.shape[0]
        if ids.max() >= size:
            raise WtvError(
                f"The tokenizer of {self.name} gives id {ids.max()}, and the model has only "
                f"{size} embeddings. Save the model with the tokenizer that it was trained with."
            )


def choose_device(device: str) -> str:
    if device != "cpu" and torch.cuda.is_available():
        return "cuda" if device == "auto" else device
    if device.startswith("cuda"):
        raise WtvError(
            f"--device cuda: torch {torch.__version__} sees no GPU. `wtv doctor` shows why; "
            "--device cpu runs without one."
        )
    return "cpu"


def cards_of(device: str) -> list[int]:
    """The cards that "cuda" or "cuda:2,3" names."""
    count = torch.cuda.device_count()
    cards = [int(card) for card in device[5:].split(",")] if ":" in device else list(range(count))
    if max(cards) >= count:
        raise WtvError(f"The device is {device}, and torch sees only cards 0 to {count - 1}.")
    return cards


def choose_precision(checkpoint: Checkpoint, options: ModelOptions) -> str:
    """The type to compute in. It stays "auto" where only the weights themselves can tell."""
    if options.dtype != "auto":
        return options.dtype
    if choose_device(options.device) == "cpu":
        return "float32"
    saved = checkpoint.config.dtype
    return "auto" if saved is None or checkpoint.quantization else dtype_name(saved)


def load_weights(
    files: ModelFiles, checkpoint: Checkpoint, options: ModelOptions, head: bool
) -> Model:
    """`head` adds the unembedding, for logits and generation."""
    device, precision = choose_device(options.device), choose_precision(checkpoint, options)
    settings: dict[str, Any] = {
        "dtype": "auto" if precision == "auto" else getattr(torch, precision),
        "trust_remote_code": options.trust_remote_code,
        "output_loading_info": True,
    }
    if caps_attention(checkpoint.config):  # PyTorch's fused attention would drop the cap silently
        settings["attn_implementation"] = "eager"
    offload, workers = None, options.tensor_parallel
    if files.adapter and workers > 1:
        raise WtvError(f"--tensor-parallel takes no adapter. Merge {files.name} into its base.")
    with explaining(files.name), quiet(), without_adapter(files) as base, ExitStack() as stack:
        _check_quantization(checkpoint)
        tuned = read_adapter(files.adapter) if files.adapter else {}
        kind = _auto_class(checkpoint, head, tuned)
        cards = [] if device == "cpu" else cards_of(device)
        size = placement.dequantized_bytes(kind, checkpoint, cards, precision, workers)
        if size:
            settings["quantization_config"] = placement.dequantizing(checkpoint)
        if workers > 1:
            plan = tensor_parallel.distributed_config(kind, checkpoint, workers)
            settings["distributed_config"] = plan
            stack.enter_context(tensor_parallel.loading_on(device))
        elif device != "cpu":
            offload = tempfile.TemporaryDirectory(prefix="wtv-offload-")
            size = size or placement.saved_bytes(files, checkpoint, precision)
            settings |= {"offload_folder": offload.name, **placement.across_cards(cards, size)}
        module, report = kind.from_pretrained(base.name, revision=base.commit, **settings)
        # transformers fills what a checkpoint lacks with random numbers. No state needs the pooler.
        if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
            raise WtvError(
                f"{files.name} lacks weights that would be random: {listing(missing, 3)}."
            )
        if files.adapter:
            module = apply_adapter(module, files.adapter, tuned)
    used = set(map(str, getattr(module, "hf_device_map", {}).values()))
    if len(used) > 1:
        log.warning(
            f"The model is split among the devices {listing(sorted(used))}, so it runs without "
            "fused blocks and CUDA graphs. " + placement.serving_advice(files.name, len(used))
        )
    model = Model(module.eval().requires_grad_(False), checkpoint, offload)
    if workers > 1:
        _join_group(model, workers)
    return model


def _join_group(model: Model, workers: int) -> None:
    for table in (model.module.get_input_embeddings(), model.module.get_output_embeddings()):
        if table is not None:  # the plan leaves them whole, in a wrapper that does nothing
            vars(table).pop("forward", None)
    model.group = tensor_parallel.Group()
    model.group.keep_in_step(model.trunk)
    model.group.require_whole_states(model.trunk, model.device, model.name)
    share = tensor_parallel.own_share(model.module)
    log.info(f"{workers} workers share the model. This one holds {share:.0%} of its weights.")


def caps_attention(config: Any) -> bool:
    return bool(getattr(config.get_text_config(), "attn_logit_softcapping", None))


def _check_quantization(checkpoint: Checkpoint) -> None:
    """transformers skips a method that it does not know, and loads the weights without scales."""
    settings = checkpoint.quantization
    if settings and not AutoHfQuantizer.supports_quant_method(settings):
        raise WtvError(
            f"{checkpoint.name} is quantized by {settings.get('quant_method')}, which transformers "
            "cannot load. Take another copy of the model."
        )


def _auto_class(checkpoint: Checkpoint, head: bool, tuned: Collection[str]) -> Any:
    """`tuned` names an adapter's weights."""
    config, own_classes = checkpoint.config, checkpoint.own_classes
    if config.is_encoder_decoder:
        raise WtvError(
            f"{checkpoint.name} is an encoder-decoder. wtv reads causal decoders and encoders."
        )
    if head and not checkpoint.is_causal:
        raise WtvError(f"{checkpoint.name} is an encoder. This needs a causal language model.")
    has_trunk = type(config) in transformers.MODEL_MAPPING or "AutoModel" in own_classes
    saved_with_head = any(name.endswith("ForCausalLM") for name in config.architectures or [])
    # An adapter, and a quantizer's list of layers to skip, name weights by their full path. So
    # these load in the class that they were made in, with its head and what it has for images.
    saved_whole = any(name.endswith(WITH_HEAD) for name in config.architectures or [])
    is_quantized_whole = bool(checkpoint.quantization) and saved_whole
    head = head or (checkpoint.is_causal and (bool(tuned) or is_quantized_whole))
    needs_images = any(".language_model." in name for name in tuned) or (
        is_quantized_whole and not saved_with_head and not tuned
    )
    # A model with a head finds its weights whatever the trunk is called inside it.
    decoder_alone = saved_with_head and config.model_type in _seq2seq_types()
    if has_trunk and not head and not decoder_alone:
        return transformers.AutoModel
    reads_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if reads_images and (
        needs_images or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _seq2seq_types() -> set[str]:
    """Families whose bare model is an encoder-decoder, though a decoder can be saved alone."""
    return set(transformers.models.auto.modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES)

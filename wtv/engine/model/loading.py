"""Load a checkpoint's weights onto the right devices, in the right precision."""

import logging
import tempfile
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import psutil
import torch
import transformers

from wtv.engine.model.anatomy import Anatomy, examine
from wtv.engine.model.checkpoint import Checkpoint, loading, open_checkpoint
from wtv.errors import WtvError, listing
from wtv.io.files import PathLike
from wtv.io.identity import Identity

log = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
WEIGHT_SHARE = 0.88  # of free memory; the rest is for activations


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass
class Model:
    """`module` is the trunk alone, or a causal language model if it was loaded with its head."""

    module: Any
    checkpoint: Checkpoint
    offload: tempfile.TemporaryDirectory[str] | None = None  # lives as long as the weights do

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

    @cached_property
    def fingerprint(self) -> str:
        """Equal for equal weights and configuration, wherever they were loaded from."""
        return self.checkpoint.fingerprint()

    @property
    def identity(self) -> Identity:
        return Identity(weights=self.fingerprint, precision=dtype_name(self.dtype))

    @cached_property
    def anatomy(self) -> Anatomy:
        """The blocks and the shapes of their outputs, found by running a few tokens."""
        return examine(self.trunk, self.device)

    def check_ids(self, ids: np.ndarray) -> None:
        """On a GPU, an id past the embedding table would end in an assertion with no cause."""
        size = self.module.get_input_embeddings().weight.shape[0]
        if ids.max() >= size:
            raise WtvError(
                f"The tokenizer of {self.name} gives id {ids.max()}, and the model has only "
                f"{size} embeddings. Save the model with the tokenizer that it was trained with."
            )


def choose_device(device: str) -> str:
    if device not in ("auto", "cpu", "cuda") and not device.startswith("cuda:"):
        raise WtvError(f"--device is auto, cpu or cuda, not {device!r}.")
    if device != "cpu" and torch.cuda.is_available():
        return "cuda" if device == "auto" else device
    if device.startswith("cuda"):
        raise WtvError(
            f"--device cuda: torch {torch.__version__} sees no GPU. `wtv doctor` shows why; "
            "--device cpu runs without one."
        )
    return "cpu"


def load_model(
    model: PathLike | Checkpoint,
    *,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    head: bool = False,
) -> Model:
    """Load a hub name or a folder. `head` adds the unembedding, for logits and generation.

    "cuda" takes as many cards as the weights need; "cuda:2,3" names the cards that it may take.
    """
    if dtype != "auto" and dtype not in DTYPES:
        raise WtvError(f"--dtype is auto or one of {listing(DTYPES)}, not {dtype!r}.")
    device = choose_device(device)
    if not isinstance(model, Checkpoint):
        model = open_checkpoint(model, revision=revision, trust_remote_code=trust_remote_code)
    offload = tempfile.TemporaryDirectory(prefix="wtv-offload-") if device != "cpu" else None
    with loading(model.name):
        module, report = _auto_class(model, head).from_pretrained(
            model.name,
            revision=model.revision,
            trust_remote_code=model.trust_remote_code,
            dtype=DTYPES.get(dtype, torch.float32 if device == "cpu" else "auto"),
            output_loading_info=True,
            # PyTorch's fused attention would drop the cap silently.
            **({"attn_implementation": "eager"} if caps_attention(model.config) else {}),
            **({"offload_folder": offload.name, **_placement(device)} if offload else {}),
        )
    # transformers fills what a checkpoint lacks with random numbers. No state needs the pooler.
    missing = sorted(key for key in report["missing_keys"] if "pooler" not in key)
    if missing:
        raise WtvError(f"{model.name} lacks weights that would be random: {listing(missing, 3)}.")
    places = set(map(str, getattr(module, "hf_device_map", {}).values()))
    if len(places) > 1:
        log.info("The model is spread over these devices: %s.", listing(sorted(places)))
    return Model(module.eval().requires_grad_(False), model, offload)


def caps_attention(config: Any) -> bool:
    return bool(getattr(config.get_text_config(), "attn_logit_softcapping", None))


def _auto_class(checkpoint: Checkpoint, head: bool) -> Any:
    config, remote = checkpoint.config, getattr(checkpoint.config, "auto_map", None) or {}
    if config.is_encoder_decoder:
        raise WtvError(
            f"{checkpoint.name} is an encoder-decoder. wtv reads causal decoders and encoders."
        )
    saved_with_head = any(name.endswith("ForCausalLM") for name in config.architectures or [])
    if head:
        masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if masked and not (saved_with_head or getattr(config, "is_decoder", False)):
            raise WtvError(f"{checkpoint.name} is an encoder. This needs a causal language model.")
        return transformers.AutoModelForCausalLM
    has_trunk = type(config) in transformers.MODEL_MAPPING or "AutoModel" in remote
    # A model with a head finds its weights whatever the trunk is called inside it.
    if not has_trunk or (saved_with_head and config.model_type in _seq2seq_types()):
        return transformers.AutoModelForCausalLM
    return transformers.AutoModel


def _seq2seq_types() -> set[str]:
    """Families whose bare model is an encoder-decoder, though a decoder can be saved alone."""
    return set(transformers.models.auto.modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES)


def _placement(device: str) -> dict[str, Any]:
    """Fill one card before the next, since a batch visits the cards in turn anyway."""
    cards = map(int, device[5:].split(",")) if ":" in device else range(torch.cuda.device_count())
    free: dict[int | str, int] = {card: torch.cuda.mem_get_info(card)[0] for card in cards}
    free["cpu"] = psutil.virtual_memory().available
    memory = {place: int(size * WEIGHT_SHARE) for place, size in free.items()}
    return {"device_map": "sequential", "max_memory": memory}

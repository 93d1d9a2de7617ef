"""Models for scripts that have no network and no files: random weights, one token a byte."""

from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from wtv.engine.checkpoint import Checkpoint
from wtv.engine.model import Model, caps_attention


def byte_tokenizer() -> Any:
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>"
    )


def in_memory(module: Any, tokenizer: Any, folder: Path) -> Model:
    """A model that `wtv.extract` takes, whose weights were never saved."""
    module.config.to_json_file(folder / "config.json")
    if caps_attention(module.config):
        module.set_attn_implementation("eager")
    checkpoint = Checkpoint(module.config.model_type, module.config, tokenizer, folder)
    return Model(module.eval().requires_grad_(False), checkpoint)

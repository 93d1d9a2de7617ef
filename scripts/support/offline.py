"""Models for scripts that have no network and no files: random weights, one token a byte."""

from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from wtv.engine.model.checkpoint import Checkpoint
from wtv.engine.model.loading import Model, caps_attention

CHAT = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
SMALL = {
    "vocab_size": 259,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.3,  # with small weights, faults hide in the noise
}
WHERE_KNOWN = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 48}
LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "initializer_range": 0.02,
}
QWEN_2_5_1_5B = {
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "initializer_range": 0.02,
}


def config(kind: str, **settings: Any) -> Any:
    fields = vars(transformers.AutoConfig.for_model(kind))
    known = {key: value for key, value in WHERE_KNOWN.items() if key in fields}
    return transformers.AutoConfig.for_model(kind, **(SMALL | known | settings))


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

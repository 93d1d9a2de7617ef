"""Models for scripts that have no network and no files: random weights, one token a byte."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from wtv.engine.model.checkpoint import Checkpoint
from wtv.engine.model.loading import Model, caps_attention

# The start token opens each exchange and not the whole chat, so raw text gets none.
CHAT = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>"
    "{% if m.role == 'assistant' and not loop.last %}{{ bos_token }}{% endif %}{% endfor %}"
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
# Tiny models for `plant_outliers`. Their heads' last pair of numbers hardly turns with position.
_SIZE = {"hidden_size": 64, "initializer_range": 0.15}
PLANTED = {
    "qwen2": _SIZE | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "phi": _SIZE | {"num_key_value_heads": 4},
    "gpt_oss": _SIZE | {"head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 2},
}


def config(kind: str, **settings: Any) -> Any:
    fields = vars(transformers.AutoConfig.for_model(kind))
    known = {key: value for key, value in WHERE_KNOWN.items() if key in fields}
    return transformers.AutoConfig.for_model(kind, **(SMALL | known | settings))


@torch.no_grad()
def plant_outliers(module: Any) -> None:
    """Give a random model of `PLANTED` what training gives a real one, and 16 bits suffer from."""
    heads = module.config.num_attention_heads
    for block in module.base_model.layers:
        width = block.self_attn.q_proj.out_features // heads
        # As in Qwen2 and Pythia, every q.k holds a large constant. This one overflows float16.
        for projection in (block.self_attn.q_proj, block.self_attn.k_proj):
            projection.weight[width // 2 - 1 :: width // 2] = 0
            projection.bias[width - 1 :: width] = 288
    # Massive activations: a few tokens have a few numbers that are 10,000 times the others.
    massive = [SMALL["bos_token_id"], byte_tokenizer().convert_tokens_to_ids(".")]
    module.get_input_embeddings().weight[massive, :2] = 2000
    if getattr(module.get_output_embeddings(), "bias", None) is not None:
        module.get_output_embeddings().bias += 800  # where pythia-160m's logits lie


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

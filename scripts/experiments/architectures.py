"""Run a tiny random model of every architecture that transformers has through wtv.

    python -m scripts.experiments.architectures [MODEL_TYPE ...]

Each is built from its default configuration, shrunk, and compared with its own forward pass on
each row alone. "not built" means that the shrunk model does not run in transformers itself.
"""

import logging
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto as auto

import wtv
from scripts.support.offline import byte_tokenizer, in_memory

PROBLEMS = [
    "Add 2 and 3.",
    "x",
    "What is the last digit of 7 to the power 2024?",
    "Add 2 and 3. Why?",
    "What is the last digit of 7 times 8?",  # shares a beginning with the third
]
SIZES = {
    32: "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim lru_width",
    48: "intermediate_size ffn_dim n_inner d_ff d_inner ffn_hidden_size moe_intermediate_size "
    "decoder_ffn_dim shared_expert_intermediate_size intermediate_size_mlp hidden_dim dff",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads num_hidden_layers "
    "n_layer n_layers num_layers decoder_layers num_key_value_heads num_experts n_routed_experts "
    "num_local_experts",
    8: "head_dim d_head kv_channels rotary_dim qk_rope_head_dim qk_nope_head_dim v_head_dim "
    "sliding_window attention_chunk_size hidden_size_per_layer_input",
    16: "kv_lora_rank q_lora_rank",
    2: "num_experts_per_tok",
    1: "n_group topk_group first_k_dense_replace bos_token_id",
    259: "vocab_size vocab_size_per_layer_input",
    0: "pad_token_id",
}
SMALL = {key: size for size, keys in SIZES.items() for key in keys.split()}
MOST_WEIGHTS = 30_000_000


def shrunk(config: Any) -> Any:
    settings = {key: SMALL[key] for key, value in vars(config).items() if key in SMALL and value}
    for key in config.sub_configs:
        if getattr(config, key, None) is not None:
            settings[key] = shrunk(getattr(config, key)).to_dict()
    return type(config)(**settings)


def build(kind: str) -> Any:
    config = shrunk(transformers.AutoConfig.for_model(kind))
    config.get_text_config().initializer_range = 0.2
    with torch.device("meta"):
        if transformers.AutoModel.from_config(config).num_parameters() > MOST_WEIGHTS:
            raise ValueError("too large")
    torch.manual_seed(0)
    return transformers.AutoModel.from_config(config, dtype=torch.float32).eval()


@torch.no_grad()
def alone(module: Any, ids: Any) -> Any:
    return module(input_ids=torch.tensor([ids]), use_cache=False, output_hidden_states=True)


def check(kind: str, folder: Path) -> tuple[str, str]:
    try:
        module = build(kind)
        if module.config.is_encoder_decoder:
            return "encoder-decoder", ""
        alone(module, list(range(3, 80)))
    except Exception as error:
        return "not built", repr(error)[:60]
    out = folder / f"{kind}.h5"
    try:
        model = in_memory(module, byte_tokenizer(), folder)
        (record,) = wtv.extract(PROBLEMS, model=model, out=out, pool="tokens", system="Be brief.")
    except Exception as error:
        return "refused" if isinstance(error, wtv.WtvError) else "CRASHED", repr(error)[:150]
    module.set_attn_implementation("eager")
    worst = 0.0
    with wtv.open(out) as dump:
        for row in range(len(dump)):
            want = alone(module, dump.token_ids(row).tolist())[0][0].flatten(1).numpy()
            errors = np.linalg.norm(dump.states("final", "tokens", [row]) - want, axis=1)
            worst = max(worst, (errors / np.linalg.norm(want, axis=1)).max())
        detail = f"{worst:.0e}, {dump.attrs['blocks']} blocks, causal={dump.attrs['causal']}"
    return record["path"] if worst < 1e-4 else "WRONG", detail


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    known = {*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES}
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for kind in sys.argv[1:] or sorted(known):
            outcome, detail = check(kind, Path(folder))
            counts[outcome] += 1
            print(f"{kind:28}{outcome:16}{detail}", flush=True)
    print(f"transformers {transformers.__version__}:", dict(counts))
    sys.exit(bool(counts["WRONG"] or counts["CRASHED"]))


if __name__ == "__main__":
    main()

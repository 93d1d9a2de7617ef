"""Workers in tensor parallel against one process, on tiny random models, over gloo on the CPU.

python -m scripts.experiments.tensor_parallel
"""

import argparse
import os
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers

import wtv
from scripts.support.offline import byte_tokenizer, config
from scripts.support.reference import relative
from scripts.support.workers import on_forked
from wtv.engine.model.source import open_model
from wtv.engine.model.tensor_parallel import own_share
from wtv.jobs.distributed import Workers, on_workers
from wtv.options import ModelOptions

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {},
    "gemma3_text": {"sliding_window": 4},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "mlp_only_layers": [0], **EXPERTS},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
        "v_head_dim": 8,
        "num_key_value_heads": 4,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        **EXPERTS,
    },
}
PROBLEMS = [{"problem": f"Add {n} and {7**n}.", "answer": str(n + 7**n)} for n in range(6)]
UNSEEN = [{"problem": f"{chr(65 + n) * 5} {chr(97 + n) * 3}?"} for n in range(20)]
ANSWERS = [
    row | {"response": f"Step one.\nStep two.\n\\boxed{{{row['answer']}}}"} for row in PROBLEMS
]
TOLERANCE = 1e-4
LARGEST_SHARE = 0.6  # of the blocks' weights, on one worker of two
JOBS = ("extract", "memorization", "lens", "trace", "audit")


def save_family(family: str, folder: Path, **settings: Any) -> Path:
    torch.manual_seed(0)
    settings = {"num_hidden_layers": 2} | FAMILIES[family] | settings
    model = transformers.AutoModelForCausalLM.from_config(config(family, **settings))
    model.save_pretrained(folder / family)
    byte_tokenizer().save_pretrained(folder / family)
    return folder / family


def run_jobs(models: Sequence[Path], jobs: Sequence[str], size: int) -> dict[str, dict[str, Any]]:
    """By model, what each job gives with groups of `size` workers, and this worker's share."""
    found = {}
    for model in models:
        found[model.name] = {"share": on_workers(None, "cpu", model, partial(_share, model), size)}
        for job in jobs:
            out = model.with_name(f"{model.name}-{job}-{os.environ.get('WORLD_SIZE')}-{size}")
            options = {"model": model, "device": "cpu", "tensor_parallel": size}
            found[model.name] |= _run(job, out, options)
    return found


def _share(model: Path, workers: Workers) -> float:
    loaded = open_model(model, workers.place(ModelOptions(device="cpu"))).load()
    return own_share(torch.nn.ModuleList(loaded.anatomy.blocks))


def _run(job: str, out: Path, options: dict[str, Any]) -> dict[str, Any]:
    if job == "extract":
        return _extract(out.with_suffix(".h5"), options)
    if job == "memorization":
        table = wtv.memorization(PROBLEMS, out=out.with_suffix(".jsonl"), **options)
    elif job == "lens":
        table = wtv.lens(PROBLEMS, **options).table
    elif job == "trace":
        table = wtv.trace(ANSWERS, out=out.with_suffix(".jsonl"), cuts=3, **options).table
    else:
        table = wtv.audit(PROBLEMS, out=out, unseen=UNSEEN, **options).problems
    return {job: table.filter(regex="loss|min_k|logp").to_numpy(float)}


def _extract(out: Path, options: dict[str, Any]) -> dict[str, Any]:
    layers = "all,1.attn,1.mlp"
    if "num_experts_per_tok" in FAMILIES[options["model"].name]:
        layers += ",all.router"
    options = options | {"layers": layers, "pool": "mean,tokens", "batch_tokens": 32}
    records = wtv.extract(PROBLEMS, out=out, **options)
    return {"extract": out, "paths": [record["path"] for record in records]}


def difference(ours: Any, theirs: Any) -> float:
    """The largest: relative for a state in two dumps, and in nats for scores."""
    if not isinstance(ours, Path):
        return float(np.abs(np.nan_to_num(ours, nan=1e9) - np.nan_to_num(theirs, nan=1e9)).max())
    with wtv.open(ours) as a, wtv.open(theirs) as b:
        pairs = [(layer, pool) for layer in b.layers for pool in b.pools]
        return max(float(relative(a.states(*pair), b.states(*pair)).max()) for pair in pairs)


def compare(
    models: Sequence[Path], jobs: Sequence[str], shapes: Sequence[tuple[int, int]]
) -> pd.DataFrame:
    """A row for each model and each shape, which is a number of workers and a group's size."""
    alone, rows = run_jobs(models, jobs, 1), []
    for count, size in shapes:
        everyone = on_forked(count, run_jobs, models, jobs, size)
        for name, ours in everyone[0].items():
            row = {"model": name, "workers": count, "group": size, "paths": ours.get("paths")}
            row["share"] = max(found[name]["share"] for found in everyone)
            rows.append(row | {job: difference(ours[job], alone[name][job]) for job in jobs})
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        models = [save_family(family, Path(folder)) for family in arguments.families]
        table = compare(models, arguments.jobs, [(2, 2), (4, 2)])
    print(table.to_string(index=False))
    if (
        not (table[arguments.jobs] < TOLERANCE).all(axis=None)
        or table["share"].max() > LARGEST_SHARE
    ):
        raise SystemExit(1)


if __name__ == "__main__":
    main()

"""gpu_check.py's part "scoring": tokens' log-probabilities, against each row run alone."""

import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

import wtv
from scripts.gpu.extraction import MOST_ROUNDING, PROBLEMS, SETTINGS, chat_tokenizer
from scripts.support.checks import Check, guarded, row
from scripts.support.offline import config
from scripts.support.reference import scores_in_float32
from wtv.engine.score import score_tokens, standard_scores
from wtv.problems.tokens import Tokens

KINDS = ("llama", "qwen3", "gemma3_text", "qwen3_moe", "gpt_oss", "gemma2")
MOST_NATS = 1e-3  # in float32


@torch.no_grad()
def plain_scores(module: Any, rows: list[list[int]]) -> np.ndarray:
    found = []
    for ids in (torch.tensor(ids, device=module.device) for ids in rows):
        log_p = module(ids[None], use_cache=False).logits[0, :-1].double().log_softmax(dim=1)
        found.append(log_p.gather(1, ids[1:, None])[:, 0].cpu().numpy())
    return np.concatenate(found)


def judge(kind: str, dtype: str, device: str) -> Check:
    torch.manual_seed(0)
    auto, tokenizer = transformers.AutoModelForCausalLM, chat_tokenizer()
    rows = tokenizer([f"Q: {problem}" for problem in PROBLEMS]).input_ids
    with tempfile.TemporaryDirectory() as folder:
        auto.from_config(config(kind, **SETTINGS[kind])).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        model = wtv.load_model(folder, device=device, dtype=dtype)
        scored = score_tokens(model, Tokens.join(rows), np.ones(len(rows), int), standard_scores)
        got = np.concatenate([values[:, 0, 0] for _, values in sorted(scored)])
        load = partial(auto.from_pretrained, folder, attn_implementation="eager")
        want = plain_scores(load(dtype="float32").to(device), rows)
        if dtype == "float32":
            error, limit, unit = np.abs(got - want).max(), MOST_NATS, "nats"
        else:
            plain = plain_scores(scores_in_float32(load(dtype=dtype).to(device)), rows)
            error = np.abs(got - want).mean() / np.abs(plain - want).mean()
            limit, unit = MOST_ROUNDING, "of plain"
    return row(f"score: {kind} {dtype}", error, f"< {limit} {unit}", error < limit)


def rows(device: str, tiny: bool) -> Iterator[Check]:
    transformers.logging.disable_progress_bar()
    for kind in KINDS[:1] if tiny else KINDS:
        for dtype in ("bfloat16", "float32"):
            yield from guarded(f"score: {kind} {dtype}", partial(judge, kind, dtype, device))

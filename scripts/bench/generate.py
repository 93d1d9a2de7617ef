"""Greedy answers by wtv's generation, beside transformers' own `generate` in padded batches.

python -m scripts.bench.generate PROBLEMS --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import time

import torch

from wtv.cli.common import emit
from wtv.engine.generate import end_tokens, generate
from wtv.engine.model.loading import Model, load_model
from wtv.engine.text.encoding import encode
from wtv.engine.text.prompts import PromptStyle
from wtv.jobs.solve import instructed
from wtv.options import Sampling
from wtv.problems.read import read_problems


def by_wtv(model: Model, prompts: list[list[int]], limit: int) -> list[list[int]]:
    made = sorted(generate(model, prompts, Sampling(limit)), key=lambda row: row.index)
    return [row.ids for row in made]


def by_transformers(model: Model, prompts: list[list[int]], limit: int) -> list[list[int]]:
    ends, answers = sorted(end_tokens(model)), []
    for start in range(0, len(prompts), 32):
        batch = prompts[start : start + 32]
        width = max(map(len, batch))
        ids = torch.tensor([ends[:1] * (width - len(row)) + row for row in batch])
        mask = torch.arange(width) >= torch.tensor([[width - len(row)] for row in batch])
        made = model.module.generate(
            input_ids=ids.to(model.device),
            attention_mask=mask.long().to(model.device),
            max_new_tokens=limit,
            do_sample=False,
            eos_token_id=ends,
            pad_token_id=ends[0],
        )
        answers += [[t for t in row if t not in ends] for row in made[:, width:].tolist()]
    return answers


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems")
    parser.add_argument("--model", required=True)
    parser.add_argument("--limit", type=int, default=20)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    options = parser.parse_args()
    model = load_model(options.model, head=True)
    texts = read_problems(options.problems, limit=options.limit).texts
    style = instructed(PromptStyle(), None, None)
    tokens = encode(model.tokenizer, style.render(model.tokenizer, texts))
    prompts = [tokens[row].tolist() for row in range(len(texts))]
    records, reference = [], None
    for name, method in {"transformers": by_transformers, "wtv": by_wtv}.items():
        method(model, prompts[:1], 2)
        start = time.perf_counter()
        answers = method(model, prompts, options.max_new_tokens)
        seconds, count = time.perf_counter() - start, sum(map(len, answers))
        reference = reference or answers
        same = sum(a == b for a, b in zip(answers, reference, strict=True))
        speed = {"seconds": seconds, "tokens/s": count / seconds}
        records.append({"method": name, "new tokens": count, **speed, "same answers": same})
    emit(records, as_json=False)

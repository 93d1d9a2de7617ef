"""Greedy answers by wtv's generation, beside transformers' own `generate` in batches of 32.

python -m scripts.bench.generate PROBLEMS --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import time

import torch

import wtv
from scripts.support.generation import by_transformers, ids_of
from wtv.cli.common import emit
from wtv.engine.model.loading import Model
from wtv.engine.text.encoding import encode
from wtv.engine.text.prompts import PromptStyle
from wtv.engine.tuning.products import fast_products
from wtv.jobs.solve.command import instructed
from wtv.options import Sampling
from wtv.problems.read import read_problems

Rows = list[list[int]]


def by_wtv(model: Model, prompts: Rows, limit: int) -> Rows:
    return ids_of(model, prompts, Sampling(limit))


def by_tuned_transformers(model: Model, prompts: Rows, limit: int) -> Rows:
    """With wtv's linear layers, to tell their gain from that of the batching."""
    with fast_products(model, few_rows=True):
        return by_transformers(model, prompts, limit)


METHODS = {"transformers": by_transformers, "tuned": by_tuned_transformers, "wtv": by_wtv}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems")
    parser.add_argument("--model", required=True)
    parser.add_argument("--limit", type=int, default=96)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["transformers", "wtv"])
    options = parser.parse_args()
    model = wtv.load_model(options.model)
    texts = read_problems(options.problems, limit=options.limit).texts
    style = instructed(PromptStyle(), None, None)
    tokens = encode(model.tokenizer, style.render(model.tokenizer, texts))
    prompts = [tokens[row].tolist() for row in range(len(texts))]
    records, reference = [], None
    for name in options.methods:
        METHODS[name](model, prompts[:1], 2)
        start = time.perf_counter()
        answers = METHODS[name](model, prompts, options.max_new_tokens)
        seconds = time.perf_counter() - start
        count = sum(map(len, answers))
        reference = reference or answers
        same = sum(ours == theirs for ours, theirs in zip(answers, reference, strict=True))
        speed = {"seconds": seconds, "tokens/s": count / seconds}
        records.append({"method": name, "new tokens": count, **speed, "same answers": same})
    print(f"{sum(map(len, prompts)):,} prompt tokens, {torch.get_num_threads()} threads")
    emit(records, as_json=False)


if __name__ == "__main__":
    main()

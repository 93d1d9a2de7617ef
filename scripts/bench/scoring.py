"""Time Min-K%++ scoring beside a plain forward pass with logits, and check it in float64.

python -m scripts.bench.scoring PROBLEMS --model distilgpt2
"""

import argparse
import time

import numpy as np
import torch

import wtv
from wtv.cli.common import emit
from wtv.engine.text.cue import Cue
from wtv.engine.tuning.products import fast_products
from wtv.jobs.audit.texts import Scoring, Texts, measure, text_tokens
from wtv.jobs.handle.opening import open_handle
from wtv.options import ModelOptions
from wtv.problems.read import read_problems


@torch.inference_mode()
def plain_forward(model, tokens, count, batch):
    """Sorted by length and padded on the right, with no mask. The logits are only made."""
    order = np.argsort(tokens.lengths[:count])
    for start in range(0, len(order), batch):
        rows = [torch.from_numpy(tokens[row]).long() for row in order[start : start + batch]]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)
        model.module(input_ids=ids, use_cache=False).logits[0, 0, 0].item()


def tuned_forward(model, tokens, count):
    with fast_products(model):
        plain_forward(model, tokens, count, 8)


def min_k(model, texts):
    found = measure(open_handle(model, ModelOptions()), texts, Scoring(Cue.from_option(None)))
    return [row["min_k_plus_plus"] for row in found]


@torch.inference_mode()
def min_k_in_float64(module, ids):
    ids = torch.from_numpy(ids).long().to(module.device)
    log_p = module(ids[None]).logits[0, :-1].double().log_softmax(-1)
    mu = (log_p.exp() * log_p).sum(-1, keepdim=True)
    sigma = (log_p.exp() * (log_p - mu) ** 2).sum(-1, keepdim=True).sqrt()
    standard = ((log_p - mu) / sigma).gather(1, ids[1:, None])[:, 0]
    return standard.sort().values[: max(1, len(standard) // 5)].mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems")
    parser.add_argument("--model", default="distilgpt2")
    parser.add_argument("--limit", type=int, default=64)
    parser.add_argument("--checked", type=int, default=16, help="problems to check in float64")
    args = parser.parse_args()
    model = wtv.load_model(args.model)
    texts = [Texts(text) for text in read_problems(args.problems, limit=args.limit).texts]
    tokens = text_tokens(model.tokenizer, texts)
    runs = {
        "wtv: Min-K%++": lambda n: min_k(model, texts[:n]),
        "plain forward, one at a time": lambda n: plain_forward(model, tokens, n, 1),
        "plain forward, sorted batches of 8": lambda n: plain_forward(model, tokens, n, 8),
        "the same, with wtv's matrix library": lambda n: tuned_forward(model, tokens, n),
    }
    seconds, results = {}, {}
    for name, run in runs.items():
        run(4)  # warm-up
        start = time.perf_counter()
        results[name] = run(len(texts))
        seconds[name] = time.perf_counter() - start
    ours = seconds["wtv: Min-K%++"]
    emit(
        [{"method": n, "seconds": s, "wtv_over_this": ours / s} for n, s in seconds.items()], False
    )
    exact = model.module.double()
    exact.set_experts_implementation("eager")  # the grouped product has no float64
    got = results["wtv: Min-K%++"][: args.checked]
    error = max(abs(value - min_k_in_float64(exact, tokens[n])) for n, value in enumerate(got))
    print(f"{len(tokens.ids):,} tokens. Largest error against float64: {error:.1e}")


if __name__ == "__main__":
    main()

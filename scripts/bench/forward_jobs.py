"""Time each job that makes forward passes, on one core, against that core's matrix rate.

    python -m scripts.bench.forward_jobs gsm8k-test.jsonl --model M --dtype bfloat16

Times are CPU time, and leave out loading. `start_up` is all that lies outside the batches. `share`
counts the products of the linear layers and the unembedding that the batches made.
"""

import argparse
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch

import wtv
from wtv.cli.common import emit
from wtv.engine.forward.scheduler import Scheduler
from wtv.engine.text.cue import BOXED
from wtv.jobs.forcing.cues import CheckedCue
from wtv.problems.read import read_problems

JOBS = ("extract", "score", "lens", "trace", "patch")
SIZE = 2048


def seconds_of(run):
    start = time.process_time()
    run()
    return time.process_time() - start


def matrix_rate(dtype):
    """FLOP/s of the fastest library, in this type or in float32."""
    a = torch.randn(SIZE, SIZE)
    b = a.to(dtype)
    products = [lambda: a @ a.T.clone(), lambda: b @ b.T.clone()]
    if torch.backends.mkldnn.is_available():
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(a, a, None, "none", [], ""))
    fastest = min(products, key=seconds_of)
    return 2 * SIZE**3 / min(seconds_of(fastest) for _ in range(3))


def measure(model, job):
    """The seconds of the whole job and of its batches, and the batches' tokens and FLOP."""
    counts, run_batch = Counter(), Scheduler._run

    def count_products(layer, args, _):
        counts["flop"] += 2 * args[0].numel() * layer.out_features

    def count_tokens(_, args, __):
        counts["tokens"] += args[0].numel()

    def counted(*args):
        with ExitStack() as hooks:
            table = model.module.get_input_embeddings()
            hooks.enter_context(table.register_forward_hook(count_tokens))
            for layer in model.module.modules():
                if isinstance(layer, torch.nn.Linear):
                    hooks.enter_context(layer.register_forward_hook(count_products))
            start = time.process_time()
            result = run_batch(*args)
            counts["batches"] += time.process_time() - start
        return result

    with mock.patch.object(Scheduler, "_run", counted):
        counts["seconds"] = seconds_of(job)
    return counts


def jobs(model, path, count, folder):
    problems = read_problems(path, limit=count)
    solved = zip(problems.texts, problems.cells("answer"), problems.cells("solution"), strict=True)
    answers = [{"problem": p, "answer": a, "response": s} for p, a, s in solved][: count // 3]
    made = wtv.perturb(read_problems(path, limit=40), kinds=["numbers"]).table
    twins = made[made.answer.ne(made.original_answer)]
    twin = twins.loc[[twins.problem.str.len().idxmin()]]
    forced = {"model": model, "cue": CheckedCue(BOXED)}  # checking a cue would generate
    return {
        "extract": lambda: wtv.extract(problems, model=model, out=folder / "states.h5"),
        "score": lambda: wtv.memorization(problems.texts, model=model, out=folder / "scores.csv"),
        "lens": lambda: wtv.lens(problems, **forced),
        "trace": lambda: wtv.trace(answers, out=folder / "trace.jsonl", **forced),
        "patch": lambda: wtv.patch(twin, layers="1,7,13,19", **forced),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems", help="GSM8K, whose solutions allow new numbers")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--count", type=int, default=4, help="problems")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    model = wtv.load_model(args.model, device="cpu", dtype=args.dtype)
    print(f"{len(model.anatomy.blocks)} blocks.")  # finding them also reads the weights from disk
    rate, records = matrix_rate(model.dtype), []
    with tempfile.TemporaryDirectory() as folder:
        runs = jobs(model, args.problems, args.count, Path(folder))
        for name in args.jobs:
            found = measure(model, runs[name])
            times = {"start_up": found["seconds"] - found["batches"], "batches": found["batches"]}
            share = found["flop"] / found["batches"] / rate
            records.append({"job": name, "tokens": found["tokens"], **times, "share": share})
    emit(records, as_json=False)
    print(f"The matrix rate is {rate / 1e9:.0f} GFLOP/s.")


if __name__ == "__main__":
    main()

"""The gain of tiled weights on a CPU: the same greedy answers with them and without.

    python -m scripts.bench.speedups PROBLEMS [--model M] [--rows 1 8 48]

The runs alternate, and each time is the best of `--repeats`, in CPU seconds. It covers tuning, the
prefill and the steps, and leaves out loading and the self-check. Run it on one thread.
"""

import argparse
import time
from contextlib import nullcontext
from unittest.mock import patch

from scripts.bench.generate import prompts_of
from scripts.support.generation import ids_of
from wtv.cli.common import emit
from wtv.engine.model.source import open_model
from wtv.engine.tuning import tiling
from wtv.options import ModelOptions, Sampling

WITHOUT = {
    "nothing": nullcontext,
    "tiled weights": lambda: patch.object(tiling, "tiled_weights", lambda _: nullcontext(False)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--max-new-tokens", type=int, default=96)
    parser.add_argument("--repeats", type=int, default=2)
    args, table = parser.parse_args(), []
    source = open_model(args.model, ModelOptions(device="cpu"))
    model, prompts = source.load(), prompts_of(source, args.problems, max(args.rows))
    ids_of(model, [prompts[0][-4:]], Sampling(tiling.LEAST_STEPS))  # records the self-checks
    for rows in args.rows:
        seconds, answers = {name: [] for name in WITHOUT}, {}
        for name in list(WITHOUT) * args.repeats:
            start = time.process_time()
            with WITHOUT[name]():
                sampling = Sampling(args.max_new_tokens)
                answers[name] = ids_of(model, prompts[:rows], sampling, end_ids=())
            seconds[name].append(time.process_time() - start)
        for name, times in seconds.items():
            record = {"rows": rows, "without": name, "seconds": min(times)}
            record["times as long"] = min(times) / min(seconds["nothing"])
            table.append(record | {"same answers": answers[name] == answers["nothing"]})
    emit(table, as_json=False)


if __name__ == "__main__":
    main()

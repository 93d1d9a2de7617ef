"""Greedy answers by wtv, beside vLLM and beside transformers' own `generate` in batches of 32.

    python -m scripts.bench.generate PROBLEMS --model M --vllm ENVIRONMENT/bin/python

vLLM runs through the Python of an environment of its own, built for the same device. It goes
first, so that each engine has the device to itself. Every engine gets the same token ids.
`start-up` is loading, tuning and checking, and `seconds` is the prefill and the steps.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from scripts.support import vllm_peer
from scripts.support.generation import by_transformers, ids_of
from wtv.cli.common import emit
from wtv.engine.generate import loop
from wtv.engine.model.loading import choose_device, choose_precision
from wtv.engine.model.source import ModelSource, open_model
from wtv.engine.text.encoding import encode
from wtv.engine.text.prompts import PromptStyle
from wtv.jobs.solve.command import instructed
from wtv.options import ModelOptions, Sampling
from wtv.problems.read import read_problems

Rows = list[list[int]]
CLOCKS = {"wall": "perf_counter", "cpu": "process_time"}


@dataclass(frozen=True)
class Timing:
    start_up: float
    seconds: float
    answers: Rows


def prompts_of(source: ModelSource, problems: str, limit: int) -> Rows:
    """The token ids that `wtv solve` gives the model."""
    texts = read_problems(problems, limit=limit).texts
    style = instructed(PromptStyle(), None, None)
    tokens = encode(source.tokenizer, style.render(source.tokenizer, texts))
    return [tokens[row].tolist() for row in range(len(texts))]


def end_ids(source: ModelSource) -> list[int]:
    saved = source.checkpoint.generation_settings.get("eos_token_id") or []
    return sorted({source.tokenizer.eos_token_id, *np.ravel(saved).tolist()})


def time_vllm(source: ModelSource, prompts: Rows, options: Any) -> Timing:
    job = {
        "model": options.model,
        "dtype": choose_precision(source.checkpoint, source.options),
        "prompts": prompts,
        "limit": options.max_new_tokens,
        "end_ids": end_ids(source),
        "eager": options.vllm_eager,
        "clock": CLOCKS[options.clock],
    }
    preload = {"LD_PRELOAD": options.vllm_preload} if options.vllm_preload else {}
    with tempfile.TemporaryDirectory() as folder:
        job_file, out = Path(folder, "job.json"), Path(folder, "timing.json")
        job_file.write_text(json.dumps(job), encoding="utf-8")
        command = [options.vllm, "-P", vllm_peer.__file__, job_file, out]
        subprocess.run(command, env=os.environ | preload, check=True)
        return Timing(**json.loads(out.read_text(encoding="utf-8")))


def time_wtv(source: ModelSource, prompts: Rows, options: Any) -> Timing:
    clock, run = getattr(time, CLOCKS[options.clock]), loop._run
    marks = [clock()]

    def marked(*arguments: Any) -> Any:
        marks.append(clock())
        return run(*arguments)

    sampling = Sampling(options.max_new_tokens)
    if choose_device(options.device) != "cpu":  # builds the kernels, as vLLM's start-up does
        ids_of(source.load(), prompts, Sampling(8))
    with patch.object(loop, "_run", marked):
        answers = ids_of(source.load(), prompts, sampling, end_ids=end_ids(source))
    return Timing(marks[-1] - marks[0], clock() - marks[-1], answers)


def time_transformers(source: ModelSource, prompts: Rows, options: Any) -> Timing:
    clock = getattr(time, CLOCKS[options.clock])
    start = clock()
    by_transformers(source.load(), prompts[:1], 2)
    ready = clock()
    answers = by_transformers(source.load(), prompts, options.max_new_tokens)
    return Timing(ready - start, clock() - ready, answers)


def arguments() -> Any:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems")
    parser.add_argument("--model", required=True)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--limit", type=int, default=96)
    parser.add_argument("--max-new-tokens", type=int, default=160)
    parser.add_argument("--vllm", metavar="PYTHON", help="a Python that can import vLLM")
    parser.add_argument("--vllm-eager", action="store_true", help="without its compiler and graphs")
    parser.add_argument("--vllm-preload", metavar="LIBRARIES", help="its LD_PRELOAD")
    parser.add_argument("--transformers", action="store_true", help="time its `generate` too")
    parser.add_argument(
        "--clock", choices=CLOCKS, default="wall", help="cpu is for one thread of a shared machine"
    )
    return parser.parse_args()


def main() -> None:
    options = arguments()
    source = open_model(options.model, ModelOptions(device=options.device, dtype=options.dtype))
    prompts = prompts_of(source, options.problems, options.limit)
    timings = {"vLLM": time_vllm(source, prompts, options)} if options.vllm else {}
    timings["wtv"] = time_wtv(source, prompts, options)
    if options.transformers:
        timings["transformers"] = time_transformers(source, prompts, options)
    records = []
    for name, timing in timings.items():
        count = sum(map(len, timing.answers))
        same = sum(a == b for a, b in zip(timing.answers, timings["wtv"].answers, strict=True))
        times = {"start-up": timing.start_up, "seconds": timing.seconds}
        rate = {"new tokens": count, "tokens/s": count / timing.seconds}
        records.append({"engine": name, **times, **rate, "answers as wtv's": same})
    print(f"{sum(map(len, prompts)):,} prompt tokens, {torch.get_num_threads()} threads")
    emit(records, as_json=False)


if __name__ == "__main__":
    main()

"""gpu_check.py's part "benchmarks": transformers as a peer, other workloads, and a 1.5B model."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch

from scripts.gpu.speed import SYSTEM, Bench, extraction, generation, measured, random_text
from scripts.support import peers
from scripts.support.checks import Check, row
from scripts.support.generation import by_transformers
from scripts.support.measure import errors, read_back
from wtv.engine.tuning.swap import without_cudnn_attention

MOST_COMMAND_SECONDS = 20
MOST_SHARED_TIME = 0.70
PEER_ROWS = 512  # the peers are slow, so their time is scaled up from this many rows


def beside_transformers(bench: Bench) -> Iterator[Check]:
    """cuDNN's attention may be what slows the peers, so each gets the better of two times."""
    bench.seconds(bench.problems()[:PEER_ROWS])  # builds the kernels
    seconds = bench.seconds(bench.problems())
    rows, states = read_back(bench.out)
    some = rows[:PEER_ROWS]
    scale = sum(map(len, rows)) / sum(map(len, some))
    methods = peers.plain_methods(bench.model.trunk, batch=16, budget=16384)
    for name, least in (("padded batches", 3.0), ("sorted batches", 1.0)):
        times = []
        for attention in (nullcontext, without_cudnn_attention):
            with attention():
                taken, theirs = peers.timed(methods[name], some)
            times.append(taken * scale)
        ratio = min(times) / seconds
        apart = np.median(errors(theirs, states[: len(some)]))
        yield bench.row(f"times {name}", ratio, f">= {least}", ratio >= least)
        yield bench.row(f"{name}, time with cuDNN over time without", times[0] / times[1])
        yield row(f"{bench.name}: difference from {name}", apart, "< 0.1", apart < 0.1)


def shared_beginnings(bench: Bench) -> Check:
    """Eight rows that share their first half, beside eight that share only the template."""
    rng = np.random.default_rng(0)
    half, groups = (40, 1) if bench.tiny else (200, 48)
    beginnings = [random_text(rng, half) for _ in range(8 * groups)]
    apart = [beginning + random_text(rng, half) for beginning in beginnings]
    together = [beginnings[n // 8] + random_text(rng, half) for n in range(8 * groups)]
    ratio = bench.seconds(together) / bench.seconds(apart)
    target = f"<= {MOST_SHARED_TIME}"
    return bench.row("time with shared halves", ratio, target, ratio <= MOST_SHARED_TIME)


def whole_command(bench: Bench) -> Check:
    """From a saved model in the page cache, with Triton's kernels built by an earlier run."""
    with tempfile.TemporaryDirectory() as scratch:
        saved, problems = Path(scratch, "model"), Path(scratch, "problems.jsonl")
        bench.model.module.save_pretrained(saved)
        bench.model.tokenizer.save_pretrained(saved)
        problems.write_text("".join(json.dumps({"problem": p}) + "\n" for p in bench.problems()))
        torch.cuda.empty_cache()
        command = [sys.executable, "-m", "wtv", "extract", problems, "--model", saved]
        command += ["--out", Path(scratch, "dump.h5"), "--system", SYSTEM]
        command += ["--device", str(bench.model.device)]
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=sys.stderr)
        seconds = time.perf_counter() - start
    target = f"<= {MOST_COMMAND_SECONDS}"
    return bench.row("whole command, seconds", seconds, target, seconds <= MOST_COMMAND_SECONDS)


def other_generation(bench: Bench) -> Iterator[Check]:
    nucleus, rate = {"temperature": 0.6, "top_p": 0.95}, bench.generation_rate
    rate(8, 8, **nucleus)  # builds the kernels
    yield bench.row("256 x 256 with top-p, tokens/s", rate(256, 256, **nucleus))
    yield bench.row("the same with top-k, tokens/s", rate(256, 256, top_k=20, **nucleus))
    yield bench.row("32 x 1,024, tokens/s", rate(32, 1024))
    start = time.perf_counter()
    answers = by_transformers(bench.model, bench.prompts()[:256], 3 if bench.tiny else 256, 256)
    seconds = time.perf_counter() - start
    yield bench.row("256 x 256 by transformers, tokens/s", sum(map(len, answers)) / seconds)


def rows(device: str, tiny: bool) -> Iterator[Check]:
    checks = [beside_transformers, shared_beginnings, whole_command, other_generation]
    yield from measured("8B", checks, device, tiny)
    if not tiny:
        yield from measured("1.5B", [extraction, generation, beside_transformers], device, tiny)

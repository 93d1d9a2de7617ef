"""gpu_check.py's part "speed": extraction in bfloat16, with random weights in real shapes.

The problems are random text, as many and as long as Omni-MATH's. All layers go to disk.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import wtv
from scripts.gpu.extraction import HEADS, chat_tokenizer
from scripts.support import peers
from scripts.support.checks import Check, guarded, row
from scripts.support.measure import errors, matrix_rate, read_back, timed_wtv, useful_flop
from scripts.support.offline import LLAMA_3_8B, QWEN_2_5_1_5B, config, in_memory
from wtv.engine.tuning.swap import without_cudnn_attention

PROBLEM_COUNT = 2821
MEDIAN_LENGTH, LENGTH_SIGMA = 65, 0.58  # in tokens, as a log-normal
SYSTEM = "Be brief"  # with it the template has 24 shared tokens, as many as SmolLM2's
LEAST_SHARE = {"8B": 0.80, "1.5B": 0.55}
MOST_COMMAND_SECONDS = 20
MOST_SHARED_TIME = 0.70
PEER_ROWS = 512  # the peers are slow, so their time is scaled up from this many rows


@dataclass(frozen=True)
class Bench:
    """One model, and the means to time it. At a toy size, no speed is judged."""

    name: str
    model: Any
    folder: Path
    rate: float  # of a large matrix product, in FLOP/s
    tiny: bool

    @property
    def out(self) -> Path:
        return self.folder / "speed.h5"

    def problems(self) -> list[str]:
        rng = np.random.default_rng(0)
        count = 24 if self.tiny else PROBLEM_COUNT
        lengths = rng.lognormal(np.log(MEDIAN_LENGTH), LENGTH_SIGMA, count).astype(int) + 1
        return [random_text(rng, length) for length in lengths]

    def seconds(self, problems: list[str], **options: Any) -> float:
        return timed_wtv(problems, self.model, self.out, system=SYSTEM, **options)

    def row(self, check: str, value: Any, target: str | None = None, ok: Any = None) -> Check:
        return row(f"extract {self.name}: {check}", value, target, None if self.tiny else ok)


def random_text(rng: np.random.Generator, length: int) -> str:
    return rng.integers(ord("a"), ord("z") + 1, length, dtype=np.uint8).tobytes().decode()


def share_of_the_matrix_rate(bench: Bench) -> Iterator[Check]:
    problems = bench.problems()
    (record,) = wtv.extract(problems[:512], model=bench.model, out=bench.out, overwrite=True)
    ran = f"{record['path']}, {record['blocks']}"
    yield bench.row("path", ran, "packed, fused", ran == "packed, fused")
    seconds = bench.seconds(problems)
    rows, states = read_back(bench.out)
    share = useful_flop(bench.model, rows) / seconds / bench.rate
    least = LEAST_SHARE[bench.name]
    yield bench.row("seconds", seconds)
    yield bench.row("tokens/s", sum(map(len, rows)) / seconds)
    yield bench.row("share of the matrix rate", share, f">= {least}", share >= least)
    yield from beside_transformers(bench, rows, states, seconds)


def beside_transformers(
    bench: Bench, rows: list[list[int]], states: np.ndarray, seconds: float
) -> Iterator[Check]:
    """cuDNN's attention may be what slows the peers, so each gets the better of two times."""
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
        yield row(f"extract {bench.name}: difference from {name}", apart, "< 0.1", apart < 0.1)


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


def checks_of(name: str, settings: Any, device: str, tiny: bool, rate: float) -> Iterator[Check]:
    with torch.device(device):
        module = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)
    with tempfile.TemporaryDirectory() as folder:
        model = in_memory(module, chat_tokenizer(), Path(folder))
        bench = Bench(name, model, Path(folder), rate, tiny)
        checks = [share_of_the_matrix_rate]
        if name == "8B":
            checks += [shared_beginnings, whole_command]
        for check in checks:
            yield from guarded(f"extract {name}: {check.__name__}", partial(check, bench))


def rows(device: str, tiny: bool) -> Iterator[Check]:
    transformers.logging.disable_progress_bar()
    rate = matrix_rate(torch.device(device), torch.bfloat16, seconds=0.1 if tiny else 2)
    yield row("matrix rate, TFLOP/s", rate / 1e12)
    shapes = {"8B": config("llama", **LLAMA_3_8B), "1.5B": config("qwen2", **QWEN_2_5_1_5B)}
    if tiny:
        shapes = {"8B": config("llama", **HEADS)}
    for name, settings in shapes.items():
        yield from guarded(
            f"extract {name}", partial(checks_of, name, settings, device, tiny, rate)
        )

"""gpu_check.py's part "speed": an 8B model in bfloat16, with random weights in a real shape.

The problems are random text. Extraction and scoring get as many and as long as Omni-MATH's, and
all layers go to disk. Generation gets as many and as long as GSM8K's.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import wtv
from scripts.gpu.extraction import HEADS, chat_tokenizer
from scripts.support.checks import Check, guarded, row
from scripts.support.generation import ids_of, watched
from scripts.support.measure import matrix_rate, read_back, timed_wtv, useful_flop
from scripts.support.offline import LLAMA_3_8B, QWEN_2_5_1_5B, config, in_memory
from wtv.engine.generate.choice import Speedups
from wtv.engine.score import score_tokens, standard_scores
from wtv.options import Sampling
from wtv.problems.tokens import Tokens

SHAPES = {"8B": ("llama", LLAMA_3_8B), "1.5B": ("qwen2", QWEN_2_5_1_5B)}
PROBLEM_COUNT = 2821
MEDIAN_LENGTH, LENGTH_SIGMA = 65, 0.58  # in tokens, as a log-normal
SYSTEM = "Be brief"  # with it the template has 24 shared tokens, as many as SmolLM2's
LEAST_SHARE = {"8B": 0.80, "1.5B": 0.55}
PROMPT_COUNT, TEMPLATE_TOKENS = 1319, 24
MEDIAN_PROMPT, PROMPT_SIGMA = 85, 0.25  # behind the template, as a log-normal
LEAST_TOKENS_A_SECOND = {"8B": 21_000}
FASTEST = Speedups(kernels=True, fused=True, graphs=True)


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

    def prompts(self) -> list[list[int]]:
        rng = np.random.default_rng(0)
        count = 4 if self.tiny else PROMPT_COUNT
        lengths = rng.lognormal(np.log(MEDIAN_PROMPT), PROMPT_SIGMA, count).astype(int)
        template = rng.integers(3, 259, TEMPLATE_TOKENS).tolist()
        return [template + rng.integers(3, 259, length).tolist() for length in lengths]

    def generation_rate(self, count: int, new_tokens: int, **sampling: Any) -> float:
        """New tokens a second, with the self-check, the prefill and capturing the graphs."""
        prompts, options = (
            self.prompts()[:count],
            Sampling(3 if self.tiny else new_tokens, **sampling),
        )
        start = time.perf_counter()
        answers = ids_of(self.model, prompts, options, end_ids=())
        return sum(map(len, answers)) / (time.perf_counter() - start)

    def row(self, check: str, value: Any, target: str | None = None, ok: Any = None) -> Check:
        return row(f"{self.name}: {check}", value, target, None if self.tiny else ok)


def random_text(rng: np.random.Generator, length: int) -> str:
    return rng.integers(ord("a"), ord("z") + 1, length, dtype=np.uint8).tobytes().decode()


def extraction(bench: Bench) -> Iterator[Check]:
    problems = bench.problems()
    (record,) = wtv.extract(problems[:512], model=bench.model, out=bench.out, overwrite=True)
    ran = f"{record['path']}, {record['blocks']}"
    yield bench.row("extraction's path", ran, "packed, fused", ran == "packed, fused")
    seconds = bench.seconds(problems)
    rows, _ = read_back(bench.out)
    share = useful_flop(bench.model, rows) / seconds / bench.rate
    least = LEAST_SHARE[bench.name]
    yield bench.row("extraction, seconds", seconds)
    yield bench.row("extraction, tokens/s", sum(map(len, rows)) / seconds)
    yield bench.row("share of the matrix rate", share, f">= {least}", share >= least)


def generation(bench: Bench) -> Iterator[Check]:
    # Each new number of splits is a kernel of its own, so the judged run is the second.
    with watched() as run:
        first = bench.generation_rate(PROMPT_COUNT, 256)
    yield bench.row("speed-ups of a step", str(run.speedups), "all", run.speedups == FASTEST)
    yield bench.row("1,319 x 256 with building the kernels, tokens/s", first)
    if least := LEAST_TOKENS_A_SECOND.get(bench.name):
        rate = bench.generation_rate(PROMPT_COUNT, 256)
        yield bench.row("1,319 x 256, tokens/s", rate, f">= {least}", rate >= least)


def scoring(bench: Bench) -> Check:
    tokens = Tokens.join(bench.model.tokenizer(["Q: " + p for p in bench.problems()]).input_ids)
    start = time.perf_counter()
    scored = score_tokens(bench.model, tokens, np.ones(len(tokens), int), standard_scores)
    count = sum(len(values) for _, values in scored)
    return bench.row("scoring, tokens/s", count / (time.perf_counter() - start))


def measured(name: str, checks: list[Callable], device: str, tiny: bool) -> Iterator[Check]:
    """The rows of `checks`, for the model of this name in `SHAPES`."""
    transformers.logging.disable_progress_bar()
    rate = matrix_rate(torch.device(device), torch.bfloat16, seconds=0.1 if tiny else 2)
    yield row("matrix rate, TFLOP/s", rate / 1e12)
    kind, sizes = SHAPES[name]
    settings = config(kind, **(HEADS if tiny else sizes))
    with torch.device(device):
        module = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)
    with tempfile.TemporaryDirectory() as folder:
        model = in_memory(module, chat_tokenizer(), Path(folder))
        bench = Bench(name, model, Path(folder), rate, tiny)
        for check in checks:
            yield from guarded(f"{name}: {check.__name__}", partial(check, bench))


def rows(device: str, tiny: bool) -> Iterator[Check]:
    return measured("8B", [extraction, generation, scoring], device, tiny)

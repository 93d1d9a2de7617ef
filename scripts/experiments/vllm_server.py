"""Run solve, extraction, trace and scoring against a real vLLM server, beside a local run.

    python -m scripts.experiments.vllm_server /path/to/vllm gsm8k-test.jsonl agreement
    python -m scripts.experiments.vllm_server /path/to/vllm gsm8k-test.jsonl speed

It serves SmolLM2-135M-Instruct on loopback, in float32. It prints each check, and ends with status
1 if any has failed.
"""

import argparse
import os
import random
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import openai
import pandas as pd
from huggingface_hub import snapshot_download

import wtv
from scripts.support.servers import Check, agree, is_healthy, report, rows_of, solved
from wtv.jobs.handle.opening import open_handle
from wtv.options import EndpointOptions, ModelOptions
from wtv.problems.read import read_problems
from wtv.problems.tokens import Tokens

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAME = "smol"
CONTEXT, SCORED = 1024, 24
REQUESTS, NEW_TOKENS = 48, 24
NATS = 1e-3
# transformers gives this text other ids than the model's tokenizer.json does.
STEPS = {"problem": "Do these steps:\n\n1. Add 12 and 30.\n\n2. Halve it.", "answer": "21"}


@contextmanager
def serving(vllm: Path, folder: Path, work: Path) -> Iterator[tuple[dict, Callable[[], None]]]:
    """Yield the keywords that send a wtv function to the server, and a function that kills it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [vllm, "serve", folder, "--served-model-name", NAME, "--dtype", "float32"]
    command += ["--host", "127.0.0.1", "--port", port]
    command += ["--max-model-len", CONTEXT, "--enforce-eager"]
    with (work / "server.log").open("w") as log:
        server = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, process_group=0)

    def kill() -> None:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)

    try:
        while not is_healthy(port):
            if server.poll() is not None:
                raise SystemExit(f"vLLM did not start:\n{(work / 'server.log').read_text()}")
            time.sleep(0.2)
        yield {"model": NAME, "base_url": f"http://127.0.0.1:{port}/v1"}, kill
    except Exception:
        print(f"The end of vLLM's log:\n{(work / 'server.log').read_text()[-20_000:]}")
        raise
    finally:
        kill()
        server.wait()


def short_problems(path: Path, count: int) -> list[dict[str, str]]:
    """The shortest, which cost the least, in a fixed random order."""
    problems = read_problems(path)
    pairs = zip(problems.texts, problems.cells("answer"), strict=True)
    rows = sorted(({"problem": text, "answer": answer} for text, answer in pairs), key=_length)
    return random.Random(0).sample(rows[:count], count)


def _length(row: dict[str, str]) -> int:
    return len(row["problem"])


def dumped_ids(answers: Path, model: Any) -> list[list[int]]:
    dump = answers.with_suffix(".h5")
    wtv.extract(answers, model=model, out=dump, layers="0", overwrite=True)
    with wtv.open(dump) as states:
        return [states.token_ids(row).tolist() for row in range(len(states))]


def ids_that_run(place: dict, row: dict[str, Any], end: int) -> list[int]:
    """As the server tells them to another client."""
    reply: Any = openai.OpenAI(base_url=place["base_url"], api_key="none").chat.completions.create(
        model=NAME,
        messages=row["model_prompt"],
        temperature=0,
        max_tokens=row["settings"]["max_new_tokens"],
        extra_body={"return_token_ids": True},
    )
    return reply.prompt_token_ids + [token for token in reply.choices[0].token_ids if token != end]


def check_ids(model: Any, place: dict, problems: list[dict], work: Path) -> Iterator[Check]:
    out, asked = work / "answers.jsonl", [STEPS, problems[0]]
    rows = solved(out, asked, temperature=0, **place)
    expected = [ids_that_run(place, row, model.tokenizer.eos_token_id) for row in rows]
    yield "the dump holds exactly the server's ids", dumped_ids(out, model) == expected

    local = solved(work / "local.jsonl", asked, model=model)
    differ = local[0]["prompt_tokens"] != rows[0]["prompt_tokens"]
    print(f"        (the server's own tokenizer {'differs' if differ else 'agrees'} on one prompt)")
    served = solved(out, asked, tokenizer=model.name, **place)
    same = agree(local, served, "model_prompt", "model_generation", "model_token_ids")
    is_same_dump = dumped_ids(out, model) == dumped_ids(work / "local.jsonl", model)
    yield "with --tokenizer, the answers and the dump equal the local ones", same and is_same_dump


def largest_gap(ours: pd.DataFrame, theirs: pd.DataFrame, pattern: str) -> float:
    own = ours.filter(regex=pattern).astype(float).dropna(axis=1, how="all")
    other = theirs[own.columns].astype(float)
    if own.empty or not own.isna().equals(other.isna()):
        return np.inf
    return float((own - other).abs().max(axis=None))


def check_trace(model: Any, place: dict, work: Path) -> Iterator[Check]:
    text = "First add them: 12 + 30 = 42. Half of 42 is 21. The final answer is \\boxed{21}."
    answers = [STEPS | {"model_generation": text}]
    ours, theirs = (
        wtv.trace(answers, out=work / "trace.csv", cuts=3, overwrite=True, **source).table
        for source in ({"model": model}, place | {"tokenizer": model.name})
    )
    gap = largest_gap(ours, theirs, "^logp_")
    yield f"a trace's log-probabilities are within {gap:.1e} nats an answer", gap < NATS
    yield "its ranks are the local ones", largest_gap(ours, theirs, "^rank_") == 0


def check_scores(model: Any, place: dict, problems: list[dict]) -> Iterator[Check]:
    endpoint, texts = EndpointOptions(place["base_url"]), [row["problem"] for row in problems]
    both = [
        open_handle(model, ModelOptions()),
        open_handle(NAME, ModelOptions(), endpoint, model.name),
    ]
    tokens = Tokens.join(model.tokenizer(texts).input_ids)
    ours, theirs = (dict(handle.score(tokens, np.ones(len(texts), int))) for handle in both)
    gap = max(np.abs(ours[row].log_p - theirs[row].log_p).max() for row in ours)
    yield f"the problems' log-probabilities are within {gap:.1e} nats a token", gap < NATS
    ours, theirs = (dict(handle.greedy(texts[:2], [8, 8], log_p=True)) for handle in both)
    pairs = [(ours[row]["token_logprobs"], theirs[row]["token_logprobs"]) for row in ours]
    gap = max(np.abs(np.subtract(*pair)).max() for pair in pairs)
    yield f"those of greedy answers are within {gap:.1e}", gap < NATS


def check_limits(model: Any, place: dict, work: Path) -> Iterator[Check]:
    out, by_ids = work / "answers.jsonl", place | {"tokenizer": model.name}
    counting = [{"problem": "one two three " * 338}]
    raw = {"prompt": "raw", "instruction": "", "temperature": 0, "max_new_tokens": None}
    (row,) = solved(out, counting, **raw, **place)
    length = row.get("prompt_tokens", 0) + row.get("completion_tokens", 0)
    yield "a raw answer with the default limit ends with the context", length == CONTEXT
    whole = solved(out, [STEPS], **by_ids)
    solved(out, [STEPS], max_new_tokens=5, **by_ids)
    wtv.solve([STEPS], out=out, max_new_tokens=16, **by_ids)
    yield "a higher limit continues an answer to that of one run", rows_of(out) == whole


def agreement(vllm: Path, folder: Path, path: Path, work: Path) -> Iterator[Check]:
    problems, model = short_problems(path, SCORED), wtv.load_model(folder, device="cpu")
    with serving(vllm, folder, work) as (place, _):
        yield from check_ids(model, place, problems, work)
        yield from check_trace(model, place, work)
        yield from check_scores(model, place, problems)
        yield from check_limits(model, place, work)


def all_at_once(place: dict, rows: list[dict[str, Any]]) -> float:
    """New tokens a second, with every row's request on its way from the start."""
    client = openai.OpenAI(base_url=place["base_url"], api_key="none")

    def tokens(row: dict[str, Any]) -> int:
        request = {"messages": row["model_prompt"], "temperature": 0, "max_tokens": NEW_TOKENS}
        reply: Any = client.chat.completions.create(model=NAME, **request)
        return reply.usage.completion_tokens

    start = time.perf_counter()
    with ThreadPoolExecutor(len(rows)) as threads:
        return sum(threads.map(tokens, rows)) / (time.perf_counter() - start)


def by_wtv(place: dict, problems: list[dict], out: Path, **options: Any) -> float:
    start = time.perf_counter()
    rows = solved(out, problems, temperature=0, max_new_tokens=NEW_TOKENS, **place, **options)
    return sum(row["completion_tokens"] for row in rows) / (time.perf_counter() - start)


def stored_before_a_kill(run: Callable[[], Any], kill: Callable[[], None], out: Path) -> list[dict]:
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(run)
        while not running.done() and not (out.exists() and out.read_bytes().count(b"\n") >= 4):
            time.sleep(0.05)
        kill()
        running.result()
    return [row for row in rows_of(out) if row["model_generation"] is not None]


def speed(vllm: Path, original: Path, path: Path, work: Path) -> Iterator[Check]:
    problems, out = short_problems(path, REQUESTS), work / "answers.jsonl"
    slowly = {"out": work / "killed.jsonl", "max_new_tokens": 8, "concurrency": 4, "retries": 1}
    slowly["temperature"] = 0  # vLLM's CPU build crashes when it splits a seeded sample's prompt
    with serving(vllm, original, work) as (place, kill):
        # A warm-up, so that no side is the first to meet a prompt.
        rows = solved(out, problems, temperature=0, max_new_tokens=1, **place)
        rates = [(all_at_once(place, rows), by_wtv(place, problems, out)) for _ in range(2)]
        best, own = np.mean(rates, axis=0)
        found = f"{own:.0f} tokens a second, {own / best:.0%} of the {best:.0f} of all at once"
        yield f"default options give {found}", own >= 0.9 * best
        few = by_wtv(place, problems[:8], out, concurrency=8)
        print(f"        (8 at a time give {few:.0f})")
        run = partial(wtv.solve, problems[:16], **place, **slowly)
        stored = stored_before_a_kill(run, kill, work / "killed.jsonl")
    with serving(vllm, original, work) as (place, _):
        counts = wtv.solve(problems[:16], **place, **slowly)
    is_kept = all(row in rows_of(work / "killed.jsonl") for row in stored)
    yield f"a kill of the server loses none of {len(stored)} stored answers", is_kept
    is_whole = len(stored) < counts["answers"] == 16
    yield "the run resumes to its end at a new server, on another port", is_whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", type=Path, help="the program vllm")
    parser.add_argument("problems", type=Path, help="a file with 48 problems or more")
    parser.add_argument("part", choices=["agreement", "speed"])
    given = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
    patterns = ["*.json", "*.txt", "model.safetensors"]
    original = Path(snapshot_download(MODEL, allow_patterns=patterns))
    part = agreement if given.part == "agreement" else speed
    with tempfile.TemporaryDirectory() as work:
        report(part(given.vllm, original, given.problems, Path(work)))


if __name__ == "__main__":
    main()

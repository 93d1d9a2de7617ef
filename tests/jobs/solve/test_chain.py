"""The whole chain on real parts: SmolLM2, locally and behind `transformers serve`."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest
from fake_api import read_rows

import wtv
from wtv.problems.generate import SAMPLE

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def transformers_serve(log, port):
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", MODEL]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]

    def ready():
        deadline = time.monotonic() + 300
        while server.poll() is None and time.monotonic() < deadline:
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    return f"http://127.0.0.1:{port}/v1"
            time.sleep(0.1)
        pytest.fail(f"The server did not start:\n{log.read_text()}")

    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output) as server,
    ):
        try:
            yield ready
        finally:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(server.pid).children(recursive=True):
                    child.kill()
            server.kill()


@pytest.mark.slow
def test_from_problems_to_report(cli, tmp_path, port):
    local, served, graded, dump, page = (
        tmp_path / name for name in ("l.jsonl", "s.jsonl", "g.jsonl", "d.h5", "r.html")
    )
    # WTV_CHAIN_TOKENS=200 lets the answers run to their end.
    length = os.environ.get("WTV_CHAIN_TOKENS", 6)
    solve = ["solve", SAMPLE, "--model", MODEL, "--limit", 8, "--temperature", 0]
    solve += ["--max-new-tokens", length]
    cli(*solve, "--out", local, "--device", "cpu")
    with transformers_serve(tmp_path / "server.log", port) as ready:
        cli(*solve, "--out", served, "--base-url", ready(), "--concurrency", 2)
    ours, theirs = read_rows(local), read_rows(served)
    assert len(ours) == 8 and all(row["model_generation"] for row in ours)
    for column in ("problem", "model_generation", "prompt_tokens", "finish_reason"):
        assert [row[column] for row in ours] == [row[column] for row in theirs]

    cli("grade", served, "--out", graded)
    overall = json.loads(cli("accuracy", graded, "--json").stdout)[0]
    verdicts = [row["correct"] for row in read_rows(graded)]
    assert [overall[name] for name in ("n", "correct", "undecided")] == [
        8,
        verdicts.count(True),
        verdicts.count(None),
    ]

    cli("extract", served, "--model", MODEL, "--out", dump, "--layers", "0,1")
    with wtv.open(dump) as states:
        prompts = states.tokens[states.tokens["role"] != "response"].groupby("problem")["text"]
        assert prompts.agg("".join).tolist() == [row["model_prompt"] for row in ours]
        assert not np.allclose(states.states("1", "response_last"), states.states("1", "last"))
    cli("report", dump, "--labels", graded, "--out", page)
    assert "Accuracy" in page.read_text(encoding="utf-8")

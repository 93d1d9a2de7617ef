"""scripts/gpu_check.py on a CPU, so that it does not fail for the first time on a GPU."""

import json
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest

from scripts import gpu_check
from scripts.gpu import benchmarks, extraction, scoring, speed
from wtv.engine import pooling
from wtv.engine.generate import choice

# Stands in for a part. It starts a process of its own, reports both, and then hangs.
HANGING = """
import os, subprocess, sys, threading, time
from pathlib import Path
from scripts import gpu_check
threading.Thread(target=gpu_check._end_with_parent).start()
child = subprocess.Popen(["sleep", "600"])
gpu_check.record(gpu_check.row("processes", [os.getpid(), child.pid]), Path(sys.argv[1]))
time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "last_row"),
    [
        (extraction, "extract: out of memory"),
        (scoring, "score: llama float32"),
        (speed, "8B: scoring, tokens/s"),
        (benchmarks, "8B: 256 x 256 by transformers, tokens/s"),
    ],
)
def test_a_part_at_a_tiny_size(part, last_row):
    table = list(part.rows("cpu", tiny=True))
    assert [check for check in table if check["ok"] is False] == []
    assert table[-1]["check"] == last_row


def test_it_fails_on_wrong_states(monkeypatch):
    monkeypatch.setattr(pooling, "SINK_FACTOR", 1.0)
    assert not extraction.judge("llama", extraction.Case(dtype="float32"), "cpu")["ok"]


@pytest.mark.slow
def test_its_lack_of_memory_spares_the_self_check(tmp_path, monkeypatch, caplog):
    generation = pytest.importorskip("scripts.gpu.generation")
    monkeypatch.setitem(choice.CHECK_COPIES, "cpu", choice.CHECK_COPIES["cuda"])
    case = replace(generation.cases("cuda", tiny=False)["out of memory"], speedups=None)
    assert generation.judge("", case, "cpu", False, tmp_path)["ok"]
    assert "rows a batch" in caplog.text and "self-check" not in caplog.text


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_part_that_dies_or_hangs_hides_no_other(tmp_path, monkeypatch):
    code = {"speed": "raise SystemExit(9)", "fused": "import time; time.sleep(600)"}
    code["kernels"] = "raise SystemExit(7)"
    monkeypatch.setattr(gpu_check, "command_of", lambda part, _: [sys.executable, "-c", code[part]])
    monkeypatch.setitem(gpu_check.LONGEST_SILENCE, "cuda", 3)
    out = tmp_path / "rows.jsonl"
    assert gpu_check.main(["--only", *code, "--out", str(out)]) == 1
    assert gpu_check.main(["--only", "speed", "--out", str(out), "--seconds", "0"]) == 1
    assert [check["value"] for check in rows_of(out)] == [
        *("ended with status 9", "stopped unfinished", "ended with status 7"),
        "no time left",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_its_rows_outlast_it_and_its_processes_do_not(ending, tmp_path, monkeypatch):
    out = tmp_path / "rows.jsonl"
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = f"""
import signal, sys
from scripts import gpu_check
signal.signal(signal.SIGINT, signal.default_int_handler)
gpu_check.command_of = lambda part, args: [sys.executable, "-c", {HANGING!r}, args.out]
gpu_check.main(["--out", {str(out)!r}])
"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=gpu_check.ROOT) as check:
        while not (out.exists() and out.stat().st_size):
            assert check.poll() is None
            time.sleep(0.05)
        check.send_signal(ending)
    pids, deadline = rows_of(out)[0]["value"], time.monotonic() + 30
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)

"""Real processes: signals, several workers, and peak memory."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from click.testing import CliRunner

import wtv
from scripts.support.workers import forked
from wtv.cli.extract import extract as command
from wtv.jobs.extract import token_positions, worker
from wtv.store import resume
from wtv.store.create import Layout
from wtv.store.reader import Dump
from wtv.store.writer import Writer

pytestmark = pytest.mark.slow

BIN = Path(sys.executable).parent
LARGE_BATCHES = ("--batch-tokens", "1024")


def slowly(arguments):
    """The command, with each batch slowed down so that the run is surely caught midway.

    Returns its status, and what it printed to stderr.
    """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    real = worker.capture
    worker.capture = lambda *args: time.sleep(0.2) or real(*args)
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.stderr


@pytest.fixture
def arguments(folder, tmp_path, out):
    lines = (f"{n} + {7 ** (n % 9)} is what?\n" for n in range(400))
    (tmp_path / "in.txt").write_text("".join(lines))
    options = ["--pool", "mean,tokens", "--batch-tokens", "50", "--device", "cpu", "--json"]
    return [tmp_path / "in.txt", "--model", folder, "--out", out, *options]


@pytest.fixture
def whole(arguments, model, tmp_path):
    wtv.extract(arguments[0], model=model, out=tmp_path / "whole.h5", pool="mean,tokens")
    return tmp_path / "whole.h5"


@contextmanager
def started(*arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(arguments, env=environment, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_rows(folder, pattern):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        for path in folder.glob(pattern):
            with Dump(path, partial=True) as dump:
                if dump.done.any():
                    return
        time.sleep(0.1)
    raise TimeoutError(pattern)


@pytest.mark.parametrize("sign", [signal.SIGTERM, signal.SIGINT])
def test_signals_leave_a_resumable_dump(sign, arguments, out, whole, same, cli):
    with forked(1, slowly, arguments) as (alone,):
        wait_for_rows(out.parent, out.name)
        os.kill(alone.process.pid, sign)
        status, errors = alone.outcome()
    assert status == 130 and "resumes" in errors
    (record,) = json.loads(cli("extract", *arguments, *LARGE_BATCHES).stdout)
    assert 0 < record["problems"] < 400
    assert same(out, whole)


def marking_without_end(arguments):
    def finditer(pattern, text):
        arguments[0].with_name("marking").touch()
        return re.finditer(pattern, "How many apples does the old farmer sell at the market " * 2)

    token_positions.re = SimpleNamespace(finditer=finditer)
    return slowly([*arguments, "--at", r"(\w+\s*)+="])


def test_a_pattern_that_never_ends_can_be_stopped(arguments, tmp_path):
    with forked(1, marking_without_end, arguments) as (alone,):
        while not (tmp_path / "marking").exists() and alone.process.is_alive():
            time.sleep(0.05)
        time.sleep(0.1)
        alone.process.terminate()
        assert alone.outcome()[0] == 130


def test_two_workers_under_accelerate(arguments, out, whole, same, port):
    options = ["--multi_gpu", "--num_processes=2", f"--main_process_port={port}"]
    launcher = [BIN / "accelerate", "launch", *options]
    with started(*launcher, BIN / "wtv-extract", *arguments) as process:
        printed, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors
    first, second = json.loads(printed)
    assert first["problems"] + second["problems"] == 400
    assert abs(first["tokens"] - second["tokens"]) < 30
    assert same(out, whole)
    assert [path.name for path in out.parent.glob("out.h5*")] == ["out.h5"]


def test_a_killed_worker_ends_two_groups_and_one_group_resumes(arguments, out, whole, same, cli):
    shared = [*arguments, "--tensor-parallel", "2"]
    with forked(4, slowly, [*shared, "--overwrite"]) as workers:
        wait_for_rows(out.parent, "out.h5.shards/*.h5")
        workers.pop().process.kill()
        for status, errors in [other.outcome() for other in workers]:
            assert status == 1 and "Another worker has failed" in errors
            assert "the same command without --overwrite resumes" in errors
    with Dump(out, partial=True) as dump, Dump(*out.parent.glob("*/*.h5"), partial=True) as shard:
        done = dump.done.sum() + shard.done.sum()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        (record,) = json.loads(cli("extract", *shared, *LARGE_BATCHES).stdout)
    assert 0 < record["problems"] == 400 - done
    assert same(out, whole)


@pytest.mark.parametrize("fault", ["missing", "damaged", "of another run"])
def test_a_bad_shard_leaves_its_rows_undone(fault, extract, out, caplog):
    import h5py

    from wtv.jobs.extract.output import merge
    from wtv.problems.tokens import Tokens

    extract()
    own = np.array([4, 5])
    with Dump(out) as dump:
        tokens = Tokens(dump.ids, dump.roles, dump.offsets)
        specs = [array.spec for array in dump.arrays()]
        layout = Layout(dump.problem_set, tokens, specs, dump.attrs["identity"])
        rows = {array.spec.path: array.take(own) for array in dump.arrays()}
    with h5py.File(out, "r+") as file:
        file["done"][4:] = 0
    other = Layout(layout.problems, tokens, specs, {"weights": "other"})
    shard = resume.create_shard(out, other if fault == "of another run" else layout, own)
    with Writer(shard) as writer:
        writer.write(np.arange(2), rows)
    if fault == "missing":
        shard.unlink()
    elif fault == "damaged":
        shard.write_bytes(shard.read_bytes().replace(rows["states/mean/0"].tobytes(), bytes(256)))
    with Writer(out) as writer, pytest.raises(wtv.WtvError, match="2 problems did not arrive"):
        merge(writer, layout, [shard.name])
    assert shard.name in caplog.text
    with pytest.raises(wtv.WtvError, match="unfinished"):
        wtv.open(out)


def test_peak_memory_does_not_grow_with_the_problems(tmp_path):
    """The second run stores 490 MB, about as much as the whole process takes.

    The disk stalls at the start of both runs, so that both fill the writer's queue.
    """
    folder = tiny.save_model(tmp_path / "m", "llama", hidden_size=1024, num_hidden_layers=1)
    code = f"""
import time
import wtv
from wtv.store.writer import Writer

def stalling(*arguments, write=Writer.write):
    time.sleep(stalls.pop() if stalls else 0)
    write(*arguments)

Writer.write = stalling
for count in (40, 400):
    stalls = [3]
    problems = [f"{{n:100}}x"[::-1] for n in range(count)]
    wtv.extract(problems, model={str(folder)!r}, out={str(tmp_path / "o.h5")!r}, pool="tokens",
                device="cpu", overwrite=True)
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    with started(sys.executable, "-c", code) as process:
        printed, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors
    small, large = map(int, printed.split())
    assert large < 1.1 * small

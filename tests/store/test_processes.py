"""Real processes: signals, several workers, and peak memory."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import tiny

import wtv
from wtv.store import resume
from wtv.store.create import Layout
from wtv.store.reader import Dump
from wtv.store.writer import Writer

pytestmark = pytest.mark.slow

BIN = Path(sys.executable).parent
# The command itself, with each batch slowed down so that the run is surely caught midway.
SLOW = """
import time
from wtv.cli.extract import extract
from wtv.jobs.extract import worker
real = worker.capture
worker.capture = lambda *args, **more: time.sleep(0.2) or real(*args, **more)
extract()
"""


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
def started(*command, **variables):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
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


def test_signals_leave_a_resumable_dump(arguments, out, whole, same, cli):
    for sign in (signal.SIGTERM, signal.SIGINT):
        out.unlink(missing_ok=True)
        restore = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        with started(sys.executable, "-c", restore + SLOW, *arguments) as process:
            wait_for_rows(out.parent, out.name)
            process.send_signal(sign)
            _, errors = process.communicate(timeout=60)
        assert process.returncode == 130 and "resumes" in errors and "Traceback" not in errors
        (record,) = json.loads(cli("extract", *arguments).stdout)
        assert 0 < record["problems"] < 400
        assert same(out, whole)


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


def test_workers_under_torchrun_use_gloo_where_torch_is_built_with_mpi(arguments, out, whole, same):
    with_mpi = "import torch\ntorch.distributed.is_mpi_available = lambda: True\n"
    script = out.with_name("with_mpi.py")
    script.write_text(with_mpi + "from wtv.cli.extract import extract\nextract()\n")
    launcher = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    with started(*launcher, script, *arguments) as process:
        printed, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors
    assert [record["worker"] for record in json.loads(printed)] == [0, 1]
    assert same(out, whole)


def test_a_killed_worker_ends_the_other_and_three_resume(arguments, out, whole, same, port):
    """No launcher watches these two, as on separate nodes."""
    group = {
        "WORLD_SIZE": "2",
        "LOCAL_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    command = [sys.executable, "-c", SLOW, *arguments]
    with (
        started(*command, **group, RANK="0") as first,
        started(*command, **group, RANK="1") as second,
    ):
        wait_for_rows(out.parent, "out.h5.shards/*.h5")
        second.kill()
        _, errors = first.communicate(timeout=60)
    assert first.returncode == 1 and "Another worker has failed" in errors, errors
    with Dump(out, partial=True) as dump, Dump(*out.parent.glob("*/*.h5"), partial=True) as shard:
        done = dump.done.sum() + shard.done.sum()
    with started(BIN / "wtv-extract", *arguments, "--gpus", "3") as process:
        printed, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors
    records = json.loads(printed)
    assert len(records) == 3 and sum(record["problems"] for record in records) == 400 - done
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

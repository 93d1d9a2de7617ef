"""Kills, full disks, second runs and file systems that lack things."""

import errno
import fcntl
import os
import resource
import shutil
import socket
import threading
import time
from contextlib import contextmanager
from itertools import count

import h5py
import numpy as np
import pandas as pd
import pytest
import tiny

import wtv
from wtv.io import lock
from wtv.store import writer
from wtv.store.reader import Dump
from wtv.store.whole import store_scores


@pytest.fixture
def whole(extract, tmp_path):
    extract(out=tmp_path / "whole.h5")
    return tmp_path / "whole.h5"


def commit_each_batch(monkeypatch):
    write = writer.Writer.write

    def write_and_commit(self, *rows):
        write(self, *rows)
        self.commit()

    monkeypatch.setattr(writer.Writer, "write", write_and_commit)
    monkeypatch.setattr(writer, "COMMIT_SECONDS", 1000)


def failing(code):
    def call(*_):
        raise OSError(code, os.strerror(code))

    return call


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.slow
def test_a_kill_before_each_write(pack, extract, out, whole, tmp_path, same, monkeypatch):
    """A kill leaves the files as they are at that moment, so a copy then is a killed run."""
    commit_each_batch(monkeypatch)
    killed = []

    def after_a_copy(call):
        def wrapped(*args):
            killed.append(tmp_path / f"kill {len(killed)}")
            killed[-1].mkdir()
            for file in tmp_path.glob("out.h5*"):
                shutil.copy(file, killed[-1])
            return call(*args)

        return wrapped

    pwrite = os.pwrite
    with monkeypatch.context() as patch:
        # Writes are short as well, so that a kill also lands inside a row.
        patch.setattr(os, "pwrite", after_a_copy(lambda fd, data, at: pwrite(fd, data[:3000], at)))
        for name in ("fsync", "posix_fallocate", "replace"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        extract(pack=pack)
    assert len(killed) > 25
    redone = set()
    for place in killed:
        redone.add(extract(out=place / "out.h5")["problems"])
        assert same(place / "out.h5", whole)
        assert [file.name for file in place.iterdir()] == ["out.h5"]
    assert {0, 6} < redone


def test_done_flags_follow_a_sync_of_their_rows(extract, out, monkeypatch):
    events, pwrite, fsync = [], os.pwrite, os.fsync
    monkeypatch.setattr(os, "pwrite", lambda *a: events.append(a[2]) or pwrite(*a))
    monkeypatch.setattr(os, "fsync", lambda fd: events.append("sync") or fsync(fd))
    extract()
    with h5py.File(out) as file:
        flags = range(file["done"].id.get_offset(), file["done"].id.get_offset() + 6)
    before = [a for a, b in zip(events, events[1:], strict=False) if b in flags and a not in flags]
    assert set(before) == {"sync"}


def test_rows_are_marked_done_while_the_next_batch_is_still_running(extract, out, model):
    calls, seen = count(), []

    def stall(_, args):
        if args[0].numel() > 25 and next(calls) == 1:
            deadline = time.monotonic() + 30
            while not seen and time.monotonic() < deadline:
                with Dump(out, partial=True) as dump:
                    seen.extend(np.flatnonzero(dump.done))
                time.sleep(0.1)

    with model.module.embed_tokens.register_forward_pre_hook(stall):
        extract()
    assert seen == [0, 1]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"problems": ["Another problem"]}, "the input"),
        ({"limit": 3}, "the input"),
        ({"system": "Be brief."}, "the prompt"),
        ({"max_tokens": 14}, "the prompt"),
        ({"layers": "all"}, r"the layers \(0 there, embed, 0, final now\)"),
        ({"pool": "mean"}, "the pools"),
        ({"dtype": "bfloat16"}, r"the precision \(float32 there, bfloat16 now\)"),
    ],
)
def test_another_run_is_refused_by_name(change, named, extract, out, folder):
    extract()
    before = out.read_bytes()
    with pytest.raises(wtv.WtvError, match=f"differs in {named}.*--overwrite"):
        extract(model=folder, **change)
    assert out.read_bytes() == before
    assert extract(model=folder, **change, overwrite=True)["problems"] > 0


def test_one_changed_weight_is_another_model(extract, tmp_path):
    place = tmp_path / "model"
    extract(model=tiny.save_model(place, "llama"))
    moved = shutil.copytree(place, tmp_path / "moved")
    assert extract(model=moved, batch_tokens=500, pack=False)["problems"] == 0
    tiny.save_model(
        place, "llama", edit=lambda m: m.model.layers[0].mlp.up_proj.weight[3, 3].add_(1)
    )
    with pytest.raises(wtv.WtvError, match="differs in the model's weights"):
        extract(model=place)


@pytest.fixture
def quick_beats(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)


@pytest.mark.parametrize("locks", [True, False])
def test_a_second_run_at_the_same_time(locks, extract, out, monkeypatch):
    if not locks:
        monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    with lock.Lock(out) as first:
        with pytest.raises(wtv.WtvError, match="Another run is writing"):
            extract(overwrite=True)
        first.check()
    assert extract()["problems"] == 6


@pytest.mark.parametrize("host", [socket.gethostname(), "another-node"])
def test_without_locks_or_fallocate(host, extract, out, whole, same, monkeypatch, quick_beats):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    monkeypatch.setattr(os, "posix_fallocate", failing(errno.EOPNOTSUPP))
    out.with_name("out.h5.lock").write_text(f"{host} killed 17")
    extract()
    assert same(out, whole)


def test_a_dead_nodes_lock_does_not_block(extract, out, quick_beats):
    with out.with_name("out.h5.lock").open("w") as held:
        print("another-node killed 17", file=held, flush=True)
        fcntl.flock(held, fcntl.LOCK_EX)
        assert extract()["problems"] == 6


def test_a_run_that_was_taken_over_stops_writing(extract, out, model):
    def take_over(_, args):
        if args[0].numel() > 25:
            out.with_name("out.h5.lock").write_text("another-node newer 0")

    hook = model.module.embed_tokens.register_forward_pre_hook(take_over)
    with hook, pytest.raises(wtv.WtvError, match="taken over"):
        extract()


@pytest.mark.parametrize("limit", ["free space", "quota"])
def test_a_full_disk_is_refused_before_any_problem_runs(limit, extract, out, model, monkeypatch):
    if limit == "quota":
        monkeypatch.setattr(os, "posix_fallocate", failing(errno.EDQUOT))
    else:
        usage = shutil.disk_usage(out.parent)._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    runs = []
    assert model.anatomy  # its few probe tokens are what tell the size
    hook = model.module.register_forward_pre_hook(lambda *_: runs.append(1))
    with hook, pytest.raises(wtv.WtvError, match="no room .* needs 1[34].. kB"):
        extract()
    assert not runs and not list(out.parent.iterdir())


def test_space_is_reserved(extract, out, monkeypatch):
    monkeypatch.setattr(os, "pwrite", failing(errno.EIO))
    with pytest.raises(wtv.WtvError, match="failed"):
        extract(["x" * 500] * 20)
    assert out.stat().st_blocks * 512 >= out.stat().st_size > 1_000_000


def test_a_disk_that_fills_mid_run(extract, out, whole, same, monkeypatch):
    calls, pwrite, full = count(), os.pwrite, failing(errno.ENOSPC)
    threads = threading.active_count()
    with monkeypatch.context() as patch:
        commit_each_batch(patch)
        patch.setattr(os, "pwrite", lambda *a: (pwrite if next(calls) < 9 else full)(*a))
        with pytest.raises(wtv.WtvError, match="No space left.*resume"):
            extract()
    assert threading.active_count() == threads
    assert extract()["problems"] == 4
    assert same(out, whole)


def test_a_full_disk_while_the_tables_are_written_names_the_file(extract, out):
    """A limit on the size of files fails a write inside HDF5, as a quota does."""
    problems = [{"problem": "1+1", "solution": "long " * 100_000}]
    with file_size_limit(100_000), pytest.raises(wtv.WtvError, match="no room for .*out.h5"):
        extract(problems)
    assert not list(out.parent.glob("out.h5*"))


def test_scores_that_do_not_fit_leave_the_dump_whole(extract, out):
    extract()
    scores = pd.DataFrame({"note": ["long " * 10_000] * 6})
    limit = file_size_limit(out.stat().st_size + 1000)
    with limit, pytest.raises(wtv.WtvError, match="no room for the scores in .*out.h5"):
        store_scores(out, scores)
    store_scores(out, scores)
    with wtv.open(out) as dump:
        dump.verify()
        assert dump.scores.equals(scores)


@contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_large_batch_is_written_by_several_threads(extract, out, whole, same, monkeypatch):
    names, pwrite = set(), os.pwrite
    monkeypatch.setattr(writer, "THREADED_BYTES", 0)
    monkeypatch.setattr(
        os, "pwrite", lambda *a: names.add(threading.current_thread().name) or pwrite(*a)
    )
    extract()
    assert any(name.startswith("wtv-writer_") for name in names)
    assert same(out, whole)

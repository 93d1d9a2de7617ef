"""Answers on their way to the disk."""

import os
import threading
import time
import tracemalloc

import pytest
from fake_api import read_rows

from wtv import WtvError
from wtv.answers.writer import AnswersWriter, Plan
from wtv.io.identity import Identity
from wtv.jobs.workers import share_out

ANSWER = {"model_generation": "4"}


@pytest.fixture
def writer(tmp_path):
    problems = {n: {"problem": f"Double {n}."} for n in range(200)}
    made = AnswersWriter(tmp_path / "answers.jsonl", problems, 1, overwrite=False)
    made.begin(Plan("m", Identity(served="m"), {n: {"model_prompt": "p"} for n in problems}), {})
    return made


@pytest.fixture
def syncs(monkeypatch):
    """A disk as slow as a cluster's."""
    calls = []
    monkeypatch.setattr(os, "fsync", lambda file: (calls.append(file), time.sleep(0.02)))
    return calls


def answering(slots):
    return ((slot, ANSWER) for slot in slots)


def test_a_model_does_not_wait_for_the_disk_with_each_answer(writer, syncs):
    share_out(answering, writer.missing(), writer.add, "answers")
    assert len(read_rows(writer.path)) == 200 and len(syncs) <= 5


def test_an_answer_is_stored_while_the_next_takes_long_and_at_an_interrupt(writer):
    stored = threading.Event()

    def work(slots):
        yield slots[0], ANSWER
        assert stored.wait(20)
        yield slots[1], ANSWER
        raise KeyboardInterrupt

    def store(replies):
        writer.add(replies)
        stored.set()

    with pytest.raises(KeyboardInterrupt):
        share_out(work, writer.missing(), store, "answers")
    assert len(read_rows(writer.path)) == 2


def test_a_fault_of_the_disk_stops_the_work():
    done = []

    def work(items):
        for item in items:
            time.sleep(0.01)
            done.append(item)
            yield item

    def store(_):
        raise WtvError("The disk is full.")

    with pytest.raises(WtvError, match="full"):
        share_out(work, range(3000), store, "answers")
    assert len(done) < 3000


def test_memory_does_not_grow_with_the_stored_tokens(writer):
    long = {"model_generation": "word " * 10_000, "model_token_ids": list(range(1000, 11_000))}
    writer.add((slot, long) for slot in writer.slots[19::-1])
    problems = {n: {"problem": f"Double {n}."} for n in range(20)}
    plan = Plan("m", Identity(served="m"), {n: {"model_prompt": "p"} for n in problems})
    tracemalloc.start()
    try:
        resumed = AnswersWriter(writer.path, problems, 1, overwrite=False)
        resumed.begin(plan, {n: own["problem"] for n, own in problems.items()})
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    resumed.finish()
    assert held < 20 * 10_000  # under a byte a token
    rows = read_rows(writer.path)
    assert [row["problem_index"] for row in rows] == list(range(20))
    assert all(long.items() <= row.items() for row in rows)

"""Answers on their way to the disk."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from fake_api import read_rows

from wtv import WtvError
from wtv.answers.writer import AnswersWriter, Plan
from wtv.io.identity import Identity
from wtv.jobs.distributed import Workers, share_out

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
    share_out(Workers(), writer.missing(), answering, writer.add, "answers")
    assert len(read_rows(writer.path)) == 200 and len(syncs) <= 5


def test_threads_share_their_wait_for_the_disk(writer, syncs):
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda slot: writer.add([(slot, ANSWER)]), writer.missing()))
    assert sorted(row["problem_index"] for row in read_rows(writer.path)) == list(range(200))
    assert len(syncs) < 100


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
        share_out(Workers(), writer.missing(), work, store, "answers")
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
        share_out(Workers(), range(3000), work, store, "answers")
    assert len(done) < 3000

"""Every command that uses the resumable map survives a kill, with one worker and with two."""

import os
import signal
import threading

import pandas as pd
import pytest
import tiny
from fake_api import write_rows

import wtv
from scripts.support.workers import forked, on_forked
from wtv.io.identity import Identity
from wtv.io.journal import Journal
from wtv.jobs.relay import Relay
from wtv.jobs.resumable import ResumableMap
from wtv.jobs.workers import on_cores

ORIGINAL = {"original_question": "Add 2 and 3.", "original_answer": "5"}
PROBLEMS = [{"problem": f"Add {n} and {n}.", "answer": str(2 * n)} for n in range(3, 9)]
ANSWERS = [row | {"response": f"Add them.\n\\boxed{{{row['answer']}}}"} for row in PROBLEMS]
STORED = 2  # results that reach the disk before a kill


def solve(model, out):
    wtv.solve(PROBLEMS, model=model, out=out, max_new_tokens=3, temperature=1)
    return pd.read_json(out, lines=True)


def grade(model, out):
    wtv.grade(ANSWERS, judge=model, judge_all=True, out=out, max_new_tokens=2, workers=1)
    return pd.read_json(out, lines=True)


def lens(model, out):
    return wtv.lens(PROBLEMS, model=model, out=out).table


def trace(model, out):
    return wtv.trace(ANSWERS, model=model, out=out, cuts=2).table


def patch(model, out):
    return wtv.patch([row | ORIGINAL for row in ANSWERS], model=model, out=out, layers="0").table


def memorization(model, out):
    return wtv.memorization(PROBLEMS, model=model, out=out)


def audit(model, out):
    return wtv.audit(PROBLEMS, model=model, out=out.with_suffix(""), parts="problem").problems


def study(model, out):
    options = {"max_new_tokens": 2, "skip": "inside"}
    return wtv.study(PROBLEMS, model=model, out=out.with_suffix(""), **options)


def diff(model, out):
    parent = model.with_name("parent")
    return wtv.diff(PROBLEMS, model=model, parent=parent, out=out.with_suffix("")).problems


def overlap(model, out):
    return wtv.overlap(PROBLEMS, sorted(model.parent.glob("training*.jsonl")), out=out).table


# Each takes a model's folder and a free name ending in .jsonl, and returns the command's table.
# It maps over at least six items.
COMMANDS = [solve, grade, lens, trace, patch, memorization, audit, study, diff, overlap]


def counting(command, model, out):
    """The command's table, and the number of results that this worker has made."""
    carry, made = Relay.carry, []

    def counted(relay, results, **options):
        carry(relay, (made.append(1) or result for result in results), **options)

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(Relay, "carry", counted)
        return command(model, out), len(made)


def killed(command, model, out):
    """The first worker dies in the middle of a row."""
    extend, written = Journal.extend, []

    def extend_until_killed(journal, rows):
        if threading.current_thread().name != "wtv-relay":
            return extend(journal, rows)
        rows = list(rows)[: STORED - len(written)]
        written.extend(rows)
        offsets = extend(journal, rows)
        if len(written) == STORED:
            with journal.path.open("ab") as file:
                file.write(b'{"key": "0')
            os.kill(os.getpid(), signal.SIGKILL)
        return offsets

    Journal.extend = extend_until_killed
    command(model, out)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Beside it lie its parent and its training files."""
    folder = tmp_path_factory.mktemp("models")
    for number, row in enumerate(PROBLEMS):
        write_rows(folder / f"training{number}.jsonl", [row])
    settings = {"chat": tiny.CHAT, "num_hidden_layers": 1, "max_position_embeddings": 2048}
    tiny.save_model(folder / "parent", "llama", seed=1, **settings)
    return tiny.save_model(folder / "model", "llama", **settings)


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_a_killed_command_resumes_to_the_same_result(command, model, tmp_path):
    whole, total = counting(command, model, tmp_path / "whole.jsonl")
    for before, after in [(1, 2), (2, 1)]:
        out = tmp_path / f"{before}.jsonl"
        with forked(before, killed, command, model, out) as (first, *others):
            first.process.join(240)
            assert first.process.exitcode == -signal.SIGKILL, first.outcome(0)
            assert all(isinstance(other.outcome(), wtv.WtvError) for other in others)
        resuming = (command, model, out)
        outcomes = on_forked(2, counting, *resuming) if after == 2 else [counting(*resuming)]
        tables, counts = zip(*outcomes, strict=True)
        assert sum(counts) == total - STORED and min(counts) > 0
        for table in tables:
            pd.testing.assert_frame_equal(table, whole, atol=1e-3)
    assert not [*tmp_path.glob("*.partial"), *tmp_path.glob("*.lock")]


def squares(path, overwrite=False, **settings):
    """The results of a map, and the items that it has worked on."""
    asked = []

    def work(items):
        asked.extend(items)
        return ((item, (item**2,)) for item in reversed(items))

    with ResumableMap(path, overwrite) as stored:
        return list(stored.map(work, [3, 1, 3], Identity(**settings), "items").items()), asked


def test_results_follow_their_identity_until_overwrite_discards_them(tmp_path):
    path, results = tmp_path / "journal.jsonl", [(3, [9]), (1, [1])]
    assert squares(path) == squares(path, weights="other") == (results, [3, 1])
    assert squares(path) == squares(path, weights="other") == (results, [])
    assert squares(path, overwrite=True) == squares(path, weights="other") == (results, [3, 1])


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "content",
    ['{"day": 1}\n', '{"key": "C", "result": "won"}\n', '{"note": "no end', "My notes", "\n\n"],
)
def test_a_file_that_is_no_journal_is_refused_and_untouched(tmp_path, content, overwrite):
    path = tmp_path / "journal.jsonl"
    path.write_text(content)
    with pytest.raises(wtv.WtvError, match="did not write"):
        squares(path, overwrite)
    assert path.read_text() == content and list(tmp_path.iterdir()) == [path]


def test_a_run_that_replaces_a_result_resumes_without_overwrite(tmp_path):
    out = tmp_path / "out.csv"
    out.write_text("earlier")

    def stopping(items):
        yield from ((item, 0) for item in items[:-1])
        raise KeyboardInterrupt

    for items, is_kept in (([1], True), ([1, 2], False)):
        with pytest.raises(KeyboardInterrupt), ResumableMap.until_written([out], True) as stored:
            stored.map(stopping, items, Identity(), "items")
        assert out.exists() == is_kept
    with ResumableMap.until_written([out], False) as stored:
        assert stored.map(lambda items: on_cores(abs, items), [1, 2], Identity(), "") == {
            1: 0,
            2: 2,
        }
    assert not list(tmp_path.iterdir())

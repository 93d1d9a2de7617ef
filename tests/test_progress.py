import time

from wtv import progress
from wtv.jobs.workers import share_out
from wtv.progress import Pace


def test_the_time_left_is_right_at_a_steady_pace():
    pace = Pace(100_000, 0)
    left = [pace.left(done / 10, done) for done in range(0, 100_001, 1000)]
    assert left[:2] == [None, None]
    assert [each.total_seconds() for each in left[2:]] == list(range(9800, -1, -100))


def test_a_long_wait_for_the_first_answers_does_not_count_again():
    """One comes after 10 minutes, and then one every 5 seconds."""
    pace = Pace(200, 0)
    left = [pace.left(595 + 5 * done, done) for done in range(1, 201)]
    assert left[:19] == [None] * 19
    assert [each.total_seconds() for each in left[19:]] == list(range(900, -1, -5))


def test_generation_shows_its_tokens_before_any_answer_has_ended(monkeypatch, caplog):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    caplog.set_level("INFO", "wtv")

    def work(items):
        progress.count_tokens(77)
        while "77 tokens" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
        yield from items

    deadline = time.monotonic() + 20
    share_out(work, [1, 2], list, "answers")
    assert "0 of 2 answers, 77 tokens" in caplog.text


def test_the_estimate_for_all_stages_adds_their_share(monkeypatch, caplog):
    caplog.set_level("INFO", "wtv")
    now = 0
    monkeypatch.setattr(progress.time, "monotonic", lambda: now)
    with progress.followed_by(2), progress.progress(4, "texts") as advance:
        now = 60
        advance(1)
    assert caplog.messages[-1].endswith("0:03:00 left, 0:11:00 in all")

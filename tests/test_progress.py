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

"""Families from texts, and the intervals over them."""

import json

import numpy as np
import pytest
from planted import save, words
from scipy.stats import sem, t

import wtv
from wtv.intervals import average, gap, paired, share
from wtv.labels.families import families, joint_families
from wtv.problems.read import read_problems

PREAMBLE = (
    "You are a careful tutor who explains each step in plain words. Read the problem below, think "
    "about what it asks, and work it out without skipping anything that a pupil would need:\n"
)
NAMES = [("Ada", "she"), ("Bongani", "he"), ("Mei Ling", "she"), ("Olu", "he")]


def stories(count, seed=0):
    """Each story under four names."""
    random = np.random.default_rng(seed)
    frames = [
        f"{{0}} {words(random, 4)} 3 {words(random, 2)}. Then {{1}} {words(random, 3)} {{0}}. "
        f"How {words(random, 3)} {{0}}?"
        for _ in range(count)
    ]
    return [frame.format(*name) for frame in frames for name in NAMES]


@pytest.mark.parametrize("preamble", ["", PREAMBLE * 3])
def test_renamed_stories_are_families_with_or_without_a_shared_preamble(preamble):
    texts = [preamble + text for text in stories(50)]
    assert families(texts).tolist() == np.arange(50).repeat(4).tolist()
    order = np.random.default_rng(0).permutation(200)
    assert len(set(zip(families([texts[n] for n in order]), order // 4, strict=True))) == 50


def test_what_is_a_near_copy():
    story = "A farm has 12 hens and each lays 3 eggs a day. How many eggs are laid in a week?"
    near = [
        story.replace("12", "1,250").replace("3", "$2.5$"),
        story.replace("hens", "ducks"),
        "The barn is painted red. " + story,
        "  " + story.upper(),
    ]
    apart = [
        story.replace("How many eggs are laid in a week", "What does its feed cost in a year"),
        "What is the value of $2^3+1$?",
        r"What is the value of $\frac{7-1}{3}$?",
        "13 + 4",
        "15 + 6",
        "",
        "",
    ]
    assert families([story, *near, *apart]).tolist() == [0] * 5 + list(range(1, 8))
    chinese = "{0}有五个苹果，又买了三个苹果，然后吃掉了两个。现在{0}还剩下多少个苹果？"
    assert len(set(families([chinese.format(name) for name in ("小明", "小红")]))) == 1


def test_a_set_of_one_wording_is_counted_by_its_problems():
    sums = [f"What is the sum of {n} and 7?" for n in range(40)]
    assert len(set(families(sums))) == 40 and len(set(families(sums, wordings=True))) == 1


def test_one_set_links_the_other_and_ids_stay_within_their_set():
    first = read_problems([{"id": n, "problem": text} for n, text in enumerate("abc")])
    rows = [("a", None), ("b", 7), ("x", 2)]
    other = read_problems(
        [{"id": 7 + n, "problem": text, "original_id": of} for n, (text, of) in enumerate(rows)]
    )
    assert [own.tolist() for own in joint_families([first, other])] == [[0, 0, 1], [0, 0, 2]]


@pytest.mark.parametrize(("name", "least"), [("omni-math-rule", 2780), ("math500", 498)])
def test_real_problems_stay_apart_behind_a_preamble(shared, name, least):
    lines = (shared / "problems" / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()
    texts = [json.loads(line)["problem"] for line in lines]
    assert least <= len(set(families(texts))) <= len(set(texts))
    assert len(set(families([PREAMBLE + text for text in texts]))) > 0.96 * least


def test_renamed_stories_cannot_give_each_other_away(tmp_path):
    random = np.random.default_rng(0)
    labels = random.integers(0, 2, 100).repeat(4)
    rows = [{"problem": text, "y": int(y)} for text, y in zip(stories(100), labels, strict=True)]
    states = random.standard_normal((100, 120)).repeat(4, 0) + 0.05 * random.random((400, 120))
    found = wtv.probe(save(tmp_path / "d.h5", rows, {"0": states}), target="y").table
    assert found["score"][0] < 0.6 and found["text_baseline"][0] < 0.65


def test_the_order_of_two_dumps_does_not_change_the_families(tmp_path):
    random = np.random.default_rng(0)
    rows = [{"problem": words(random), "y": n // 4 % 2} for n in range(120)]
    linked = [row | {"original_id": f"f{n // 4}"} for n, row in enumerate(rows)]
    states = {"0": random.standard_normal((30, 60)).repeat(4, 0)}
    dumps = [save(tmp_path / "a.h5", rows, states), save(tmp_path / "b.h5", linked, states)]
    one, other = (wtv.probe(order, target="y").table["score"] for order in (dumps, dumps[::-1]))
    assert one.tolist() == other.tolist() and one[0] < 0.75


def test_the_average_of_unrelated_rows_has_students_interval():
    values = np.random.default_rng(0).standard_normal(9)
    wanted = t.interval(0.95, 8, values.mean(), sem(values))
    assert average(values, range(9))[1:3] == pytest.approx(wanted, rel=1e-3)
    assert average([*values.repeat(3), None], np.arange(28) // 3)[1:3] == pytest.approx(
        wanted, 1e-3
    )


def test_the_gap_between_two_shares_is_newcombes():
    """His first example: 56 of 70 against 48 of 80."""
    one, other = (share(np.arange(n) < hits, range(n)) for hits, n in ((56, 70), (48, 80)))
    assert gap(one, other)[:3] == pytest.approx((0.2, 0.0524, 0.3339), abs=1e-4)


def test_intervals_cover_the_truth_with_families_of_uneven_size():
    random, hits = np.random.default_rng(0), []
    for _ in range(500):
        count = random.integers(15, 80)
        family = np.arange(count).repeat(random.choice([1, 2, 4, 16], count))
        ease = random.beta(0.3, 0.7, count)[family]
        before, after = (random.random(len(ease)) < chance for chance in (ease, ease / 2))
        found = {
            0.3: share(before, family),
            0.15: paired(1.0 * before - after, family),
            0.0: average(random.normal(size=count)[family] + random.normal(size=len(ease)), family),
        }
        naive = share(before, range(len(ease)))
        hits.append([own.low <= truth <= own.high for truth, own in [*found.items(), (0.3, naive)]])
    *ours, by_rows = np.mean(hits, axis=0)
    assert min(ours) >= 0.93 and max(ours) < 0.995 and by_rows < 0.7

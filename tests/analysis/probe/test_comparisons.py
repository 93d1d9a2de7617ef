"""Several dumps in one probe or d(eps), and the baselines of a probe for correctness."""

import numpy as np
import pandas as pd
import pytest
from planted import planted, records, save, words
from spectra import activations, true_dimension

import wtv
from wtv.kernels.backend import CPU
from wtv.kernels.rows import as_rows
from wtv.kernels.spectrum import influence_of_rows, measure


def test_probes_of_two_dumps_are_paired_by_problem_and_by_depth(cli, tmp_path):
    rows, states = planted()
    first = save(tmp_path / "small.h5", rows, {"0": states["0"], "1": states["1"]})
    order = np.random.default_rng(0).permutation(150)[:120]
    deeper = {"0": states["2"], "1": states["0"], "2": states["2"], "3": states["2"]}
    other = save(
        tmp_path / "large.h5",
        [rows[n] for n in order],
        {name: values[order] for name, values in deeper.items()},
    )
    found = records(cli, "probe", first, other, "--target", "domain", "--plot", tmp_path / "p.png")
    by_place = {(each["dump"], each["layer"]): each for each in found}
    assert {each["n"] for each in found} == {120}
    same, worse = by_place["large", "1"], by_place["large", "3"]
    # The same states in another order: the same folds and resamples leave no difference.
    assert (same["first_layer"], same["change"]) == ("0", 0)
    assert same["change_high"] - same["change_low"] < 0.06 < same["high"] - same["low"]
    assert worse["first_layer"] == "1" and worse["change"] == worse["score"] - 1
    assert worse["change_high"] < -0.4 and by_place["small", "0"]["change"] is None


def test_each_dump_is_probed_for_its_own_verdicts(tmp_path):
    rows, states = planted()
    dumps = [save(tmp_path / f"{name}.h5", rows, {"0": states["1"]}) for name in "ab"]
    ids = [row["id"] for row in rows]
    readable, random = np.arange(150) % 3 == 0, np.random.default_rng(0).random(150) < 0.5
    graded = [pd.DataFrame({"id": ids, "correct": each}) for each in (readable, random)]
    found = wtv.probe(dumps, labels=graded, target="correct")
    assert found.table["score"][0] == 1 and found.table["score"][1] < 0.7
    assert "b scores higher than a at 0 and lower at 1" in found.findings[0]
    with pytest.raises(wtv.WtvError, match="once for each"):
        wtv.probe(dumps, labels=graded[0], target="correct")


def test_correctness_that_is_only_difficulty_is_no_lead(tmp_path):
    rows, states = planted()
    rows = [row | {"correct": row["level"] < "Level 3"} for row in rows]
    found = wtv.probe(save(tmp_path / "d.h5", rows, {"2": states["2"]}), target="correct")
    (record,) = found.table.to_dict("records")
    assert record["difference_low"] > 0.2 and record["difficulty_baseline"] > 0.99
    assert record["lead_low"] < 0 and "reads only the difficulty" in found.findings[0]


@pytest.mark.parametrize("knows_sample", [False, True])
def test_the_score_within_problems_ignores_what_the_prompt_tells(tmp_path, knows_sample):
    random = np.random.default_rng(0)
    ease = random.uniform(0, 1, 60).repeat(6)
    correct, texts = random.random(360) < ease, [words(random) for _ in range(60)]
    rows = [
        {"problem": texts[n // 6], "sample": n % 6, "model_generation": words(random)}
        for n in range(360)
    ]
    states = np.c_[ease, correct * knows_sample, np.zeros((360, 6))]
    states = states + 0.05 * random.normal(size=states.shape)
    dump = save(tmp_path / "d.h5", rows, {"0": states}, pool="response_mean")
    graded = pd.DataFrame(rows).assign(correct=correct).sample(frac=1, random_state=0)
    (found,) = wtv.probe(dump, labels=graded, target="correct").table.to_dict("records")
    assert found["low"] > 0.65
    assert found["within_problems"] == (np.ptp(correct.reshape(60, 6).astype(int), 1) > 0).sum()
    if knows_sample:
        assert found["within"] == 1
    else:
        assert found["within_low"] < 0.5 < found["within_high"] < 0.75


def test_dim_of_two_dumps_is_of_equally_many_rows_of_the_same_problems(cli, tmp_path):
    rows, _ = planted(300)
    flat, steep = activations(300, 20, decay=0.1), activations(300, 20, decay=1)
    first = save(tmp_path / "a.h5", rows, {"0": flat, "1": flat})
    twice = np.r_[np.arange(250)[::-1], np.arange(250)]
    other = save(tmp_path / "b.h5", [rows[n] for n in twice], {"0": flat[twice], "1": steep[twice]})
    *_, same, lower = found = records(cli, "dim", first, other, "--plot", tmp_path / "d.png")
    assert {each["rows"] for each in found} == {250}
    assert (same["change"], same["change_low"], same["change_high"]) == (0, -1, 1)
    wanted = true_dimension(steep[:250], 0.8) - true_dimension(flat[:250], 0.8)
    assert lower["change"] == wanted and lower["change_high"] < 0


def test_the_delta_method_gives_the_spread_of_d_over_fresh_samples():
    random, found, errors = np.random.default_rng(0), [], []
    for _ in range(60):
        rows = random.standard_t(5, (300, 1)) * random.normal(size=(300, 120))
        rows = as_rows(rows / np.arange(1, 121) ** 0.5)
        [[spectrum]] = measure([rows], [0.8], CPU)
        found.append(spectrum.dimensions[0])
        errors.append(np.linalg.norm(influence_of_rows(rows, spectrum, spectrum.dimensions, CPU)))
    assert np.std(found) > 1 and np.mean(errors) == pytest.approx(np.std(found), rel=0.3)

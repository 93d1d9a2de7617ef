"""A probe's predictions, its saved direction, a dump to test it on, and a user's baselines."""

import numpy as np
import pandas as pd
import pytest
from planted import save, words
from sklearn.metrics import roc_auc_score

import wtv
from wtv.analysis.probe.cross_validation import Probe
from wtv.analysis.probe.features import Standardised
from wtv.analysis.probe.ridge import by_factoring, by_iterating
from wtv.store.directions import load_directions

WIDTH = 24
PLANTED = np.random.default_rng(9).standard_normal(WIDTH)
PLANTED /= np.linalg.norm(PLANTED)


def problems(seed, count=200, strength=3.0):
    """Layer 0 is noise. In layer 1, `seen` moves a state along PLANTED."""
    random = np.random.default_rng(seed)
    seen = np.arange(count) % 2 == 1
    rows = [{"problem": words(random), "seen": bool(each)} for each in seen]
    noise = 5 + random.standard_normal((2, count, WIDTH)).astype(np.float32)
    noise[1] += strength * np.outer(seen, PLANTED)
    return rows, {"0": noise[0], "1": noise[1]}


def cosine(vector):
    return vector @ PLANTED / np.linalg.norm(vector)


def test_a_planted_direction_is_found_saved_and_carried_to_fresh_problems(tmp_path):
    dump, out = save(tmp_path / "d.h5", *problems(0), pool="last"), tmp_path / "seen.npz"
    rows, states = problems(1)
    fresh = save(tmp_path / "fresh.h5", rows, states, pool="last")
    found = wtv.probe(dump, target="seen", test=fresh, out=out, plot=tmp_path / "p.png")
    noise, signal = found.table.to_dict("records")
    saved = load_directions(out)
    assert (saved.layer, saved.pool, saved.names) == ("1", "last", ["seen probe"])
    assert cosine(saved.probes[0]) > 0.9 and cosine(saved.vectors[0]) > 0.95
    assert np.linalg.norm(saved.vectors[0]) == pytest.approx(3, rel=0.15)
    assert noise["test_low"] < 0.5 < noise["test_high"] and signal["test_low"] > 0.93
    assert "layer 1 carries over to fresh.h5" in found.findings[1]
    # The file holds the very probe that was tested.
    projected = wtv.project(fresh, directions=out).table["seen probe"]
    assert roc_auc_score([row["seen"] for row in rows], projected) == pytest.approx(signal["test"])

    for (layer, is_test), own in found.predictions.groupby(["layer", "test"]):
        wanted = found.table.set_index("layer").loc[layer, "test" if is_test else "score"]
        assert roc_auc_score(own["actual"] == "true", own["output"]) == pytest.approx(wanted)
    assert own["problem"].tolist() == [row["problem"] for row in rows]
    assert (own["predicted"] == own["actual"]).mean() > 0.85


def test_a_probe_at_chance_is_not_said_to_read_anything(tmp_path):
    noise, signal = (
        wtv.probe(save(tmp_path / f"{own}.h5", *problems(0, strength=own)), target="seen")
        for own in (0, 3)
    )
    assert noise.findings[0].startswith("A linear probe may be only guessing seen, even where")
    assert "where guessing gives 0.5." in noise.findings[0]
    assert signal.findings[0].startswith("A linear probe reads seen best at layer 1")


def test_the_chart_draws_the_band_that_the_finding_rests_on(tmp_path):
    """One layer's own interval lies above 0 here. That of the best of twelve does not."""
    rows, states = problems(0, strength=0.98)
    layers = {str(n): problems(n + 1)[1]["0"] for n in range(11)} | {"11": states["1"]}
    found = wtv.probe(save(tmp_path / "d.h5", rows, layers), target="seen")
    assert found.table["difference_low"].max() > 0 > found.table["lead_low"].max()
    assert "within the margin of error" in found.findings[0]
    [band] = found.figure().axes[1].collections[0].get_paths()
    assert set(found.table["lead_low"]) <= set(band.vertices[:, 1])


def test_a_test_dump_with_relatives_of_the_training_problems_cannot_leak(tmp_path):
    """In 400 dimensions, a probe learns 100 arbitrary labels by heart."""
    rows, _ = problems(0, 100)
    states = np.random.default_rng(0).standard_normal((100, 400))
    dump = save(tmp_path / "d.h5", rows, {"0": states})
    random = np.random.default_rng(5)
    reworded = [row | {"problem": words(random), "seed_question": row["problem"]} for row in rows]
    other = save(tmp_path / "o.h5", reworded, {"0": states + 7}, attrs={"model": "tuned"})
    found = wtv.probe(dump, target="seen", test=other)
    (record,) = found.table.to_dict("records")
    assert record["test"] == pytest.approx(record["score"], abs=0.02) and record["test_low"] < 0.5
    assert "come from tuned, but the states in d.h5 from planted" in found.findings[2]
    assert "100 of those rows are taken for copies" in found.findings[3]


def test_iterating_predicts_other_rows_as_factoring_does():
    rows, states = problems(0, 300)
    probe = Probe(np.arange(250) % 2, np.arange(250), "auroc")
    features, design = Standardised(states["1"]), probe.design(others=np.arange(250, 300))
    [iterated] = by_iterating(features, [design], [200])
    factored = by_factoring(features.split, design, probe.backend)
    assert iterated.shape == factored.shape == (250 + 5 * 50, 4, 1)
    assert np.corrcoef(iterated[250:, 0, 0], factored[250:, 0, 0])[0, 1] > 0.995


@pytest.mark.slow
def test_a_users_columns_are_baselines_that_the_states_must_beat(tmp_path):
    rows, states = problems(0)
    other_rows, other_states = problems(1)
    files = []
    for own in (rows, other_rows):  # a file for each dump
        files.append(pd.DataFrame(own).assign(loss=lambda t: t.index / 1000 - t["seen"]))
        files[-1]["source"] = ["a", "b", "c", "d", "e"] * 40
    dump, other = (
        save(tmp_path / "d.h5", rows, states),
        save(tmp_path / "o.h5", other_rows, other_states),
    )
    plain = wtv.probe(dump, target="seen", layers="1")
    assert plain.table["lead_low"][0] > 0 and "That beats the best baseline" in plain.findings[0]
    options = {"target": "seen", "layers": "1", "labels": files, "test": other}
    found = wtv.probe(dump, baseline=["Loss", "source"], **options)
    (record,) = found.table.to_dict("records")
    for name in ("loss_baseline", "test_loss_baseline", "combined_baseline"):
        assert record[name] > 0.99
    assert record["source_baseline"] < 0.6 and record["lead_low"] < 0
    assert "no better than the best baseline, which reads only the column loss" in found.findings[0]


@pytest.mark.parametrize("joined", [False, True])
def test_no_lead_is_claimed_over_a_baseline_that_the_test_lacks(tmp_path, joined):
    (rows, states), (other_rows, other_states) = problems(0, 60), problems(1, 60)
    dump = save(tmp_path / "d.h5", [row | {"loss": -row["seen"]} for row in rows], states)
    other_rows = [row | {"loss": None} for row in other_rows] if joined else other_rows
    other = save(tmp_path / "o.h5", other_rows, other_states)
    found = wtv.probe(dump, target="seen", layers="1", baseline="loss", test=other)
    assert "test_loss_baseline" not in found.table and "beats" not in found.findings[1]
    assert "column loss" in found.findings[1]


def test_integer_codes_are_as_strong_a_baseline_as_names(tmp_path):
    rows, states = problems(0, 120)
    rows = [row | {"source": at % 12} for at, row in enumerate(rows)]  # the odd ones are seen
    found = wtv.probe(save(tmp_path / "d.h5", rows, states), target="seen", baseline="source")
    assert found.table["source_baseline"].tolist() == [1, 1]


@pytest.mark.parametrize("spellings", [((0, 1), (False, True)), (("No", "Yes"), (0.0, 1.0))])
def test_two_dumps_may_spell_their_flags_differently(tmp_path, spellings):
    dumps = []
    for seed, flags in enumerate(spellings):
        rows, states = problems(seed, 60)
        rows = [row | dict.fromkeys(("seen", "hint"), flags[row["seen"]]) for row in rows]
        dumps.append(save(tmp_path / f"{seed}.h5", rows, states))
    found = wtv.probe(dumps[0], target="seen", layers="1", baseline="hint", test=dumps[1]).table
    assert found["test"][0] > 0.85 and found["test_hint_baseline"][0] == 1


@pytest.mark.slow
def test_numbers_and_several_classes_are_saved_and_predicted_on_their_own_scale(tmp_path):
    rows, states = problems(0, 150)
    for n, row in enumerate(rows):
        row |= {"size": 100 + n, "kind": "abc"[n % 3]}
    states = states["0"] + 6 * np.eye(WIDTH)[np.arange(150) % 3] + np.outer(range(150), PLANTED) / 5
    dump = save(tmp_path / "d.h5", rows, {"0": states})
    own = wtv.probe(dump, target="size", test=dump, out=tmp_path / "size.npz").predictions
    assert (own["predicted"] - own["actual"]).abs().median() < 6
    assert cosine(load_directions(tmp_path / "size.npz").vectors[0]) > 0.95
    found = wtv.probe(dump, target="kind", test=dump, out=tmp_path / "kind.npz")
    assert found.table["test"][0] == found.table["score"][0] > 0.95
    saved = load_directions(tmp_path / "kind.npz")
    assert saved.names == ["kind=a probe", "kind=b probe", "kind=c probe"]
    assert saved.vectors.argmax(axis=1).tolist() == [0, 1, 2]


@pytest.mark.slow
def test_what_cannot_test_a_probe_is_refused(tmp_path):
    rows, states = problems(0, 40)
    dump, (other_rows, _) = save(tmp_path / "d.h5", rows, states), problems(1, 40)
    bare = save(tmp_path / "bare.h5", [{"problem": r["problem"]} for r in other_rows], states)
    by_position = pd.DataFrame({"id": range(40), "seen": [row["seen"] for row in rows]})
    for options, said in [
        ({"test": save(tmp_path / "n.h5", rows, {"1": states["1"][:, :9]})}, "has 9"),
        ({"test": save(tmp_path / "l.h5", rows, {"7": states["1"]})}, "none of the layers"),
        ({"test": save(tmp_path / "p.h5", rows, states, pool="last")}, "no pool 'mean'"),
        ({"test": bare}, "has no column seen"),
        ({"test": bare, "labels": by_position}, "another problem in each"),
        ({"baseline": "seen"}, "the target itself"),
    ]:
        with pytest.raises(wtv.WtvError, match=said):
            wtv.probe(dump, target="seen", **options)

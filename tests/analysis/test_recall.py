"""Geometry on states with a planted signal, and with none."""

import json

import numpy as np
import pytest

import wtv
from wtv.analysis.recall import LayerPath, local_dimension
from wtv.kernels.neighbours import distances
from wtv.problems.generate import generate
from wtv.problems.read import read_problems
from wtv.problems.variants import make_variants
from wtv.store.whole import write_dump

COUNT = 144


@pytest.fixture(scope="module")
def pairs():
    """Originals at the even rows, each followed by its variant."""
    return make_variants(read_problems(generate(COUNT)), kinds=["numbers"]).table


def recall(cli, folder, table, recalled, layers, *options):
    problems = read_problems(
        table.assign(mechanism=np.where(recalled, "recall", "method").repeat(2))
    )
    states = {"last": {str(n): layer.astype(np.float32) for n, layer in enumerate(layers)}}
    write_dump(folder / "d.h5", problems, states, model="planted")
    result = cli("recall", folder / "d.h5", "--json", *options)
    return {(row["layer"], row["signal"]): row for row in json.loads(result.stdout)}, result.stderr


@pytest.mark.slow
def test_each_planted_signal_is_found_in_its_layer(cli, pairs, tmp_path):
    rng = np.random.default_rng(0)
    recalled = rng.random(COUNT) < 0.5
    noise, far, shifted = rng.normal(size=(3, 2 * COUNT, 8))
    far[1::2] = far[::2] + np.where(recalled, 1, 0.1)[:, None] * rng.normal(size=(COUNT, 8))
    shifted[::2, 0] += 4 * recalled
    plot = ["--plot", tmp_path / "recall.png"]
    rows, said = recall(cli, tmp_path, pairs, recalled, [noise, far, shifted], *plot)
    assert rows["1", "variant_distance"]["auroc"] > 0.97 and rows["2", "direction"]["auroc"] > 0.97
    assert all(row["gain_low"] < 0 for (layer, _), row in rows.items() if layer == "0")
    assert rows["2", "direction"]["gain_low"] > 0
    assert "tell recall from method better than the text does" in said and "36 templates" in said


def test_knowing_the_template_is_worth_nothing(cli, pairs, tmp_path):
    rng = np.random.default_rng(0)
    template = pairs.template.factorize()[0]
    recalled = rng.permutation(np.arange(36) % 2 == 0)[template[::2]]
    states = rng.normal(size=(36, 256))[template] + 0.01 * rng.normal(size=(2 * COUNT, 256))
    rows, said = recall(cli, tmp_path, pairs, recalled, [states])
    assert rows["0", "probe"]["auroc"] < 0.8 and "no evidence that the states tell" in said


def test_any_two_classes_can_be_compared(pairs, tmp_path):
    rng = np.random.default_rng(0)
    place = rng.choice(["a", "b", "c"], COUNT).repeat(2)
    states = rng.normal(size=(2 * COUNT, 4)).astype(np.float32)
    states[:, 0] += 6 * (place == "c")
    dump = tmp_path / "d.h5"
    write_dump(dump, read_problems(pairs.assign(place=place)), {"last": {"0": states}}, model="m")

    def probe(*classes):
        table = wtv.recall(dump, target="place", classes=classes).table
        return table.set_index("signal").auroc["probe"]

    assert probe("A", "c") > 0.99 and probe("a", "b") < 0.7
    with pytest.raises(wtv.WtvError, match="place has 3.*--classes A B"):
        wtv.recall(dump, target="place")
    with pytest.raises(wtv.WtvError, match="wtv brittleness --out"):
        wtv.recall(dump)


def test_path_of_a_quarter_turn_and_back():
    path = LayerPath()
    for point in ([1, 0], [0, 1], [1, 1]):
        length, turning = path.extend(np.array([point]))
    assert (length[0], turning[0]) == pytest.approx((np.sqrt(2) + 1, 3))


def test_local_dimension_of_a_line_beside_a_cube():
    points = np.random.default_rng(0).random((1000, 3))
    points[:500] = points[:500] * [1, 0, 0] + 5
    found = local_dimension(distances(np.vstack([points, points[:1]])))
    assert (found[:500].mean(), found[500:].mean()) == pytest.approx((1, 3), rel=0.15)

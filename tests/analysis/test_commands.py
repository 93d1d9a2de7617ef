"""isotropy, map, cluster, topology and compare, as a user runs them."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from planted import DOMAINS, planted, records, save, words
from scipy.stats import spearmanr

from wtv.problems.tokens import Tokens


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    return save(tmp_path_factory.mktemp("planted") / "d.h5", *planted())


@pytest.fixture(scope="module")
def token_dump(tmp_path_factory):
    """A causal model's tokens: a sink, a template token, a shared opening, then 12 of its own.

    The states lie on a sphere of dimension 3 in a narrow cone. Those of the opening differ by a
    little, as in bfloat16.
    """
    random = np.random.default_rng(0)
    ids = np.c_[np.tile(np.arange(7), (80, 1)), random.integers(10, 500, (80, 12))]
    ids[:, 7] = 500 + np.arange(80)
    states = random.standard_normal((80, 19, 4))
    states[:, :7] = states[0, :7]
    states = np.pad(
        states / np.linalg.norm(states, axis=2, keepdims=True), [(0, 0)] * 2 + [(0, 12)]
    )
    states[:, :7] += 0.002 * random.standard_normal((80, 7, 16))
    states[:, :, 15] += 10
    states[:, 0, 14], states[:, 1, 13] = 1000, 30
    return save(
        tmp_path_factory.mktemp("tokens") / "t.h5",
        [words(random) for _ in range(80)],
        {"0": states.reshape(-1, 16).astype(np.float32)},
        pool="tokens",
        tokens=Tokens.join(ids, [[1, 0] + [1] * 17] * 80),
        sinks={"0": np.tile(np.arange(19) == 0, 80)},
        attrs={"causal": 1},
        vocabulary={n: str(n) for n in range(600)},
    )


@pytest.mark.slow
def test_isotropy_sees_a_cone_and_keeps_sinks_templates_and_duplicates_apart(
    cli, token_dump, tmp_path
):
    pictures = ["--plot", tmp_path / "a.svg", "--view", tmp_path / "b.png"]
    (found,) = records(cli, "isotropy", token_dump, "--sample", 400, *pictures)
    assert (found["points"], found["sinks"], found["duplicates"]) == (80 * 17, 80, 79 * 5)
    assert found["sink_norm"] == pytest.approx(100, rel=0.01)
    assert found["inter_cosine"] == pytest.approx(100 / 101, abs=1e-3)
    assert abs(found["inter_cosine_centred"]) < 0.03
    assert (found["lid"], found["twonn"]) == pytest.approx((3, 3), rel=0.15)
    assert (tmp_path / "a.svg").exists() and (tmp_path / "b.png").exists()
    (kept,) = records(cli, "isotropy", token_dump, "--sample", 200, "--keep-sinks")
    assert (kept["points"], kept["clusters"]) == (80 * 18, 2)


def test_isotropy_counts_one_cluster_where_the_silhouette_is_weak(cli, tmp_path):
    dump = save(tmp_path / "d.h5", *planted(width=30))
    found = records(cli, "isotropy", dump, "--layers", "0,1")
    assert [each["clusters"] for each in found] == [1, 3]
    assert found[0]["intra_cosine"] is None


def test_a_dump_of_tokens_alone_is_mapped_by_their_mean_without_sinks(cli, token_dump):
    import wtv

    with wtv.open(token_dump) as opened:
        means = opened.states("0", "tokens").reshape(80, 19, 16)[:, 2:].mean(axis=1)
    left, values, _ = np.linalg.svd(means - means.mean(0), full_matrices=False)
    x = [each["x"] for each in records(cli, "map", token_dump)]
    np.testing.assert_allclose(np.abs(x), np.abs(left[:, 0] * values[0]), atol=1e-4)


def test_a_map_is_in_input_order_and_exports_what_it_prints(cli, dump, tmp_path):
    files = ["--out", tmp_path / "m.parquet", "--plot", tmp_path / "m.pdf"]
    found = pd.DataFrame(records(cli, "map", dump, "--dims", 3, "--color", "domain", *files))
    assert list(found["id"]) == [f"p{n}" for n in range(150)]
    assert list(found["domain"][:3]) == list(DOMAINS)
    assert found.groupby("domain")[["x", "y"]].std().max(axis=None) < 1.5 < found["x"].std()
    saved = pd.read_parquet(tmp_path / "m.parquet")
    np.testing.assert_array_equal(saved[["x", "y", "z"]], found[["x", "y", "z"]])
    assert "--overwrite" in cli("map", dump, *files, fails=True).stderr


def test_a_map_says_when_an_axis_is_only_length(cli, tmp_path):
    rows, states = planted()
    lengths = [len(row["problem"]) for row in rows]
    states["0"][:, 3] += lengths
    dump = save(tmp_path / "d.h5", rows, states)
    (quality,) = records(cli, "map", dump, "--layer", 0, "--quality")
    x = [each["x"] for each in records(cli, "map", dump, "--layer", 0)]
    assert quality["length_x"] == pytest.approx(spearmanr(x, lengths)[0])
    assert quality["length_x"] > 0.99 and abs(quality["length_y"]) < 0.1


@pytest.mark.slow
def test_umap_keeps_the_planted_clusters_apart(tmp_path):
    dump = save(tmp_path / "d.h5", *planted(30))
    options = ["--method", "umap", "--distance", "cosine", "--neighbours", "5", "--json"]
    printed = subprocess.check_output(  # compiling umap-learn would take half a minute
        [sys.executable, "-m", "wtv", "map", dump, *options],
        env=os.environ | {"NUMBA_DISABLE_JIT": "1"},
    )
    places = pd.DataFrame(json.loads(printed))[["x", "y"]].to_numpy()
    nearest = np.linalg.norm(places - places[:, None], axis=2).argsort()[:, 1]
    assert (nearest % 3 == np.arange(30) % 3).all()


def test_a_sample_is_stated_and_seeded(cli, dump):
    runs = [cli("map", dump, "--sample", 20, "--seed", seed) for seed in (1, 1, 2)]
    assert "20 of 150" in runs[0].stderr
    assert runs[0].stdout == runs[1].stdout != runs[2].stdout


@pytest.mark.parametrize("method", ["kmeans", "hdbscan", "hierarchical"])
def test_clusters_agree_with_the_planted_domain_alone(cli, dump, tmp_path, method):
    out, plot = tmp_path / "c.csv", ["--plot", tmp_path / "c.png"] * (method == "hierarchical")
    found = records(cli, "cluster", dump, "--method", method, "--out", out, *plot)
    assert {(each["domain"], each["size"]) for each in found} == {(d, 50) for d in DOMAINS}
    agreement = {(a["column"], a["measure"]): a["agreement"] for a in found[0]["agreement"]}
    assert agreement["domain", "ami"] == pytest.approx(1)
    assert abs(agreement["difficulty", "variance_explained"]) < 0.05
    for each in found:
        members = planted()[1]["1"][(first := DOMAINS.index(each["domain"])) :: 3]
        nearest = np.linalg.norm(members - members.mean(0), axis=1).argmin()
        assert each["typical"][0]["id"] == f"p{first + 3 * nearest}"
    coloured = records(cli, "map", dump, "--labels", out, "--colour", "cluster")
    assert [each["cluster"] for each in coloured] == pd.read_csv(out)["cluster"].tolist()


def test_topology_finds_the_layer_with_the_loop(cli, tmp_path):
    rows, states = planted(80)
    angle = np.linspace(0, 2 * np.pi, 80, endpoint=False)
    states = {"embed": np.ones((80, 2)), "0": states["0"], "1": np.c_[np.cos(angle), np.sin(angle)]}
    dump = save(tmp_path / "d.h5", rows, states)
    found = records(cli, "topology", dump, "--layers", "all", "--plot", tmp_path / "t.png")
    assert {r["layer"]: r["long_bars"] for r in found if r["dimension"] == 1} == {"0": 0, "1": 1}


def test_two_dumps_are_joined_by_problem_not_by_row(cli, dump, tmp_path):
    rows, states = planted()
    order = np.random.default_rng(1).permutation(150)[:100]
    mixed = {name: values[order] for name, values in states.items()}
    other = save(tmp_path / "o.h5", [rows[n]["problem"] for n in order], mixed, pool="last")
    for found in records(cli, "compare", dump, other, "--plot", tmp_path / "c.png"):
        assert found["cka"] == pytest.approx(int(found["layer"] == found["other_layer"]), abs=0.07)
        assert found["problems"] == 100
    assert "50 problems are only in" in cli("compare", dump, other).stderr
    strangers = save(tmp_path / "s.h5", *planted(seed=1))
    assert "share no problem" in cli("compare", dump, strangers, fails=True).stderr


def test_repeated_problems_do_not_make_noise_look_alike(cli, tmp_path):
    rows, _ = planted(40)
    twice = {
        name: np.tile(np.random.default_rng(n).random((40, 2000)), (3, 1))
        for n, name in enumerate("01")
    }
    found = records(cli, "compare", save(tmp_path / "d.h5", rows * 3, twice))
    assert abs(found[1]["cka"]) < 0.15


def test_a_constant_layer_gets_a_message_or_an_empty_cell(cli, tmp_path):
    rows, states = planted(30)
    dump = save(tmp_path / "d.h5", rows, {"embed": np.full((30, 4), 0.1, "f4"), "0": states["1"]})
    for command in ("map", "cluster", "topology"):
        assert "state" in cli(command, dump, "--layer", "embed", fails=True).stderr
    assert (
        "state"
        in cli("cluster", dump, "--layer", "embed", "--distance", "whitened", fails=True).stderr
    )
    cli("report", dump, "--layers", "embed", "--out", tmp_path / "r.html")
    assert "same state at every layer" in (tmp_path / "r.html").read_text()
    assert records(cli, "compare", dump)[1]["cka"] is None
    found = records(cli, "isotropy", dump)[0]
    assert (found["clusters"], found["lid"], found["inter_cosine_centred"]) == (1, None, None)
    assert records(cli, "probe", dump, "--target", "domain")[0]["score"] <= 0.4


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("map --layer 9", "The layers are: 0-2"),
        ("map --pool last", "only mean"),
        ("map --pool tokens", "one vector a problem"),
        ("map --colour topic", "--labels"),
        ("map --plot map.doc", ".png"),
        ("cluster -k 150", "cannot form 150 clusters"),
        ("cluster --distance geodesic", "hierarchical"),
        ("cluster --method hdbscan -k 3", "--min-size"),
        ("isotropy --pool tokens", "extract with --pool tokens"),
    ],
)
def test_bad_options_name_the_way_out(cli, dump, arguments, said):
    command, *options = arguments.split()
    assert said in cli(command, dump, *options, fails=True).stderr


@pytest.mark.slow
def test_the_text_baseline_reads_only_what_max_tokens_left(cli, tmp_path):
    from tiny import save_model

    random, model = np.random.default_rng(0), save_model(tmp_path / "model", "llama")
    table = pd.DataFrame({"y": np.arange(80) % 2})
    endings = ["cat cat cat", "dog dog dog"]
    table["problem"] = [f"{words(random, 12)} {endings[y]}" for y in table["y"]]
    table.to_csv(tmp_path / "p.csv", index=False)
    scores = []
    for name, cut in (("whole.h5", []), ("cut.h5", ["--max-tokens", 32])):
        options = ["--model", model, "--layers", 0, "--device", "cpu", "--out", tmp_path / name]
        cli("extract", tmp_path / "p.csv", *options, *cut)
        scores += records(cli, "probe", tmp_path / name, "--target", "y")
    whole, cut = (each["text_baseline"] for each in scores)
    assert whole > 0.95 and cut < 0.7


@pytest.mark.parametrize("rounding", [0, 1e-6])
def test_samples_of_one_problem_count_once_in_dim(cli, tmp_path, rounding):
    rows, states = planted(30, width=64)
    copies = states["0"].repeat(16, axis=0)
    copies *= 1 + rounding * np.random.default_rng(0).standard_normal(copies.shape)
    dump = save(tmp_path / "d.h5", [row for row in rows for _ in range(16)], {"0": copies})
    (found,) = records(cli, "dim", dump)
    assert found["rows"] == 480 and found["capped"]
    assert "30 different rows span at most 29" in cli("dim", dump).stderr


def few_wordings(tmp_path, link):
    """Six wordings, each with its own arbitrary label and its own place."""
    random, rows = np.random.default_rng(0), []
    for family in range(6):
        text = words(random)
        for n in range(20):
            own = f"{text} {n}" if link == "words" else words(random)
            rows.append({"problem": own, "y": family % 2, link: f"t{family}"})
    states = random.standard_normal((6, 30)).repeat(20, axis=0) + 0.1 * random.random((120, 30))
    return save(tmp_path / "d.h5", rows, {"0": states})


@pytest.mark.parametrize("link", ["words", "template"])
def test_few_wordings_give_no_score_that_leaks(cli, tmp_path, link):
    command = ["probe", few_wordings(tmp_path, link), "--target", "y"]
    said = cli(*command, fails=True).stderr
    assert "too few wordings" in said and "--folds 3" in said
    assert records(cli, *command, "--folds", 3)[0]["low"] < 0.5
    assert records(cli, *command, "--split-wordings")[0]["score"] == 1
    assert "new numbers in known wordings" in cli(*command, "--split-wordings").stderr


@pytest.mark.slow
def test_the_report_says_that_the_wordings_are_too_few(cli, tmp_path):
    cli("report", few_wordings(tmp_path, "words"), "--target", "y", "--out", tmp_path / "r.html")
    assert "too few wordings" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("method", ["kmeans", "hierarchical"])
def test_the_search_for_clusters_goes_past_its_first_ceiling(cli, tmp_path, method):
    rows, _ = planted(216)
    states = 20 * np.eye(36).repeat(6, axis=0) + np.random.default_rng(0).normal(size=(216, 36))
    found = records(
        cli, "cluster", save(tmp_path / "d.h5", rows, {"0": states}), "--method", method
    )
    assert [each["size"] for each in found] == [6] * 36


def test_two_classes_are_scored_by_auroc_as_in_the_report(cli, tmp_path):
    rows, states = planted()
    rows = [row | {"solved": n % 3 == 0} for n, row in enumerate(rows)]
    command = ["probe", save(tmp_path / "d.h5", rows, {"1": states["1"]}), "--target", "solved"]
    (found,) = records(cli, *command)
    assert (found["metric"], found["chance"]) == ("auroc", 0.5)
    assert records(cli, *command, "--metric", "accuracy")[0]["chance"] == pytest.approx(2 / 3)


def test_a_machine_without_a_gpu_hears_nothing_of_drivers(cli, tmp_path):
    assert "NVIDIA" not in cli("dim", save(tmp_path / "d.h5", *planted(30))).stderr

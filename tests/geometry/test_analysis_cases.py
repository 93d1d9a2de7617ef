"""Results that were once wrong, through the commands alone."""

import numpy as np
import pandas as pd
import pytest
from planted import planted, records, save, words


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

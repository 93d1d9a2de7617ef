import numpy as np
import pytest
from planted import planted, records, save, words, write_jsonl
from scipy import sparse
from scipy.stats import spearmanr
from sklearn.linear_model import Ridge
from sklearn.metrics import accuracy_score, balanced_accuracy_score, roc_auc_score
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from wtv.analysis.probe.cross_validation import Probe
from wtv.analysis.probe.ridge import ridge_predictions
from wtv.geometry.scores import weighted_score


@pytest.mark.parametrize(("width", "form"), [(5, np.array), (60, np.array), (60, sparse.csr_array)])
def test_ridge_equals_scikit_learn_with_each_group_left_out_in_turn(width, form):
    random = np.random.default_rng(0)
    x, test = random.standard_normal((30, width)) + 1, random.standard_normal((4, width))
    y = x[:, :5].sum(axis=1, keepdims=True) + random.standard_normal((30, 3)) * [0.3, 2, 30]
    groups = np.r_[np.arange(6), np.repeat([6, 7, 8], 3), np.repeat([9, 10, 11], 5)]
    penalties = 4.0 ** np.arange(-3, 3)
    found = ridge_predictions(form(x), y[:, :, None], groups, form(test), penalties=penalties)
    alphas = penalties * ((x - x.mean(0)) ** 2).sum() / min(width, 29)
    left_out = [
        cross_val_predict(Ridge(a), x, y, groups=groups, cv=LeaveOneGroupOut()) for a in alphas
    ]
    best = alphas[((np.array(left_out) - y) ** 2).sum(axis=1).argmin(axis=0)]
    assert len(set(best)) > 1
    np.testing.assert_allclose(found[:, :, 0] + y.mean(0), Ridge(best).fit(x, y).predict(test))


def test_a_weighted_score_is_the_score_of_repeated_rows():
    random = np.random.default_rng(0)
    truth, outputs = random.integers(0, 2, 50), random.integers(0, 5, (50, 2)).astype(float)
    weights = random.integers(0, 4, (1, 50))
    t, o = truth.repeat(weights[0]), outputs.repeat(weights[0], axis=0)
    for metric, wanted in {
        "accuracy": accuracy_score(t, o.argmax(1)),
        "balanced": balanced_accuracy_score(t, o.argmax(1)),
        "auroc": roc_auc_score(t, o[:, 1] - o[:, 0]),
        "spearman": spearmanr(t, o[:, 0])[0],
    }.items():
        assert weighted_score(metric, truth, outputs, weights.astype("f4")) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("metric", "chance"), [("accuracy", 0.5), ("balanced", 0.5), ("auroc", 0.5), ("spearman", 0)]
)
def test_on_noise_a_probe_is_at_chance_and_its_interval_says_so(metric, chance):
    scores = []
    for seed in range(12):
        random = np.random.default_rng(seed)
        probe = Probe(random.permutation(120) % 2, np.arange(120), metric, seed=seed)
        scores.append(probe.score(random.standard_normal((120, 30))))
    assert np.mean([s.value for s in scores]) == pytest.approx(chance, abs=0.06)
    assert np.mean([s.shuffled for s in scores]) == pytest.approx(chance, abs=0.04)
    assert sum(s.interval[0] <= chance <= s.interval[1] for s in scores) >= 11


def test_shuffled_labels_are_at_chance_when_large_families_make_the_folds_uneven():
    groups = np.arange(24).repeat(10)
    probe = Probe(groups % 4, groups, "accuracy")
    features = np.random.default_rng(0).standard_normal((24, 50))[groups]
    assert probe.score(features).shuffled == pytest.approx(0.25, abs=0.04)


def test_planted_labels_are_found_in_their_own_layer_alone(cli, tmp_path):
    dump = save(tmp_path / "d.h5", *planted())
    noise, found, _ = records(
        cli, "probe", dump, "--target", "Domain", "--plot", tmp_path / "p.png"
    )
    assert found["low"] < found["score"] == found["high"] == 1 and found["difference_low"] > 0.4
    assert found["difference"] == pytest.approx(found["score"] - found["text_baseline"])
    for chance in (noise["score"], found["shuffled"], found["text_baseline"]):
        assert chance == pytest.approx(1 / 3, abs=0.12)
    _, other, found = records(cli, "probe", dump, "--target", "difficulty")
    assert found["metric"] == "spearman" and found["score"] > 0.95 and abs(other["score"]) < 0.25


def test_the_baselines_find_what_the_words_and_the_length_give_away(cli, tmp_path):
    rows, states = planted()
    for n, row in enumerate(rows):
        row["problem"] += [r" \angle", " !"][n % 2]
        row |= {"sign": n % 2, "size": len(row["problem"])}
    dump = save(tmp_path / "d.h5", rows, {"0": states["0"]})
    (sign,), (size,) = (records(cli, "probe", dump, "--target", t) for t in ("sign", "size"))
    assert sign["text_baseline"] > 0.9 and sign["difference_high"] < 0
    assert size["length_baseline"] > 0.98


@pytest.mark.parametrize(
    "link", ["copy", "numbers", "seed_question", "original_id", "template", "--group"]
)
def test_variants_cannot_give_each_other_away(cli, tmp_path, link):
    """Five near copies share an arbitrary label: split over folds, they would score 1."""
    random = np.random.default_rng(0)
    rows = []
    for family in range(60):
        text = words(random)
        for n in range(5):
            own = {"copy": " " * n + text, "numbers": f"{n} {text}"}.get(link, words(random))
            rows.append({"problem": own, "y": family % 2, link.strip("-"): f"f {family}"})
    states = random.standard_normal((60, 100)).repeat(5, 0) + 0.01 * random.random((300, 100))
    command = ["probe", save(tmp_path / "d.h5", rows, {"0": states}), "--target", "y"]
    if link == "--group":
        assert records(cli, *command)[0]["score"] == 1
        command += ["--group", "group"]
    (found,) = records(cli, *command)
    assert found["low"] < 0.5 < found["high"] and found["high"] - found["low"] > 0.2


def test_the_baselines_of_a_response_pool_read_the_response(cli, tmp_path):
    rows, states = planted()
    for n, row in enumerate(rows):
        row |= {"model_generation": ["I give up", "so the answer is 4"][n % 2], "solved": n % 2}
    dump = save(tmp_path / "d.h5", rows, {"0": states["0"]}, pool="response_mean")
    (found,) = records(cli, "probe", dump, "--target", "solved")
    assert found["text_baseline"] == found["length_baseline"] == 1


def test_a_probe_says_what_it_leaves_out(cli, tmp_path):
    rows, states = planted()
    rows[0]["domain"], rows[1]["domain"], rows[2]["domain"] = [], ["Algebra", "Geometry"], ["Rare"]
    result = cli("probe", save(tmp_path / "d.h5", rows, states), "--target", "domain")
    for said in ("147 problems", "1 with no value", "1 with several", "Rare"):
        assert said in result.stderr


def test_targets_that_cannot_be_probed_are_refused(cli, tmp_path):
    rows, states = planted()
    dump = save(tmp_path / "d.h5", rows, states)
    wrong = write_jsonl(tmp_path / "g.jsonl", [row | {"correct": False} for row in rows])
    for options, said in [
        (["--target", "topic"], "The columns are id, problem"),
        (["--target", "id"], "two classes of id"),
        (["--target", "correct", "--labels", wrong], "false (150)"),
        (["--target", "domain", "--metric", "auroc"], "accuracy, balanced"),
        (["--target", "domain", "--as", "number"], "does not hold numbers"),
        (["--target", "domain", "--group", "domain"], "there are 3"),
    ]:
        assert said in cli("probe", dump, *options, fails=True).stderr

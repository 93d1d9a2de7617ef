"""The commands on tiny random models, against the plain model changed by hand."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from planted import records, write_jsonl

import wtv
from wtv.engine.intervene import next_log_probabilities, steered
from wtv.engine.unembedding import final_states
from wtv.jobs.intervention import Steering
from wtv.store.directions import load_directions

TEXT = "count 1 2"
LEVELS = [1, 2, 3] * 6


def plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def ids_of(text):
    return tiny.tokenizer()(text, return_tensors="pt")["input_ids"]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A model with a padded vocabulary. Only its digits are one token inside a sentence."""
    folder = tmp_path_factory.mktemp("steer")
    tiny.save_model(folder / "model", "llama", vocab_size=264)
    tiny.save_model(folder / "other", "llama", seed=1)
    (folder / "pairs").mkdir()
    for name, step in (("next", 1), ("$far$", 4)):
        lines = [f"{n}\t{n + step}" for n in range(10 - step)] + ["one\ttwo"]
        (folder / "pairs" / f"{name}.txt").write_text("\n".join(lines))
    (folder / "pairs" / "few.txt").write_text("1\t3\n")
    sides = {"contexts0": ["a b", "longer text"], "contexts1": ["c", "x" * 300]}
    write_jsonl(folder / "pairs" / "texts.jsonl", [{"concept": "next", **sides}])
    rows = [
        {"problem": f"What is {n} {'+' * level} {n * n}?", "difficulty": level, "answer": "1"}
        for n, level in enumerate(LEVELS)
    ]
    write_jsonl(folder / "problems.jsonl", rows)
    for name in ("model", "other"):
        wtv.extract(
            folder / "problems.jsonl", model=folder / name, out=folder / f"{name}.h5", device="cpu"
        )
    wtv.concepts(folder / "pairs", model=folder / "model", out=folder / "c.npz", device="cpu")
    return folder


def test_directions_leave_out_the_padding(cli, work):
    covariance = plain(work / "model").lm_head.weight.detach().double()[:259].T.cov().numpy()
    saved = load_directions(work / "c.npz")
    assert_allclose(saved.covariance, covariance, atol=1e-12)
    assert (saved.names, saved.layer) == (["$far$", "next"], "final")
    result = cli("concepts", work / "pairs", "--model", work / "model", "--json")
    assert "5 rows that only pad" in result.stderr and "few (1)" in result.stderr
    far, few, following = json.loads(result.stdout)
    assert (following["pairs"], following["left_out"], few["mean_abs_cosine_causal"]) == (
        9,
        1,
        None,
    )
    a, b = saved.probes
    assert far["mean_abs_cosine_causal"] == pytest.approx(abs(a @ np.linalg.inv(covariance) @ b))


def test_measurement_reads_the_final_state_and_the_page_has_all_four(work, cli):
    texts, reference = ["a b", "x" * 30 + "yz", "c"], tiny.plain_model(work / "model")
    found = final_states(wtv.load_model(work / "model", device="cpu"), texts, most_tokens=10)
    wanted = [tiny.reference(reference, ids_of(text)[0, -10:])["final"][-1] for text in texts]
    assert tiny.relative(found, np.array(wanted)).max() < 1e-4
    options = ("--experiment", "measurement", "--report", work / "c.html", "--plot", work / "m.svg")
    (row,) = records(cli, "concepts", work / "pairs", "--model", work / "model", *options)
    assert (row["concept"], row["texts"], row["unrelated"]) == ("next", 4, "$far$")
    assert "$far$" in (work / "m.svg").read_text()
    page = (work / "c.html").read_text()
    assert all(
        word in page for word in ("Direction", "Orthogonality", "Measurement", "Independence")
    )


def test_steering_a_concept_is_the_papers_intervention(cli, work):
    options = ("--concept", "next", "--text", TEXT, "--alpha", "0,2", "--target", 3, 7)
    options += ("--max-new-tokens", 5, "--model", work / "model")
    zero, moved, _, random = records(
        cli, "steer", work / "pairs", *options, "--plot", work / "s.png"
    )
    assert records(cli, "steer", work / "c.npz", *options)[1]["generated"] == moved["generated"]

    model, (three, seven, first, last) = plain(work / "model"), ids_of("3709")[0]
    gamma = model.lm_head.weight.detach().double()
    inverse, step = gamma[:259].T.cov().inverse(), gamma[last] - gamma[first]
    vector = inverse @ step / (step @ inverse @ step).sqrt()
    ids = ids_of(TEXT)
    with torch.no_grad():
        greedy = model.generate(ids, max_new_tokens=5, do_sample=False)[0, ids.shape[1] :]
        logits = gamma @ (model.model(ids)[0][0, -1].double() + 2 * vector)
    assert moved["target_log_odds"] == pytest.approx(float(logits[seven] - logits[three]), abs=1e-4)
    assert zero["kl"] == 0 and zero["generated"] == tiny.tokenizer().decode(greedy)
    assert moved["generated"] != zero["generated"] and random["direction"] == "random"


@pytest.mark.parametrize("kind", ["llama", "gpt2", "opt", "bloom", "gemma2", "mamba"])
def test_every_layer_moves_by_the_vector_and_strength_0_changes_no_bit(tmp_path, kind):
    model = wtv.load_model(tiny.save_model(tmp_path, kind), device="cpu")
    ids, vector = ids_of(TEXT), np.random.default_rng(0).normal(size=32)

    def states():
        seen = {}
        with torch.no_grad():
            model.anatomy.run({"input_ids": ids}, model.anatomy.layers, seen.__setitem__)
        return seen

    before, log_p = states(), next_log_probabilities(model, ids[0])
    for layer in model.anatomy.layers:
        with steered(model, layer, 0 * vector):
            assert_array_equal(next_log_probabilities(model, ids[0]), log_p)
        with steered(model, layer, vector):
            assert abs(next_log_probabilities(model, ids[0]) - log_p).max() > 0.01
            if layer != "final":
                assert_allclose(states()[layer] - before[layer], np.tile(vector, (9, 1)), atol=1e-4)
    assert_array_equal(next_log_probabilities(model, ids[0]), log_p)


def test_the_functions_give_what_the_commands_print(cli, work):
    model = wtv.load_model(work / "model", device="cpu")
    on_the_cpu = ("--model", work / "model", "--device", "cpu")
    found = wtv.concepts(work / "pairs", model=model, experiment="orthogonality")
    printed = records(cli, "concepts", work / "pairs", *on_the_cpu, "--experiment", "orthogonality")
    assert found.table.to_dict("records") == printed
    assert f"{abs(printed[0]['cosine_causal']):.3f} under the causal" in found.findings[0]
    assert len(found.figure().axes) == 4

    moved = wtv.steer(
        work / "c.npz", model=model, concept="next", text=TEXT, alpha=2, target=("3", "7")
    )
    options = ("--concept", "next", "--text", TEXT, "--alpha", "0,2", "--target", 3, 7)
    zero, *printed = records(cli, "steer", work / "c.npz", *on_the_cpu, *options)
    assert moved.table.to_dict("records") == printed[::2]
    own, random = (row["target_log_odds"] - zero["target_log_odds"] for row in printed[::2])
    assert f"by {own:+.2f}, and a random direction by {random:+.2f}" in moved.findings[0]

    with wtv.open(work / "model.h5") as dump:
        projected = wtv.project(dump, directions=work / "c.npz", out=work / "projected.csv")
        labels = pd.read_csv(work / "projected.csv")
        wtv.steer(dump, model=model, by="next", labels=labels, layer=1, out=work / "high.npz")
    printed = records(cli, "project", work / "model.h5", "--directions", work / "c.npz")
    assert projected.table.to_dict("records") == printed
    assert load_directions(work / "high.npz").names == ["next direction"]


def test_a_state_that_is_scaled_before_the_head_is_steered_before_that(work):
    model = wtv.load_model(work / "model", device="cpu")
    head = model.module.lm_head
    model.module.forward = lambda **inputs: SimpleNamespace(
        logits=head(model.trunk(**inputs)[0] / 4)
    )
    ids, vector = ids_of(TEXT), np.random.default_rng(0).normal(size=32)
    with torch.no_grad():
        final = model.trunk(ids)[0][0, -1] + torch.tensor(vector, dtype=torch.float32)
        expected = head(final / 4).log_softmax(0)
    with steered(model, "final", vector):
        assert_allclose(next_log_probabilities(model, ids[0]), expected, atol=1e-5)
    with pytest.raises(wtv.WtvError, match="--layer 1"), steered(model, "1.mlp", vector):
        pass


def test_a_difference_of_means_beside_a_random_direction(cli, work):
    options = ("--model", work / "model", "--layer", 1, "--out", work / "hard.npz")
    found = records(cli, "steer", work / "model.h5", *options, "--by", "difficulty", "--text", TEXT)
    assert [each["direction"] for each in found[::4]] == ["difficulty direction", "random"]
    saved, levels = load_directions(work / "hard.npz"), np.array(LEVELS)
    with wtv.open(work / "model.h5") as dump:
        states = dump.states("1", "mean")
    step = states[levels == 3].mean(axis=0) - states[levels == 1].mean(axis=0)
    assert_allclose(saved.vectors[0], step, atol=1e-4)
    random = Steering.of(saved, None, 1, seed=0).vector
    assert np.linalg.norm(random) == pytest.approx(np.linalg.norm(step), rel=1e-5)

    rows = [{"id": n, "correct": level == 1} for n, level in enumerate(LEVELS)]
    graded = write_jsonl(work / "graded.jsonl", rows)
    cli("steer", work / "model.h5", *options, "--by", "correct", "--labels", graded, "--overwrite")
    step = states[levels == 1].mean(axis=0) - states[levels > 1].mean(axis=0)
    assert_allclose(load_directions(work / "hard.npz").vectors[0], step, atol=1e-4)


def test_solve_takes_the_same_steering(cli, work):
    def solve(name, *options, fails=False):
        common = (
            "--model",
            work / "model",
            "--max-new-tokens",
            5,
            "--instruction",
            "",
            "--limit",
            3,
        )
        result = cli(
            "solve", work / "problems.jsonl", *common, "--out", work / name, *options, fails=fails
        )
        return result.stderr if fails else pd.read_json(work / name, lines=True, dtype=False)

    steering = ("--steer", work / "c.npz", "--concept", "next", "--alpha")
    usual, zero, moved = (
        solve("a.jsonl"),
        solve("b.jsonl", *steering, 0),
        solve("c.jsonl", *steering, 2),
    )
    random = solve("d.jsonl", *steering, 2, "--random-direction", 0)
    assert zero["model_generation"].tolist() == usual["model_generation"].tolist()
    assert moved["model_generation"].tolist() != usual["model_generation"].tolist()
    options = ("--model", work / "model", *steering[2:], 2, "--max-new-tokens", 5)
    shown = records(cli, "steer", work / "c.npz", *options, "--text", moved["problem"][2])
    assert [each["generated"] for each in shown] == [
        t["model_generation"][2] for t in (moved, random)
    ]
    assert "differs in the steering" in solve("c.jsonl", *steering, 1, fails=True)
    assert "differs in the steering" in solve("c.jsonl", fails=True)
    assert "need --steer" in solve("e.jsonl", "--alpha", 1, fails=True)
    assert "local model" in solve("e.jsonl", *steering, 1, "--write-batch", work / "r", fails=True)
    assert "other weights" in solve("e.jsonl", *steering, 1, "--model", work / "other", fails=True)


def test_projections_as_labels_and_the_causal_map(cli, work):
    from sklearn.decomposition import PCA

    dump, saved = work / "model.h5", load_directions(work / "c.npz")
    with wtv.open(dump) as opened:
        mean, last = (opened.states("final", pool).astype(np.float64) for pool in ("mean", "last"))
    table = records(cli, "project", dump, "--directions", work / "c.npz", "--pool", "last")
    assert_allclose(pd.DataFrame(table)[saved.names], last @ saved.probes.T, atol=1e-5)

    options = ("--distance", "causal", "--directions", work / "c.npz", "--colour", "next")
    drawn = pd.DataFrame(records(cli, "map", dump, *options))
    wanted = PCA(2).fit_transform(mean @ np.linalg.cholesky(saved.covariance))
    assert_allclose(abs(drawn[["x", "y"]]), abs(wanted), atol=1e-4)
    assert_allclose(drawn["next"], mean @ saved.probes[1], atol=1e-5)
    labelled = records(
        cli, "map", dump, "--layer", 0, "--labels", work / "c.npz", "--colour", "next"
    )
    assert [row["next"] for row in labelled] == drawn["next"].tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("map model.h5 --distance causal --directions c.npz --layer 1", "at layer final only"),
        ("map model.h5 --distance causal", "needs --directions"),
        ("map other.h5 --distance causal --directions c.npz", "other weights"),
        ("probe other.h5 --labels c.npz --target next", "other weights"),
        ("project model.h5 --directions c.npz --layer -1", "at layer final only"),
        ("project model.h5 --directions model.h5", "not a whole file of directions"),
        ("steer c.npz --model other --concept next --text a", "other weights"),
        ("steer other.h5 --model model --by difficulty --out x.npz", "other weights"),
        ("steer c.npz --model model --concept next --text a --layer 1", "at layer final only"),
        ("steer pairs --model model --concept next --text a --layer 1", "at layer final only"),
        ("steer pairs --model model --text a", "Choose with --concept"),
        ("steer pairs --model model --concept few --text a", "No concept has 5 pairs"),
        ("steer c.npz --model model --concept next --text a --target ab 1", "unlike 'ab'"),
        ("steer c.npz --model model --concept next --text a --alpha nan", "--alpha must"),
        ("steer c.npz --model model --concept next", "Give a --text"),
        ("steer model.h5 --model model --text a", "--by difficulty"),
        ("steer model.h5 --model model --text a --by problem", "--classes FROM TO"),
        ("concepts pairs --model model --out c.npz", "exists"),
        ("concepts nowhere --model model", "bundled sets"),
        ("concepts pairs/next.txt --model model --experiment measurement", "--contexts"),
    ],
)
def test_refusals(cli, work, monkeypatch, arguments, message):
    monkeypatch.chdir(work)
    assert message in cli(*arguments.split(), fails=True).stderr

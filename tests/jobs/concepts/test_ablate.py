"""Ablation against plain hooks, and on a model whose answer is a planted direction."""

import json
import string
from contextlib import nullcontext
from functools import partial

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from numpy.testing import assert_allclose

import wtv
from scripts.support import one_row
from wtv.engine.ablation_sample import ANSWERS, QUESTIONS
from wtv.engine.text.cue import Cue
from wtv.jobs.concepts.steer import controls
from wtv.jobs.forcing.cues import CheckedCue
from wtv.jobs.intervention import Ablation, load_ablation
from wtv.store.directions import Directions, load_directions

PLANTED = np.linalg.qr(np.random.default_rng(0).normal(size=(32, 1)))[0][:, 0]
CUE = CheckedCue(Cue.from_option("{answer}"))
TEXT = "count 1 2"


def plant(module):
    """Letters up to m carry +PLANTED, and the others -PLANTED. The head reads 1 or 2 from it."""
    encode, direction = tiny.tokenizer().encode, torch.tensor(PLANTED, dtype=torch.float32)
    for block in module.model.layers:
        block.self_attn.o_proj.weight *= 0.05
        block.mlp.down_proj.weight *= 0.02
    module.model.embed_tokens.weight[encode(string.ascii_lowercase[:13])] += 2 * direction
    module.model.embed_tokens.weight[encode(string.ascii_lowercase[13:])] -= 2 * direction
    module.lm_head.weight[encode("12")] = 3 * torch.stack([direction, -direction])


def problems(seed, count):
    draw = np.random.default_rng(seed)
    texts = ["".join(draw.choice(list(string.ascii_lowercase), 8)) for _ in range(count)]
    return [
        {"problem": text, "early": text[-1] <= "m", "answer": 1 + (text[-1] > "m")}
        for text in texts
    ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("planted"), "llama", edit=plant)
    return wtv.load_model(folder, device="cpu")


@pytest.mark.slow
def test_a_probe_finds_the_direction_and_its_ablation_removes_the_behaviour(model, tmp_path):
    train, fresh, saved = (tmp_path / name for name in ("train.h5", "fresh.h5", "early.npz"))
    rows = problems(1, 40)
    for own, out in ((problems(0, 120), train), (rows, fresh)):
        wtv.extract(own, model=model, out=out, pool="last", layers=1)
    assert wtv.probe(train, target="early", test=fresh, out=saved).table["test"][0] > 0.95
    (vector,) = load_directions(saved).vectors
    assert vector @ PLANTED / np.linalg.norm(vector) > 0.9

    found = wtv.steer(rows, model=model, ablate=saved, cue=CUE, plot=tmp_path / "p.png")
    plain, ablated, *random = found.summary()["ranked_first"]
    assert plain == 1 and ablated < 0.7 and len(random) == 5 and min(random) > 0.9
    assert "The answer depends" in found.findings[0]
    # The lens takes the same direction.
    lens = wtv.lens(rows, model=model, ablate=saved, cue=found.cue)
    wanted = found.table["logp"][found.table["direction"] == "early probe"]
    assert_allclose(lens.problems["answer_logp"], wanted, atol=1e-4)


def directions_file(model, path, layer, vectors):
    names = list("ab")[: len(vectors)]
    Directions(model.name, model.fingerprint, layer, names, vectors, vectors).save(path)
    return path


def test_a_direction_that_the_model_does_not_use_is_not_accused(model, tmp_path):
    other = np.random.default_rng(1).normal(size=32)
    other -= other @ PLANTED * PLANTED
    saved = directions_file(model, tmp_path / "other.npz", "1", other[None])
    found = wtv.steer(problems(1, 40), model=model, ablate=saved, cue=CUE, random_directions=2)
    assert "no evidence" in found.findings[0]


def test_a_large_constant_component_is_kept(tmp_path):
    """Setting it to zero would wreck every prediction."""

    def shift(module):
        module.model.embed_tokens.weight[:, 0] = 30
        for block in module.model.layers:
            block.self_attn.o_proj.weight[0] = block.mlp.down_proj.weight[0] = 0

    model = wtv.load_model(tiny.save_model(tmp_path / "m", "llama", edit=shift), device="cpu")
    saved = directions_file(model, tmp_path / "d.npz", "embed", np.eye(32)[:1])
    found = wtv.steer(model=model, ablate=saved, text="abc", max_new_tokens=0, random_directions=1)
    assert found.table["kl"][0] < 1e-3


def test_controls_grow_until_they_do_as_much_harm(model, tmp_path, monkeypatch):
    """Here a control's harm is its size."""
    ablation = load_ablation(
        directions_file(model, tmp_path / "p.npz", "0", PLANTED[None]), None, None
    )
    sizes = [0.0]
    monkeypatch.setattr(controls, "sample_loss", lambda _: sizes[-1])
    monkeypatch.setattr(Ablation, "on", lambda own, _: nullcontext(sizes.append(own.size or harm)))
    for harm, size, is_matched in ((0.5, 1, True), (6.5, 8, True), (99, 16, False)):  # noqa: B007
        sizes.append(0.0)
        found = controls.with_controls(ablation, model, range(2))
        assert [own.size for own in found.ablations[1:]] == [size] * 2
        assert found.is_matched == is_matched


def test_a_control_holds_as_much_variance_and_spares_the_direction(model, tmp_path):
    saved = directions_file(model, tmp_path / "p.npz", "0", PLANTED[None])
    ids = model.tokenizer.encode(ANSWERS)
    plain, moves = one_row.run(model.module, ids)[1]["0"], []
    for seed in (None, 0):
        with load_ablation(saved, None, seed).on(model):
            moves.append((one_row.run(model.module, ids)[1]["0"] - plain).numpy())
    assert np.abs(moves[1] @ PLANTED).max() < 1e-4
    assert (moves[1] ** 2).sum() > 0.3 * (moves[0] ** 2).sum()  # one direction would hold 0.03


def hooked(model, ids, vectors, layers):
    """The logits and the states of a plain pass in which hooks set `vectors` to their mean."""
    span, module = torch.tensor(vectors).float(), model.module
    projector = torch.linalg.pinv(span) @ span
    parts = ["<s>[user]", QUESTIONS, "</s>[assistant]", ANSWERS]
    pieces = [model.tokenizer.encode(part) for part in parts]
    sample = one_row.run(module, sum(pieces, []))[1]
    sample["final"] = module.model.norm(sample["2"])
    is_text = np.repeat([False, True, False, True], list(map(len, pieces)))
    finals = []

    def to_mean(layer, states):
        return states - (states - sample[layer][is_text].mean(dim=0)) @ projector

    def last(_, __, states):
        finals.append(to_mean("final", states[0]))
        return finals[0][None]

    with module.model.norm.register_forward_hook(last):
        logits, states = one_row.run(module, ids, {own: partial(to_mean, own) for own in layers})
    return logits, states | {"final": finals[0]}


def test_attention_sinks_are_left_alone(tmp_path):
    def enlarge(module):
        module.model.embed_tokens.weight[tiny.tokenizer().encode(".")] = 500

    model = wtv.load_model(tiny.save_model(tmp_path / "m", "llama", edit=enlarge), device="cpu")
    saved = directions_file(model, tmp_path / "d.npz", "embed", np.eye(32)[:1])
    with load_ablation(saved, None, None).on(model):
        states = one_row.run(model.module, model.tokenizer.encode(".ab"))[1]["embed"][:, 0]
    assert states[0] == 500 and states[1] == pytest.approx(states[2]) and abs(states[1]) < 1


@pytest.mark.parametrize(
    ("layer", "layers"), [("embed", ["embed", "0", "1", "2"]), ("1", ["1", "2"]), ("final", [])]
)
def test_ablated_states_equal_a_plain_hooks_paged_and_packed(llama, tmp_path, layer, layers):
    model, vectors = (
        wtv.load_model(llama, device="cpu"),
        np.random.default_rng(2).normal(size=(2, 32)),
    )
    saved = directions_file(model, tmp_path / "two.npz", layer, vectors)
    answers, dump, steps = tmp_path / "a.jsonl", tmp_path / "a.h5", []
    options = {"model": model, "prompt": "raw", "instruction": "", "max_new_tokens": 6}

    def watch(module, inputs, output):
        if model.config._attn_implementation not in ("sdpa", "eager"):  # the paged engine's own
            steps.append(output[0][0, -1].clone())

    with model.trunk.register_forward_hook(watch):
        wtv.solve([TEXT], out=answers, ablate=saved, **options)
    made = json.loads(answers.read_text())["model_token_ids"]
    ids = model.tokenizer.encode(TEXT) + made
    logits, states = hooked(model, ids, vectors, layers)
    assert logits[-7:-1].argmax(dim=1).tolist() == made
    assert_allclose(torch.stack(steps[-5:]), states["final"][-6:-1], atol=1e-4)

    # Extraction replays the ablation that the answers record, with no head.
    (record,) = wtv.extract(answers, model=llama, out=dump, pool="tokens", device="cpu")
    with wtv.open(dump) as opened:
        assert record["path"] == "packed"
        for name, wanted in states.items():
            assert tiny.relative(opened.states(name, "tokens"), wanted.numpy()).max() < 1e-4


def test_the_next_token_of_a_text_under_ablation(cli, model, tmp_path):
    saved = directions_file(model, tmp_path / "p.npz", "0", PLANTED[None])
    options = ("--ablate", saved, "--model", model.name, "--text", "abc", "--target", 2, 1)
    options += ("--random-directions", 2, "--max-new-tokens", 0, "--plot", tmp_path / "p.svg")
    result = cli("steer", *options, "--json")
    table = pd.DataFrame(json.loads(result.stdout))
    assert table["direction"].tolist() == ["a", "random 0", "random 1"]
    other = wtv.steer(model=model, ablate=saved, text="xyz", target=("2", "1"), max_new_tokens=0)
    # Whatever the last letter, the log-odds are now the same.
    assert table["target_log_odds"][0] == pytest.approx(other.table["target_log_odds"][0], abs=1e-3)
    assert table["target_log_odds"][1:].min() > 10 > -10 > other.table["target_log_odds"][1:].max()


def test_what_cannot_be_ablated(model, llama, tmp_path):
    saved = directions_file(model, tmp_path / "p.npz", "0", PLANTED[None])
    zero = directions_file(model, tmp_path / "z.npz", "0", np.zeros((1, 32)))
    part = directions_file(model, tmp_path / "m.npz", "0.mlp", PLANTED[None])
    for options, message in (
        ({"model": llama}, "other weights"),
        ({"ablate": zero}, "is zero"),
        ({"ablate": part}, "--layer 0"),
        ({"alpha": 2}, "--alpha does not go with --ablate"),
        ({"text": ()}, "either a file of problems"),
        ({"limit": 3}, "--limit serves only"),
        ({"ablate": None}, "Give a SOURCE"),
    ):
        with pytest.raises(wtv.WtvError, match=message):
            wtv.steer(**{"model": model, "ablate": saved, "text": "a"} | options)
    with pytest.raises(wtv.WtvError, match="need --ablate"):
        load_ablation(None, None, 0)

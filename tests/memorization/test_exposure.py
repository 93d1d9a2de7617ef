"""Exposure against a plain float64 computation."""

import json
import random
import zlib

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers

import wtv
from wtv.analysis.exposure import calibrate, overlap
from wtv.engine import score as scoring
from wtv.engine.model.loading import load_model
from wtv.errors import WtvError
from wtv.jobs import memorization as run
from wtv.jobs import texts
from wtv.jobs.memorization import memorization
from wtv.problems.generate import generate
from wtv.problems.tokens import Tokens

ROWS = [
    {"problem": "What is 12 + 30?", "solution": "Add them: 42."},
    {"problem": "Name the least odd prime, please."},
    {"problem": "Is 7 prime?", "solution": "Yes."},
]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"), "llama", chat=tiny.CHAT)


def by_definition(model, ids, count):
    """Loss and Min-K%++ of the last `count` tokens."""
    with torch.no_grad():
        log_p = model(torch.tensor([ids])).logits[0, :-1].double().log_softmax(-1)
    mu = (log_p.exp() * log_p).sum(-1)
    sigma = (log_p.exp() * (log_p - mu[:, None]) ** 2).sum(-1).sqrt()
    own = log_p[range(len(ids) - 1), ids[1:]]
    standard = ((own - mu) / sigma)[-count:]
    lowest = standard.sort().values[: max(1, len(standard) // 5)]
    return -own[-count:].mean().item(), lowest.mean().item()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"chat": tiny.CHAT, "adds_start": True}),
        ("gpt2", {}),
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("granite", {"logits_scaling": 3.0}),
        ("bloom", {}),
        ("unusual head", {}),
    ],
)
def test_scores_match_float64(tmp_path, monkeypatch, kind, settings):
    monkeypatch.setitem(scoring.SLICE, "cpu", 259 * 7)
    monkeypatch.setitem(scoring.BLOCK, "cpu", 259 * 3)
    folder = tiny.save_model(tmp_path / "m", "llama" if " " in kind else kind, **settings)
    model = load_model(folder, head=True)
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, attn_implementation="eager"
    )
    for module in (model.module, plain) if " " in kind else ():
        module.register_forward_hook(lambda _, __, out: type(out)(logits=out.logits.sin()))
    scores = memorization(ROWS, model=model, out=tmp_path / "s.jsonl", completion_tokens=0)
    for row, got in zip(ROWS, scores.to_dict("records"), strict=True):
        ids = model.tokenizer(row["problem"]).input_ids
        loss, lowest = by_definition(plain, ids, len(row["problem"]))
        assert (got["loss"], got["exposure"]) == pytest.approx((loss, lowest), abs=1e-4)
        assert got["zlib_ratio"] == got["loss"] / len(zlib.compress(row["problem"].encode()))
        if solution := row.get("solution"):
            ids = model.tokenizer(row["problem"] + "\n" + solution).input_ids
            assert (got["solution_loss"], got["solution_exposure"]) == pytest.approx(
                by_definition(plain, ids, len(solution)), abs=1e-4
            )
        else:
            assert np.isnan(got["solution_exposure"])


def test_logits_come_in_slices(llama, tmp_path, monkeypatch):
    monkeypatch.setitem(scoring.SLICE, "cpu", 259 * 10)
    model, sizes = load_model(llama, head=True), []
    model.module.lm_head.register_forward_hook(lambda _, __, out: sizes.append(out.numel()))
    memorization(ROWS, model=model, out=tmp_path / "s.jsonl", completion_tokens=0)
    assert max(sizes) == 259 * 10


def test_a_sharp_distribution_keeps_its_variance():
    logits = torch.tensor([[1000.0, 980.0, -torch.inf]])
    p = np.exp(-20)
    log_p, standard = scoring._reduce(logits, torch.tensor([1]))[0]
    assert (log_p, standard) == pytest.approx((-20, -1 / np.sqrt(p)), rel=1e-4)


def test_completion_is_whole_for_the_models_own_continuation(llama):
    model = load_model(llama, head=True)
    start = torch.tensor([model.tokenizer("Six by").input_ids])
    own = model.module.generate(start, max_new_tokens=4, do_sample=False)[0].tolist()
    other = [*own[:8], 5, 5]
    tokens = Tokens.join([own, other])
    rows = texts.measure(model, tokens, [("a", ""), ("b", "")], 99, 64)
    assert [(r["completion"], r["completion_exact"]) for r in rows] == [(1, True), (0.5, False)]


def test_overlap_is_the_longest_common_subsequence():
    rng = random.Random(0)
    for _ in range(200):
        a, b = (rng.choices(range(4), k=rng.randint(1, 12)) for _ in range(2))
        table = np.zeros((len(a) + 1, len(b) + 1))
        for i, j in np.ndindex(len(a), len(b)):
            table[i + 1, j + 1] = max(
                table[i, j] + (a[i] == b[j]), table[i, j + 1], table[i + 1, j]
            )
        assert overlap(a, b) == pytest.approx(table[-1, -1] / len(b))


def test_false_positive_rates_hold():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"min_k_plus_plus": rng.normal(-2, 0.5, 4000)})
    table.loc[:199, "min_k_plus_plus"] += 3
    unseen = pd.DataFrame({"min_k_plus_plus": rng.normal(-2, 0.5, 2000)})
    for scores in (
        calibrate(table, unseen),
        calibrate(table.assign(reference_min_k_plus_plus=rng.normal(0, 0.1, 4000)), None),
    ):
        flagged = scores.false_positive_rate <= 0.05
        assert flagged[:200].all() and 0.025 < flagged[200:].mean() < 0.065
    assert "false_positive_rate" not in calibrate(table, None)


def test_the_command_calibrates_and_stores(cli, llama, tmp_path):
    source, unseen, dump = tmp_path / "in.jsonl", tmp_path / "unseen.jsonl", tmp_path / "d.h5"
    cli("problems", "-n", 3, "--out", source)
    cli("problems", "-n", 20, "--seed", 1, "--out", unseen)
    wtv.extract(source, model=llama, out=dump)
    other = tiny.save_model(tmp_path / "other", "llama", seed=1)
    command = ["memorization", source, "--out", tmp_path / "s.jsonl", "--completion-tokens", 2]
    assert "other weights" in cli(*command, "--model", other, "--dump", dump, fails=True).stderr
    command += ["--model", llama]
    assert "needs 20" in cli(*command, "--unseen", source, fails=True).stderr
    result = cli(*command, "--unseen", unseen, "--reference-model", other, "--dump", dump, "--json")
    rows = json.loads(result.stdout)
    assert [row["calibration"] for row in rows] == ["reference model and unseen set"] * 3
    assert all(1 / 21 <= row["false_positive_rate"] <= 1 for row in rows)
    with wtv.open(dump) as opened:
        assert opened.scores.exposure.tolist() == [row["exposure"] for row in rows]
    assert "--overwrite" in cli(*command, fails=True).stderr
    assert "ranks these problems" in cli(*command, "--overwrite").stderr


def test_long_rows(tmp_path):
    model = tiny.save_model(tmp_path / "m", "gpt2", n_positions=24)
    out = tmp_path / "s.jsonl"
    with pytest.raises(WtvError, match="row 2 is longer.*--max-tokens 24"):
        memorization(ROWS, model=model, out=out)
    scores = memorization([*ROWS, "x"], model=model, out=out, max_tokens=24)
    assert scores.truncated.tolist() == [True, True, False, False]
    assert scores.tokens.tolist() == [15, 23, 10, 0] and np.isnan(scores.exposure[3])


def test_a_stopped_run_resumes(llama, tmp_path, monkeypatch):
    monkeypatch.setitem(run.ROWS_A_SAVE, "cpu", 2)
    problems, real, calls = generate(5), texts.measure, []
    options = {"model": load_model(llama, head=True), "completion_tokens": 2}
    whole = memorization(problems, out=tmp_path / "whole.jsonl", **options)

    def stop_once(*arguments):
        calls.append(len(arguments[1]))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(texts, "measure", stop_once)
    with pytest.raises(KeyboardInterrupt):
        memorization(problems, out=tmp_path / "s.jsonl", **options)
    assert memorization(problems, out=tmp_path / "s.jsonl", **options).equals(whole)
    assert calls == [2, 2, 2, 1] and not list(tmp_path.glob("*.partial"))

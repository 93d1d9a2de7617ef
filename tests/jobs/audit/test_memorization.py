"""Exposure against a plain float64 computation."""

import json

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers
from fake_engines import engine

import wtv
from wtv.analysis.audit.exposure import calibrate
from wtv.engine import score as scoring
from wtv.engine.ablation_sample import sample_states
from wtv.errors import WtvError
from wtv.jobs.audit import scores as run
from wtv.jobs.audit import texts
from wtv.jobs.audit.memorization import memorization
from wtv.jobs.handle.base import CHECKPOINT_INTERVAL
from wtv.jobs.handle.opening import open_handle
from wtv.options import ModelOptions
from wtv.problems.generate import generate
from wtv.problems.tokens import Tokens

ROWS = [
    {"problem": "What is 12 + 30?", "solution": "Add them: 42.", "answer": "42"},
    {"problem": "Name the least odd prime, please."},
    {"problem": "Is 7 prime?", "solution": "Yes.", "answer": "yes"},
]


def by_definition(model, ids, text):
    """The loss, the digits' loss and Min-K%++ of the last tokens, which spell `text`."""
    with torch.no_grad():
        log_p = model(torch.tensor([ids])).logits[0, :-1].double().log_softmax(-1)
    mu = (log_p.exp() * log_p).sum(-1)
    sigma = (log_p.exp() * (log_p - mu[:, None]) ** 2).sum(-1).sqrt()
    own = log_p[range(len(ids) - 1), ids[1:]]
    standard, own = ((own - mu) / sigma)[-len(text) :], own[-len(text) :]
    lowest = standard.sort().values[: max(1, len(standard) // 5)]
    digits = own[[character.isdigit() for character in text[-len(own) :]]]
    loss = -own.mean().item()
    return loss, -digits.mean().item() if len(digits) else loss, lowest.mean().item()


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
    model = wtv.load_model(folder, device="cpu")
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, attn_implementation="eager"
    )
    for module in (model.module, plain) if " " in kind else ():
        module.register_forward_hook(lambda _, __, out: type(out)(logits=out.logits.sin()))
    scores = memorization(ROWS, model=model, out=tmp_path / "s.jsonl")
    for row, got in zip(ROWS, scores.to_dict("records"), strict=True):
        ids = model.tokenizer(row["problem"]).input_ids
        loss, of_digits, lowest = by_definition(plain, ids, row["problem"])
        assert (got["loss"], got["min_k_plus_plus"]) == pytest.approx((loss, lowest), abs=1e-4)
        assert got["text_exposure"] == pytest.approx(-loss - of_digits / 3, abs=1e-4)
        if solution := row.get("solution"):
            ids = model.tokenizer(row["problem"] + "\n" + solution).input_ids
            loss, of_digits, _ = by_definition(plain, ids, solution)
            assert got["solution_exposure"] == pytest.approx(-loss - of_digits / 3, abs=1e-4)
            stated = row["answer"] + "}"
            ids = model.tokenizer(
                f"{row['problem']}\nThe final answer is \\boxed{{{stated}"
            ).input_ids
            answer = -by_definition(plain, ids, stated)[0]
            assert got["answer_exposure"] == pytest.approx(answer, abs=1e-4)
        else:
            assert np.isnan(got["solution_exposure"]) and np.isnan(got["answer_exposure"])
            answer = scores.answer_exposure.median()
        whole = 0.75 * np.exp(answer) - np.log(-got["text_exposure"])
        assert got["exposure"] == pytest.approx(whole, abs=1e-4)


def test_the_chat_form_matches_float64(llama, tmp_path):
    plain = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float64)
    model, row = wtv.load_model(llama, device="cpu"), ROWS[0]
    parts = "answer,solution,chat"
    got = memorization([row], model=model, out=tmp_path / "s.jsonl", parts=parts).iloc[0]
    turn = [{"role": "user", "content": row["problem"]}]
    prompt = model.tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    ends = {
        "chat_loss": (prompt[: prompt.index(row["problem"])], row["problem"]),
        "chat_solution_loss": (prompt, row["solution"]),
        "chat_answer_loss": (prompt + "The final answer is \\boxed{", "42}"),
    }
    for name, (start, text) in ends.items():
        ids = model.tokenizer(start + text, add_special_tokens=False).input_ids
        assert got[name] == pytest.approx(by_definition(plain, ids, text)[0], abs=1e-4)


def test_the_likeliest_form_of_a_reply_matches_float64(llama, tmp_path):
    plain = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float64)
    model = wtv.load_model(llama, device="cpu")
    turn = [{"role": "user", "content": "Six by"}]
    prompt = model.tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    row = {"problem": "Six by", "solution": "So 6*7=<<6*7=42>>42.\n#### 42"}
    got = memorization([row], model=model, out=tmp_path / "s.jsonl", parts="reply").iloc[0]
    losses = [
        by_definition(plain, model.tokenizer(prompt + t, add_special_tokens=False).input_ids, t)[0]
        for t in ("So 6*7=42.", "So 6*7=<<6*7=42>>42.")
    ]
    assert got.reply_loss == pytest.approx(min(losses), abs=1e-4)


def test_ablation_matches_a_plain_hook(llama, tmp_path):
    plain = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float64)
    model = wtv.load_model(llama, device="cpu")
    direction = np.eye(plain.config.hidden_size)[:1]
    np.savez(
        tmp_path / "d.npz", names=["first"], vectors=direction, layer="final", model=model.name
    )
    keep = torch.tensor(1 - direction)
    mean = torch.tensor(direction * sample_states(model, ["final"])["final"].mean)
    plain.model.norm.register_forward_hook(lambda _, __, states: states * keep + mean)
    options = {"model": model, "parts": "problem", "ablate": tmp_path / "d.npz"}
    scores = memorization(ROWS[:1], out=tmp_path / "s.jsonl", **options)
    text = ROWS[0]["problem"]
    loss = by_definition(plain, model.tokenizer(text).input_ids, text)[0]
    assert scores.loss[0] == pytest.approx(loss, abs=1e-5) and "answer_loss" not in scores
    whole = memorization(ROWS[:1], model=model, out=tmp_path / "whole.jsonl")
    assert abs(whole.loss[0] - loss) > 1e-4


def test_scores_go_into_a_dump_that_is_open(llama, tmp_path):
    model, path = wtv.load_model(llama, device="cpu"), tmp_path / "d.h5"
    wtv.extract(ROWS, model=model, out=path)
    with wtv.open(path):
        scores = memorization(ROWS, model=model, out=tmp_path / "s.jsonl", dump=path)
    with wtv.open(path) as dump:
        assert dump.scores.loss.tolist() == scores.loss.tolist()


def test_a_server_gives_the_local_scores(llama, tmp_path):
    options = {"model": str(llama), "parts": "answer,solution,chat"}
    local = memorization(ROWS, out=tmp_path / "local.jsonl", **options)
    with engine("vllm", llama) as server:
        served = memorization(ROWS, out=tmp_path / "s.jsonl", base_url=server.url, **options)
        with pytest.raises(WtvError, match="--gpus needs a local model"):
            wtv.audit(ROWS, out=tmp_path, base_url=server.url, gpus=2, **options)
    expected = local.drop(columns=list(local.filter(regex="min_k|weights")))
    pd.testing.assert_frame_equal(served.drop(columns="weights"), expected, atol=1e-4)


def test_logits_come_in_slices(llama, tmp_path, monkeypatch):
    monkeypatch.setitem(scoring.SLICE, "cpu", 259 * 30)
    model, sizes = wtv.load_model(llama, device="cpu"), []
    model.module.lm_head.register_forward_hook(lambda _, __, out: sizes.append(out.numel()))
    memorization(ROWS, model=model, out=tmp_path / "s.jsonl")
    assert max(sizes) == 259 * 30


def test_a_sharp_distribution_keeps_its_variance():
    logits = torch.tensor([[1000.0, 980.0, -torch.inf]])
    p = np.exp(-20)
    log_p, standard = scoring._reduce(logits, torch.tensor([1]), scoring.standard_scores)[0]
    assert (log_p, standard) == pytest.approx((-20, -1 / np.sqrt(p)), rel=1e-4)


def test_completion_is_whole_for_the_models_own_continuation(llama):
    model = wtv.load_model(llama, device="cpu")
    start = torch.tensor([model.tokenizer("Six by").input_ids])
    own = model.module.generate(start, max_new_tokens=4, do_sample=False)[0].tolist()
    rows = [{}, {}]
    tokens = Tokens.join([own, [*own[:8], 5, 5]])
    texts._complete(open_handle(model, ModelOptions()), tokens, 64, dict(enumerate(rows)))
    assert [(r["completion"], r["completion_exact"]) for r in rows] == [(1, True), (0.5, False)]


def statistics(count, rng):
    names = ["loss", "number_loss", "answer_loss"]
    return pd.DataFrame(rng.normal(3, [0.5, 1.5, 0.5], (count, 3)), columns=names)


@pytest.mark.parametrize("without_answers", ["no rows", "some rows", "the unseen set"])
def test_false_positive_rates_hold(without_answers):
    rng = np.random.default_rng(0)
    table, unseen = statistics(4000, rng), statistics(2000, rng)
    table[:200] -= 3.5
    if without_answers == "some rows":
        table.loc[::2, "answer_loss"] = np.nan
    if without_answers == "the unseen set":
        del unseen["answer_loss"]
    flagged = calibrate(table, unseen).false_positive_rate <= 0.05
    assert flagged[:200].all() and 0.035 < flagged[200:].mean() < 0.065


def test_seeing_the_text_and_knowing_the_answer_are_flagged_apart():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"loss": [0.1, 3], "number_loss": [0.1, 3], "answer_loss": [3, 0.1]})
    scores = calibrate(table, statistics(200, rng))
    assert (scores.text_false_positive_rate <= 0.05).tolist() == [True, False]
    assert (scores.answer_false_positive_rate <= 0.05).tolist() == [False, True]


def test_a_model_as_its_own_reference_has_no_exposure(llama, tmp_path):
    scores = memorization(ROWS, model=llama, reference_model=llama, out=tmp_path / "s.jsonl")
    assert scores.exposure.tolist() == [0, 0, 0] and scores.reference_loss.equals(scores.loss)


@pytest.mark.slow
def test_two_workers_give_the_scores_of_one(llama, tmp_path):
    alone = memorization(ROWS, model=llama, out=tmp_path / "one.jsonl", device="cpu")
    shared = memorization(ROWS, model=llama, out=tmp_path / "two.jsonl", device="cpu", gpus=2)
    pd.testing.assert_frame_equal(shared, alone, atol=1e-4)


@pytest.mark.slow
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
    cli(*command, "--overwrite")


def test_long_rows(tmp_path):
    model = tiny.save_model(tmp_path / "m", "gpt2", n_positions=24)
    out = tmp_path / "s.jsonl"
    with pytest.raises(WtvError, match="row 2 is longer.*--max-tokens 24"):
        memorization(ROWS, model=model, out=out)
    scores = memorization([*ROWS, "x"], model=model, out=out, max_tokens=24)
    assert scores.truncated.tolist() == [True, True, False, False]
    assert scores.tokens.tolist() == [15, 23, 10, 0] and np.isnan(scores.exposure[3])


def test_a_stopped_run_resumes(llama, tmp_path, monkeypatch):
    monkeypatch.setitem(CHECKPOINT_INTERVAL, "cpu", 2)
    problems, real, calls = generate(5), texts.measure, []
    options = {"model": wtv.load_model(llama, device="cpu"), "completion_tokens": 2}
    whole = memorization(problems, out=tmp_path / "whole.jsonl", **options)

    def stop_once(*arguments, **settings):
        calls.append(len(arguments[1]))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return real(*arguments, **settings)

    monkeypatch.setattr(run, "measure", stop_once)
    with pytest.raises(KeyboardInterrupt):
        memorization(problems, out=tmp_path / "s.jsonl", **options)
    assert memorization(problems, out=tmp_path / "s.jsonl", **options).equals(whole)
    assert calls == [2, 2, 2, 1] and not list(tmp_path.glob("*.partial"))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_of_several_solutions_the_first_is_scored(cli, llama, tmp_path):
    rows = [{"problem": "Add 2 and 3.", "answer": "5", "solution": ["It is 5.", "Count on: 5."]}]
    command = ["memorization", write_rows(tmp_path / "in.jsonl", rows), "--model", llama]
    (row,) = json.loads(cli(*command, "--out", tmp_path / "s.jsonl", "--json").stdout)
    assert row["solution_tokens"] == len("It is 5.")


def test_a_reference_model_alone_gives_no_false_positive_rate(cli, llama, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [{"problem": f"Halve {n}."} for n in range(24)])
    command = ["memorization", source, "--model", llama, "--reference-model", llama, "--json"]
    result = cli(*command, "--out", tmp_path / "s.jsonl", "--completion-tokens", 0)
    assert "false_positive_rate" not in json.loads(result.stdout)[0]


@pytest.mark.slow
def test_recall_claims_only_what_it_compared(cli, tmp_path):
    rng = np.random.default_rng(0)
    brittle = np.arange(80) % 2 == 0
    words = rng.choice(list("abcdefghijklmnop"), (80, 6))
    rows = pd.DataFrame({"problem": [" ".join(own) for own in words], "brittle": brittle})
    rows.to_json(tmp_path / "in.jsonl", orient="records", lines=True)
    np.save(tmp_path / "v.npy", rng.normal(size=(80, 4)) + 9 * brittle[:, None])
    cli(
        "import",
        tmp_path / "v.npy",
        "--problems",
        tmp_path / "in.jsonl",
        "--out",
        tmp_path / "d.h5",
    )
    with wtv.open(tmp_path / "d.h5") as dump:
        command = ["recall", dump.path, "--target", "brittle", "--pool", dump.pools[0]]
    said = cli(*command).stderr
    assert "than the text" in said and "likelihood" not in said
    rows.assign(loss=rng.normal(size=80)).drop(columns="brittle").to_csv(tmp_path / "scores.csv")
    assert "its likelihood" in cli(*command, "--labels", tmp_path / "scores.csv").stderr


@pytest.mark.parametrize(
    "mistake",
    [
        ["--model", "{folder}/modle"],
        ["--reference-model", "{folder}/modle"],
        ["--judge", "{folder}/modle"],
        ["--layers", "99"],
        ["--samples", "2", "--temperature", "0"],
    ],
    ids=lambda mistake: mistake[0],
)
def test_a_study_that_cannot_start_deletes_nothing(cli, llama, tmp_path, mistake):
    source = write_rows(tmp_path / "in.jsonl", [{"problem": "Add 2 and 3.", "answer": "5"}])
    folder = tmp_path / "study"
    folder.mkdir()
    old = dict.fromkeys(["study.json", "answers.jsonl", "report.html"], "{}")
    for name, text in old.items():
        (folder / name).write_text(text)
    command = ["study", source, "--model", llama, "--out", folder, "--overwrite"]
    cli(*command, *(word.format(folder=tmp_path) for word in mistake), fails=True)
    assert {path.name: path.read_text() for path in folder.iterdir()} == old

"""The lens, the trace and patching, against one plain forward pass for each number."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tiny
import transformers

import wtv
from scripts.support import one_row
from wtv.engine.text.cue import Cue
from wtv.engine.text.prompts import Prompt
from wtv.engine.text.reasoning import THINK
from wtv.errors import WtvError
from wtv.io.journal import KeyedJournal
from wtv.jobs.intervention import Steering
from wtv.jobs.lens import settling_point
from wtv.jobs.trace import trace_findings
from wtv.labels.load import load_labels
from wtv.problems.alignment import align

STATEMENT = "The final answer is \\boxed{"
ORIGINAL = {"id": "a", "problem": "Ann has 16 hats and buys 3. How many now?", "answer": "19"}
OF_ORIGINAL = {"original_question": ORIGINAL["problem"], "original_answer": "19"}
TWIN = {"id": "b", "problem": "Ann has 11 hats and buys 4. How many now?", "answer": "15"}
OTHER = {"id": "c", "problem": "Halve 5.", "answer": "$\\frac52$"}
ROWS = [ORIGINAL, TWIN | OF_ORIGINAL, OTHER]
RESPONSE = "We add the hats that she buys to those that she has.\n\nSo it is \\boxed{20}."
# Packed batches, with a window, with a soft cap or a scale; then padded ones, and a recurrent one.
KINDS = {
    "llama": {},
    "gpt2": {},
    "mistral": {"sliding_window": 16},
    "granite": {"logits_scaling": 3.0},
    "gemma2": {"final_logit_softcapping": 2.0},
    "mamba": {},
}


@pytest.fixture(scope="module", params=KINDS)
def models(request, tmp_path_factory):
    """A model for wtv, the same one for the plain way, and a function from text to ids."""
    folder = tiny.save_model(tmp_path_factory.mktemp("m"), request.param, **KINDS[request.param])
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    model = wtv.load_model(folder, device="cpu")
    return model, plain, model.tokenizer.encode


@pytest.fixture(scope="module")
def chat_model(llama):
    return wtv.load_model(llama, device="cpu")


def test_the_lens_equals_the_plain_way(models):
    model, plain, encode = models
    table = wtv.lens(ROWS, model=model).table.set_index(["id", "layer"])
    for row in ROWS:
        scored = row["answer"].strip("$") + "}"
        ids = encode(f"{row['problem']}\n{STATEMENT}{scored}")
        for layer, (log_p, ranks) in one_row.lens(plain, ids, len(scored)).items():
            assert table.logp[row["id"], layer] == pytest.approx(log_p, abs=1e-3)
            assert table["rank"][row["id"], layer] == max(ranks)


def test_the_trace_equals_the_plain_way(models, tmp_path):
    model, plain, encode = models
    rows = [row | {"response": RESPONSE} for row in ROWS[:2]]
    table = wtv.trace(rows, model=model, out=tmp_path / "t.jsonl", cuts=3).table
    assert table.kept.tolist() == [0, 0.5, 1] * 2 and table.logp_original[:3].isna().all()
    for got in table[3:].to_dict("records"):
        kept = RESPONSE[: int(got["kept"] * len(RESPONSE))]
        start = TWIN["problem"] + kept + ("\n\n" if kept else "\n") + STATEMENT
        for name, answer in (("reference", "15}"), ("own", "20}"), ("original", "19}")):
            log_p, ranks = one_row.answer_score(plain, encode(start + answer), 3)
            assert got[f"logp_{name}"] == pytest.approx(log_p, abs=1e-3)
            assert got[f"rank_{name}"] == max(ranks)


def test_patching_equals_the_plain_way(models):
    model, plain, encode = models
    table = wtv.patch(ROWS, model=model, where="changed,rest,last,all", layers="embed,0,1").table
    # The answers 19 and 15 part at their second digit.
    original, twin = (encode(f"{row['problem']}\n{STATEMENT}1") for row in (ORIGINAL, TWIN))
    changed = [9, 25]
    places = {
        "changed": changed,
        "rest": [at for at in range(len(TWIN["problem"])) if at not in changed],
        "last": [len(twin) - 1],
        "all": list(range(len(twin))),
    }
    patches = [(row.layer, places[row.where]) for row in table.itertuples()]
    want = one_row.restored(plain, twin, original, encode("95"), patches)
    assert table.restored.tolist() == pytest.approx(want, abs=1e-3)
    restored = table.set_index(["where", "layer"]).restored
    assert restored["all"].tolist() == pytest.approx([1, 1, 1], abs=1e-3)
    # At the embeddings, the changed tokens are all that differs, and the others nothing.
    at_embed = restored[:, "embed"][["changed", "rest", "last"]]
    assert at_embed.tolist() == pytest.approx([1, 0, 0], abs=1e-3)


def test_the_control_is_an_unrelated_problems_state(chat_model):
    table = wtv.patch(ROWS, model=chat_model, prompt="raw", where="last", layers="final").table
    encode = chat_model.tokenizer.encode
    original, twin, other = (
        one_row.margin(chat_model.module, encode(f"{row['problem']}\n{STATEMENT}1"), encode("95"))
        for row in ROWS
    )
    (row,) = table.itertuples()
    assert (row.restored, row.gap) == pytest.approx((1, original - twin), abs=1e-3)
    assert row.control == pytest.approx((other - twin) / (original - twin), rel=1e-2)
    alone = wtv.patch(ROWS[1:2], model=chat_model, layers="0")
    assert alone.table.control.isna().all() and "no control" in alone.findings[-1]


def test_patching_refuses_a_model_that_reads_more_than_its_states(llama):
    model, embedded = wtv.load_model(llama, device="cpu"), []
    trunk = model.module.model
    trunk.embed_tokens.register_forward_hook(lambda _, __, y: embedded.append(y.clone()))
    trunk.layers[-1].mlp.register_forward_hook(lambda _, __, y: y + 50 * embedded[-1])
    with pytest.raises(WtvError, match="cannot be patched"):
        wtv.patch(ROWS, model=model)


@pytest.mark.parametrize(
    ("variant", "original", "partners", "changed"),
    [
        ("a 61 b", "a 16 b", [0, 1, 2, 3, 4, 5], [2, 3]),
        ("a 7 bc", "a 120 bc", [0, 1, 4, 5, 6, 7], [2]),
        ("a 120 bc", "a 7 bc", [0, 1, -1, -1, 2, 3, 4, 5], [2, 3, 4]),
    ],
)
def test_tokens_find_their_partners(variant, original, partners, changed):
    found = align(*(np.array(list(text.encode())) for text in (variant, original)))
    assert found.partners.tolist() == partners and found.first_change == 2
    assert np.flatnonzero(found.is_changed).tolist() == changed
    assert found.is_exact == (len(variant) == len(original))


@pytest.mark.parametrize(
    ("prompt", "kept", "lead"),
    [
        ("<think>\n", "", "</think>\n\n"),
        ("<think>\n", "Hm, 3", "\n</think>\n\n"),
        ("A:", "", "<think>\n\n</think>\n\n"),
        ("A:", "<think>\nHm.\n</think>\n\nSo\n", "\n"),
    ],
)
def test_the_default_cue_closes_reasoning_and_a_given_one_is_literal(prompt, kept, lead):
    chat = Prompt(prompt, (0, 1), chat=True)
    assert Cue.from_option(None).lead(chat, kept, THINK) == lead + STATEMENT
    given = Cue.from_option(r" so \boxed{answer}.")
    assert (given.lead(chat, kept, THINK), given.after) == (" so \\boxed{", "}.")


def test_an_answer_settles_where_it_stays_near_its_final_score():
    assert settling_point(np.array([-30, -3, -20, -4.5, -3]), tokens=2) == 3
    assert settling_point(np.array([-3, -3.0]), tokens=1) == 0


def test_the_settling_depth_is_a_label(cli, llama, tmp_path):
    source, depths, dump = (tmp_path / name for name in ("in.jsonl", "depths.csv", "d.h5"))
    pd.DataFrame([*ROWS, {"id": "d", "problem": "Why?"}]).to_json(
        source, orient="records", lines=True
    )
    result = cli("lens", source, "--model", llama, "--out", depths, "--layers", 0, "--json")
    records = json.loads(result.stdout)
    assert [(r["id"], r["layer"]) for r in records[:3]] == [("a", "0"), ("a", "final"), ("b", "0")]
    assert "1 problems have no reference" in result.stderr
    wtv.extract(source, model=llama, out=dump)
    with wtv.open(dump) as opened:
        found = load_labels(opened, depths).variable("settled_depth", "number").numbers
    assert found[:3].tolist() == pd.read_csv(depths).settled_depth.tolist() and np.isnan(found[3])


def test_a_stopped_trace_resumes_and_another_cue_starts_anew(chat_model, tmp_path, monkeypatch):
    rows = [row | {"response": RESPONSE} for row in ROWS]
    whole = wtv.trace(rows, model=chat_model, out=tmp_path / "whole.jsonl").table
    put, stored = KeyedJournal.put, []

    def stop_at_the_second(journal, item, result):
        stored.append(item)
        if len(stored) in (2, 4):
            raise KeyboardInterrupt
        put(journal, item, result)

    monkeypatch.setattr(KeyedJournal, "put", stop_at_the_second)
    for cue in (None, "So {answer}."):
        with pytest.raises(KeyboardInterrupt):
            wtv.trace(rows, model=chat_model, out=tmp_path / "t.jsonl", cue=cue)
    again = wtv.trace(rows, model=chat_model, out=tmp_path / "t.jsonl").table
    pd.testing.assert_frame_equal(again, whole, atol=1e-4)
    assert stored[2] == stored[0] and stored[0] not in stored[4:] and len(stored) == 6
    assert not list(tmp_path.glob("*.partial"))


def test_all_cuts_share_one_pass(chat_model, tmp_path):
    computed = []
    embeddings = chat_model.module.get_input_embeddings()
    row = TWIN | OF_ORIGINAL | {"response": "Add one. " * 210 + "\\boxed{20}"}
    with embeddings.register_forward_hook(lambda _, x, __: computed.append(x[0].numel())):
        table = wtv.trace([row], model=chat_model, out=tmp_path / "t.jsonl", cue="={answer}").table
    assert table.kept_tokens.max() < sum(computed) < 1.2 * table.kept_tokens.max()


@pytest.mark.slow
def test_a_response_of_32000_tokens(tmp_path):
    small = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    folder = tiny.save_model(tmp_path / "m", "llama", max_position_embeddings=33_000, **small)
    model, response = wtv.load_model(folder, device="cpu"), "Add one. " * 3555 + "Done."
    rows = [ORIGINAL | {"response": response}]
    table = wtv.trace(rows, model=model, out=tmp_path / "t.jsonl").table
    ids = model.tokenizer.encode(f"{ORIGINAL['problem']}{response}\n\n{STATEMENT}19}}")
    want, _ = one_row.answer_score(model.module, ids, 3)
    assert table.iloc[-1][["kept_tokens", "logp_reference"]].tolist() == pytest.approx(
        [32_000, want], abs=1e-3
    )


def test_steered_answers_are_traced_under_their_steering(chat_model, tmp_path, monkeypatch):
    rows = [ORIGINAL | {"response": RESPONSE}]
    vector = np.linspace(-1, 1, 32, dtype=np.float32)
    directions = SimpleNamespace(layer="1", check_model=lambda *_: None)
    steering = Steering(directions, "ramp", vector, alpha=5)
    monkeypatch.setattr("wtv.jobs.trace.recorded_steering", lambda _: steering)
    table = wtv.trace(rows, model=chat_model, out=tmp_path / "t.jsonl", prompt="raw").table
    ids = chat_model.tokenizer.encode(f"{ORIGINAL['problem']}\n{STATEMENT}19}}")
    changes = {"1": lambda states: states + 5 * states.new_tensor(vector)}
    want, _ = one_row.answer_score(chat_model.module, ids, 3, changes)
    assert table.logp_reference[0] == pytest.approx(want, abs=1e-3)


def test_a_cut_beyond_the_context_has_no_score(tmp_path):
    model = tiny.save_model(tmp_path / "m", "gpt2", n_positions=120)
    rows = [ORIGINAL | {"response": RESPONSE}, OTHER | {"response": None}]
    found = wtv.trace(rows, model=model, out=tmp_path / "t.jsonl", cuts=3)
    assert found.table.logp_own.notna().tolist() == [True, True, False]
    assert "1 cuts leave no room" in found.findings[-1]


def test_the_trace_names_problems_that_did_not_need_their_reasoning():
    # id, its original, and the reference's rank before any reasoning
    cases = [("a", None, 1), ("a2", "a", 7), ("b", None, 1), ("b2", "b", 1), ("c", None, 5)]
    table = pd.DataFrame(
        {"id": name, "original_id": of, "is_twin": bool(of), "sample": 0, "kept": kept}
        | {"rank_reference": rank if kept == 0 else 1, "rank_own": 1 if kept else 2}
        | dict.fromkeys(["logp_reference", "logp_own", "logp_original", "rank_original"], -1)
        for name, of, rank in [*cases, ("c2", "c", 3)]
        for kept in (0, 0.5, 1)
    )
    start, twins, own = trace_findings(table)
    assert "first in 67% of 3 cases" in start and "keeps 50%" in own
    assert twins.startswith("Of 3 problems with twins, 1 (a) have")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lens", "trace", "patch"])
def test_each_command_prints_and_draws(cli, llama, tmp_path, name):
    source = tmp_path / "in.jsonl"
    source.write_text("".join(json.dumps(row | {"response": RESPONSE}) + "\n" for row in ROWS))
    command = [name, source, "--model", llama, "--out", tmp_path / "out.jsonl"]
    assert "{answer} once" in cli(*command, "--cue", "So", fails=True).stderr
    result = cli(*command, "--plot", tmp_path / "plot.svg")
    assert len(result.stdout.splitlines()) > 3 and result.stderr.strip().endswith(".")
    assert "<svg" in (tmp_path / "plot.svg").read_text()
    assert "--overwrite" in cli(*command, fails=True).stderr


def test_input_without_what_a_command_needs(llama, tmp_path):
    with pytest.raises(WtvError, match="--column answer=NAME"):
        wtv.lens(["Why?"], model=llama)
    with pytest.raises(WtvError, match="no responses to cut"):
        wtv.trace(ROWS, model=llama, out=tmp_path / "t.jsonl")
    with pytest.raises(WtvError, match="No row is a variant with another answer"):
        wtv.patch([ORIGINAL, TWIN | OF_ORIGINAL | {"answer": "19.0"}], model=llama)

"""The lens, the trace and patching, against one plain forward pass for each number."""

import json

import numpy as np
import pandas as pd
import pytest
import tiny
import transformers
from fake_engines import engine

import wtv
from scripts.support import one_row
from wtv.engine.text.cue import BOXED, Cue
from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError
from wtv.jobs.forcing.cues import CheckedCue, require_room
from wtv.jobs.forcing.spellings import spellings
from wtv.jobs.sequences import problem_sequences
from wtv.jobs.trace import _Tracer
from wtv.labels.load import load_labels
from wtv.problems.alignment import align
from wtv.problems.read import read_problems
from wtv.store.directions import Directions

STATEMENT = "The final answer is \\boxed{"
ORIGINAL = {"id": "a", "problem": "Ann has 16 hats and buys 3. How many now?", "answer": "19"}
OF_ORIGINAL = {"original_question": ORIGINAL["problem"], "original_answer": "19"}
TWIN = {"id": "b", "problem": "Ann has 11 hats and buys 4. How many now?", "answer": "15"}
OTHER = {"id": "c", "problem": "Halve 5.", "answer": "$\\frac52$"}
ROWS = [ORIGINAL, TWIN | OF_ORIGINAL, OTHER]
REASONING = "We add her hats. Some she buys, and some she has."
RESPONSE = REASONING + "\n\nSo it is \\boxed{20}."
UNCHECKED = CheckedCue(BOXED)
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
    table = wtv.lens(ROWS, model=model, cue=UNCHECKED).table.set_index(["id", "layer"])
    for row in ROWS:
        by_spelling = [
            one_row.lens(plain, encode(f"{row['problem']}\n{STATEMENT}{own}}}"), len(own) + 1)
            for own in spellings(row["answer"].strip("$"))
        ]
        for layer, (log_p, ranks) in max(by_spelling, key=lambda own: own["final"][0]).items():
            assert table.logp[row["id"], layer] == pytest.approx(log_p, abs=1e-3)
            assert table["rank"][row["id"], layer] == max(ranks)


def test_the_trace_equals_the_plain_way(models, tmp_path):
    model, plain, encode = models
    rows = [row | {"response": RESPONSE} for row in ROWS[:2]]
    table = wtv.trace(rows, model=model, out=tmp_path / "t.jsonl", cuts=3, cue=UNCHECKED).table
    assert table.kept.tolist() == [0, 0.5, 1] * 2 and table.logp_original[:3].isna().all()
    for got in table[3:].to_dict("records"):
        kept = {0: "", 0.5: "We add her hats.", 1: REASONING}[got["kept"]]
        start = TWIN["problem"] + kept + ("\n\n" if kept else "\n") + STATEMENT
        for name, answer in (("reference", "15}"), ("own", "20}"), ("original", "19}")):
            log_p, ranks = one_row.answer_score(plain, encode(start + answer), 3)
            assert got[f"logp_{name}"] == pytest.approx(log_p, abs=1e-3)
            assert got[f"rank_{name}"] == max(ranks)


def test_patching_equals_the_plain_way(models):
    model, plain, encode = models
    options = {"where": "changed,rest,last,all", "layers": "embed,0,1", "cue": UNCHECKED}
    table = wtv.patch(ROWS, model=model, **options).table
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


def test_where_selects_rows_and_for_patching_tokens_too(chat_model):
    options = {"model": chat_model, "layers": "0", "cue": UNCHECKED}
    assert wtv.lens(ROWS, where="id!=b", **options).problems["id"].tolist() == ["a", "c"]
    rows = [*ROWS, TWIN | OF_ORIGINAL | {"id": "d", "problem": "Ann has 2 hats and buys 13."}]
    table = wtv.patch(rows, where=["id=d", "last,all"], **options).table
    assert table[["id", "where"]].to_numpy().tolist() == [["d", "last"], ["d", "all"]]


def test_the_control_is_an_unrelated_problems_state(chat_model):
    options = {"prompt": "raw", "where": "last", "layers": "final", "cue": UNCHECKED}
    table = wtv.patch(ROWS, model=chat_model, **options).table
    encode = chat_model.tokenizer.encode
    original, twin, other = (
        one_row.margin(chat_model.module, encode(f"{row['problem']}\n{STATEMENT}1"), encode("95"))
        for row in ROWS
    )
    (row,) = table.itertuples()
    assert (row.restored, row.gap) == pytest.approx((1, original - twin), abs=1e-3)
    assert row.control == pytest.approx((other - twin) / (original - twin), rel=1e-2)
    alone = wtv.patch(ROWS[1:2], model=chat_model, layers="0", cue=UNCHECKED)
    assert alone.table.control.isna().all()


def test_patching_refuses_a_model_that_reads_more_than_its_states(llama):
    model, embedded = wtv.load_model(llama, device="cpu"), []
    trunk = model.module.model
    trunk.embed_tokens.register_forward_hook(lambda _, __, y: embedded.append(y.clone()))
    trunk.layers[-1].mlp.register_forward_hook(lambda _, __, y: y + 50 * embedded[-1])
    with pytest.raises(WtvError, match="cannot be patched"):
        wtv.patch(ROWS, model=model, cue=UNCHECKED)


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


def test_the_saved_problems_are_labels(cli, llama, tmp_path):
    source, depths, dump = (tmp_path / name for name in ("in.jsonl", "depths.csv", "d.h5"))
    pd.DataFrame([*ROWS, {"id": "d", "problem": "Why?"}]).to_json(
        source, orient="records", lines=True
    )
    result = cli("lens", source, "--model", llama, "--out", depths, "--layers", 0, "--json")
    records = json.loads(result.stdout)
    assert [(r["id"], r["layer"]) for r in records[:3]] == [("a", "0"), ("a", "final"), ("b", "0")]
    assert "context: 1 problem." in result.stderr
    wtv.extract(source, model=llama, out=dump)
    with wtv.open(dump) as opened:
        found = load_labels(opened, depths).variable("answer_rank", "number").numbers
    assert found[:3].tolist() == pd.read_csv(depths).answer_rank.tolist() and np.isnan(found[3])


def test_a_stopped_trace_resumes_and_another_cue_starts_anew(chat_model, tmp_path, monkeypatch):
    rows = [row | {"response": RESPONSE} for row in ROWS]
    whole = wtv.trace(rows, model=chat_model, out=tmp_path / "whole.jsonl").table
    score, scored, limit = _Tracer._score, [], 1

    def stop_at_the_limit(*arguments):
        for found in score(*arguments):
            if len(scored) == limit:
                raise KeyboardInterrupt
            scored.append(found[0])
            yield found

    monkeypatch.setattr(_Tracer, "_score", stop_at_the_limit)
    for cue in (None, "So {answer}."):
        with pytest.raises(KeyboardInterrupt):
            wtv.trace(rows, model=chat_model, out=tmp_path / "t.jsonl", cue=cue)
        limit += 1
    limit = None
    monkeypatch.setattr("wtv.jobs.trace.best_cue", None)  # its result is kept too
    again = wtv.trace(rows, model=chat_model, out=tmp_path / "t.jsonl").table
    pd.testing.assert_frame_equal(again, whole, atol=1e-4)
    assert len(scored) == len(set(scored)) == 1 + 1 + 2
    assert not list(tmp_path.glob("*.partial"))


def test_all_cuts_share_one_pass(chat_model, tmp_path):
    computed = []
    embeddings = chat_model.module.get_input_embeddings()
    row = TWIN | OF_ORIGINAL | {"response": "Add one. " * 210 + "\n\\boxed{20}"}
    cue = CheckedCue(Cue.from_option("={answer}"))
    with embeddings.register_forward_hook(lambda _, x, __: computed.append(x[0].numel())):
        table = wtv.trace([row], model=chat_model, out=tmp_path / "t.jsonl", cue=cue).table
    assert table.kept_tokens.max() < sum(computed) < 1.2 * table.kept_tokens.max()


@pytest.mark.slow
def test_a_response_of_32000_tokens(tmp_path):
    small = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    folder = tiny.save_model(tmp_path / "m", "llama", max_position_embeddings=33_000, **small)
    model, response = wtv.load_model(folder, device="cpu"), "Add hat. " * 3555 + "Done."
    rows = [ORIGINAL | {"response": response}]
    table = wtv.trace(rows, model=model, out=tmp_path / "t.jsonl", cue=UNCHECKED).table
    ids = model.tokenizer.encode(f"{ORIGINAL['problem']}{response}\n\n{STATEMENT}19}}")
    want, _ = one_row.answer_score(model.module, ids, 3)
    assert table.iloc[-1][["kept_tokens", "logp_reference"]].tolist() == pytest.approx(
        [32_000, want], abs=1e-3
    )


def test_steered_answers_are_traced_under_their_steering_by_their_own_model(chat_model, tmp_path):
    vector, path = np.linspace(-1, 1, 32, dtype=np.float32), tmp_path / "ramp.npz"
    Directions("m", chat_model.fingerprint, "1", ["ramp"], vector[None], vector[None]).save(path)
    answers, options = tmp_path / "a.jsonl", {"prompt": "raw", "instruction": ""}
    options |= {"steer": path, "alpha": 5, "max_new_tokens": 2}
    wtv.solve([ORIGINAL], model=chat_model, out=answers, **options)
    ids = chat_model.tokenizer.encode(f"{ORIGINAL['problem']}\n{STATEMENT}19}}")
    changes = {"1": lambda states: states + 5 * states.new_tensor(vector)}
    want, _ = one_row.answer_score(chat_model.module, ids, 3, changes)
    table = wtv.trace(answers, model=chat_model, out=tmp_path / "t.jsonl", cue=UNCHECKED).table
    assert table.logp_reference[0] == pytest.approx(want, abs=1e-3)
    lens = wtv.lens(answers, model=chat_model, cue=UNCHECKED)
    assert lens.problems.answer_logp[0] == pytest.approx(want, abs=1e-3)

    path.unlink()  # another model has no use for it
    other = wtv.load_model(tiny.save_model(tmp_path / "other", "llama", seed=1), device="cpu")
    found = wtv.trace(answers, model=other, out=tmp_path / "other.jsonl", cue=UNCHECKED)
    want, _ = one_row.answer_score(other.module, ids, 3)
    assert found.table.logp_reference[0] == pytest.approx(want, abs=1e-3)
    assert found.findings[-1].startswith("The answers come from")


def test_the_lens_takes_the_recorded_prompt_and_each_problem_once(chat_model, tmp_path):
    answers, template = tmp_path / "a.jsonl", tmp_path / "prompt.txt"
    template.write_text("Q: {problem}\nBe brief.")
    asking = {"model": chat_model, "template": template, "system": "You count."}
    wtv.solve(ROWS, out=answers, samples=4, max_new_tokens=2, **asking)
    found = wtv.lens(answers, model=chat_model)
    wanted = wtv.lens(ROWS, cue=UNCHECKED, **asking)
    pd.testing.assert_frame_equal(found.table, wanted.table, atol=1e-4)
    assert "for 0 of 2 problems (0%, 95% interval 0% to 66%)" in found.findings[0]
    patched, wanted = (
        wtv.patch(source, layers=0, cue=UNCHECKED, **options).table
        for source, options in ((answers, {"model": chat_model}), (ROWS, asking))
    )
    pd.testing.assert_frame_equal(patched, wanted, atol=1e-4)


def test_a_trace_at_a_server_equals_the_local_one(llama, chat_model, tmp_path):
    rows = [row | {"response": RESPONSE} for row in ROWS[:2]]
    local = wtv.trace(rows, model=chat_model, out=tmp_path / "local.jsonl", cuts=2)
    with engine("vllm", llama) as server:
        options = {"model": str(llama), "base_url": server.url, "cuts": 2}
        served = wtv.trace(rows, out=tmp_path / "served.jsonl", **options)
    ours, theirs = (found.table.drop(columns="weights") for found in (local, served))
    pd.testing.assert_frame_equal(ours, theirs, atol=1e-3)
    assert served.findings == local.findings


def test_a_null_sample_is_numbered(chat_model, tmp_path):
    rows = [ORIGINAL | {"response": RESPONSE, "sample": sample} for sample in (None, 0)]
    found = wtv.trace(rows, model=chat_model, out=tmp_path / "t.parquet", cuts=2, cue=UNCHECKED)
    assert found.table["sample"].tolist() == [0, 0, 1, 1]


def test_a_cut_beyond_the_context_has_no_score(tmp_path):
    model = tiny.save_model(tmp_path / "m", "gpt2", n_positions=120)
    rows = [ORIGINAL | {"response": RESPONSE}, OTHER | {"response": None}]
    found = wtv.trace(rows, model=model, out=tmp_path / "t.jsonl", cuts=3, cue=UNCHECKED)
    assert found.table.logp_own.notna().tolist() == [True, True, False]
    assert "no score, at 1 cut." in found.findings[-1]
    rows = [ORIGINAL, OTHER | {"problem": "Halve 5. " * 11}]
    assert wtv.lens(rows, model=model).problems["id"].tolist() == ["a"]
    tokenizer = tiny.tokenizer()
    sequences = problem_sequences(read_problems(rows), tokenizer, PromptStyle())
    require_room(sequences, tokenizer, 120, "={answer}")
    with pytest.raises(WtvError, match="too short for row 2"):
        require_room(sequences, tokenizer, 120, None)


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

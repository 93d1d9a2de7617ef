"""The ways in which SGLang, vLLM and Ollama would give a wrong result without a word."""

import json
import shutil

import numpy as np
import pytest
import tiny
from fake_api import completion, read_rows, serving
from fake_engines import engine

import wtv

ROWS = [{"problem": f"Double {n}.", "answer": 2 * n} for n in range(4)]
QUICK = {"instruction": "", "temperature": 0, "max_new_tokens": 4}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("tuned"), "llama", chat=tiny.CHAT, seed=1)


def losses(out, **options):
    return wtv.memorization(ROWS, out=out, overwrite=True, **options)["loss"].to_numpy()


def answers(out, column="model_token_ids", **options):
    wtv.solve(ROWS, out=out, **{"overwrite": True} | QUICK | options)
    return [row[column] for row in read_rows(out)]


@pytest.mark.parametrize("name", ["tuned", "base:tuned", "bsae"])
def test_a_name_that_sglang_does_not_list_is_refused_before_any_request(llama, out, name):
    with engine("sglang", llama, name="base") as server:
        asking = {"model": name, "base_url": server.url}
        for command in (
            lambda: losses(out, tokenizer=llama, **asking),
            lambda: answers(out, **asking),
            lambda: wtv.extract(ROWS, out=out.with_suffix(".h5"), **asking),
        ):
            with pytest.raises(wtv.WtvError, match="has no model"):
                command()
    assert not server.requests


@pytest.mark.parametrize(
    ("kind", "name"), [("sglang", "tuned"), ("sglang", "base:tuned"), ("vllm", "tuned")]
)
def test_an_adapters_scores_and_answers_are_the_adapters(llama, tuned, out, kind, name):
    with engine(kind, llama, name="base", adapters={"tuned": tuned}) as server:
        asking = {"base_url": server.url, "tokenizer": llama}
        of_adapter, of_base = (losses(out, model=own, **asking) for own in (name, "base"))
        served = answers(out, model=name, base_url=server.url)
    np.testing.assert_allclose(of_adapter, losses(out, model=tuned), atol=1e-4)
    assert np.abs(of_adapter - of_base).max() > 0.01
    assert served == answers(out, model=tuned) != answers(out, model=llama)


def test_other_weights_under_sglangs_one_name_and_address_are_refused(llama, out):
    with engine("sglang", llama, name="m") as server:
        answers(out, model="m", base_url=server.url, limit=1)
        server.told["/model_info"]["model_path"] = "/models/another"
        with pytest.raises(wtv.WtvError, match="has loaded"):
            answers(out, model="m", base_url=server.url, overwrite=False)


@pytest.mark.parametrize(("owner", "field"), [("vllm", "root"), ("llamacpp", "id")])
def test_a_judges_reports_follow_its_checkpoint(out, owner, field):
    card, found = {"id": "j", "owned_by": owner}, []
    rows = [{"problem": "p", "answer": "3", "model_generation": "3"}]

    def judge(_):
        return completion(f"## Equivalence Judgement\n{card[field] == '/kind'}")

    with serving(judge, models=[card]) as server:
        for card[field] in ("/kind", "/strict", "/kind"):
            options = {"judge_all": True, "overwrite": True, "workers": 1}
            found.append(wtv.grade(rows, out=out, judge="j", base_url=server.url, **options))
    assert [counts["correct"] for counts in found] == [1, 0, 1] and len(server.requests) == 2


def scoring_server(spoil):
    """A vLLM to which every token is as likely. `spoil` may change the scores of one text."""
    tokenizer = tiny.tokenizer()

    def reply(request):
        is_text = isinstance(request.text, str)
        ids = tokenizer.encode(request.text) if is_text else request.text
        values = [-1.5] * (len(ids) - 1)
        if not is_text and tokenizer.decode(ids) == ROWS[1]["problem"]:
            values = spoil(values, request.attempt)
        positions = values and [{n: {"logprob": v}} for n, v in zip(ids[1:], values, strict=True)]
        return {"choices": [{"prompt_logprobs": positions and [None, *positions]}]}

    return serving(reply, models=[{"id": "m", "owned_by": "vllm"}])


@pytest.mark.parametrize(
    "spoiled",
    [
        lambda values: None,
        lambda values: [None, *values[1:]],
        lambda values: [3.2, *values[1:]],
        lambda values: [*values[1:], -9999.0],
        lambda values: [0.0] * len(values),
    ],
    ids=["null", "one null", "positive", "floor", "zeros"],
)
def test_a_bad_reply_costs_one_retry_and_never_becomes_a_score(llama, out, spoiled):
    asking = {"model": "m", "tokenizer": llama, "parts": "problem"}
    with scoring_server(lambda values, attempt: values if attempt else spoiled(values)) as server:
        assert losses(out, base_url=server.url, **asking).tolist() == [1.5] * 4
    assert sum(request.attempt for request in server.requests) == 1
    with (
        scoring_server(lambda values, _: spoiled(values)) as server,
        pytest.raises(wtv.WtvError, match="log-probabilities"),
    ):
        losses(out, base_url=server.url, **asking)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("by_ids", [False, True])
def test_a_raw_answer_ends_with_the_context_or_the_pool(llama, out, kind, by_ids):
    size = {"context" if kind == "vllm" else "pool": 96}
    with engine(kind, llama, name="m", **size) as server:
        asking = {"model": "m", "base_url": server.url, "tokenizer": llama if by_ids else None}
        counts = answers(out, "completion_tokens", prompt="raw", max_new_tokens=None, **asking)
    assert max(counts) + len(ROWS[0]["problem"]) == (96 if kind == "vllm" else 90)


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_no_penalty_of_the_checkpoint_reaches_an_answer_by_ids(llama, out, tmp_path, penalty):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({penalty: 1.5}))
    options = {"model": str(folder), "max_new_tokens": 16, "limit": 1}
    with engine("vllm", folder) as server:
        by_text = answers(out, base_url=server.url, **options)
        by_ids = answers(out, base_url=server.url, tokenizer=folder, **options)
    assert by_ids == answers(out, **options) != by_text


@pytest.fixture
def ollama():
    """Its context holds 100 tokens. An answer to the first problem takes 500."""
    running = []

    def reply(request):
        running[:] = [{"name": "m:latest", "context_length": 100}]
        needed = 500 if "Double 0" in request.text else 7
        length = min(needed, request.body.get("max_tokens", needed))
        text = "Lost" if 11 + length > 100 else "Kept"
        return completion(text, "stop" if length == needed else "length", length - 7)

    cards = [{"id": "m:latest", "owned_by": "library"}]
    with serving(reply, models=cards, told={"/api/ps": {"models": running}}) as server:
        yield server


def test_an_answer_that_outgrows_ollamas_context_is_cut_off_there(ollama, out):
    texts = answers(out, "model_generation", model="m", base_url=ollama.url, max_new_tokens=None)
    assert texts == ["Kept"] * 4 and len(ollama.requests) == 5
    assert [row["finish_reason"] for row in read_rows(out)] == ["length", "stop", "stop", "stop"]


def test_ollama_records_no_top_k(ollama, out):
    with pytest.raises(wtv.WtvError, match="top-k"):
        answers(out, model="m", base_url=ollama.url, top_k=5)
    assert not ollama.requests and not out.exists()

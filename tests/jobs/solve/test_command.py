import json
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from datetime import date
from email.utils import formatdate

import numpy as np
import pandas as pd
import pytest
import tiny
from fake_api import completion, error, read_rows, serving, write_rows

import wtv
from wtv.io.lock import Lock
from wtv.jobs import relay
from wtv.jobs.solve import prompting
from wtv.options import Sampling
from wtv.remote import address, batch, faults
from wtv.remote.chat import Chat
from wtv.store.directions import Directions
from wtv.store.whole import store_scores

PROBLEMS = [{"problem": f"Double {7**n}.", "answer": 2 * 7**n} for n in range(6)]
OPTIONS = {"max_new_tokens": 6, "instruction": "", "temperature": 1.0, "device": "cpu"}


def number(request):
    return int(re.search(r"Double (\d+)", request.text)[1])


def right(request):
    return completion(rf"é \boxed{{{2 * number(request)}}}", reasoning_tokens=5)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "answers.jsonl"


@pytest.fixture
def solve(cli, problems, out):
    def run(server, *options, model="m", fails=False):
        place = ["--base-url", server.url] if server else []
        return cli("solve", problems, "--model", model, "--out", out, *place, *options, fails=fails)

    return run


def assert_all_answered(out, samples=1):
    rows = read_rows(out)
    assert [(row["note"], row["sample"]) for row in rows] == [
        (n, sample) for n in range(12) for sample in range(samples)
    ]
    assert all(row["model_generation"] == rf"é \boxed{{{row['answer']}}}" for row in rows)
    assert not any("error" in row for row in rows)


def test_rows_and_requests(solve, out):
    gate = threading.Barrier(3, timeout=20)

    def reply(request):
        gate.wait()
        time.sleep(random.random() / 100)
        return right(request)

    with serving(reply) as server:
        options = ["-n", 2, "--concurrency", 3, "--system", "Be brief.", "--max-new-tokens", 50]
        (summary,) = json.loads(solve(server, *options, "--json").stdout)
    assert_all_answered(out, samples=2)
    assert server.most_active == 3
    assert (summary["answers"], summary["reasoning_tokens"]) == (24, 120)
    assert len({request.body["seed"] for request in server.requests}) == 24
    row, sent = read_rows(out)[0], next(r for r in server.requests if number(r) == 0)
    assert row["model_prompt"] == sent.body["messages"] and r"\boxed{}" in sent.text
    assert sent.body["messages"][0] == {"role": "system", "content": "Be brief."}
    assert set(sent.body) == {"model", "messages", "max_tokens", "seed"}
    assert (row["problem"], row["question"], row["domain"]) == ("Double 0.", "Double 0.", "Algebra")
    assert (row["finish_reason"], row["completion_tokens"], row["model"]) == ("stop", 12, "m")


def faulty(request):
    kinds = [
        lambda: error(429, "slow down", Retry_After=0.01),
        lambda: error(500, "oops"),
        lambda: time.sleep(1.2),
        lambda: completion("") | {"usage": None},
        lambda: {"choices": []},
        lambda: (200, b"", {}),
        lambda: (200, b"<html>", {"Content-Type": "text/html"}),
        lambda: None,
    ]
    if request.attempt < 2:
        return kinds[(number(request) + 4 * request.attempt) % len(kinds)]()
    return right(request)


def wait_for(condition):
    deadline = time.monotonic() + 40
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def start(problems, out, server, *options):
    command = ["solve", problems, "--model", "m", "--out", out, "--base-url", server.url, *options]
    return subprocess.Popen([sys.executable, "-m", "wtv", *map(str, command)])


@pytest.mark.slow
def test_a_faulty_server_and_a_killed_client(solve, problems, out):
    killed = threading.Event()

    def reply(request):
        if number(request) % 3 == 0:
            killed.wait(60)
        return faulty(request)

    with serving(reply) as server:
        with start(problems, out, server, "--timeout", 1, "--concurrency", 12) as client:
            try:
                wait_for(lambda: out.exists() and out.read_bytes().count(b"\n") >= 4)
            finally:
                client.kill()
        killed.set()
        stored = {row["note"] for row in read_rows(out) if row["model_generation"]}
        with out.open("ab") as file:
            file.write('{"question": "Double é'.encode()[:-1])
        before = len(server.requests)
        solve(server, "--timeout", 1)
        assert 4 <= len(stored) < 12
        assert {number(request) for request in server.requests[before:]} == set(range(12)) - stored
        assert_all_answered(out)
        before, content = len(server.requests), out.read_bytes()
        solve(server)
    assert (len(server.requests), out.read_bytes()) == (before, content)


@pytest.mark.slow
def test_an_interrupted_run_stores_the_replies_on_their_way(problems, out):
    def reply(request):
        release.wait(60)
        return right(request)

    release = threading.Event()
    with serving(reply) as server, start(problems, out, server, "--concurrency", 3) as client:
        try:
            wait_for(lambda: len(server.requests) == 3)
            client.send_signal(signal.SIGTERM)
            time.sleep(0.5)
        finally:
            release.set()
        assert client.wait(30) == 130
    assert len(server.requests) == len(read_rows(out)) == 3


def test_a_failure_is_recorded_never_wrong_and_retried_alone(solve, cli, out, tmp_path):
    def reply(request):
        bad = {3: error(500, "oops"), 7: error(400, "maximum context length")}
        return bad.get(number(request)) or right(request)

    with serving(reply) as server:
        assert "2 requests have failed" in solve(server, "--retries", 2, fails=True).stderr
    assert Counter(map(number, server.requests)) == dict.fromkeys(range(12), 1) | {3: 3}
    failed = read_rows(out)[3]
    assert failed["model_generation"] is None and "oops" in failed["error"]
    cli("grade", out, "--out", tmp_path / "graded.jsonl")
    overall = json.loads(cli("accuracy", tmp_path / "graded.jsonl", "--json").stdout)[0]
    expected = {"n": 12, "correct": 10, "wrong": 0, "failed": 2, "accuracy": 1.0, "at_most": 1.0}
    assert expected.items() <= overall.items()
    with serving(right, port=server.port) as server:
        solve(server)
    assert sorted(map(number, server.requests)) == [3, 7]
    assert_all_answered(out)


def test_retry_after_is_honoured(solve):
    def reply(request):
        first = number(request) == 0 and request.attempt == 0
        return error(429, "wait", Retry_After=0.6) if first else right(request)

    with serving(reply) as server:
        solve(server, "--concurrency", 1, "--limit", 2)
    assert server.requests[1].time - server.requests[0].time >= 0.6
    assert 28 < faults.retry_after({"retry-after": formatdate(time.time() + 30, usegmt=True)}) <= 30
    assert faults.retry_after({"retry-after-ms": "250", "retry-after": "1"}) == 0.25
    assert faults.retry_after({"retry-after": "soon"}) is None


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (error(401, "Incorrect API key provided: secret-123456", "invalid_api_key"), "WTV_API_KEY"),
        (error(429, "You exceeded your current quota", "insufficient_quota"), "quota"),
        (error(404, "The model does not exist"), "model's name"),
        (error(400, "Unsupported value: 'temperature'", "unsupported_value"), "Leave that option"),
    ],
)
def test_a_fatal_fault_stops_the_run_at_once(solve, out, monkeypatch, fault, message):
    monkeypatch.setenv("WTV_API_KEY", "secret-123456")
    with serving(lambda request: right(request) if number(request) < 2 else fault) as server:
        result = solve(server, "--concurrency", 1, "--temperature", 0.5, fails=True)
    assert message in result.stderr and "secret" not in result.output
    assert len(server.requests) == 3 and len(read_rows(out)) == 2


def test_a_server_that_is_not_there_stops_the_run(cli, problems, out):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        result = cli("solve", problems, "--model", "m", "--out", out, "--base-url", url, fails=True)
    assert "Cannot reach" in result.stderr and not out.exists()


def test_keys_go_only_where_they_belong(solve, out, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private-1234")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: private-1234\nX-Key: private-1234")

    def echo(request):
        return error(500, f"got {request.headers['Authorization']}")

    with serving(right) as other, serving(echo) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        monkeypatch.setenv("HTTP_PROXY", other.url.removesuffix("/v1"))
        solve(server, "--limit", 1, "--retries", 0, fails=True)
        named = solve(
            server, "--limit", 1, "--retries", 0, "--api-key-env", "OPENAI_API_KEY", fails=True
        )
        with serving(lambda _: (307, {}, {"Location": other.url + "/chat/completions"})) as moved:
            solve(moved, fails=True)
    assert "private" not in str(server.requests[0].headers)
    assert server.requests[1].headers["Authorization"] == "Bearer private-1234"
    assert "private" not in named.output + out.read_text() and "[key]" in out.read_text()
    assert not other.requests


@pytest.mark.parametrize(
    ("url", "variable"),
    [
        ("https://api.openai.com/v1", "OPENAI_API_KEY"),
        ("https://eu.api.openai.com/v1", "OPENAI_API_KEY"),
        ("http://api.openai.com/v1", "WTV_API_KEY"),
        ("https://api.openai.com.example/v1", "WTV_API_KEY"),
        ("https://example.test/api.openai.com", "WTV_API_KEY"),
    ],
)
def test_which_variable_an_address_gets(url, variable):
    assert address.key_variable(url, None) == variable


def test_without_an_endpoint_nothing_is_sent(solve, monkeypatch, tmp_path):
    with serving(right) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        result = solve(None, model=tmp_path / "none", fails=True)
    assert "--base-url" in result.stderr and not server.requests


def test_reasoning_models(solve, out):
    def reply(request):
        if "max_tokens" in request.body:
            return error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.")
        return completion(None, "length", reasoning_tokens=93, reasoning_content="Hmm")

    with serving(reply) as server:
        options = ["--max-tokens", 100, "--reasoning-effort", "low", "--extra-body", '{"top_k": 3}']
        solve(server, *options, "--limit", 2, "--concurrency", 1, "--retries", 0)
    assert len(server.requests) == 3
    sent = {"max_completion_tokens": 100, "reasoning_effort": "low", "top_k": 3}
    assert sent.items() <= server.requests[-1].body.items()
    kept = {"model_generation": "", "model_reasoning": "Hmm", "finish_reason": "length"}
    assert kept.items() <= read_rows(out)[0].items()
    assert "max_completion_tokens" in Chat("gpt-6-luna", Sampling(9)).body([], 0)


def test_a_raw_prompt_takes_the_completions_route(solve, out, tmp_path):
    (tmp_path / "t.txt").write_text("Q: {problem}\nA:\n")
    with serving(lambda _: {"choices": [{"text": " 0", "finish_reason": "stop"}]}) as server:
        solve(server, "--prompt", "raw", "--template", tmp_path / "t.txt", "--limit", 1)
    assert (server.requests[0].path, server.requests[0].text) == (
        "/v1/completions",
        "Q: Double 0.\nA:",
    )
    assert read_rows(out)[0]["model_prompt"] == "Q: Double 0.\nA:"


def test_a_run_can_grow_and_never_shrinks(solve, out):
    with serving(right) as server:
        solve(server, "--limit", 5)
        solve(server, "-n", 2)
        solve(server, "--limit", 2)
    assert len(server.requests) == 24
    assert_all_answered(out, samples=2)


def test_another_run_is_refused_and_the_file_untouched(solve, problems, out):
    with serving(right) as server:
        solve(server, "--limit", 3)
        content = out.read_bytes()
        assert "(m there, x now)" in solve(server, model="x", fails=True).stderr
        assert "seed (0 there, 1 now)" in solve(server, "--seed", 1, fails=True).stderr
        assert "prompts differ" in solve(server, "--instruction", "", fails=True).stderr
        with Lock(out):
            assert "Another run" in solve(server, fails=True).stderr
        write_rows(problems, read_rows(problems)[::-1])
        assert "another problem" in solve(server, fails=True).stderr
    with serving(lambda _: error(401, "no")) as refusing:
        solve(refusing, "--overwrite", fails=True)
    assert out.read_bytes() == content and len(server.requests) == 3
    with serving(right) as server:
        for foreign in ('{"problem": "mine"}', "my notes"):
            out.write_text(foreign)
            solve(server, fails=True)
            assert out.read_text() == foreign
        solve(server, "--overwrite", "--limit", 1)
    assert [row["note"] for row in read_rows(out)] == [11]


def test_stored_rows_outside_the_selection_are_compared_too(solve, problems, out):
    with serving(right) as server:
        solve(server, "--limit", 2, "--shuffle", 0)
        content, rows = out.read_bytes(), read_rows(problems)
        assert all(row["problem_index"] > 0 for row in read_rows(out))
        assert "prompts differ" in solve(server, "--limit", 1, "--system", "X", fails=True).stderr
        write_rows(problems, rows[::-1])
        assert "another problem" in solve(server, "--limit", 1, fails=True).stderr
        write_rows(problems, rows[:1])
        assert "is missing" in solve(server, fails=True).stderr
        assert out.read_bytes() == content
        write_rows(problems, rows)
        solve(server, "--limit", 1)
    assert len(read_rows(out)) == 3


def test_rows_that_where_selects_keep_their_positions(solve, out):
    with serving(right) as server:
        solve(server, "--where", "note=7", "--where", "note=3", "--where", "note=9", "--limit", 2)
        assert [row["problem_index"] for row in read_rows(out)] == [3, 7]
        solve(server)
    assert len(server.requests) == 12
    assert_all_answered(out)


def test_a_higher_limit_buys_only_the_answers_that_were_cut_off(solve, out):
    def reply(request):
        if number(request) == 5 and request.body["max_tokens"] == 50:
            return error(400, "not now")
        is_long = number(request) in (2, 5) and request.body["max_tokens"] == 7
        return completion("So", "length") if is_long else right(request)

    with serving(reply) as server:
        solve(server, "--max-new-tokens", 7)
        solve(server, "--max-new-tokens", 50, fails=True)
        assert read_rows(out)[5]["model_generation"] == "So"
        solve(server, "--max-new-tokens", 7, fails=True)
        solve(server, "--max-new-tokens", 60)
    assert sorted(map(number, server.requests[12:])) == [2, 5, 5]
    assert_all_answered(out)
    assert {row["settings"]["max_new_tokens"] for row in read_rows(out)} == {60}


def test_columns_of_an_earlier_answer_step_aside(tmp_path, out):
    old = {"problem": "Double 2.", "answer": "a", "gold": 4, "correct": False, "model": "old"}
    with serving(right) as server:
        wtv.solve([old], model="m", out=out, base_url=server.url, column={"answer": "gold"})
    (row,) = read_rows(out)
    assert (row["answer"], row["input_answer"], row["input_model"]) == (4, "a", "old")
    assert wtv.accuracy(out)["correct"][0] == 1


def test_batch_api(solve, out, tmp_path, monkeypatch):
    requests, output, errors = (tmp_path / f"{name}.jsonl" for name in ("in", "output", "errors"))

    def answered(line):
        n = int(re.search(r"\d+", line["body"]["messages"][0]["content"])[0])
        body = completion(rf"é \boxed{{{2 * n}}}")
        return {"custom_id": line["custom_id"], "response": {"status_code": 200, "body": body}}

    solve(None, "--write-batch", requests, "--max-new-tokens", 9)
    lines = read_rows(requests)
    assert (lines[0]["method"], lines[0]["url"]) == ("POST", "/v1/chat/completions")
    assert lines[0]["body"]["max_completion_tokens"] == 9 and not out.exists()
    write_rows(output, [answered(line) for line in lines[:2:-1]])
    refused = {"status_code": 400, "body": {"error": {"message": "too long"}}}
    expired = {"code": "batch_expired", "message": "not run"}
    write_rows(
        errors,
        [
            {"custom_id": lines[0]["custom_id"], "response": refused, "error": None},
            {"custom_id": lines[1]["custom_id"], "response": None, "error": expired},
        ],
    )
    assert "options that wrote" in solve(None, "--read-batch", output, fails=True).stderr
    solve(None, "--read-batch", output, "--read-batch", errors, "--max-new-tokens", 9, fails=True)
    assert [row.get("error") for row in read_rows(out)[:4]] == [
        "HTTP 400: too long",
        "not run (batch_expired)",
        "the batch output has no line for it",
        None,
    ]
    monkeypatch.setattr(batch, "MOST_REQUESTS", 2)
    again = solve(None, "--write-batch", requests, "--max-new-tokens", 9, "--overwrite")
    assert read_rows(requests) == lines[:2] and "2 of the 3" in again.stderr
    write_rows(output, map(answered, lines[:3]))
    solve(None, "--read-batch", output, "--max-new-tokens", 9)
    assert_all_answered(out)


def test_a_real_batch_output(cli, shared, tmp_path, out):
    path = shared / "answers/openai-batch-output.jsonl"
    assert "--read-batch" in cli("grade", path, "--out", tmp_path / "g.jsonl", fails=True).stderr
    texts = {
        line["custom_id"]: line["response"]["body"]["choices"][0]["message"]["content"]
        for line in read_rows(path)
    }
    rows = [{"custom_id": name, "problem": f"Problem {name}"} for name in sorted(texts)]
    assert wtv.solve(rows, model="gpt-4-turbo", out=out, read_batch=path)["answers"] == 50
    assert [row["model_generation"] for row in read_rows(out)] == [texts[n] for n in sorted(texts)]


@pytest.mark.slow
def test_a_local_run_resumes_to_the_same_file(solve, out, tmp_path):
    model = tiny.save_model(tmp_path / "model", "llama", chat=tiny.CHAT)
    options = ["-n", 2, "--max-new-tokens", 6, "--limit", 4]
    solve(None, *options, model=model)
    whole, rows = out.read_text(), read_rows(out)
    assert (
        rows[0]["model_prompt"]
        == f"<s>[user]{rows[0]['model_messages'][0]['content']}</s>[assistant]"
    )
    assert len({row["model_generation"] for row in rows}) == 8
    out.write_text("".join(whole.splitlines(keepends=True)[5:1:-1]) + whole[:40])
    solve(None, *options, model=model)
    assert out.read_text() == whole
    tiny.save_model(model, "llama", chat=tiny.CHAT, seed=1)
    assert "weights" in solve(None, *options, model=model, fails=True).stderr


def test_a_finished_file_is_left_untouched(out):
    rows = [{"problem": "Double 2.", "added": date(2020, 1, 1)}]
    times = []
    with serving(right) as server:
        for _ in range(2):
            wtv.solve(rows, model="m", out=out, base_url=server.url)
            times.append(out.stat().st_mtime_ns)
    assert times[0] == times[1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), "llama", chat=tiny.CHAT)


@pytest.fixture
def solve_tiny(model, out):
    return lambda **options: wtv.solve(PROBLEMS, **{"model": model, "out": out} | OPTIONS | options)


def response_ids(path):
    with wtv.open(path) as dump:
        rows = map(slice, dump.offsets[:-1], dump.offsets[1:])
        return [dump.ids[row][dump.roles[row] == 2].tolist() for row in rows]


def generated_ids(path):
    return [row["model_token_ids"] for row in read_rows(path)]


@pytest.mark.slow
def test_the_dump_holds_the_generated_ids_and_follows_the_answers(solve_tiny, out, tmp_path):
    states = tmp_path / "states.h5"
    solve_tiny(states=states, limit=2)
    assert response_ids(states) == generated_ids(out)
    written = states.stat().st_mtime_ns
    solve_tiny(states=states, limit=2)
    assert states.stat().st_mtime_ns == written
    solve_tiny(states=states, samples=2)
    grown = response_ids(states)
    assert grown == generated_ids(out) and len(grown) == 12
    solve_tiny(states=states, samples=2, seed=1, overwrite=True)
    assert response_ids(states) == generated_ids(out) != grown


@pytest.mark.slow
def test_solving_and_extracting_load_the_weights_once(solve_tiny, tmp_path, monkeypatch):
    import transformers

    load, loads = transformers.PreTrainedModel.from_pretrained.__func__, []

    def counted(kind, *args, **options):
        loads.append(kind)
        return load(kind, *args, **options)

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(counted))
    solve_tiny(states=tmp_path / "states.h5", limit=1)
    assert len(loads) == 1


@pytest.mark.slow
def test_a_bad_name_for_the_states_is_refused_before_any_answer(solve_tiny, model, out, tmp_path):
    other, notes = tmp_path / "other.h5", tmp_path / "notes.h5"
    wtv.extract(PROBLEMS, model=model, out=other, device="cpu")
    notes.write_text("mine")
    (tmp_path / "folder.h5").mkdir()
    content = other.read_bytes()
    for states in (other, notes, out, tmp_path / "folder.h5", tmp_path / "states.csv"):
        with pytest.raises(wtv.WtvError):
            solve_tiny(states=states)
    with pytest.raises(wtv.WtvError, match="Cannot load"):
        solve_tiny(states=other, overwrite=True, model=tmp_path / "mistyped")
    assert not out.exists() and (other.read_bytes(), notes.read_text()) == (content, "mine")


@pytest.mark.slow
def test_a_dump_with_options_of_the_users_own_is_never_replaced(solve_tiny, model, out, tmp_path):
    solve_tiny(limit=2)
    wtv.extract(out, model=model, out=tmp_path / "mine.h5", pool="tokens", device="cpu")
    with pytest.raises(wtv.WtvError, match="did not make it"):
        solve_tiny(states=tmp_path / "mine.h5")


@pytest.mark.slow
def test_a_dump_is_judged_by_its_content_and_keeps_its_scores(solve_tiny, out, tmp_path):
    own, others = tmp_path / "own.h5", tmp_path / "others.h5"
    solve_tiny(limit=2, states=own)
    store_scores(own, pd.DataFrame({"id": [0, 1], "loss": [1.0, 2.0]}), overwrite=False)
    wtv.extract(out, model=tiny.save_model(tmp_path / "other", "llama", seed=1), out=others)
    os.utime(out, (time.time() + 100,) * 2)
    solve_tiny(limit=2, states=own)
    for options, message in (({"states": own}, "holds scores"), ({"states": others}, "this model")):
        with pytest.raises(wtv.WtvError, match=message):
            solve_tiny(limit=3, **options)
    with wtv.open(own) as dump:
        assert dump.scores["loss"].tolist() == [1, 2]
    assert others.exists() and len(read_rows(out)) == 2


@pytest.mark.slow
def test_answers_and_states_with_a_direction_removed(solve_tiny, model, out, tmp_path):
    loaded, path = wtv.load_model(model, device="cpu"), tmp_path / "directions.npz"
    vectors = np.random.default_rng(0).standard_normal((16, 32)).astype(np.float32)
    Directions("m", loaded.fingerprint, "0", list(map(str, range(16))), vectors, vectors).save(path)
    solve_tiny(model=loaded, temperature=0)
    plain = generated_ids(out)
    with pytest.raises(wtv.WtvError, match="ablation"):
        solve_tiny(model=loaded, temperature=0, ablate=path)
    solve_tiny(model=loaded, temperature=0, ablate=path, overwrite=True, states=tmp_path / "a.h5")
    assert generated_ids(out) != plain
    with wtv.open(tmp_path / "a.h5") as dump:
        assert np.ptp(dump.states("1", "response_last") @ vectors.T, axis=0).max() < 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel": 2}, "vllm serve"),
        ({"tokenizer": "name"}, "--base-url"),
        ({"states": "states.h5", "write_batch": "requests.jsonl"}, "a local model"),
    ],
)
def test_an_option_of_another_back_end_is_refused(solve_tiny, options, message):
    with pytest.raises(wtv.WtvError, match=message):
        solve_tiny(**options)


@pytest.mark.slow
def test_a_run_is_not_resumed_in_another_precision(solve_tiny, model, out):
    solve_tiny(limit=2)
    with pytest.raises(wtv.WtvError, match="precision"):
        solve_tiny(model=wtv.load_model(model, device="cpu", dtype="bfloat16"))
    assert solve_tiny(dtype="float32")["answers"] == 6


@pytest.mark.slow
def test_a_moved_or_loaded_model_resumes_to_the_same_file(solve_tiny, model, out, tmp_path):
    solve_tiny()
    whole = out.read_text()
    solve_tiny(limit=2, overwrite=True)
    solve_tiny(limit=4, model=shutil.copytree(model, tmp_path / "moved"))
    solve_tiny(model=wtv.load_model(model, device="cpu"))
    assert out.read_text() == whole


@pytest.mark.slow
def test_a_random_subset_grows_into_the_whole_run(solve_tiny, out):
    solve_tiny()
    whole = out.read_text()
    solve_tiny(limit=2, shuffle=1, overwrite=True)
    pilot = read_rows(out)
    assert [row["problem_index"] for row in pilot] != [0, 1]
    assert wtv.accuracy(out).loc[0, ["n", "missing"]].tolist() == [2, 0]
    solve_tiny(limit=4, shuffle=1)
    solve_tiny()
    assert generated_ids(out) == [
        json.loads(line)["model_token_ids"] for line in whole.splitlines()
    ]


@pytest.mark.slow
def test_a_higher_limit_continues_the_answers_to_those_of_one_run(solve_tiny, out, generations):
    solve_tiny(max_new_tokens=12)
    stop = next(text[3:6] for row in read_rows(out) if len(text := row["model_generation"]) > 9)
    solve_tiny(max_new_tokens=12, stop=stop, overwrite=True)
    whole = out.read_text()
    solve_tiny(max_new_tokens=5, stop=stop, overwrite=True)
    short = out.read_text()
    generations.clear()
    solve_tiny(max_new_tokens=12, stop=stop)
    assert out.read_text() == whole != short
    assert len(generations) == short.count('"length"') and max(len(g.ids) for g in generations) == 7
    # A kill leaves the new rows behind the old ones.
    out.write_text(short + "".join(line for line in whole.splitlines(True) if '"length"' in line))
    assert wtv.accuracy(out).loc[0, "n"] == len(PROBLEMS)
    solve_tiny(max_new_tokens=12, stop=stop)
    assert out.read_text() == whole


def test_a_run_stops_early_when_most_answers_reach_the_default_limit(model, out, monkeypatch):
    monkeypatch.setattr(prompting, "TOKENS", 2)
    monkeypatch.setattr(relay, "STORE_SECONDS", 0.001)
    rows, options = [f"Double {n}." for n in range(200)], {"model": model, "instruction": ""}
    with pytest.raises(wtv.WtvError, match="give --max-new-tokens 2"):
        wtv.solve(rows, out=out, batch_size=8, **options)
    first = generated_ids(out)
    assert 16 <= len(first) <= 100
    assert wtv.solve(rows, out=out, max_new_tokens=2, **options)["cut_off"] > 100


@pytest.mark.slow
def test_top_k_of_one_is_greedy(solve_tiny, out):
    solve_tiny(temperature=0)
    greedy = generated_ids(out)
    solve_tiny(top_k=1, overwrite=True)
    assert generated_ids(out) == greedy
    solve_tiny(overwrite=True)
    assert generated_ids(out) != greedy


@pytest.mark.slow
def test_two_workers_resume_a_run_to_the_same_answers_and_states(solve_tiny, out, tmp_path):
    solve_tiny(samples=2, states=tmp_path / "alone.h5")
    whole = out.read_text()
    out.write_text("".join(whole.splitlines(keepends=True)[3:6]))
    assert solve_tiny(samples=2, states=tmp_path / "shared.h5", gpus=2)["answers"] == 12
    assert out.read_text() == whole
    with wtv.open(tmp_path / "alone.h5") as alone, wtv.open(tmp_path / "shared.h5") as shared:
        found, expected = (dump.states("1", "response_mean") for dump in (shared, alone))
    np.testing.assert_allclose(found, expected, atol=1e-5)

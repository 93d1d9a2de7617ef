"""At an endpoint, an error about one row blocks no other, and nothing is bought twice."""

import json
import re
import time
import zlib
from collections import Counter

import numpy as np
import pytest
from fake_api import completion, error, read_rows, serving

import wtv

VERDICT = "## Student Final Answer\n3\n\n## Equivalence Judgement\n{}\n\n=== report over ==="


def doubling(count):
    return [{"problem": f"Double {n}.", "answer": 2 * n} for n in range(count)]


def number(request):
    return int(re.search(r"Double (\d+)", request.text)[1])


def right(request):
    return completion(rf"\boxed{{{2 * number(request)}}}")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "answers.jsonl"


@pytest.fixture
def solve(out):
    def run(server, count=3, **options):
        return wtv.solve(doubling(count), model="m", out=out, base_url=server.url, **options)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("status", [400, 500])
def test_adjacent_problems_that_always_fail_block_no_other(solve, status):
    def reply(request):
        return error(status, "not this one") if 1 <= number(request) <= 4 else right(request)

    with serving(reply) as server:
        for _ in range(2):
            summary = solve(server, 12, samples=16, retries=0)
            assert (summary["answers"], summary["failed"]) == (128, 64)
    assert len(server.requests) == 192 + 64


def test_a_server_that_fails_on_everything_stops_the_run(solve):
    with (
        serving(lambda _: error(503, "down")) as server,
        pytest.raises(wtv.WtvError, match="in a row"),
    ):
        solve(server, 400, retries=0)
    assert len(server.requests) < 130


@pytest.mark.parametrize(
    "fault",
    [
        error(403, "Your input was flagged for moderation"),
        error(403, "Forbidden"),
        error(400, "Too long: 'Find the unknown parameter of a credit balance of 5 dollars'"),
    ],
)
def test_a_refusal_of_the_first_input_fails_that_row(solve, out, fault):
    with serving(lambda request: right(request) if number(request) else fault) as server:
        for _ in range(2):
            assert solve(server, concurrency=1)["failed"] == 1
    assert [bool(row["model_generation"]) for row in read_rows(out)] == [False, True, True]


def test_a_403_that_names_the_key_stops_the_run(solve):
    with (
        serving(lambda _: error(403, "Invalid API key")) as server,
        pytest.raises(wtv.WtvError, match="WTV_API_KEY"),
    ):
        solve(server, concurrency=1)
    assert len(server.requests) == 1


@pytest.mark.parametrize("finish", ["content_filter", "stop"])
def test_an_empty_reply_that_was_billed_is_bought_once(solve, finish):
    with serving(lambda _: completion("", finish)) as server:
        for _ in range(2):
            assert solve(server)["completion_tokens"] == 3 * 7
    assert len(server.requests) == 3


def test_a_filtered_reply_is_not_a_wrong_answer(solve, out):
    with serving(lambda _: completion("", "content_filter") | {"usage": None}) as server:
        solve(server)
    assert len(server.requests) == 3
    assert wtv.accuracy(out).loc[0, ["wrong", "failed"]].tolist() == [0, 3]


@pytest.mark.parametrize("finish", ["aborted", "abort", "insufficient_system_resource", "error"])
def test_an_answer_that_the_server_broke_off_is_a_failed_request(solve, out, finish):
    def reply(request):
        return right(request) if request.attempt else completion(r"So \boxed{99}", finish)

    with serving(reply) as server:
        summary = solve(server)
        assert (summary["failed"], summary["completion_tokens"]) == (3, 21)
        assert all(finish in row["error"] for row in read_rows(out))
        assert solve(server)["answers"] == 3


def test_a_reply_that_trickles_ends_at_the_timeout(solve, out):
    def spaces(request):
        for _ in range(100):
            yield b" "
            time.sleep(0.05)
        yield json.dumps(right(request)).encode()

    with serving(lambda request: right(request) if number(request) else spaces(request)) as server:
        summary = solve(server, timeout=0.5, retries=0)
    assert (summary["answers"], summary["failed"]) == (2, 1)
    assert "--timeout" in read_rows(out)[0]["error"]


def test_answers_of_two_servers_with_one_model_name_are_not_mixed(solve, out):
    with serving(right) as first, serving(right) as second:
        solve(first, 2)
        content = out.read_bytes()
        with pytest.raises(wtv.WtvError, match="server"):
            solve(second)
        assert out.read_bytes() == content and not second.requests
        first.url = first.url.replace("127.0.0.1", "localhost") + "/chat/completions"
        assert solve(first)["answers"] == 3


def test_no_key_in_an_address_is_stored_or_shown(solve, out, caplog):
    secret = "a1b2c3d4e5f6g7h8"
    with serving(lambda request: error(500, f"oops at {request.path}")) as server:
        plain = server.url
        for url in (plain.replace("//", f"//me:{secret}@"), f"{plain}?key={secret}"):
            server.url = url
            with pytest.raises(wtv.WtvError, match="no key") as refusal:
                solve(server)
            assert secret not in str(refusal.value)
        server.url = plain.replace("/v1", f"/{secret}/v1")
        solve(server, retries=0)
    assert server.requests[0].path == f"/{secret}/v1/chat/completions"
    assert secret not in out.read_text() + caplog.text


def test_the_answers_that_a_stopped_run_lacks_are_counted(solve, out):
    def reply(request):
        return right(request) if number(request) < 4 else error(402, "no credit")

    with serving(reply) as server, pytest.raises(wtv.WtvError, match="quota"):
        solve(server, 10, samples=2, concurrency=1)
    assert wtv.accuracy(out).loc[0, ["correct", "missing"]].tolist() == [8, 12]


def test_reports_of_two_servers_with_one_model_name_are_not_mixed(tmp_path):
    rows = [{"problem": "p", "answer": "3", "model_generation": "It makes 3 or 4."}]
    graded, again = tmp_path / "graded.jsonl", tmp_path / "again.jsonl"
    options = {"judge": "j", "overwrite": True, "workers": 1}
    with (
        serving(lambda _: completion(VERDICT.format("TRUE"))) as kind,
        serving(lambda _: completion(VERDICT.format("FALSE"))) as strict,
    ):
        found = [
            wtv.grade(rows, out=graded, base_url=server.url, **options)["correct"]
            for server in (kind, strict, kind)
        ]
        assert found == [1, 0, 1] and len(kind.requests) == len(strict.requests) == 1
        assert wtv.grade(graded, out=again, base_url=strict.url, **options)["correct"] == 0


def vector(text):
    return np.random.default_rng(zlib.crc32(text.encode())).normal(size=4).astype(np.float32)


def embedded(texts, sign=1):
    data = [{"index": at, "embedding": (sign * vector(t)).tolist()} for at, t in enumerate(texts)]
    return {"data": data, "usage": {"prompt_tokens": sum(len(text) // 3 for text in texts)}}


def extract(server, texts, out, **options):
    wtv.extract(texts, model="e", base_url=server.url, out=out, **options)
    with wtv.open(out) as dump:
        return dump.states("0", "mean"), dump.problems


def test_embeddings_of_two_servers_with_one_model_name_are_not_mixed(tmp_path):
    texts, out = ["One problem.", "Another problem."], tmp_path / "dump.h5"
    with (
        serving(lambda request: embedded(request.body["input"])) as first,
        serving(lambda request: embedded(request.body["input"], -1)) as second,
    ):
        states, _ = extract(first, texts, out)
        with pytest.raises(wtv.WtvError, match="server"):
            extract(second, texts, out)
        np.testing.assert_array_equal(extract(second, texts, out, overwrite=True)[0], -states)


def test_a_500_for_one_text_fails_only_that_text(tmp_path):
    texts = [f"Problem {n}." for n in range(40)]
    texts[5] = "Too long for this server."
    bought = Counter()

    def reply(request):
        if texts[5] in request.body["input"]:
            return error(500, "input is too large to process")
        bought.update(request.body["input"])
        return embedded(request.body["input"])

    with serving(reply) as server:
        for _ in range(2):
            with pytest.raises(wtv.WtvError, match="row 6:"):
                extract(server, texts, tmp_path / "dump.h5", retries=1)
    assert len(bought) == bought.total() == 39


@pytest.mark.parametrize("limit", [128, 173, 10_000])
def test_texts_that_a_server_cuts_without_a_word_are_flagged(tmp_path, limit):
    texts = [f"Problem {n}: " + "x+y=z; " * (3 * n) for n in range(50)]

    def reply(request):
        return embedded([text[: 3 * limit] for text in request.body["input"]])

    with serving(reply) as server:
        _, table = extract(server, texts, tmp_path / "dump.h5")
        sent = Counter(text for request in server.requests for text in request.body["input"])
        _, again = extract(server, texts, tmp_path / "dump.h5", overwrite=True)
    flags = table.get("truncated", [False] * 50)
    assert list(flags) == [len(text) >= 3 * limit for text in texts] and table.equals(again)
    assert sent.total() == len(sent) <= 51
    assert sum(len(request.body["input"]) for request in server.requests) == sent.total()

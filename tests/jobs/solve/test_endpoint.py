"""Token ids and concurrency at vLLM and SGLang, and servers that do not do as they are asked."""

import threading

import pytest
import tiny
from fake_api import completion, read_rows, serving
from fake_engines import engine

import wtv

PROBLEMS = ["Double 4.", "Halve 6, é."]
OFF = {"template_args": {"enable_thinking": False}}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "answers.jsonl"


@pytest.fixture
def solve(out):
    def run(server, model="m", problems=PROBLEMS, **options):
        wtv.solve(problems, model=model, base_url=server.url, out=out, instruction="", **options)
        return read_rows(out)

    return run


@pytest.fixture(scope="module")
def loaded(llama):
    return wtv.load_model(llama, device="cpu")


def extracted(answers, model):
    dump = answers.with_suffix(".h5")
    wtv.extract(answers, model=model, out=dump, layers="0", overwrite=True)
    with wtv.open(dump) as states:
        problems = states.tokens.query("role == 'problem'").groupby("problem")["id"]
        assert list(map(tiny.tokenizer().decode, problems.agg(list))) == PROBLEMS
        return [states.token_ids(row).tolist() for row in range(len(states))]


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("prompt", ["chat", "raw"])
def test_the_dump_holds_the_ids_that_ran(llama, loaded, solve, out, kind, prompt):
    with engine(kind, llama) as server:
        rows = solve(server, str(llama), prompt=prompt, max_new_tokens=6, concurrency=1)
    assert extracted(out, loaded) == [prompt + answer for prompt, answer in server.ran]
    # Their texts would not have given them: this model writes bytes that are no characters.
    again = [loaded.tokenizer.encode(row["model_generation"]) for row in rows]
    assert again != [answer for _, answer in server.ran]


def test_a_template_of_the_servers_own_is_replayed_only_for_its_model(
    llama, loaded, solve, out, tmp_path, caplog
):
    theirs = tiny.save_model(tmp_path / "theirs", "llama", chat="Q: {{ messages[0].content }} A:")
    with engine("vllm", theirs, name=str(llama)) as server:
        solve(server, str(llama), max_new_tokens=2, concurrency=1)
    assert extracted(out, loaded) == [prompt + answer for prompt, answer in server.ran]
    another = tiny.save_model(tmp_path / "another", "llama", chat=tiny.CHAT)
    assert loaded.tokenizer.decode(extracted(out, another)[0]).startswith("<s>[user]Double 4.")
    assert "another tokenizer or chat template" in caplog.text


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_with_the_tokenizer_a_server_gives_the_rows_of_a_local_run(llama, loaded, solve, out, kind):
    wtv.solve(PROBLEMS, model=loaded, out=out, instruction="", max_new_tokens=6)
    local = read_rows(out)
    with engine(kind, llama, name="alias") as server:
        served = solve(server, "alias", tokenizer=llama, max_new_tokens=6, overwrite=True)
    for column in ("model_prompt", "model_messages", "model_generation", "model_token_ids"):
        assert [row[column] for row in served] == [row[column] for row in local]
    sent = {"temperature": 0, "top_p": 1, "top_k": -1, "repetition_penalty": 1}
    assert sent.items() <= server.requests[-1].body.items()


def test_an_answer_ends_where_the_servers_context_does(llama, solve):
    with engine("vllm", llama, name="m", context=72) as server:
        (row,) = solve(server, problems=["x" * 50], tokenizer=llama)
    assert (row["prompt_tokens"] + row["completion_tokens"], row["finish_reason"]) == (72, "length")


@pytest.mark.parametrize("by_ids", [False, True])
def test_a_server_that_returns_no_ids_is_noticed(llama, solve, caplog, by_ids):
    with engine("old sglang", llama, name="m") as server:
        rows = solve(server, max_new_tokens=2, tokenizer=llama if by_ids else None)
    assert caplog.text.count("has not returned an answer's token ids") == 1
    assert all(row["model_generation"] and "model_token_ids" not in row for row in rows)


@pytest.mark.parametrize(
    ("choice", "ids"),
    [
        ({"finish_reason": "stop"}, [3, 4, 5, 6, 7, 8]),
        ({"finish_reason": "stop", "matched_stop": 2}, [3, 4, 5, 6, 7, 8]),
        ({"finish_reason": "stop", "stop_reason": "Q:"}, [3, 4, 5, 6, 7, 8, 2]),
        ({"finish_reason": "length"}, [3, 4, 5, 6, 7, 8, 2]),
        ({"finish_reason": "stop", "token_ids": [3, 2]}, None),  # fewer than it has billed
    ],
)
def test_the_ids_are_whole_and_without_the_end_token(solve, choice, ids):
    reply = completion("8")
    reply["choices"][0] |= {"token_ids": [3, 4, 5, 6, 7, 8, 2], **choice}
    with serving(lambda _: reply, models=[{"id": "m", "owned_by": "vllm"}]) as server:
        assert solve(server)[0].get("model_token_ids") == ids


@pytest.mark.parametrize(("owner", "at_once"), [("vllm", 40), ("sglang", 40), ("a shop", 8)])
def test_the_default_concurrency_follows_the_kind_of_server(solve, owner, at_once):
    gate = threading.Barrier(at_once, timeout=30)

    def reply(_):
        gate.wait()
        return completion("8")

    with serving(reply, models=[{"id": "m", "owned_by": owner}]) as server:
        solve(server, samples=20, retries=0)
    assert server.most_active == at_once
    assert ("return_token_ids" in server.requests[0].body) == (owner != "a shop")


def test_a_run_resumes_on_another_node_and_not_with_another_checkpoint(solve):
    def node(root):
        card = {"id": "m", "owned_by": "vllm", "root": root}
        return serving(lambda _: completion("8"), models=[card])

    with node("/models/a") as first, node("/models/a") as second, node("/models/b") as third:
        solve(first, limit=1)
        with pytest.raises(wtv.WtvError, match="checkpoint"):
            solve(third)
        assert len(solve(second)) == 2 and len(second.requests) == 1
    assert len(solve(first)) == 2  # it is finished, and the server is gone


@pytest.mark.parametrize(
    "reply",
    [
        completion("8", reasoning="Four and four."),
        completion("", "length", reasoning_content="Four and"),
        completion("<think>\nFour and four.\n</think>\n\n8"),
        completion("8", reasoning_tokens=40),
    ],
)
def test_a_server_that_reasons_with_thinking_off_stops_the_run(solve, out, reply):
    with serving(lambda _: reply) as server, pytest.raises(wtv.WtvError, match="ignores"):
        solve(server, **OFF)
    assert not out.exists()


@pytest.mark.parametrize(
    "first", [completion("<think>\n\n</think>\n\n8"), completion(None, reasoning="It is 8.")]
)
def test_an_empty_thought_a_misread_answer_or_a_later_marker_stops_nothing(solve, first):
    with serving(lambda r: first if "4" in r.text else completion("Hm.</think>3")) as server:
        assert len(solve(server, concurrency=1, **OFF)) == 2


@pytest.mark.parametrize("added", [1, 24])
def test_a_server_that_puts_its_template_around_a_raw_prompt_is_refused(solve, added):
    def reply(request):
        usage = {"prompt_tokens": len(request.text) + added, "completion_tokens": 1}
        return {"choices": [{"text": "8", "finish_reason": "stop"}], "usage": usage}

    with serving(reply, models=[{"id": "m", "owned_by": "library"}]) as ollama:
        if added == 1:
            assert len(solve(ollama, prompt="raw")) == 2
        else:
            with pytest.raises(wtv.WtvError, match="adds a chat template"):
                solve(ollama, prompt="raw")


@pytest.mark.parametrize("finish", ["content_filter: RECITATION", "SAFETY", "OTHER"])
def test_an_empty_reply_for_an_unknown_reason_is_not_a_wrong_answer(solve, out, finish):
    with serving(lambda _: completion(None, finish)) as server:
        solve(server, problems=[{"problem": "Double 4.", "answer": 8}])
    assert wtv.accuracy(out).loc[0, ["wrong", "failed"]].tolist() == [0, 1]


def test_half_a_character_in_a_reply_reaches_no_file(solve):
    with serving(lambda _: completion("8 \ud83d", reasoning="\udc00")) as server:
        row = solve(server)[0]
    assert (row["model_generation"], row["model_reasoning"]) == ("8 \ufffd", "\ufffd")

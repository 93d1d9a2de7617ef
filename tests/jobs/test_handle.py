"""A server's scores are the local model's, and what it cannot give is refused or named."""

import itertools
import shutil
import weakref

import numpy as np
import pytest
import tiny
import torch
import transformers
from fake_api import completion, error, serving
from fake_engines import engine

import wtv
from wtv.jobs.handle.opening import open_handle
from wtv.options import EndpointOptions, ModelOptions
from wtv.problems.tokens import Tokens

# 258 is the vocabulary's last id, which SGLang lists as 0.
TOKENS = Tokens.join([[1, 40, 41, 258, 43, 9], [7, 8], [5], list(range(10, 40))])
FIRST = np.array([1, 1, 1, 25])


def at(server, model, tokenizer=None):
    return open_handle(str(model), ModelOptions(), EndpointOptions(server.url), tokenizer)


def scored(model, tokens=TOKENS, first=FIRST, **wanted):
    return {row: np.array(scores) for row, scores in model.score(tokens, first, **wanted)}


def continued(model):
    replies = dict(model.greedy([TOKENS[0], "Add 2 and 3."], [3, 2], log_p=True))
    return [
        [replies[row][name] for row in (0, 1)] for name in ("model_token_ids", "token_logprobs")
    ]


@pytest.fixture(scope="module")
def local(llama):
    return open_handle(llama, ModelOptions(device="cpu"))


def test_one_pass_gives_every_statistic_by_its_definition(llama, local):
    plain = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float64)
    ids = TOKENS[0].tolist()
    every = plain(torch.tensor([ids])).logits[0, :-1].log_softmax(-1).detach().numpy()
    log_p, p = every[range(5), ids[1:]], np.exp(every)
    mean = (p * every).sum(1)
    z = (log_p - mean) / np.sqrt((p * every**2).sum(1) - mean**2)
    expected = np.array([log_p, 1 + (every > log_p[:, None]).sum(1), every.argmax(1), z])
    for ranks, z_scores in itertools.product([False, True], repeat=2):
        wanted = np.where([[True], [ranks], [ranks], [z_scores]], expected, np.nan)
        found = scored(local, ranks=ranks, z_scores=z_scores)[0]
        np.testing.assert_allclose(found, wanted, atol=1e-3)
    (made, _), (made_log_p, _) = continued(local)
    after = plain(torch.tensor([ids + made])).logits[0, 5:-1].log_softmax(-1).max(dim=1)
    assert made == after.indices.tolist() and made_log_p == pytest.approx(
        after.values.tolist(), abs=1e-4
    )


@pytest.mark.parametrize(
    ("kind", "listed"), [("vllm", True), ("sglang", True), ("vllm", False), ("old sglang", False)]
)
def test_scores_equal_the_local_ones(llama, local, kind, listed):
    with engine(kind, llama, listed=listed) as server:
        model = at(server, llama)
        found = scored(model, ranks=True, z_scores=True)
        if kind != "old sglang":
            (ids, log_p), (local_ids, local_log_p) = continued(model), continued(local)
            assert ids == local_ids
            assert sum(log_p, []) == pytest.approx(sum(local_log_p, []), abs=1e-4)
    expected = scored(local, ranks=True)
    assert found.keys() == {0, 1, 3} and expected[0][1].max() > 21
    assert model.worst_rank == (None if kind == "vllm" else 21)
    for row, own in expected.items():
        own[1] = own[1].clip(max=model.worst_rank)
        np.testing.assert_allclose(found[row], own, atol=1e-4)


@pytest.mark.parametrize("kind", ["vllm", "old sglang"])
def test_the_context_is_the_longest_sequence_that_the_server_takes(llama, kind):
    with engine(kind, llama, **{"context" if kind == "vllm" else "pool": 100}) as server:
        model = at(server, llama)
        assert dict(model.score(Tokens.join([[9] * model.context]), FIRST[:1]))
        with pytest.raises(wtv.WtvError, match="same command resumes"):
            dict(model.score(Tokens.join([[9] * (model.context + 1)]), FIRST[:1]))


def test_it_needs_the_right_tokenizer_and_no_weights(llama, tmp_path):
    tiny.config("llama").save_pretrained(tmp_path / "right")
    tiny.tokenizer().save_pretrained(tmp_path / "right")
    tiny.config("llama").save_pretrained(tmp_path / "wrong")
    symbols = ["<unk>", "<s>", "</s>", "▁", *map(chr, range(33, 127))]
    other = transformers.LlamaTokenizer({symbol: n for n, symbol in enumerate(symbols)}, [])
    other.save_pretrained(tmp_path / "wrong")
    with engine("vllm", llama, name="./alias") as server:
        assert len(dict(at(server, "./alias", tmp_path / "right").score(TOKENS, FIRST))) == 3
        for tokenizer, message in (
            (tmp_path / "wrong", "another tokenizer"),
            (None, "--tokenizer"),
        ):
            with pytest.raises(wtv.WtvError, match=message):
                dict(at(server, "./alias", tokenizer).score(TOKENS, FIRST))


@pytest.mark.parametrize("reply", [completion("Hm"), error(400, "unknown field prompt_logprobs")])
def test_a_chat_api_says_at_once_that_it_cannot_score_and_needs_no_tokenizer(reply):
    with serving(lambda got: completion("5") if "messages" in got.body else reply) as server:
        model = at(server, "no such tokenizer")
        assert model.cannot_score and model.thinks() is None and model.identity.served
        ((_, answer),) = model.greedy(["Add 2 and 3."], [9])
        with pytest.raises(wtv.WtvError, match="needs vLLM"):
            model.score(TOKENS, FIRST)
    assert answer["model_generation"] == "5"
    assert {"max_tokens": 9, "temperature": 0}.items() <= server.requests[-1].body.items()


def test_the_identity_follows_the_tokenizer_and_the_template(llama, local, tmp_path):
    keys = [local.identity.key()]
    for edit in ({}, {"chat": tiny.CHAT + " "}, {"adds_start": True}):
        tiny.tokenizer(**{"chat": tiny.CHAT} | edit).save_pretrained(
            shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
        )
        model = open_handle(tmp_path, ModelOptions(device="cpu"))
        model.tokenizer("Add 2 and 3.", truncation=True, max_length=2)
        keys.append(model.identity.key())
    assert keys[0] == keys[1] and len(set(keys)) == 3


def test_a_released_model_frees_its_weights_and_loads_again(local):
    before, module = scored(local), weakref.ref(local.source.load().module)
    local.release()
    assert module() is None
    np.testing.assert_array_equal(scored(local)[0], before[0])


def test_stored_scores_follow_the_checkpoint_and_not_the_address(llama, tmp_path):
    other = tiny.save_model(tmp_path, "llama", seed=1)
    keys = []
    for kind, folder in (
        ("vllm", llama),
        ("vllm", llama),
        ("vllm", other),
        *[("sglang", llama)] * 2,
    ):
        with engine(kind, folder, name="alias") as server:
            keys.append(at(server, "alias").model_identity.key())
    assert keys[0] == keys[1] and len(set(keys)) == 4  # SGLang's alias may be any node's

"""A server's scores are the local model's, and what it cannot give is refused or named."""

import numpy as np
import pytest
import tiny
import transformers
from fake_api import completion, error, serving
from fake_engines import engine

import wtv
from wtv.jobs.scoring import open_scorer
from wtv.options import EndpointOptions, ModelOptions
from wtv.problems.tokens import Tokens

# 258 is the vocabulary's last id, which SGLang lists as 0.
TOKENS = Tokens.join([[1, 40, 41, 258, 43, 9], [7, 8], [5], list(range(10, 40))])
FIRST = np.array([1, 1, 1, 25])


def at(server, model, tokenizer=None):
    return open_scorer(str(model), ModelOptions(), EndpointOptions(server.url), tokenizer)


@pytest.fixture(scope="module")
def local(llama):
    scorer = open_scorer(llama, ModelOptions(device="cpu"))
    return dict(scorer.ranks(TOKENS, FIRST)), dict(scorer.complete([TOKENS[0], TOKENS[3]], [3, 1]))


@pytest.mark.parametrize(
    ("kind", "listed"), [("vllm", True), ("sglang", True), ("vllm", False), ("old sglang", False)]
)
def test_scores_equal_the_local_ones(llama, local, kind, listed):
    with engine(kind, llama, listed=listed) as server:
        scorer = at(server, llama)
        ranks, plain = (dict(f(TOKENS, FIRST)) for f in (scorer.ranks, scorer.standard_scores))
        if kind != "old sglang":
            assert dict(scorer.complete([TOKENS[0], TOKENS[3]], [3, 1])) == local[1]
    assert ranks.keys() == plain.keys() == {0, 1, 3}
    assert local[0][0][..., 1].max() > 21
    for row, expected in local[0].items():
        if kind != "vllm":
            expected = np.minimum(expected, [np.inf, 21, np.inf])
        np.testing.assert_allclose(ranks[row], expected, atol=1e-4)
        np.testing.assert_allclose(plain[row][..., 0], expected[..., 0], atol=1e-4)
        assert np.isnan(plain[row][..., 1]).all()
    assert "Min-K%++" in scorer.standard_scores_note
    assert (scorer.ranks_note is None) == (kind == "vllm")


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_the_context_is_the_longest_sequence_that_the_server_takes(llama, kind):
    with engine(kind, llama, context=100) as server:
        scorer = at(server, llama)
        assert dict(scorer.ranks(Tokens.join([[9] * scorer.context]), FIRST[:1]))
        with pytest.raises(wtv.WtvError, match="same command resumes"):
            dict(scorer.ranks(Tokens.join([[9] * (scorer.context + 1)]), FIRST[:1]))


def test_it_needs_the_right_tokenizer_and_no_weights(llama, tmp_path):
    tiny.config("llama").save_pretrained(tmp_path / "right")
    tiny.tokenizer().save_pretrained(tmp_path / "right")
    tiny.config("llama").save_pretrained(tmp_path / "wrong")
    symbols = ["<unk>", "<s>", "</s>", "▁", *map(chr, range(33, 127))]
    other = transformers.LlamaTokenizer({symbol: n for n, symbol in enumerate(symbols)}, [])
    other.save_pretrained(tmp_path / "wrong")
    with engine("vllm", llama, name="./alias") as server:
        assert len(dict(at(server, "./alias", tmp_path / "right").ranks(TOKENS, FIRST))) == 3
        for tokenizer, message in (
            (tmp_path / "wrong", "another tokenizer"),
            (None, "--tokenizer"),
        ):
            with pytest.raises(wtv.WtvError, match=message):
                dict(at(server, "./alias", tokenizer).ranks(TOKENS, FIRST))


@pytest.mark.parametrize("reply", [completion("Hm"), error(400, "unknown field prompt_logprobs")])
def test_a_server_without_log_probabilities_is_named(llama, reply):
    with serving(lambda _: reply) as server, pytest.raises(wtv.WtvError, match="needs vLLM"):
        dict(at(server, llama).standard_scores(TOKENS, FIRST))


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
            keys.append(at(server, "alias").identity.key())
    assert keys[0] == keys[1] and len(set(keys)) == 4  # SGLang does not say what an alias is

"""The states behind an answer are those of the tokens that the model saw and wrote."""

import json

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers
from tokenizers import processors

import wtv
from wtv.store.directions import Directions

SWITCHED = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if reasoning_effort is defined %}[{{ reasoning_effort }}]{% endif %}[assistant]"
    "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
)
OPENING = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]{{ '<think>\\n' }}"
)
ASKED = [{"role": "user", "content": "1+1"}]


def seen(path, row=0, where=None):
    with wtv.open(path) as dump:
        tokens = dump.tokens[dump.tokens.problem == row]
    return "".join(tokens.query(where).text if where else tokens.text)


def test_the_dump_holds_the_generated_ids(llama, tmp_path, extract, out):
    answers = tmp_path / "a.jsonl"
    problems = [f"What is {n} + 1?" for n in range(12)]
    wtv.solve(problems, model=llama, out=answers, max_new_tokens=12, device="cpu")
    extract(llama, answers)
    plain = transformers.AutoModelForCausalLM.from_pretrained(llama)
    with wtv.open(out) as dump:
        for row in range(len(dump)):
            ids, roles = dump.token_ids(row), dump.roles[dump.token_rows([row])]
            logits = plain(torch.tensor(ids).long()[None]).logits[0]
            greedy = logits.argmax(dim=1).numpy()[:-1]
            assert (roles == 2).any()
            assert (ids[1:] == greedy)[roles[1:] == 2].all()


def test_ids_that_are_not_the_texts_are_ignored(llama, extract, out):
    row = {"problem": "1+1", "model_generation": "edited", "model_token_ids": [40, 41]}
    extract(llama, [row])
    assert seen(out, where="role == 'response'") == "edited"


def test_a_tokenizer_that_adds_a_space_adds_none_to_a_response(tmp_path, extract, out):
    symbols = ["<unk>", "<s>", "</s>", "▁", *"12+=is\n", "▁2", "=2"]
    vocabulary = {symbol: n for n, symbol in enumerate(symbols)}
    tokenizer = transformers.LlamaTokenizer(vocabulary, [("▁", "2"), ("=", "2")])
    folder = tiny.save_model(tmp_path / "m", "llama")
    tokenizer.save_pretrained(folder)
    texts = ["is 2", " 2", "2"]  # the last would merge with the end of its prompt
    extract(folder, [{"problem": "1+1=", "model_generation": text} for text in texts])
    with wtv.open(out) as dump:
        for row, text in enumerate(texts[:2]):
            assert dump.token_ids(row).tolist() == tokenizer.encode("1+1=" + text)
        assert dump.token_ids(2).tolist() == [*tokenizer.encode("1+1="), vocabulary["2"]]


@pytest.mark.parametrize(("kind", "ending"), [("llama", ""), ("bert", "</s>")])
def test_only_an_encoders_prompt_gets_an_end_token(kind, ending, tmp_path, extract, out):
    folder, tokenizer = tiny.save_model(tmp_path / "m", kind), tiny.tokenizer()
    both = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer.backend_tokenizer.post_processor = both
    tokenizer.save_pretrained(folder)
    extract(folder, ["1+1"])
    assert seen(out) == "<s>1+1" + ending
    if kind == "llama":
        counts = wtv.solve(
            ["1+1"], model=folder, out=tmp_path / "a.jsonl", instruction="", max_new_tokens=1
        )
        assert counts["prompt_tokens"] == 4


@pytest.mark.parametrize(
    ("template", "final", "finish", "turn"),
    [
        (SWITCHED, "2", "stop", "<think>\nOne and one.\n</think>\n\n2"),
        (SWITCHED, "", "length", "<think>\nOne and one."),
        (OPENING, "2", "stop", "One and one.\n</think>\n\n2"),
        ("{# [THINK] #}" + tiny.CHAT, "2", "stop", "[THINK]One and one.[/THINK]2"),
        (
            "{# <|channel|>analysis<|message|> #}" + tiny.CHAT,
            "2",
            "stop",
            "<|channel|>analysis<|message|>One and one.<|end|><|start|>assistant"
            "<|channel|>final<|message|>2",
        ),
    ],
)
def test_reasoning_that_a_server_returned_apart(
    template, final, finish, turn, tmp_path, extract, out
):
    folder = tiny.save_model(tmp_path / "m", "llama", chat=template)
    row = {"problem": "1+1", "model_prompt": ASKED, "model_reasoning": "One and one."}
    extract(folder, [row | {"model_generation": final, "finish_reason": finish}])
    assert seen(out, where="role == 'response'") == turn
    assert seen(out, where="role == 'response' and not reasoning").strip() == final


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_recorded_template_settings_are_replayed(suffix, tmp_path, extract, out):
    folder = tiny.save_model(tmp_path / "m", "llama", chat=SWITCHED)
    settings = [
        {"template_args": {"enable_thinking": False}},
        {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}},
        {"reasoning_effort": "high"},
    ]
    row = {"problem": "1+1", "model_prompt": ASKED, "model_generation": "2"}
    table = pd.DataFrame([row | {"settings": each} for each in settings])
    if suffix == "csv":
        as_text = {name: table[name].map(json.dumps) for name in ("model_prompt", "settings")}
        table.assign(**as_text).to_csv(tmp_path / "a.csv", index=False)
    else:
        table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    extract(folder, tmp_path / f"a.{suffix}")
    assert seen(out, 0) == seen(out, 1) == "[user]1+1[assistant]<think>\n\n</think>\n\n2"
    assert seen(out, 2) == "[user]1+1[high][assistant]2"


def test_template_args(tmp_path, extract, out):
    folder = tiny.save_model(tmp_path / "m", "llama", chat=SWITCHED)
    extract(folder, ["1+1"], template_args={"enable_thinking": False})
    assert seen(out) == "[user]1+1[assistant]<think>\n\n</think>\n\n"
    with pytest.raises(wtv.WtvError, match="--template-args"):
        extract(folder, ["1+1"], overwrite=False)
    with pytest.raises(wtv.WtvError, match="no variable enable_thinkng"):
        extract(folder, ["1+1"], template_args={"enable_thinkng": False})


@pytest.mark.parametrize("layer", ["1", "final"])
def test_steered_answers_are_extracted_under_their_steering(layer, llama, tmp_path, extract, out):
    rows = [{"problem": f"{n} + {n}", "kind": "ab"[n % 2]} for n in range(8)]
    extract(llama, rows, pool="last")
    direction, answers = tmp_path / "d.npz", tmp_path / "a.jsonl"
    with wtv.open(out) as dump:
        vector = np.random.default_rng(0).standard_normal(32).astype(np.float32)
        weights = dump.attrs["identity"]["weights"]
    Directions("m", weights, layer, ["d"], vector[None], vector[None]).save(direction)
    options = {"model": llama, "max_new_tokens": 4, "device": "cpu"}
    wtv.solve(rows[:2], out=answers, steer=direction, alpha=3, **options)
    extract(llama, answers, layers=layer, pool="tokens")
    with wtv.open(out) as dump:
        plain = tiny.reference(tiny.plain_model(llama), dump.token_ids(1))[layer]
        assert tiny.relative(dump.states(layer, "tokens", [1]), plain + 3 * vector).max() < 1e-4

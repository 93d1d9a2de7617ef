"""Thinking models and base models in `wtv solve`, locally and at an endpoint."""

import json
from datetime import date

import pytest
import tiny
from fake_api import completion, error, read_rows, serving

import wtv
from scripts.support.thinking import ALREADY_THINKING, WITH_A_SWITCH, WITH_CHANNELS

PROBLEMS = [{"problem": "Double 4.", "answer": 8}, {"problem": "Halve 6.", "answer": 3}]
OFF = {"template_args": {"enable_thinking": False}}
ANSWER = r"It is \boxed{8}."
CHANNELS = (
    "<|channel|>analysis<|message|>Four and four.<|end|>"
    f"<|start|>assistant<|channel|>final<|message|>{ANSWER}"
)


def save_thinker(folder, template, **generation):
    model = tiny.save_model(folder, "llama", chat=template, max_position_embeddings=256)
    (model / "generation_config.json").write_text(json.dumps(generation))
    return model


def solved(out, **options):
    wtv.solve(PROBLEMS, out=out, instruction="", overwrite=True, **options)
    return read_rows(out)


def extracted_texts(answers, model):
    dump = answers.with_suffix(".h5")
    wtv.extract(answers, model=model, out=dump, layers="0", device="cpu")
    with wtv.open(dump) as states:
        return states.tokens.groupby("problem")["text"].agg("".join).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "options", "reasoning", "turn"),
    [
        (WITH_A_SWITCH, OFF, None, ANSWER),
        (WITH_A_SWITCH, {}, "\nFour and four.\n", f"<think>\nFour and four.\n</think>\n\n{ANSWER}"),
        (WITH_A_SWITCH, {}, "Four and four.", f"<think>\nFour and four.\n</think>\n\n{ANSWER}"),
        (ALREADY_THINKING, {}, "Four and four.", f"Four and four.\n</think>\n\n{ANSWER}"),
        (WITH_CHANNELS, {"reasoning_effort": "high"}, "Four and four.", CHANNELS),
    ],
    ids=["off", "blank space kept", "blank space stripped", "opened", "channels"],
)
def test_answers_of_an_endpoint_are_extracted_as_a_local_run_would_see_them(
    tmp_path, template, options, reasoning, turn
):
    model = save_thinker(tmp_path / "model", template)
    local = solved(tmp_path / "local.jsonl", model=model, max_new_tokens=1, **options)
    with serving(lambda _: completion(ANSWER, reasoning_content=reasoning)) as server:
        solved(tmp_path / "served.jsonl", model="m", base_url=server.url, **options)

    # What the server's own copy of the template makes of the requests.
    tokenizer = tiny.tokenizer(template)
    seen = [
        tokenizer.apply_chat_template(
            request.body["messages"],
            tokenize=False,
            add_generation_prompt=True,
            **request.body.get("chat_template_kwargs", {}),
        )
        for request in sorted(server.requests, key=lambda request: request.text)
    ]
    assert seen == [row["model_prompt"] for row in local]
    assert extracted_texts(tmp_path / "served.jsonl", model) == [text + turn for text in seen]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "options", "reply", "ending"),
    [
        (WITH_A_SWITCH, OFF, completion(f"\n\n{ANSWER}"), f"</think>\n\n{ANSWER}"),
        (ALREADY_THINKING, {}, completion("", "length", reasoning_content="\nHm"), "<think>\nHm"),
    ],
    ids=["off", "cut off while thinking"],
)
def test_blank_space_that_llama_cpp_repeats_from_the_prompt_is_not_doubled(
    tmp_path, template, options, reply, ending
):
    model = save_thinker(tmp_path / "model", template)
    with serving(lambda _: reply) as server:
        solved(tmp_path / "served.jsonl", model="m", base_url=server.url, **options)
    assert extracted_texts(tmp_path / "served.jsonl", model)[0].endswith(ending)


@pytest.mark.slow
def test_the_date_that_a_server_printed_is_replayed(tmp_path):
    model, out = save_thinker(tmp_path / "model", WITH_CHANNELS), tmp_path / "served.jsonl"
    with serving(lambda _: completion(ANSWER)) as server:
        wtv.solve(PROBLEMS, limit=1, out=out, model="m", base_url=server.url)
        out.write_text(out.read_text().replace(date.today().isoformat(), "2001-02-03"))
        wtv.solve(PROBLEMS, out=out, model="m", base_url=server.url)
    first, second = extracted_texts(out, model)
    assert "2001-02-03" in first and date.today().isoformat() in second


@pytest.mark.slow
def test_a_thinking_model_gets_its_checkpoints_settings_and_room(tmp_path, caplog):
    own = {"temperature": 0.55, "top_p": 0.95, "top_k": 20}
    folder = save_thinker(tmp_path / "model", WITH_A_SWITCH, do_sample=True, **own)

    def settings(**options):
        rows = solved(tmp_path / "answers.jsonl", model=folder, device="cpu", limit=1, **options)
        names = ("temperature", "top_p", "top_k", "max_new_tokens")
        return [rows[0]["settings"].get(name) for name in names]

    with caplog.at_level("INFO", "wtv"):
        assert settings() == [0.55, 0.95, 20, 32768]
    assert "temperature 0.55, top-p 0.95, top-k 20, up to 32,768" in caplog.text
    assert settings(top_k=0, max_new_tokens=2) == [0.55, 0.95, 0, 2]
    assert settings(temperature=0, max_new_tokens=2) == [0, None, None, 2]
    assert settings(max_new_tokens=2, **OFF) == [0, None, None, 2]
    (row,) = read_rows(tmp_path / "answers.jsonl")
    assert row["model_prompt"].endswith("</think>\n\n")
    assert row["settings"]["template_args"] == OFF["template_args"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"template_args": {"enable_thinkng": False}}, "enable_thinkng"),
        ({"prompt": "raw", **OFF}, "raw"),
    ],
)
def test_an_option_that_would_change_nothing_is_refused(tmp_path, options, message):
    model = save_thinker(tmp_path / "model", WITH_A_SWITCH)
    with pytest.raises(wtv.WtvError, match=message):
        solved(tmp_path / "answers.jsonl", model=model, **options)


def test_a_server_that_takes_no_template_variables(tmp_path):
    def reply(request):
        if "chat_template_kwargs" in request.body:
            return error(400, "property 'chat_template_kwargs' is unsupported")
        return completion(ANSWER)

    with serving(reply) as server:
        place = {"model": "m", "base_url": server.url, "concurrency": 1}
        rows = solved(tmp_path / "answers.jsonl", reasoning_effort="low", **place)
        assert [row["model_generation"] for row in rows] == [ANSWER] * 2
        assert server.requests[-1].body["reasoning_effort"] == "low"
        with pytest.raises(wtv.WtvError, match="Leave that option out"):
            solved(tmp_path / "answers.jsonl", **place, **OFF)


def test_reasoning_that_comes_as_a_part_of_the_content(tmp_path):
    parts = [{"thinking": [{"type": "text", "text": "Hmm."}]}, {"type": "text", "text": ANSWER}]
    with serving(lambda _: completion(parts)) as server:
        row = solved(tmp_path / "answers.jsonl", model="m", base_url=server.url)[0]
    assert (row["model_reasoning"], row["model_generation"]) == ("Hmm.", ANSWER)


RUNS_ON = ANSWER + "\n\nQuestion: What is 5 + 4?\nAnswer: " + r"It is \boxed{9}."


def test_a_base_model_at_an_endpoint_ends_at_its_own_answer(tmp_path):
    with serving(lambda _: {"choices": [{"text": RUNS_ON, "finish_reason": "length"}]}) as server:
        row = solved(tmp_path / "a.jsonl", model="m", base_url=server.url, prompt="raw")[0]
    assert (row["model_generation"], row["finish_reason"]) == (ANSWER, "stop")


def save_reciter(folder, chat, tokens):
    """A model that follows any prompt with the tokens of `tokens`, one after the other."""
    tokenizer = tiny.tokenizer(chat)
    tokenizer.add_tokens(tokens)
    ids = tokenizer.convert_tokens_to_ids(tokens)

    def recite(model):
        embedding, head = model.get_input_embeddings().weight, model.lm_head.weight
        for name, weight in model.named_parameters():
            weight.fill_(1 if "norm" in name else 0)
        embedding[:, 0] = 1
        for step, token in enumerate(ids):
            head[token, step] = 1
            embedding[token] = 0
            embedding[token, (step + 1) % len(ids)] = 1

    settings = {"vocab_size": len(tokenizer), "tie_word_embeddings": False}
    tiny.save_model(folder, "llama", edit=recite, **settings)
    tokenizer.save_pretrained(folder)
    return ids


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chat", "is_base"),
    [(None, True), ("{{ messages[0].content }}<|im_end|>", True), (tiny.CHAT, False)],
    ids=["no template", "a template that it never learnt", "a chat model"],
)
def test_a_local_base_model_ends_at_its_own_answer(tmp_path, chat, is_base):
    pieces = [ANSWER, RUNS_ON.removeprefix(ANSWER)]
    ids = save_reciter(tmp_path / "model", chat, pieces)
    row = solved(tmp_path / "a.jsonl", model=tmp_path / "model", max_new_tokens=2)[0]
    found = [row[name] for name in ("model_generation", "model_token_ids", "finish_reason")]
    assert found == ([ANSWER, ids[:1], "stop"] if is_base else [RUNS_ON, ids, "length"])

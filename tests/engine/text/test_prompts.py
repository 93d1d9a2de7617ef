"""What the model sees."""

from datetime import date

import h5py
import numpy as np
import pytest
import tiny
import transformers

import wtv
from wtv.engine.text import encoding, prompts


def seen(out, row=0, role=None):
    with wtv.open(out) as dump:
        tokens = dump.tokens[dump.tokens.problem == row]
    return "".join(tokens.text[tokens.role == role] if role else tokens.text)


def test_chat_is_the_default_and_adds_no_instruction(llama, extract, out):
    extract(llama, ["1+1"], system="Be brief.")
    assert seen(out) == "<s>[system]Be brief.</s>[user]1+1</s>[assistant]"
    assert seen(out, role="problem") == "1+1"
    extract(llama, ["1+1"], prompt="raw")
    assert seen(out) == "1+1"


def test_a_rows_own_system_message(llama, extract, out):
    chat = [{"role": "system", "content": "Sing."}, {"role": "user", "content": "1+1"}]
    extract(llama, [{"prompt": chat}, {"prompt": chat[1:]}])
    assert [seen(out, row).count("Sing.") for row in (0, 1)] == [1, 0]


@pytest.mark.parametrize("ending", ["", "\n"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_template_file_keeps_latex(newline, ending, llama, tmp_path, extract, out):
    text = "\\begin{problem}$\\frac{1}{2}$ {{x}} {0}\\end{problem}\nQ: {problem}\nA:"
    (tmp_path / "shots.txt").write_text(text + ending, encoding="utf-8-sig", newline=newline)
    extract(llama, ["{problem} \\1 {y}"], template=tmp_path / "shots.txt", prompt="raw")
    assert seen(out) == text.replace("Q: {problem}", "Q: {problem} \\1 {y}")
    assert seen(out, role="problem") == "{problem} \\1 {y}"


@pytest.mark.parametrize("text", ["Q: {question}", "{problem} {problem}"])
def test_template_needs_one_place(text, llama, tmp_path, extract):
    (tmp_path / "shots.txt").write_text(text)
    with pytest.raises(wtv.WtvError, match="must hold {problem} once"):
        extract(llama, template=tmp_path / "shots.txt")


def test_problem_is_found_in_a_template_that_trims_and_repeats_it():
    tokenizer = tiny.tokenizer("[user]{{ messages[0].content | trim }}[user]")
    for prompt in prompts.PromptStyle().render(tokenizer, ["  user\n", "[user]"]):
        assert prompt.span == (6, len(prompt.text) - 6)


def test_tokenizer_without_offsets():
    tokenizer = transformers.ByT5Tokenizer()
    style = prompts.PromptStyle(before="Q: ", after="\nA:")
    tokens = encoding.encode(tokenizer, style.render(tokenizer, ["1+1"]))
    assert tokens.role.tolist() == [0, 0, 0, 1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize("prompt", ["chat", "raw", "raw with a file"])
def test_exactly_one_start_token(prompt, tmp_path, extract, out):
    folder = tiny.save_model(tmp_path / "m", "llama", chat=tiny.CHAT, adds_start=True)
    (tmp_path / "t.txt").write_text("<s>Q: {problem}")
    file = tmp_path / "t.txt" if "file" in prompt else None
    extract(folder, ["1+1"], prompt=prompt.split()[0], template=file)
    assert seen(out).startswith("<s>") and seen(out).count("<s>") == 1


def test_date_is_pinned_for_a_resume_tomorrow(tmp_path, extract, out, monkeypatch):
    dated = "{{ strftime_now('%d %b %Y') }}" + tiny.CHAT
    folder = tiny.save_model(tmp_path / "m", "llama", chat=dated)

    def on(day):
        monkeypatch.setattr(
            prompts, "date", type("Day", (date,), {"today": lambda: date(2031, 5, day)})
        )

    on(1)
    extract(folder)
    with h5py.File(out, "r+") as file:
        file["done"][3:] = 0
    on(2)
    assert extract(folder, overwrite=False)["problems"] == 4
    assert seen(out, 5).startswith("01 May 2031")


def test_class_that_loses_spaces_is_noticed(tmp_path, extract, out, caplog, monkeypatch):
    folder = tiny.save_model(tmp_path / "m", "llama")
    broken = transformers.LlamaTokenizer.from_pretrained(folder)
    # Which class AutoTokenizer picks for such a folder depends on the version of transformers.
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: broken)
    assert "a b" not in broken.decode(broken.encode("a b"))
    extract(folder, ["a b"])
    assert "disagrees with tokenizer.json" in caplog.text
    assert seen(out) == "a b"


def test_long_prompts_are_refused_or_cut_and_flagged(tmp_path, extract, out):
    folder = tiny.save_model(tmp_path / "m", "gpt2", chat=tiny.CHAT, n_positions=32)
    problems = ["short", "0123456789" * 3, "ok", "x" * 99]
    with pytest.raises(wtv.WtvError, match=r"row 2 \(49 tokens\), row 4 .*--max-tokens"):
        extract(folder, problems)
    assert not out.exists()
    with pytest.raises(wtv.WtvError, match="template alone has 19 tokens"):
        extract(folder, problems, max_tokens=19)
    extract(folder, problems, max_tokens=24)
    assert seen(out, 1) == "<s>[user]01234</s>[assistant]"
    with wtv.open(out) as dump:
        assert dump.problems["truncated"].tolist() == [False, True, False, True]
    assert tiny.worst_error(out, tiny.plain_model(folder)) < 1e-4


def test_context_of_positions_that_start_late(tmp_path, extract):
    folder = tiny.save_model(tmp_path / "m", "roberta", max_position_embeddings=22, pad_token_id=1)
    assert extract(folder, ["x" * 20])["tokens"] == 20
    with pytest.raises(wtv.WtvError, match="context of 20 tokens"):
        extract(folder, ["x" * 21])


def test_block_sparse_attention_is_refused_where_it_would_run_as_full(tmp_path, extract, out):
    folder = tiny.save_model(tmp_path / "m", "big_bird", block_size=4, num_random_blocks=1)
    extract(folder, ["x" * 28, "y"])
    assert tiny.worst_error(out, tiny.plain_model(folder), causal=False) < 1e-4
    with pytest.raises(wtv.WtvError, match="context of 28 tokens"):
        extract(folder, ["x" * 29])


def test_corpus_windows(tmp_path, extract, out):
    folder = tiny.save_model(tmp_path / "m", "llama", chat=tiny.CHAT, adds_start=True)
    (tmp_path / "corpus.txt").write_text(" one two \n three\n four five six \n")
    extract(folder, tmp_path / "corpus.txt", window=8)
    assert [seen(out, n, "problem") for n in range(3)] == ["<s>one two", "<s>three<s>f", "our five"]
    assert tiny.worst_error(out, tiny.plain_model(folder)) < 1e-4
    assert extract(folder, tmp_path / "corpus.txt", window=8, limit=2)["tokens"] == 16


ASKED = [{"role": "user", "content": "1+1 Box it."}]
RENDERED = "<s>[user]1+1 Box it.</s>[assistant]"


@pytest.mark.parametrize(
    "recorded",
    [
        {"model_prompt": ASKED},
        {"model_prompt": RENDERED, "model_messages": ASKED},
        {"model_prompt": "<another>1+1 Box it.<template>", "model_messages": ASKED},
    ],
)
def test_response_keeps_its_reasoning(recorded, tmp_path, extract, out):
    dropping = tiny.CHAT.replace("m.content", "m.content.split('</think>')[-1]")
    folder = tiny.save_model(tmp_path / "m", "llama", chat=dropping)
    generations = ["<think>hm</think>2", None, ""]
    rows = [{"problem": "1+1", "model_generation": text, **recorded} for text in generations]
    extract(folder, rows, pool="last,mean,response_last,response_mean,tokens")
    assert seen(out) == RENDERED + "<think>hm</think>2"
    assert [seen(out, role=role) for role in ("problem", "response")] == ["1+1", generations[0]]
    with wtv.open(out) as dump:
        assert len(dump) == 2  # the failed request is left out
        assert np.allclose(*dump.states("final", "last"), atol=1e-4)
    assert tiny.worst_error(out, tiny.plain_model(folder)) < 1e-4

"""Whether a model will reason, and which system prompt it gets.

Each template is our own, and treats reasoning as that of the model that it is named after.
"""

import pytest
import tiny

import wtv
from scripts.support.thinking import ALREADY_THINKING, WITH_A_SWITCH, WITH_CHANNELS
from wtv.engine.text.cue import BOXED
from wtv.engine.text.prompts import PromptStyle
from wtv.engine.text.reasoning import split

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[model]"
GEMMA = "{# <|channel>thought #}{% if enable_thinking %}<|think|>{% endif %}" + TURNS
GRANITE = (
    "{% if thinking and messages[0].role != 'system' %}Think in <think></think>.{% endif %}" + TURNS
)
LFM = TURNS.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
R1_0528 = TURNS.replace("m.content", "m.content.split('</think>')[-1]")
SEED = TURNS.replace(
    "{{ m.content",
    "{% if m.reasoning_content %}<seed:think>{{ m.reasoning_content }}{% endif %}{{ m.content",
)
MISTRAL = "[INST]" + SEED.replace("<seed:think>", "[THINK]")
SETTINGS = '{"reasoning_effort": "{{ reasoning_effort | default("EFFORT") }}"}' + MISTRAL
PHI = "[system]Your name is Phi, an AI math expert developed by Microsoft." + TURNS
MUSE = "{# <|start|>assistant to=self<|message|> #}" + TURNS
INKLING = "{# <|message_model|><|content_thinking|> #}" + TURNS
UNDECIDED = (
    TURNS
    + "{% if enable_thinking is defined %}<think>{{ '' if enable_thinking else '</think>' }}"
    + "{% endif %}"
)
MAGISTRALS_PROMPT = "Draft in [THINK]your thoughts[/THINK] first."


@pytest.mark.parametrize(
    ("template", "name", "options", "begin"),
    [
        (tiny.CHAT, "thinker", {}, None),
        (WITH_A_SWITCH, "", {}, "<think>"),
        (WITH_A_SWITCH, "", {"template_args": {"enable_thinking": False}}, None),
        (WITH_A_SWITCH, "", {"mode": "raw"}, None),
        (ALREADY_THINKING, "", {}, "<think>"),
        (WITH_CHANNELS, "", {}, "<|channel|>analysis<|message|>"),
        (GEMMA, "", {}, None),
        (GEMMA, "", {"template_args": {"enable_thinking": False}}, None),
        (GEMMA, "", {"template_args": {"enable_thinking": True}}, "<|channel>thought"),
        (GRANITE, "", {}, None),
        (GRANITE, "", {"template_args": {"thinking": True}}, "<think>"),
        (LFM, "", {}, None),
        (LFM, "thinking/LFM2.5-1.2B-Instruct", {}, None),
        (LFM, "LiquidAI/LFM2.5-1.2B-Thinking", {}, "<think>"),
        (R1_0528, "", {}, "<think>"),
        (SEED, "", {}, "<seed:think>"),
        (SEED, "ByteDance-Seed/Seed-OSS-36B-Instruct", {}, "<seed:think>"),
        (MISTRAL, "", {}, None),
        (MISTRAL, "", {"system": MAGISTRALS_PROMPT}, "[THINK]"),
        (SETTINGS.replace("EFFORT", "high"), "", {}, "[THINK]"),
        (SETTINGS.replace("EFFORT", "none"), "", {}, None),
        (SETTINGS, "", {"template_args": {"reasoning_effort": "none"}}, None),
        (SETTINGS, "", {"template_args": {"reasoning_effort": "high"}}, "[THINK]"),
        (PHI, "", {}, "<think>"),
        (UNDECIDED, "", {}, "<think>"),
    ],
)
def test_whether_a_model_thinks(template, name, options, begin):
    tokenizer = tiny.tokenizer(template)
    tokenizer.name_or_path = name
    (prompt,) = PromptStyle(**options).render(tokenizer, ["Is <think> a tag?"])
    assert (prompt.markers and prompt.markers.begin) == begin


@pytest.mark.parametrize(
    ("template", "begin", "close", "direct"),
    [
        (MUSE, " to=self<|message|>", "<|eom|><|start|>assistant", " to=user<|message|>"),
        (INKLING, "<|content_thinking|>", "<|end_message|><|message_model|>", "<|content_text|>"),
    ],
)
def test_a_final_part_that_is_a_message_of_its_own(template, begin, close, direct):
    (prompt,) = PromptStyle().render(tiny.tokenizer(template), ["1+1"])
    assert prompt.markers.begin == begin
    assert BOXED.lead(prompt) == direct + BOXED.before
    assert BOXED.lead(prompt, begin + "Hm.") == close + direct + BOXED.before
    for response in (direct + "2", begin + "Is it 3?" + close + direct + "2"):
        assert split(response).final == "2"
    assert split(begin + "Is it 3?").unfinished is prompt.markers


@pytest.mark.parametrize(
    ("shipped", "system", "is_given"),
    [(MAGISTRALS_PROMPT, None, True), (MAGISTRALS_PROMPT, "", False), ("Be kind.", None, False)],
)
def test_a_model_gets_the_system_prompt_that_it_needs_to_reason(
    tmp_path, shipped, system, is_given
):
    folder = tiny.save_model(tmp_path, "mistral", chat=MISTRAL)
    (folder / "SYSTEM_PROMPT.txt").write_text(shipped)
    tokenizer = wtv.load_model(folder, device="cpu").tokenizer
    (prompt,) = PromptStyle(system=system).render(tokenizer, ["1+1"])
    assert (shipped in prompt.text) == (prompt.markers is not None) == is_given


def test_an_empty_system_prompt_drops_the_rows_own():
    for system, expected in ((None, "[system]Sing."), ("Hum.", "[system]Hum."), ("", "")):
        (prompt,) = PromptStyle(system=system).render(tiny.tokenizer(TURNS), ["1+1"], ["Sing."])
        assert prompt.text == f"{expected}[user]1+1[model]"


def test_a_system_prompt_that_the_template_ignores_is_refused():
    tokenizer = tiny.tokenizer("[system]I am Phi.[user]{{ messages[-1].content }}")
    for style, systems in ((PromptStyle(system="Sing."), None), (PromptStyle(), ["Sing."])):
        with pytest.raises(wtv.WtvError, match="ignores a system prompt"):
            style.render(tokenizer, ["1+1"], systems)

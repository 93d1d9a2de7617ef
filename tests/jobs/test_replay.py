"""Answers that a server has split, stripped or cut are read as the turn that the model wrote."""

import pytest
import tiny

from scripts.support.thinking import ALREADY_THINKING, WITH_A_SWITCH, WITH_CHANNELS
from wtv.answers.layouts import read_responses
from wtv.engine.text.prompts import PromptStyle
from wtv.jobs.sequences import problem_sequences

ASKED = {"problem": "1+1", "model_prompt": [{"role": "user", "content": "1+1"}]}
OFF = {"settings": {"template_args": {"enable_thinking": False}}}
FINAL = "<|channel|>final<|message|>"


def turn(template, text, **more):
    """All that follows the last "assistant" of the prompt."""
    tokenizer = tiny.tokenizer(template)
    answers = read_responses([ASKED | {"model_generation": text, "finish_reason": "stop"} | more])
    sequences = problem_sequences(answers, tokenizer, PromptStyle())
    whole = tokenizer.decode(sequences.tokens[0])
    return whole[sequences.prompts[0].text.rindex("assistant") + len("assistant") :]


@pytest.mark.parametrize(
    ("template", "text", "more", "expected"),
    [
        (WITH_CHANNELS, "It is 2.", {}, f"{FINAL}It is 2."),
        (
            WITH_CHANNELS,
            "analysisHm.assistantfinal2",
            {},
            f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{FINAL}2",
        ),
        (ALREADY_THINKING, "It is 2.", {}, "\n<think>\n</think>\n\nIt is 2."),
        (ALREADY_THINKING, "Hm.</think>2", {}, "\n<think>\nHm.</think>2"),
        (ALREADY_THINKING, "Let me", {"finish_reason": "length"}, "\n<think>\nLet me"),
        (ALREADY_THINKING, "Let me", {"finish_reason": None}, "\n<think>\nLet me"),
        (WITH_A_SWITCH, "It is 2.", {}, "\nIt is 2."),
        # The server's parser found no end marker, and gave all as reasoning.
        (WITH_A_SWITCH, "", OFF | {"model_reasoning": "2"}, "\n<think>\n\n</think>\n\n2"),
        (ALREADY_THINKING, "", {"model_reasoning": "2"}, "\n<think>\n2"),
        # The server ignored the switch.
        (WITH_A_SWITCH, "2", OFF | {"model_reasoning": "Hm."}, "\n<think>\nHm.\n</think>\n\n2"),
        (tiny.CHAT, "2 \ud83d", {}, "]2 \ufffd"),
    ],
)
def test_the_turn_is_well_formed(template, text, more, expected):
    assert turn(template, text, **more) == expected


@pytest.mark.parametrize(
    ("written", "text", "thought", "expected"),
    [
        ("<think> Hm.</think>\n2", "2", "Hm.", None),
        ("It<s> is 2", "It is 2", None, None),
        ("<think>Hm.</think>2 Q: 3", "2", "Hm.", "<think>Hm.</think>2"),
        ("2\n\nQ:", "2\n\n", None, "2\n\n"),
        ("<think>Hm.</think>2", "2", None, "2"),  # the user has removed the reasoning
        ("<think>Hm.</think>2", "3", "Hm.", "<think>\nHm.\n</think>\n\n3"),  # or edited the text
    ],
)
def test_a_servers_ids_are_taken_as_far_as_they_spell_its_text(written, text, thought, expected):
    more = {"model_token_ids": tiny.tokenizer().encode(written), "model_reasoning": thought}
    assert turn(WITH_A_SWITCH, text, **more) == "\n" + (expected or written)

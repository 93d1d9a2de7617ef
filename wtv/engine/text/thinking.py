"""Whether a model will reason before it answers, judged by what its chat template renders.

A template's source does not tell: many models that never reason share theirs with one that does.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from wtv.engine.text.reasoning import ENDS, PHI_REASONING, THINK, Markers, left_open
from wtv.errors import WtvError

SWITCHES = ("enable_thinking", "thinking")  # the template variables that turn reasoning on or off
ASKED = {"role": "user", "content": "1+1"}
THOUGHT = "One and one."

# Renders turns, with more template variables.
Render = Callable[[list[dict[str, str]], dict[str, Any]], str]


def markers_after(before: str, after: str, known: Markers | None, unasked: bool) -> Markers | None:
    """Those in which a model reasons after a chat prompt, or None if it answers at once.

    `before` and `after` surround the problem. `known` are its template's markers, and `unasked`
    is what `reasons_unasked` has found.
    """
    if opened := left_open(after):
        return opened
    if known is None or after.rstrip().endswith(ENDS):
        return None
    is_asked = known.begin in before + after  # as by the system prompts of Magistral and Granite
    return known if is_asked or unasked else None


def reasons_unasked(render: Render, known: Markers, name: str) -> bool:
    """Whether the model begins to reason where its prompt neither shows nor closes a marker."""
    prompt = render([ASKED], {})
    if known.direct or PHI_REASONING in prompt:
        return True
    for switch in SWITCHES:
        with suppress(WtvError):
            on, off = (render([ASKED], {switch: value}) for value in (True, False))
            if on != off:
                return prompt != off
    if "[INST]" in prompt:  # Mistral's models reason only as their settings or a system prompt say
        return re.search('"reasoning_effort": "(?!none)', prompt) is not None
    # LFM2.5-Instruct and LFM2.5-Thinking render every prompt alike, so the name must tell. Only
    # <think> is shared like that: Seed-OSS-Instruct has a marker of its own, and reasons.
    named = re.findall("think|reason|instruct", PurePath(name).name.lower())
    if named and known is THINK:
        return set(named) != {"instruct"}
    return _expects_reasoning(render, known)


def _expects_reasoning(render: Render, known: Markers) -> bool:
    """Whether it writes a marker into the model's last turn, or cuts the reasoning out of it."""
    apart = {"role": "assistant", "content": "2", "reasoning_content": THOUGHT}
    inline = {"role": "assistant", "content": f"{known.begin}{THOUGHT}{known.end}2"}
    with suppress(WtvError):
        is_written = known.begin in render([ASKED, apart], {})
        return is_written or THOUGHT not in render([ASKED, inline], {})
    return True

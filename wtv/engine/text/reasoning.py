"""Where a response's reasoning begins and ends. Nothing here needs torch."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Markers:
    """The texts around reasoning, and the blank space that a model writes beside them."""

    begin: str
    end: str
    inside: str = ""  # between each marker and the reasoning
    after: str = ""  # between the end marker and the final part
    direct: str = ""  # what must open a final part that follows no reasoning


THINK = Markers("<think>", "</think>", inside="\n", after="\n\n")
CHANNELS = Markers(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant<|channel|>final<|message|>",
    direct="<|channel|>final<|message|>",
)
KNOWN = (
    THINK,
    CHANNELS,
    Markers("[THINK]", "[/THINK]"),  # Mistral
    Markers("<thinking>", "</thinking>", inside="\n", after="\n"),
    Markers("<thought>", "</thought>", inside="\n", after="\n\n"),  # EXAONE
    Markers("<reasoning>", "</reasoning>", inside="\n", after="\n"),  # fine-tuning recipes
    Markers("<start_working_out>", "<end_working_out>"),
    Markers("<seed:think>", "</seed:think>"),
    Markers("<|channel>thought", "<channel|>", inside="\n"),  # Gemma 4
    Markers("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    Markers("<|begin_of_thought|>", "<|end_of_thought|>", inside="\n\n", after="\n\n"),
    Markers("◁think▷", "◁/think▷"),  # Kimi
    Markers(  # Muse
        " to=self<|message|>",
        "<|eom|><|start|>assistant to=user<|message|>",
        direct=" to=user<|message|>",
    ),
    Markers(  # Inkling
        "<|content_thinking|>",
        "<|end_message|><|message_model|><|content_text|>",
        direct="<|content_text|>",
    ),
)
# Phi-4-mini-reasoning writes <think>, and only this system prompt tells its template from others.
PHI_REASONING = "Your name is Phi, an AI math expert"
# A model may skip its reasoning. A harness that drops gpt-oss's special tokens leaves the words.
FINAL_CHANNELS = (*(markers.direct for markers in KNOWN if markers.direct), "assistantfinal")
ENDS = (*(markers.end for markers in KNOWN), *FINAL_CHANNELS)


@dataclass(frozen=True)
class Parts:
    """A response is its reasoning, markers included, and then its final part."""

    reasoning: str
    final: str
    unfinished: Markers | None  # those of reasoning that the response never closes


def split(response: str, prompt: Any = None) -> Parts:
    """Divide a response. Give its prompt where it is known: a template may open the reasoning.

    A response that is still reasoning at its end has an empty final part.
    """
    start = _after_last_end(response)
    if start == 0 and (opened := left_open(prompt)):
        return Parts(response, "", opened)
    begun = [markers for markers in KNOWN if markers.begin in response[start:]]
    if not begun:
        return Parts(response[:start], response[start:], None)
    first = min(begun, key=lambda markers: response.index(markers.begin, start))
    # What stands before reasoning that is begun anew is still what the model said aloud.
    said = response[start : response.index(first.begin, start)]
    if said.strip():
        return Parts(response[:start], said, first)
    return Parts(response, "", first)


def _after_last_end(text: str) -> int:
    found = [text.rindex(end) + len(end) for end in ENDS if end in text]
    return max(found, default=0)


def left_open(prompt: Any) -> Markers | None:
    """The markers of reasoning that a rendered prompt ends by opening, as R1's template does."""
    if not isinstance(prompt, str):
        return None
    tail = prompt.rstrip()
    return next((markers for markers in KNOWN if tail.endswith(markers.begin)), None)


def blank_after_marker(prompt: str) -> str:
    """The blank space behind a marker that ends a prompt. llama.cpp repeats it in its reply."""
    tail = prompt.rstrip()
    return prompt[len(tail) :] if left_open(tail) or tail.endswith(ENDS) else ""


def markers_of(tokenizer: Any) -> Markers | None:
    """The markers that a model's chat template knows. `Prompt.markers` says if it will use them."""
    template = str(getattr(tokenizer, "chat_template", None) or "")
    for markers in KNOWN:
        if markers.begin in template or markers.end in template:
            return markers
    return THINK if PHI_REASONING in template else None


def join(reasoning: str, final: str, markers: Markers, prompt: str, finished: bool = True) -> str:
    """The turn as the model wrote it, from the two parts that a server returns apart.

    `prompt` is the rendered prompt. An answer that was cut off while reasoning is not `finished`.
    """
    opening = ""
    if not left_open(prompt):
        opening = markers.begin + markers.inside
        if markers.inside:  # some servers strip this blank space, and some keep it
            reasoning = reasoning.lstrip("\n")
    if not finished:
        return opening + reasoning
    if markers.inside:
        reasoning, final = reasoning.rstrip("\n"), final.lstrip("\n")
    return opening + reasoning + markers.inside + markers.end + markers.after + final


def lead_to_final(prompt: str, kept: str, markers: Markers | None) -> str:
    """The text that takes a model from its prompt and the `kept` response to its final part.

    `markers` are the model's own. It is empty for a model that does not reason.
    """
    parts = split(kept, prompt)
    if opened := parts.unfinished:
        gap = "" if (prompt + kept).endswith(opened.inside) else opened.inside
        return gap + opened.end + opened.after
    if kept.strip() or markers is None or prompt.rstrip().endswith(ENDS):
        return ""
    if markers.direct:
        return markers.direct
    return markers.begin + markers.inside + markers.inside + markers.end + markers.after

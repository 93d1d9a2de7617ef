"""The text that forces an answer out of a model, and its tokens. Nothing here needs torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wtv.engine.text.encoding import continuations
from wtv.engine.text.prompts import Prompt, shared_length
from wtv.engine.text.reasoning import Markers, lead_to_final
from wtv.errors import WtvError
from wtv.problems.tokens import Tokens

PLACEHOLDER = "{answer}"
STATEMENT = r"The final answer is \boxed{{answer}}"
# In \boxed{answer}, the braces are meant for LaTeX as well as for the placeholder.
AS_ARGUMENT = re.compile(r"(\\(?:boxed|fbox|text|textbf|mathbf))\{answer\}")


@dataclass(frozen=True)
class Cue:
    """The text on both sides of the answer. A user's own cue is `literal`: nothing is added."""

    before: str
    after: str
    literal: bool

    @classmethod
    def from_option(cls, text: str | None) -> "Cue":
        whole = STATEMENT if text is None else AS_ARGUMENT.sub(r"\1{{answer}}", text)
        if (count := whole.count(PLACEHOLDER)) != 1:
            raise WtvError(f"--cue must hold {PLACEHOLDER} once, and holds it {count} times.")
        before, _, after = whole.partition(PLACEHOLDER)
        return cls(before, after, literal=text is not None)

    def lead(self, prompt: Prompt, kept: str = "", markers: Markers | None = None) -> str:
        """The text between the `kept` part of a response and the answer.

        `markers` are those of the model's reasoning, which the default cue closes.
        """
        if self.literal:
            return self.before
        closing = lead_to_final(prompt.text, kept, markers if prompt.chat else None)
        return (closing or _gap(prompt, kept)) + self.before


def _gap(prompt: Prompt, kept: str) -> str:
    """What sets the statement apart from the text before it."""
    if kept.strip():
        line_breaks = len(kept) - len(kept.rstrip("\n"))
        return "\n\n"[line_breaks:]
    if prompt.chat or (prompt.text + kept)[-1].isspace():
        return ""
    return "\n"


@dataclass(frozen=True)
class Question:
    """An answer to be scored behind some tokens and a cue's lead."""

    start: np.ndarray  # the ids of the prompt, and of any part of a response
    lead: str
    answer: str


def forced_tokens(
    tokenizer: Any, cue: Cue, questions: Sequence[Question]
) -> tuple[Tokens, np.ndarray]:
    """Each question's whole sequence, and the position of its first scored token.

    That token holds the answer's first character, and perhaps the last ones of the lead.
    """
    statements = [question.lead + question.answer + cue.after for question in questions]
    texts = list({*statements, *(question.lead for question in questions)})
    ids = dict(zip(texts, continuations(tokenizer, ["\n"] * len(texts), texts), strict=True))
    sequences, first_scored = [], []
    for question, statement in zip(questions, statements, strict=True):
        sequences.append(np.concatenate([question.start, np.array(ids[statement], np.int32)]))
        given = shared_length(ids[question.lead], ids[statement])
        first_scored.append(len(question.start) + given)
    return Tokens.join(sequences), np.array(first_scored)

"""The text that forces an answer out of a model, and its tokens. Nothing here needs torch."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wtv.engine.text.encoding import continuations
from wtv.engine.text.prompts import Prompt, shared_length
from wtv.engine.text.reasoning import lead_to_final
from wtv.errors import WtvError
from wtv.problems.tokens import Tokens

PLACEHOLDER = "{answer}"
# In \boxed{answer}, the braces are meant for LaTeX as well as for the placeholder.
AS_ARGUMENT = re.compile(r"(\\(?:boxed|fbox|text|textbf|mathbf))\{answer\}")
# A shell passes \n on as two characters. Some LaTeX commands begin with them too.
LINE_BREAK = re.compile(r"\\n(?!(?:e|eq|eg|u|i|ot|otin|abla|mid|ewline|[lg]eq)(?![a-zA-Z]))")


@dataclass(frozen=True)
class Cue:
    """The text on both sides of the answer. A user's own cue is `literal`: nothing is added."""

    before: str
    after: str
    literal: bool = False
    gap: str | None = None  # the blank space in front of it. None starts a new paragraph.

    @classmethod
    def from_option(cls, text: str | None) -> "Cue":
        if text is None:
            return BOXED
        whole = LINE_BREAK.sub("\n", AS_ARGUMENT.sub(r"\1{{answer}}", text))
        if (count := whole.count(PLACEHOLDER)) != 1:
            raise WtvError(f"--cue must hold {PLACEHOLDER} once, and holds it {count} times.")
        before, _, after = whole.partition(PLACEHOLDER)
        return cls(before, after, literal=True)

    @property
    def text(self) -> str:
        """As --cue takes it."""
        return f"{self.gap or ''}{self.before}{PLACEHOLDER}{self.after}".replace("\n", "\\n")

    def lead(self, prompt: Prompt, kept: str = "") -> str:
        """The text between the `kept` part of a response and the answer.

        Unless the cue is literal, it first closes the reasoning of a model that thinks.
        """
        if self.literal:
            return self.before
        closing = lead_to_final(prompt.text, kept, prompt.markers)
        return (closing or self._space(prompt, kept)) + self.before

    def _space(self, prompt: Prompt, kept: str) -> str:
        """What sets the statement apart from the text before it."""
        if prompt.markers and kept.endswith(prompt.markers.end):
            return prompt.markers.after
        has_space = (prompt.text + kept)[-1].isspace()
        if self.gap or (self.gap is not None and not kept.strip()):
            return "" if has_space else self.gap
        if kept.strip():
            line_breaks = len(kept) - len(kept.rstrip("\n"))
            return "\n\n"[line_breaks:]
        return "" if prompt.chat or has_space else "\n"


BOXED = Cue("The final answer is \\boxed{", "}")


@dataclass(frozen=True)
class Question:
    """An answer to be scored behind some tokens and a cue's lead."""

    start: np.ndarray  # the ids of the prompt, and of any part of a response
    lead: str
    answer: str


def tail_tokens(tokenizer: Any, texts: Iterable[str]) -> dict[str, list[int]]:
    """The ids of each text, as they are behind other text."""
    distinct = list(set(texts))
    ids = continuations(tokenizer, ["\n"] * len(distinct), distinct)
    return dict(zip(distinct, ids, strict=True))


def forced_tokens(
    tokenizer: Any, cue: Cue, questions: Sequence[Question]
) -> tuple[Tokens, np.ndarray]:
    """Each question's whole sequence, and the position of its first scored token.

    That token holds the answer's first character, and perhaps the last ones of the lead.
    """
    statements = [question.lead + question.answer + cue.after for question in questions]
    ids = tail_tokens(tokenizer, [*statements, *(question.lead for question in questions)])
    sequences, first_scored = [], []
    for question, statement in zip(questions, statements, strict=True):
        sequences.append(np.concatenate([question.start, np.array(ids[statement], np.int32)]))
        given = shared_length(ids[question.lead], ids[statement])
        first_scored.append(len(question.start) + given)
    return Tokens.join(sequences), np.array(first_scored)

"""Tokens back to text, token by token, so that a place in the text can name its token."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from wtv.problems.tokens import Tokens

BROKEN = "\ufffd"  # what a part of a character decodes to
MOST_PARTS = 8  # tokens in a row that end inside a character


def vocabulary(tokenizer: Any, tokens: Tokens) -> dict[int, str]:
    """The text of each id used, as it reads inside a sentence."""
    used = np.unique(tokens.ids).tolist()
    texts = inside_sentence(tokenizer, [[token] for token in used])
    return dict(zip(used, texts, strict=True))


def inside_sentence(tokenizer: Any, rows: list[list[int]]) -> list[str]:
    """The text of each row of ids. Decoded alone, it would lose its leading space or its "##"."""
    anchor = tokenizer.encode("a", add_special_tokens=False)
    lead, *texts = tokenizer.batch_decode(
        [anchor, *([*anchor, *row] for row in rows)], clean_up_tokenization_spaces=False
    )
    return [text.removeprefix(lead) for text in texts]


def spell(tokenizer: Any, tokens: Tokens) -> Iterator[list[str]]:
    """For each sequence, the text of each token.

    A character that is spread over several tokens belongs to the last of them.
    """
    texts = vocabulary(tokenizer, tokens)
    partial = [token for token, text in texts.items() if BROKEN in text]
    for row in range(len(tokens)):
        ids = tokens[row].tolist()
        pieces = [texts[token] for token in ids]
        held: list[int] = []
        for at in np.flatnonzero(np.isin(tokens[row], partial)).tolist():
            if held and (held[-1] != at - 1 or len(held) == MOST_PARTS):
                held = []
            held.append(at)
            (text,) = inside_sentence(tokenizer, [[ids[position] for position in held]])
            if not text.endswith(BROKEN):
                pieces[held[0] : at + 1] = [""] * (len(held) - 1) + [text]
                held = []
        yield pieces

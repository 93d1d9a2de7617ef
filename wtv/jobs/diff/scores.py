"""Score each question and solution under the child, its parent and every swap."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from wtv.engine.model.source import ModelSource
from wtv.engine.swaps.parent import Parent, Swap, load_parent, require_same_tokens
from wtv.engine.swaps.passes import score_swaps
from wtv.engine.text import encoding
from wtv.engine.text.prompts import Prompt, PromptStyle
from wtv.errors import WtvError
from wtv.messages import log
from wtv.problems.table import Problems
from wtv.problems.tokens import PROBLEM, RESPONSE, Tokens

QUESTION, SOLUTION = "question", "solution"
RANGES = 4  # into which the changed blocks are split by default
PARTS = ("both", "attn", "mlp")


class Text(NamedTuple):
    """A sequence whose tokens are scored from `first_scored` on."""

    first_scored: int
    ids: tuple[int, ...]


def tokenize(
    problems: Problems, child: ModelSource, style: PromptStyle, max_tokens: int | None
) -> dict[str, dict[int, Text]]:
    """By row, each question as raw text, and each solution as the reply to its question."""
    tokenizer, questions = child.tokenizer, problems.texts
    solutions = [str(cell or "") for cell in problems.cells("solution")]
    if not style.is_chat(tokenizer) and not style.after:
        style = replace(style, after="\n")
    raw = [Prompt(text, (0, len(text)), chat=False) for text in questions]
    asked = style.render(tokenizer, questions, problems.cells("system"))
    encoded = {QUESTION: (encoding.encode(tokenizer, raw), PROBLEM)}
    if any(solutions):
        encoded[SOLUTION] = encoding.encode(tokenizer, asked, solutions), RESPONSE
    most = min(filter(None, [max_tokens, child.checkpoint.context]), default=None)
    texts: dict[str, dict[int, Text]] = {name: {} for name in encoded}
    for name, (tokens, role) in encoded.items():
        if most and (long := np.count_nonzero(tokens.lengths > most)):
            log.warning(f"{long:,} of the {name}s are cut to {most:,} tokens.")
            tokens = encoding.shorten(tokens, most)
        for row, roles in enumerate(np.split(tokens.role, tokens.offsets[1:-1])):
            if role in roles[1:]:
                first = 1 + int(np.argmax(roles[1:] == role))
                texts[name][row] = Text(first, tuple(tokens[row].tolist()))
    return texts


@dataclass(frozen=True)
class SwapPlan:
    """The ranges of `--blocks`. Without any, the blocks that training changed are split evenly."""

    ranges: tuple[tuple[int, int], ...]
    each: bool
    by_part: bool

    @classmethod
    def of(cls, blocks: str | Sequence[str] | None, by_part: bool) -> "SwapPlan":
        text = "" if blocks is None else blocks if isinstance(blocks, str) else ",".join(blocks)
        words, ranges = re.sub(r"\s", "", text).lower().split(","), []
        for word in words if words not in ([""], ["each"]) else ():
            match = re.fullmatch(r"(\d+)(?:-(\d+))?", word)
            if not match or int(match[1]) > int(match[2] or match[1]):
                raise WtvError(f"--blocks takes `each`, or ranges such as 0-7,8-15, not {word!r}.")
            ranges.append((int(match[1]), int(match[2] or match[1])))
        return cls(tuple(ranges), words == ["each"], by_part)

    def swaps(self, parent: Parent) -> list[Swap]:
        """All changed blocks by part, then the ranges. Unchanged blocks cost no pass."""
        count = len(parent.blocks)
        if any(last >= count for _, last in self.ranges):
            raise WtvError(f"--blocks: {parent.child.name} has the blocks 0 to {count - 1}.")
        changed = {each.block for each in parent.differences if each.block is not None}
        first, last = min(changed, default=0), max(changed, default=count - 1)
        pieces = np.array_split(np.arange(first, last + 1), count if self.each else RANGES)
        pieces = [np.arange(first), *pieces, np.arange(last + 1, count)]
        ranges = self.ranges or [(int(piece[0]), int(piece[-1])) for piece in pieces if len(piece)]
        parts = [part for part in PARTS if part in ("both", *parent.parts)]
        wanted = [*product([(first, last)], parts)]
        wanted += product(ranges, parts if self.by_part else ["both"])
        return list(dict.fromkeys(Swap(*blocks, part) for blocks, part in wanted))


def score_texts(
    child: ModelSource, parent: ModelSource, plan: SwapPlan | None, texts: Sequence[Text]
) -> Iterator[tuple[Text, dict[str, Any]]]:
    """Each text with its record, as its batch ends."""
    tokens = Tokens.join([text.ids for text in texts])
    mapped = load_parent(parent, child)
    require_same_tokens(child, parent, tokens.ids)
    weights = Parent(child.load(), mapped)
    swaps, layers = plan.swaps(weights) if plan else [], weights.child.anatomy.layers
    log.info(
        f"Scoring {len(tokens.ids):,} tokens under the model, its parent and {len(swaps)} swaps."
    )
    first_scored = np.array([text.first_scored for text in texts])
    for batch in score_swaps(weights, tokens, first_scored, swaps):
        for row, scores in batch:
            record = {
                "tokens": len(texts[row].ids) - texts[row].first_scored,
                "child": scores.child,
                "parent": scores.parent,
                "swaps": [[*swap, loss] for swap, loss in zip(swaps, scores.swapped, strict=True)],
                "changes": dict(zip(layers, scores.changes, strict=True)),
            }
            yield texts[row], record

"""Prompts to tokens, each with its role."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wtv.engine.model.checkpoint import quiet
from wtv.engine.text.prompts import Prompt, shared_length
from wtv.engine.text.spelling import spell
from wtv.errors import WtvError, listing
from wtv.problems.tokens import PROBLEM, RESPONSE, TEMPLATE, Tokens

ROWS_A_CALL = 256  # the tokenizer's own objects take far more memory than the ids
SEAM_CHARACTERS = 200  # no token depends on text that lies further back
OTHER_LEADS = ("\n", "0", "a", "")


def encode(
    tokenizer: Any,
    prompts: Sequence[Prompt],
    responses: Sequence[str | list[int]] | None = None,
    causal: bool = True,
) -> Tokens:
    """Each prompt, and behind it its response: a text, or the ids that were generated.

    A response never passes through the chat template, which might drop its reasoning. Only an
    encoder gets the end token that a tokenizer appends: a causal model would stop there.
    """
    ids, roles = [], []
    with quiet():
        unwanted = _appended_tokens(tokenizer) if causal else 0
        for start in range(0, len(prompts), ROWS_A_CALL):
            part = slice(start, start + ROWS_A_CALL)
            rows = _encode_prompts(tokenizer, prompts[part])
            tails = _response_ids(tokenizer, prompts[part], responses[part] if responses else None)
            for prompt, (row, role), tail in zip(prompts[part], rows, tails, strict=True):
                end = len(row) if prompt.chat or prompt.ids else len(row) - unwanted
                ids.append(np.array(row[:end] + tail, np.int32))
                roles.append(np.concatenate([role[:end], np.full(len(tail), RESPONSE, np.uint8)]))
    empty = [row + 1 for row, role in enumerate(roles) if PROBLEM not in role]
    if empty:
        raise WtvError(f"This tokenizer makes no tokens of the problem in row {listing(empty)}.")
    return Tokens.join(ids, roles)


def _appended_tokens(tokenizer: Any) -> int:
    """How many special tokens the tokenizer puts behind a text."""
    last = tokenizer.encode("a", add_special_tokens=False)[-1]
    return tokenizer.encode("a")[::-1].index(last)


def _response_ids(
    tokenizer: Any, prompts: Sequence[Prompt], responses: Sequence[str | list[int]] | None
) -> list[list[int]]:
    if responses is None:
        return [[] for _ in prompts]
    texts = [response if isinstance(response, str) else "" for response in responses]
    encoded = continuations(tokenizer, [prompt.text for prompt in prompts], texts)
    pairs = zip(responses, encoded, strict=True)
    return [ids if isinstance(response, str) else response for response, ids in pairs]


def continuations(tokenizer: Any, befores: Sequence[str], texts: Sequence[str]) -> list[list[int]]:
    """The tokens of each text, as they are in the joined text behind the one before it.

    Alone, a text would get a space from Llama 2's tokenizer. Where one token would span the
    seam, the text is read behind another character, since what came before it stays as it is.
    """
    found: dict[int, list[int]] = {row: [] for row, text in enumerate(texts) if not text}
    with quiet():
        for lead in (None, *OTHER_LEADS):
            rows = [row for row in range(len(texts)) if row not in found]
            if not rows:
                break
            leads = [befores[row][-SEAM_CHARACTERS:] if lead is None else lead for row in rows]
            joined = [before + texts[row] for before, row in zip(leads, rows, strict=True)]
            heads, wholes = _plain(tokenizer, leads), _plain(tokenizer, joined)
            for row, head, whole in zip(rows, heads, wholes, strict=True):
                if whole[: len(head)] == head:
                    found[row] = whole[len(head) :]
    return [found[row] for row in range(len(texts))]


def _plain(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    encoded = tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False)
    return encoded["input_ids"]


def _encode_prompts(tokenizer: Any, prompts: Sequence[Prompt]) -> list[tuple[list, np.ndarray]]:
    rows = _as_recorded(tokenizer, prompts)
    texts = {n: prompt for n, prompt in enumerate(prompts) if n not in rows}
    for chat in {prompt.chat for prompt in texts.values()}:
        chosen = {n: prompt for n, prompt in texts.items() if prompt.chat == chat}
        encoded = tokenizer(
            [prompt.text for prompt in chosen.values()],
            add_special_tokens=not chat,
            return_attention_mask=False,
            return_offsets_mapping=tokenizer.is_fast,
        )
        for at, (n, prompt) in enumerate(chosen.items()):
            ids = encoded["input_ids"][at]
            if tokenizer.is_fast:
                begins, ends = np.array(encoded["offset_mapping"][at]).reshape(-1, 2).T
                own = (ends > prompt.span[0]) & (begins < prompt.span[1])
            else:
                own = _own_without_offsets(tokenizer, prompt, ids)
            # The text and the tokenizer may each have brought a start token.
            skip = int(ids[:2] == [tokenizer.bos_token_id] * 2 and not own[0])
            rows[n] = ids[skip:], np.where(own, PROBLEM, TEMPLATE).astype(np.uint8)[skip:]
    return [rows[n] for n in range(len(prompts))]


def _as_recorded(tokenizer: Any, prompts: Sequence[Prompt]) -> dict[int, tuple[list, np.ndarray]]:
    """By row, the ids and roles of the prompts that have ids. Their text is what `spell` gives."""
    ids = {n: prompt.ids for n, prompt in enumerate(prompts) if prompt.ids}
    rows = {}
    spelled = spell(tokenizer, Tokens.join(list(ids.values()))) if ids else ()
    for n, pieces in zip(ids, spelled, strict=True):
        lengths = np.array([len(piece) for piece in pieces])
        begins, (start, end) = np.cumsum(lengths) - lengths, prompts[n].span
        # The first parts of a character have no text, and go with its last.
        own = (begins + np.maximum(lengths, 1) > start) & (begins < end)
        rows[n] = ids[n], np.where(own, PROBLEM, TEMPLATE).astype(np.uint8)
    return rows


def _own_without_offsets(tokenizer: Any, prompt: Prompt, ids: list[int]) -> np.ndarray:
    """The template's tokens are those that it has without the problem too."""
    before, after = prompt.text[: prompt.span[0]], prompt.text[prompt.span[1] :]
    head, tail = tokenizer([before, after], add_special_tokens=not prompt.chat)["input_ids"]
    start = shared_length(ids, head)
    own = np.zeros(len(ids), bool)
    own[start : len(ids) - shared_length(ids[start:][::-1], tail[::-1])] = True
    return own


def windows(tokenizer: Any, lines: Sequence[str], size: int) -> Tokens:
    """A corpus as Cai et al. 2021 cut it: lines with special tokens, joined, in whole windows."""
    parts = []
    with quiet():
        for start in range(0, len(lines), ROWS_A_CALL):
            rows = tokenizer([line.strip() for line in lines[start : start + ROWS_A_CALL]])
            parts.append(np.concatenate(rows["input_ids"]).astype(np.int32))
    ids = np.concatenate(parts)
    if len(ids) < size:
        raise WtvError(f"The text has {len(ids):,} tokens, fewer than one --window of {size:,}.")
    return Tokens.join(list(ids[: len(ids) // size * size].reshape(-1, size)))


def shorten(tokens: Tokens, most: int) -> Tokens:
    """Cut sequences to `most` tokens: a response's end first, then the problem's. The template
    stays whole, and so does one token of each part."""
    keep = np.ones(len(tokens.ids), bool)
    for row in np.flatnonzero(tokens.lengths > most):
        start, stop = tokens.offsets[row : row + 2]
        role = tokens.role[start:stop]
        spare = np.concatenate([np.flatnonzero(role == kind)[1:] for kind in (PROBLEM, RESPONSE)])
        excess = stop - start - most
        if excess > len(spare):
            raise WtvError(
                f"--max-tokens {most} leaves no room for the problem in row {row + 1}: "
                f"its template alone has {(role == TEMPLATE).sum():,} tokens."
            )
        keep[start + spare[-excess:]] = False
    return tokens.select(keep, np.minimum(tokens.lengths, most))


def check_context(tokens: Tokens, context: int | None, way_out: str) -> None:
    long = np.flatnonzero(tokens.lengths > (context or np.inf))
    if len(long):
        rows = listing(f"row {row + 1} ({tokens.lengths[row]:,} tokens)" for row in long)
        raise WtvError(
            f"The model's context of {context:,} tokens is too short for {rows}. {way_out}"
        )

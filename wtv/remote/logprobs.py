"""The log-probabilities of a prompt's own tokens, as vLLM and SGLang each give them."""

import json
from typing import Any, NamedTuple

import numpy as np

from wtv.remote.connection import Body
from wtv.remote.engines import SGLANG, VLLM, ModelCard
from wtv.remote.faults import BadReply

KNOWN_RANKS = 20  # SGLang gives no rank, so it is read off this many of the likeliest tokens
# SGLang's OpenAI routes give tokens as text, and cannot skip a prefix.
ROUTES = {VLLM: "/v1/completions", SGLANG: "/generate"}
FLOOR = -9999.0  # vLLM's stand-in for NaN and for minus infinity
ROUNDING = 1e-3  # by which a log-probability may lie above 0
LONGEST_CERTAINTY = 64  # tokens. A model may be certain of a few, such as those of an answer.


class Logprobs(NamedTuple):
    """A reply's scores, each (scored tokens,). `rank` and `best` are NaN unless asked for."""

    ids: np.ndarray
    log_p: np.ndarray
    rank: np.ndarray  # from 1
    best: np.ndarray  # the id of the likeliest token


def request(
    engine: str, model: str, card: ModelCard, prompt: str | np.ndarray, first: int, ranked: bool
) -> Body:
    """Ask for the scores of the prompt's tokens from the position `first`, which is 1 or more."""
    if engine == VLLM:
        top = {"prompt_logprobs": int(ranked)}
        return {"model": model, "prompt": prompt, "max_tokens": 1, "temperature": 0, **top}
    adapter = card.adapter if card.engine == SGLANG else model.partition(":")[2]  # at a gateway
    return {
        "text" if isinstance(prompt, str) else "input_ids": prompt,
        "sampling_params": {"max_new_tokens": 0, "temperature": 0},
        "return_logprob": True,
        "logprob_start_len": int(first) - 1,  # the first that it lists has no score
        "top_logprobs_num": KNOWN_RANKS if ranked else 0,
        **({"lora_path": adapter} if adapter else {}),
    }


def read(engine: str, sent: Body, reply: Any) -> Logprobs:
    """The scores of all the tokens that the server has scored. They end with the prompt's last."""
    try:
        rows = _of_sglang(sent, reply) if engine == SGLANG else _of_vllm(sent, reply)
        ids, log_p, rank, best = np.array(rows, float).reshape(-1, 4).T
    except (LookupError, TypeError, ValueError, AttributeError, StopIteration):
        shown = json.dumps(reply)
        raise BadReply(f"the reply holds no log-probabilities of the prompt: {shown}") from None
    is_whole_text = not sent.get("logprob_start_len")
    if not len(log_p) or not np.all((log_p > FLOOR) & (log_p < ROUNDING)):
        raise BadReply(
            "its log-probabilities are missing, infinite or above 0. The server may need "
            "`--dtype bfloat16`, and the default --logprobs-mode"
        )
    if not log_p.any() and len(log_p) > (1 if is_whole_text else LONGEST_CERTAINTY):
        raise BadReply("its log-probabilities are all 0")
    return Logprobs(ids.astype(np.int64), log_p, rank, best)


def _of_vllm(sent: Body, reply: Any) -> list[tuple]:
    """A position has its own token's entry, and with `ranked` the likeliest token's."""
    positions = reply["choices"][0]["prompt_logprobs"][1:]
    if not sent["prompt_logprobs"]:
        scored = (next(iter(entries.items())) for entries in positions)
        return [(int(token), entry["logprob"], None, None) for token, entry in scored]
    rows = []
    for token, entries in zip(sent["prompt"][1:].tolist(), positions, strict=True):
        entry, best = entries[str(token)], max(entries, key=lambda key: entries[key]["logprob"])
        # vLLM counts a tie against the token. A local run does not.
        rank = 1 if entry["logprob"] == entries[best]["logprob"] else entry["rank"]
        rows.append((token, entry["logprob"], rank, int(best)))
    return rows


def _of_sglang(sent: Body, reply: Any) -> list[tuple]:
    """Each entry is (log-probability, id, text)."""
    scored = reply["meta_info"]["input_token_logprobs"][1:]
    if not sent["top_logprobs_num"]:
        return [(token, log_p, None, None) for log_p, token, *_ in scored]
    tops = reply["meta_info"]["input_top_logprobs"][1:]
    return [
        (token, log_p, 1 + sum(other[0] > log_p and other[1] != token for other in top), top[0][1])
        for (log_p, token, *_), top in zip(scored, tops, strict=True)
    ]

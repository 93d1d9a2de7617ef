"""What a server says of itself: its engine, its checkpoint and its context."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from wtv.errors import WtvError, listing

VLLM, SGLANG, LLAMA_CPP, OLLAMA = "vllm", "sglang", "llamacpp", "ollama"
# The end of the context that a prompt must leave free. vLLM needs room for one new token.
RESERVED = {VLLM: 1, SGLANG: 7}

Get = Callable[[str], dict[str, Any]]  # a route's reply, which is empty if there is none


@dataclass(frozen=True)
class ModelCard:
    """One model at a server. Every field is None where the server has no list of models."""

    engine: str | None = None  # `owned_by`, where vLLM, SGLang and llama.cpp give their own name
    checkpoint: str | None = None  # the hub name or the folder of the model, on any node
    context: int | None = None  # the most tokens in a prompt
    loaded: str | None = None  # what else the server tells of its weights
    adapter: str | None = None  # at SGLang, the adapter that each request must ask for

    @property
    def batches(self) -> bool:
        """Whether it is an engine that runs hundreds of requests at once, and queues the rest."""
        return self.engine in (VLLM, SGLANG)


def read_card(get: Get, model: str | None) -> ModelCard:
    """The card of a model. Without a `model`, it still tells the engine."""
    try:
        cards = {card["id"]: card for card in get("/v1/models")["data"]}
        first = next(iter(cards.values()))
    except (LookupError, TypeError, StopIteration):
        return ModelCard()
    listed, engine = cards.get(model, {}), str(first.get("owned_by"))
    length = listed.get("max_model_len") or first.get("max_model_len")  # an adapter's card has none
    card = ModelCard(
        engine, context=length - RESERVED.get(engine, 1) if type(length) is int else None
    )
    if engine == VLLM:
        base = cards.get(listed.get("parent"), {})
        return replace(card, checkpoint=listed.get("root"), loaded=base.get("root"))
    if engine == SGLANG:
        return card if model is None else _at_sglang(card, cards, get, model)
    if engine == LLAMA_CPP:  # with one model, it answers under any name
        return replace(card, loaded=first["id"] if len(cards) == 1 else None)
    return replace(card, engine=OLLAMA) if "models" in get("/api/ps") else card


def _at_sglang(card: ModelCard, cards: dict[str, Any], get: Get, model: str) -> ModelCard:
    """SGLang never checks a name, and answers with its base model unless it is told the adapter."""
    base = next(iter(cards))
    name = model if model in cards else model.removeprefix(f"{base}:")
    if name not in cards:
        raise WtvError(
            f"This SGLang server has no model {model}, and would answer with {base} in its place. "
            f"Give one of its names: {listing(cards)}."
        )
    root = str(cards[name].get("root") or "")  # a base model's repeats its name
    weights = get("/model_info") or get("/get_model_info")
    # The pool of its KV cache may hold fewer tokens than the model's context.
    longest = (get("/server_info") or get("/get_server_info")).get("max_req_input_len")
    limits = [limit for limit in (card.context, longest and longest - 1) if limit]
    known = [weights.get("model_path"), weights.get("weight_version")]
    return replace(
        card,
        checkpoint=root if "/" in root else None,
        context=min(limits, default=None),
        loaded=" ".join(str(part) for part in known if part and part != "default") or None,
        adapter=name if cards[name].get("parent") else None,
    )

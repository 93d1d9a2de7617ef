"""What a server says of itself in its list of models: its engine, its checkpoint, its context."""

from dataclasses import dataclass
from typing import Any

VLLM, SGLANG, LLAMA_CPP = "vllm", "sglang", "llamacpp"
# The end of the context that a prompt must leave free. vLLM needs room for one new token.
RESERVED = {VLLM: 1, SGLANG: 7}


@dataclass(frozen=True)
class ModelCard:
    """All of it is None where a server has no list of models."""

    engine: str | None = None  # `owned_by`, where vLLM, SGLang and llama.cpp give their own name
    checkpoint: str | None = None  # the hub name or the folder that the server has loaded
    context: int | None = None  # the most tokens in a prompt

    @property
    def batches(self) -> bool:
        """Whether it is an engine that runs hundreds of requests at once, and queues the rest."""
        return self.engine in (VLLM, SGLANG)


def read_card(listing: Any, model: str | None) -> ModelCard:
    """From the reply to GET /models. A name that it does not list still tells the engine."""
    try:
        cards = {card["id"]: card for card in listing["data"]}
        first = next(iter(cards.values()))
    except (LookupError, TypeError, StopIteration):
        return ModelCard()
    own = cards.get(model, {})
    engine = str(first.get("owned_by"))
    length = own.get("max_model_len") or first.get("max_model_len")  # an adapter's card has none
    context = length - RESERVED.get(engine, 1) if type(length) is int else None
    root = str(own.get("root") or "")
    # SGLang repeats the served name here, which says what is loaded only if it is a path.
    is_loaded = engine == VLLM or (engine == SGLANG and "/" in root)
    return ModelCard(engine, root if root and is_loaded else None, context)

"""A model's states and loss on one fixed exchange, which ablation takes as ordinary text.

The text is fixed so that an ablation is the same in every command, and whatever the input.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wtv.engine.forward.eager import plain_attention
from wtv.engine.model.checkpoint import quiet
from wtv.engine.model.head import plain_logits
from wtv.engine.model.loading import Model
from wtv.engine.pooling import SINK_FACTOR
from wtv.engine.text.encoding import encode
from wtv.engine.text.prompts import PromptStyle
from wtv.engine.tuning.products import fast_products
from wtv.problems.tokens import TEMPLATE

QUESTIONS = (
    "A bakery packs 6 rolls in each bag. On Monday it baked 84 rolls and sold 9 bags. How many "
    "bags were left?\nFind all real numbers $x$ such that $x^2 - 7x + 12 = 0$.\nTwo fair dice are "
    "rolled. What is the probability that their sum is even?\nExplain why the angles of a "
    "triangle add up to a straight angle.\n"
)
ANSWERS = (
    "The rolls fill 84 / 6 = 14 bags, so 14 - 9 = 5 bags were left.\nThe left side factors as "
    "$(x - 3)(x - 4)$, which gives $x = 3$ or $x = 4$.\nWhatever the first die shows, three faces "
    "of the second make the sum even. The answer is $\\boxed{\\frac{1}{2}}$.\nDraw a line through "
    "one corner, parallel to the opposite side. The three angles then lie side by side along it."
)


@dataclass(frozen=True)
class SampleStates:
    """One layer's states, without those of attention sinks, whose lengths exceed `longest`."""

    mean: np.ndarray  # (width,)
    centred: np.ndarray  # (tokens, width)
    longest: float


def _tokens(model: Model) -> tuple[Tensor, Tensor]:
    """The ids, and which of them are the exchange's own, and not the chat template's."""
    prompts = PromptStyle(day="2025-01-01").render(model.tokenizer, [QUESTIONS])
    tokens = encode(model.tokenizer, prompts, [ANSWERS])
    model.check_ids(tokens.ids)
    ids, is_text = tokens.ids[: model.context], tokens.role[: model.context] != TEMPLATE
    is_text[0] = False  # no token predicts it, and it is a sink
    return torch.from_numpy(ids).long().to(model.device), torch.from_numpy(is_text)


def sample_states(model: Model, layers: list[str]) -> dict[str, SampleStates]:
    ids, is_text = _tokens(model)
    found = {}

    def keep(layer: str, states: Tensor) -> None:
        rows = states.cpu()[is_text].double().numpy()
        lengths = np.linalg.norm(rows, axis=1)
        longest = SINK_FACTOR * float(np.median(lengths))
        rows = rows[lengths <= longest]
        found[layer] = SampleStates(rows.mean(axis=0), rows - rows.mean(axis=0), longest)

    with torch.no_grad(), quiet(), fast_products(model), plain_attention(model):
        model.anatomy.run({"input_ids": ids[None]}, layers, keep)
    return found


def sample_loss(model: Model) -> float:
    """In nats a token."""
    ids, is_text = _tokens(model)
    logits = plain_logits(model, ids)[:-1]
    losses = functional.cross_entropy(logits, ids[1:].to(logits.device), reduction="none")
    return float(losses.cpu()[is_text[1:]].mean())

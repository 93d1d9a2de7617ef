"""The two sides of a model's last step: the unembedding's rows, and the states that it reads."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from wtv.engine.batching.batch import Batch
from wtv.engine.batching.scheduler import schedule
from wtv.engine.model.checkpoint import quiet
from wtv.engine.model.loading import Model
from wtv.errors import WtvError
from wtv.problems.tokens import Tokens

LEAD = "the"  # a word after it is tokenized as inside a sentence


def head_of(model: Model) -> nn.Linear:
    """The unembedding, after a check that what it reads is the `final` state."""
    head, read = model.module.get_output_embeddings(), []
    if isinstance(head, nn.Linear):
        inputs = {"input_ids": torch.arange(3, 7, device=model.device)[None]}
        with torch.no_grad(), quiet():
            model.anatomy.run(inputs, ["final"], lambda _, states: read.append(states[-1]))
            with head.register_forward_pre_hook(lambda _, args: read.append(args[0][0, -1])):
                model.module(**inputs, use_cache=False)
        final, given = read[0].float().cpu(), read[-1].float().cpu()
        same_size = len(read) == 2 and final.shape == given.shape
        if same_size and (final - given).norm() <= 0.02 * final.norm():
            return head
    raise WtvError(
        f"{model.name} changes its final state before it unembeds it, so directions at `final` "
        "are not defined for it. Take another model, or steer at a block."
    )


def unembedding(model: Model) -> tuple[Tensor, np.ndarray]:
    """The matrix (rows, width) on the host, and which rows are tokens and not mere padding."""
    head = head_of(model)
    with align_module_device(head):  # an offloaded weight is there only inside this block
        matrix = head.weight.detach().cpu()
    return matrix, np.isin(np.arange(len(matrix)), list(model.tokenizer.get_vocab().values()))


def word_tokens(tokenizer: Any, words: Iterable[str]) -> dict[str, int]:
    """The id of each word that is one token inside a sentence.

    Many tokenizers give the space before a digit a token of its own. The digit then counts.
    """
    words, found = list(words), {}
    texts = [LEAD, *(f"{LEAD} {word}" for word in words)]
    lead, *encoded = tokenizer(texts, add_special_tokens=False)["input_ids"]
    for word, ids in zip(words, encoded, strict=True):
        own = ids[len(lead) :]
        if len(own) == 2 and word.isdigit() and not tokenizer.decode(own[:1]).strip():
            own = own[1:]
        if ids[: len(lead)] == lead and len(own) == 1 and own[0] != tokenizer.unk_token_id:
            found[word] = own[0]
    return found


def final_states(model: Model, texts: Sequence[str], most_tokens: int) -> np.ndarray:
    """(texts, width) float32: the `final` state after each raw text. A long one loses its start."""
    with quiet():
        encoded = model.tokenizer(list(texts), add_special_tokens=False)["input_ids"]
        start = model.tokenizer(LEAD)["input_ids"][:1]
    start = start if start == [model.tokenizer.bos_token_id] else []
    most = min(most_tokens, (model.context or most_tokens + 1) - 1)
    tokens = Tokens.join([start + ids[-most:] for ids in encoded])
    model.check_ids(tokens.ids)
    states = np.empty((len(texts), model.anatomy.sites["final"].width), np.float32)

    def job(rows: np.ndarray, batch: Batch) -> None:
        def keep(layer: str, hidden: Tensor) -> None:
            last = batch.by_token(layer, hidden)[batch.tokens.offsets[1:] - 1]
            states[rows] = last.float().cpu().numpy()

        batch.run(keep)

    with schedule(model, tokens, ["final"]) as scheduler:
        list(scheduler.map(job))
    return states

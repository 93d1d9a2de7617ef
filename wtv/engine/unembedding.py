"""The two sides of a model's last step: the unembedding's rows, and the states that it reads."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from accelerate.utils import align_module_device
from torch import Tensor

from wtv.engine.forward.batch import Batch
from wtv.engine.forward.scheduler import schedule
from wtv.engine.model.checkpoint import quiet
from wtv.engine.model.head import find_head
from wtv.engine.model.loading import Model
from wtv.problems.tokens import Tokens

LEAD = "the"  # a word after it is tokenized as inside a sentence


def unembedding(model: Model) -> tuple[Tensor, np.ndarray]:
    """The matrix (rows, width) on the host, and which rows are tokens and not mere padding."""
    head = find_head(model).linear
    with align_module_device(head):  # an offloaded weight is there only inside this block
        matrix = head.weight.detach().cpu()
    return matrix, np.isin(np.arange(len(matrix)), list(model.tokenizer.get_vocab().values()))


def word_tokens(tokenizer: Any, words: Iterable[str]) -> dict[str, int]:
    """The id of each word that is one token inside a sentence.

    Many tokenizers give the space before a digit a token of its own. The digit then counts.
    """
    words = list(words)
    found = {}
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
        first = model.tokenizer(LEAD)["input_ids"][0]
    start = [first] if first == model.tokenizer.bos_token_id else []
    most = min(most_tokens, model.context - 1) if model.context else most_tokens
    tokens = Tokens.join([start + ids[-most:] for ids in encoded])
    model.check_ids(tokens.ids)
    states = np.empty((len(texts), model.anatomy.sites["final"].width), np.float32)

    def job(rows: np.ndarray, batch: Batch) -> None:
        def keep(_: str, hidden: Tensor) -> None:
            last = batch.gather(hidden, batch.tokens.offsets[1:] - 1)
            states[rows] = last.float().cpu().numpy()

        batch.run(keep)

    with schedule(model, tokens, ["final"]) as scheduler:
        list(scheduler.map(job))
    return states

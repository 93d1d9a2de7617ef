"""--model: a second opinion on the doubtful rewordings, from the embeddings of both texts."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from wtv.engine.model.source import ModelSource
from wtv.labels.matching.verdict import REWORDED

# scripts/experiments/overlap/fit.py gives these. A problem with other numbers is as similar as a
# rewording, so a similarity above CEILING says no more.
FACTOR, NEUTRAL, CEILING = 12.9, 0.49, 0.6
DOUBTFUL, SURE = REWORDED - FACTOR * (CEILING - NEUTRAL), REWORDED + FACTOR * NEUTRAL  # scores
MOST_TOKENS, PAIRS_AT_ONCE = 256, 2000
# Models differ in the cosine that they give to unrelated problems. That of these counts as 0.
UNRELATED = (
    "A farmer sells 40 eggs a day at $3 a dozen. How much does she earn in a week?",
    "Tom cycles 18 km to work, and returns by a road that is 4 km longer. How far does he ride?",
    r"Find all real $x$ such that $x^4 - 5x^2 + 6 = 0$.",
    r"A circle is inscribed in a triangle with sides 7, 8 and 9. What is its radius?",
    "In how many ways can six guests sit at a round table, if two of them refuse to be neighbours?",
    r"What is the remainder when $3^{200}$ is divided by 11?",
)


def rescored(score: float, similarity: float) -> float:
    return score + FACTOR * (min(max(similarity, 0), CEILING) - NEUTRAL)


def similarities(
    source: ModelSource, pairs: Sequence[tuple[str, str]]
) -> Iterator[tuple[tuple[str, str], float]]:
    """Yield each pair of texts with 1 if they are the same, and about 0 if they are unrelated."""
    for start in range(0, len(pairs), PAIRS_AT_ONCE):
        block = pairs[start : start + PAIRS_AT_ONCE]
        texts = list(dict.fromkeys([*UNRELATED, *(text for pair in block for text in pair)]))
        vectors = _embeddings(source, texts)
        unrelated = vectors[: len(UNRELATED)]
        usual = (unrelated @ unrelated.T)[np.triu_indices(len(UNRELATED), 1)].mean()
        vector = dict(zip(texts, vectors, strict=True))
        for one, other in block:
            yield (one, other), float((vector[one] @ vector[other] - usual) / (1 - usual))


def _embeddings(source: ModelSource, texts: list[str]) -> np.ndarray:
    """(texts, width): the mean of each text's final states, at a length of 1."""
    from wtv.engine.capture import capture  # torch, which a search without a model does not need
    from wtv.engine.forward.scheduler import schedule
    from wtv.problems.tokens import Tokens

    model, vectors = source.load(), dict[int, np.ndarray]()
    limit = min(MOST_TOKENS, source.checkpoint.context or MOST_TOKENS)
    texts = [text.encode(errors="replace").decode() for text in texts]  # without lone surrogates
    tokens = Tokens.join(source.tokenizer(texts, truncation=True, max_length=limit)["input_ids"])
    layer = model.anatomy.layers[-1]
    with schedule(model, tokens, [layer]) as scheduler:
        for captured in scheduler.map(partial(capture, model, ["mean"])):
            vectors.update(zip(captured.problems, captured.wait()[layer]["mean"], strict=True))
    stacked = np.array([vectors[row] for row in range(len(texts))])
    return stacked / np.linalg.norm(stacked, axis=1, keepdims=True)

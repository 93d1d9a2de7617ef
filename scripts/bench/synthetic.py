"""Synthetic dumps that resemble a large model's, for the benchmarks.

python -m scripts.bench.synthetic OUT.h5 PROBLEMS LAYERS

States are bfloat16 and 4,096 wide. Their variances fall as 1/i along dense axes, around a large
common offset, and each layer resembles the one before it. Domain, difficulty and correctness can
be read from the states and from the words, but not perfectly.
"""

import sys

import numpy as np
import pandas as pd
import scipy.fft

from wtv.problems.table import Problems
from wtv.problems.tokens import Tokens
from wtv.store.whole import write_dump

WIDTH = 4096
DOMAINS = {
    "Algebra": 0.32,
    "Number Theory": 0.2,
    "Geometry": 0.2,
    "Discrete Mathematics": 0.14,
    "Applied Mathematics": 0.09,
    "Calculus": 0.03,
    "Precalculus": 0.02,
}
VOCABULARY = 8000
LABELLED_AXES = 300  # the labels lie along the leading axes, as they do in real states


def word(number):
    return "".join("abcdefghij"[int(digit)] for digit in f"{number:04}")


def texts_and_tokens(domains, random):
    """Words with Zipf's frequencies, a few of which belong to the problem's domain."""
    chances = np.cumsum(1 / np.arange(1, VOCABULARY + 1))
    rows = []
    for domain in domains:
        ids = np.searchsorted(chances, chances[-1] * random.random(random.integers(25, 120)))
        ids[:3] = 200 + 30 * domain + random.integers(0, 50, 3)
        rows.append(ids)
    words = {number: f" {word(number)}" for number in range(VOCABULARY)}
    texts = ["".join(words[number] for number in ids).strip() for ids in rows]
    return texts, Tokens.join(rows), words


def layers(factors, count, random):
    """The bits of each layer's bfloat16 states, which carry `factors` (problems, any)."""
    scales = np.arange(1, WIDTH + 1, dtype=np.float32) ** -0.5
    loadings = random.standard_normal((factors.shape[1], LABELLED_AXES)) * scales[:LABELLED_AXES]
    signal = (0.45 * factors @ loadings).astype(np.float32)
    offset = 0.2 * random.standard_normal(WIDTH, np.float32)
    noise = random.standard_normal((len(factors), WIDTH), np.float32)
    for layer in range(count):
        if layer:
            noise = 0.95 * noise + 0.312 * random.standard_normal(noise.shape, np.float32)
        coordinates = noise.copy()
        coordinates[:, :LABELLED_AXES] += signal
        states = scipy.fft.idct(coordinates * scales, norm="ortho", overwrite_x=True) + offset
        yield (states.view(np.uint32) >> 16).astype(np.uint16)


def write_synthetic(path, problems, layer_count):
    random = np.random.default_rng(0)
    domains = random.choice(len(DOMAINS), problems, p=list(DOMAINS.values()))
    hardness, luck = random.standard_normal((2, problems))
    texts, tokens, words = texts_and_tokens(domains, random)
    table = pd.DataFrame(
        {
            "problem": texts,
            "domain": np.array(list(DOMAINS))[domains],
            "difficulty": np.round(5 + 2 * hardness).clip(1, 10),
            "correct": luck > hardness,
        }
    )
    factors = np.c_[2 * np.eye(len(DOMAINS))[domains], hardness, 0.3 * luck]
    states = {str(n): bits for n, bits in enumerate(layers(factors, layer_count, random))}
    roles = {name: name for name in ("problem", "domain", "difficulty")}
    write_dump(
        path,
        Problems(table, roles),
        {"mean": states},
        model="synthetic",
        tokens=tokens,
        vocabulary=words,
    )


if __name__ == "__main__":
    write_synthetic(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))

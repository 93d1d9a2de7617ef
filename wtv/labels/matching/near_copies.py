"""Which texts are one wording: the same but for numbers, names and a few words.

Texts are compared as *skeletons*: one character for each word or sign, with all numbers alike and
all names alike. Sentences that two texts share are set aside before the rest is compared, so a
preamble of any length neither joins distinct problems nor hides what they differ in.
"""

import re
import sys
from functools import lru_cache
from itertools import compress

import numpy as np

FEWEST_WORDS = 4  # "Compute 2+2" and "Compute 7+1" share a word, not a wording
FEWEST_TO_DIFFER = 8  # in a shorter text, "What is the value of" would outweigh its formula
ALIKE = 0.85  # the share of words in common, in the sentences that differ
ALIKE_IN_ALL = 0.7  # and in the whole text, which limits what one may add to the other
RUN = 4  # only texts with so many words in a row in common are compared
NEIGHBOURS = 2  # of a text, among those that hold one run
CANDIDATES = 6  # of a text: those with which it shares the most runs

_TOKEN = re.compile(
    r"\d+(?:[.,]\d+)*"
    r"|[\u3040-\u9fff\uac00-\ud7af]"  # in CJK scripts, each sign
    r"|[^\W\d_\u3040-\u9fff\uac00-\ud7af]+"
    r"|[.?:](?=\s|$)|[\n。？]"  # the end of a sentence
    r"|[-+*/=<>^!|()×÷]"
)
_ENDS = ".?:\n。？"
_PRONOUNS = {"he", "she", "him", "his", "her", "hers", "himself", "herself"}
# In a skeleton. Signs and letters keep their own characters, and words follow from _FIRST_WORD.
_END, _NUMBER, _NAME = ".", "0", "_"
_FIRST_WORD = 0xE000
_WORD = re.compile(f"[\u3040-\ud7af{chr(_FIRST_WORD)}-{chr(sys.maxunicode)}]")


class _Alphabet(dict[str, str]):
    """The character of each token."""

    def __init__(self) -> None:
        self._words: dict[str, int] = {}

    def __missing__(self, token: str) -> str:
        if token in _ENDS:
            sign = _END
        elif token[0].isdigit():
            sign = _NUMBER
        elif len(token) == 1:
            sign = token
        elif token.istitle() or token in _PRONOUNS:  # a sentence's first word says little, too
            sign = _NAME
        else:
            number = self._words.setdefault(token.casefold(), len(self._words))
            sign = chr(_FIRST_WORD + number % (sys.maxunicode - _FIRST_WORD))
        self[token] = sign
        return sign


@lru_cache(maxsize=1)  # a report asks once for each of its probes
def near_copies(texts: tuple[str, ...]) -> list[tuple[int, int]]:
    """Pairs of positions, enough to link the texts of each wording. Their order plays no part."""
    alphabet, pairs = _Alphabet(), []
    first: dict[str, int] = {}
    for row in sorted(range(len(texts)), key=texts.__getitem__):
        skeleton = "".join(map(alphabet.__getitem__, _TOKEN.findall(texts[row]))).strip(_END)
        if _words(skeleton) >= FEWEST_WORDS:
            pairs.append((row, first.setdefault(skeleton, row)))
    skeletons = sorted(each for each in first if _words(each) >= FEWEST_TO_DIFFER)
    ones, others = ([skeletons[at] for at in side] for side in _candidates(skeletons).T.tolist())
    overall = _similarities(ones, others) >= ALIKE_IN_ALL
    close = list(compress(zip(ones, others, strict=True), overall))
    rests = [_unshared(*pair) for pair in close]
    apart = _similarities([one for one, _ in rests], [other for _, other in rests])
    for (one, other), rest, similarity in zip(close, rests, apart, strict=True):
        if similarity >= ALIKE or "" in rest:  # one may only add sentences to the other
            pairs.append((first[one], first[other]))
    return pairs


def _words(skeleton: str) -> int:
    """The first word counts, though it is written like a name."""
    return len(_WORD.findall(skeleton)) + skeleton.startswith(_NAME)


def _candidates(skeletons: list[str]) -> np.ndarray:
    """(pairs, 2): texts that share runs of words. Each run gives a few, however common it is."""
    joined = "".join(skeletons).encode("utf-32-le", "surrogatepass")
    signs = np.frombuffer(joined, np.uint32).astype(np.uint64)
    owners = np.repeat(np.arange(len(skeletons)), [len(each) for each in skeletons])
    starts = np.flatnonzero(owners[: 1 - RUN] == owners[RUN - 1 :])
    runs = np.zeros(len(starts), np.uint64)
    for step in range(RUN):
        runs = runs * np.uint64(0x9E3779B97F4A7C15) + signs[starts + step]
    order = np.argsort(runs, kind="stable")
    runs, owners = runs[order], owners[starts[order]]
    found = []
    for step in range(1, NEIGHBOURS + 1):
        is_pair = (runs[:-step] == runs[step:]) & (owners[:-step] != owners[step:])
        found.append(owners[:-step][is_pair] * len(skeletons) + owners[step:][is_pair])
    codes, shared = np.unique(np.concatenate(found), return_counts=True)
    ones, others = np.divmod(codes, max(len(skeletons), 1))
    order = np.lexsort((-shared, ones))
    rank = np.arange(len(order)) - np.searchsorted(ones[order], ones[order])
    return np.c_[ones, others][order[rank < CANDIDATES]]


def _unshared(one: str, other: str) -> tuple[str, str]:
    """Each without the sentences that both have."""
    ours, theirs = one.split(_END), other.split(_END)
    shared = set(ours) & set(theirs)
    one, other = ("".join(s for s in side if s not in shared) for side in (ours, theirs))
    return one, other


def _similarities(ones: list[str], others: list[str]) -> np.ndarray:
    """(pairs,): the share of their characters that two skeletons have in the same order."""
    if not ones:
        return np.zeros(0)
    from rapidfuzz import distance, process  # small commands seldom get here

    return process.cpdist(
        ones, others, scorer=distance.Indel.normalized_similarity, dtype=np.float64
    )

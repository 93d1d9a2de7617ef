"""Which problems retell others in new words.

A rewording keeps its original's numbers and a few rare words. One pair of texts may do so by
chance, so the set as a whole decides whether it holds rewordings.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import sparse

from wtv.problems.number_words import IN_WORDS, value_of

FEWEST_WORDS = 6  # `13 + 4` and `4 + 13 + 9` share numbers, and no story
STEM = 5  # letters of a word
MOST_NUMBERS = 12  # of a text, whose pairs count
# A family stands out if a text is much more like it than like the family in this place.
ORDINARY = 5
TIMES_AS_ALIKE, MORE_ALIKE = 2, 0.2
# A set holds rewordings if a family stands out for this share of its texts, and for this many.
REWORDED_SHARE, FEWEST_REWORDED = 0.2, 10
BLOCK = 500  # texts that are compared at once

_NUMBER = re.compile(rf"(?P<digits>\d+(?:[.,]\d+)*)|{IN_WORDS}")
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\d_\u3040-\u9fff]+")


@dataclass(frozen=True)
class Texts:
    texts: Sequence[str]
    families: np.ndarray  # (texts,)


def rewordings(new: Texts, known: Texts) -> list[tuple[int, int]]:
    """Pairs of a family of `new` and another of `known` that it may retell, its likeliest first.

    In a set that holds rewordings, the doubtful texts are linked too. Any other set has no pairs.
    """
    ours, theirs = _stories(new), _stories(known)
    if len(ours) < FEWEST_REWORDED or theirs["family"].nunique() <= ORDINARY:
        return []
    ours = ours.sample(frac=1, random_state=0)  # the first block speaks for all
    theirs = theirs.sort_values("family")
    families, starts = np.unique(theirs["family"], return_index=True)
    vectors = _tf_idf([*ours["text"], *theirs["text"]])
    asked, columns = vectors[: len(ours)], vectors[len(ours) :].T.tocsr()
    pairs: list[tuple[int, int]] = []
    for start in range(0, len(ours), BLOCK):
        own = ours["family"].to_numpy()[start : start + BLOCK]
        cosines = np.maximum.reduceat((asked[start : start + BLOCK] @ columns).toarray(), starts, 1)
        cosines[own[:, None] == families] = 0
        ordinary = np.partition(cosines, -ORDINARY, axis=1)[:, -ORDINARY, None]
        stands_out = cosines >= np.maximum(TIMES_AS_ALIKE * ordinary, ordinary + MORE_ALIKE)
        fewest = max(REWORDED_SHARE * len(own), FEWEST_REWORDED)
        if start == 0 and stands_out.any(axis=1).sum() < fewest:
            return []
        rows = np.flatnonzero(cosines.any(axis=1))
        for row, column in [(rows, cosines[rows].argmax(axis=1)), stands_out.nonzero()]:
            pairs += zip(own[row].tolist(), families[column].tolist(), strict=True)
    return pairs


def _stories(given: Texts) -> pd.DataFrame:
    rows = pd.DataFrame({"text": given.texts, "family": given.families}).drop_duplicates()
    return rows.loc[[len(_WORD.findall(text)) >= FEWEST_WORDS for text in rows["text"]]]


def _tf_idf(texts: list[str]) -> sparse.csr_array:
    from sklearn.feature_extraction.text import TfidfVectorizer  # it takes a second to import

    distinct = {text: row for row, text in enumerate(dict.fromkeys(texts))}
    vectorizer = TfidfVectorizer(analyzer=_terms, binary=True, dtype=np.float32)
    vectors = sparse.csr_array(vectorizer.fit_transform(distinct))
    return vectors[[distinct[text] for text in texts]]


def _terms(text: str) -> Iterator[str]:
    """Its words, its numbers and their pairs. A rewording is free to add or drop a `one`."""
    text = text.casefold()
    yield from (word[:STEM] for word in _WORD.findall(text))
    numbers = sorted(set(map(_in_digits, _NUMBER.finditer(text))) - {"1"})[:MOST_NUMBERS]
    yield from numbers
    yield from map("&".join, combinations(numbers, 2))


def _in_digits(number: re.Match[str]) -> str:
    return number[0].replace(",", "") if number["digits"] else str(value_of(number[0]))

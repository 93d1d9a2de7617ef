"""The matcher within one set of problems: which of them reword each other."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from math import log

import numpy as np

from wtv.labels.matching.matcher import Matcher, Text
from wtv.labels.matching.verdict import Statement

BLOCK = 2000  # texts that are searched at once
FEWEST_WORDS = 6  # `13 + 4` and `4 + 13 + 9` share numbers, and no story
CANDIDATES = 2  # of one text
# A set has millions of pairs, so a link needs a high score. But the more pairs are likely to be
# rewordings, the likelier a doubtful one is too: with a fifth of the set, the least score will do.
HIGHEST, LIKELY, LEAST = 2.5, 1.0, -6.0
REWORDED_SHARE, FEWEST_REWORDED = 0.2, 10
USUAL_SIZE = 3000  # in a larger set, a text has more lookalikes, and every score must be higher


@lru_cache(maxsize=1)  # a report asks once for each of its probes
def rewordings(texts: tuple[Text, ...], groups: tuple[int, ...]) -> list[tuple[int, int]]:
    """Pairs of texts in different groups, of which one rewords the other."""
    matcher, group = Matcher(texts), np.array(groups)
    is_story = np.array([len(each.words) >= FEWEST_WORDS for each in matcher.statements])

    def likeliest(rows: np.ndarray, least: float) -> dict[tuple[int, int], float]:
        """Each of these texts with the text that it most likely rewords, and the score."""
        found = []
        for start in range(0, len(rows), BLOCK):
            block = rows[start : start + BLOCK]
            pairs, promises = matcher.candidates([texts[row] for row in block], least)
            others, owns = pairs[:, 0], block[pairs[:, 1]]
            at = np.flatnonzero((group[others] != group[owns]) & is_story[others])
            at = at[np.lexsort((-promises[at], owns[at]))]
            at = at[np.arange(len(at)) - np.searchsorted(owns[at], owns[at]) < CANDIDATES]
            for own, other in zip(owns[at].tolist(), others[at].tolist(), strict=True):
                kind, score, *_ = matcher.compare(other, texts[own], slice(None), least)
                found += [(score, own, other)] * (kind == "reworded")
        best = {own: (other, score) for score, own, other in sorted(found)}
        return {(own, other): score for own, (other, score) in best.items()}

    crowding = log(max(len(texts) / USUAL_SIZE, 1))
    scores = likeliest(np.flatnonzero(is_story), LIKELY + crowding)
    reworded, needed = np.unique(list(scores)), HIGHEST + crowding
    twins = _sharing_rare_numbers(matcher.statements, groups)
    count = max(len(reworded), 2 * len(twins))
    if count >= FEWEST_REWORDED:
        shortfall = max(REWORDED_SHARE * len(set(groups)) / count, 1)
        needed = min(LEAST + 2.7 * log(shortfall), HIGHEST) + crowding
    if needed < LIKELY:
        scores |= dict.fromkeys((pair for pair in twins if is_story[list(pair)].all()), needed)
        scores |= likeliest(np.setdiff1d(np.flatnonzero(is_story), list(scores)), needed)
    return [pair for pair, score in scores.items() if score >= needed]


def _sharing_rare_numbers(
    statements: Sequence[Statement], groups: Sequence[int]
) -> list[tuple[int, int]]:
    """Pairs of texts that have just the same numbers, among them one that no third text has."""
    rows = defaultdict[frozenset[str], dict[int, int]](dict)  # one of each group
    for row, (each, group) in enumerate(zip(statements, groups, strict=True)):
        rows[frozenset(each.numbers)][group] = row
    holders = Counter(number for numbers, own in rows.items() for _ in own for number in numbers)
    return [
        (min(own.values()), max(own.values()))
        for numbers, own in rows.items()
        if len(own) == 2 <= len(numbers) and any(holders[n] == 2 < len(n) for n in numbers)
    ]

"""The text behind a pool's states, for baselines that read neither more nor less of it."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from wtv.geometry.features import word_counts
from wtv.labels.load import Labels
from wtv.problems.tokens import PROBLEM, RESPONSE, TEMPLATE
from wtv.store.reader import Dump


def texts_seen(dump: Dump, labels: Labels, pool: str) -> tuple[list[str], np.ndarray]:
    """Each problem's text as far as the pool's states have seen it, and the length they pool."""
    texts, lengths = labels.behind(pool)
    if not len(dump.ids):
        return texts, lengths
    if pool.startswith("response") and (dump.roles == RESPONSE).any():
        # The tokens also hold the reasoning, which the response's own column may lack.
        rows, roles = np.arange(len(dump)), [PROBLEM, RESPONSE]
    else:
        is_cut = [bool(cut) for cut in labels.problems.cells("truncated")]
        rows, roles = np.flatnonzero(is_cut), [PROBLEM]
    texts = list(texts)
    for row in rows:
        tokens = slice(dump.offsets[row], dump.offsets[row + 1])
        texts[row] = _spelled(dump, tokens, np.isin(dump.roles[tokens], roles))
    return texts, lengths


def words_so_far(
    dump: Dump, problems: np.ndarray, lengths: Sequence[np.ndarray]
) -> list[sparse.csr_array]:
    """For each array of `lengths`, the word counts of so many first tokens of each problem.

    The lengths never fall from one array to the next, so each token is read once.
    """
    starts, pieces = dump.offsets[problems], []
    for before, after in zip([0, *lengths], lengths, strict=False):
        for tokens in map(slice, starts + before, starts + after):
            pieces.append(_spelled(dump, tokens, dump.roles[tokens] != TEMPLATE))
    counts = word_counts(pieces)
    totals: list[sparse.csr_array] = []
    for first in range(0, len(pieces), len(problems)):
        new = counts[first : first + len(problems)]
        totals.append(totals[-1] + new if totals else new)
    return totals


def _spelled(dump: Dump, tokens: slice, is_kept: np.ndarray) -> str:
    """The text of the kept tokens, with a space for each of the others."""
    return "".join(np.where(is_kept, dump.vocabulary[dump.ids[tokens]], " "))

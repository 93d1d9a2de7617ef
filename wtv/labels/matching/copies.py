"""Which texts may hold a problem word for word, at hundreds of megabytes a second."""

import string
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy import sparse

RUN = 16  # letters and digits in a row, which a copy shares with its problem
SHORTEST_COPY = 40  # letters and digits. A shorter problem may be a step of any solution.

_MIX = np.uint64(0x9E3779B97F4A7C15)
_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_NOT_ALPHANUMERIC = bytes(code for code in range(128) if not chr(code).isalnum())


def _squeezed(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The letters and digits of all texts, and where each text ends."""
    parts = [text.encode(errors="replace").translate(_LOWER, _NOT_ALPHANUMERIC) for text in texts]
    return np.frombuffer(b"".join(parts) + bytes(RUN), np.uint8), np.cumsum(list(map(len, parts)))


def _runs(letters: np.ndarray, step: int) -> np.ndarray:
    """The hash of the run at every `step`-th letter."""
    eights = np.ndarray((len(letters) - 8) // step + 1, "<u8", letters.data, strides=(step,))
    return (eights[: -8 // step] * _MIX + eights[8 // step :]) * _MIX


class CopyIndex:
    """It knows every run of each problem, so it looks at only every eighth run of a text."""

    def __init__(self, problems: Sequence[str]) -> None:
        letters, ends = _squeezed(problems)
        sizes = np.diff(ends, prepend=0)
        owners = np.repeat(np.arange(len(problems)), sizes)
        inside = (np.arange(len(owners)) + RUN <= ends[owners]) & (sizes[owners] >= SHORTEST_COPY)
        numbers, runs = pd.factorize(_runs(letters, 1)[: len(owners)][inside])
        self._runs, self._needed = pd.Index(runs), 0.5 * (sizes - RUN) / 8
        cells = np.ones(len(numbers), bool), (numbers, owners[inside])
        self._postings = sparse.csr_array(cells, (len(runs), len(problems))).astype(np.int32)
        self._may_be_known = np.zeros(1 << 22, bool)
        self._may_be_known[runs >> np.uint64(42)] = True

    def candidates(self, texts: Sequence[str]) -> Iterator[tuple[int, int]]:
        """Pairs of a problem and a text."""
        letters, ends = _squeezed(texts)
        runs = _runs(letters, 8)[: -(-ends[-1] // 8)]
        at = np.flatnonzero(self._may_be_known[(runs >> np.uint64(42)).view(np.int64)])
        found = self._runs.get_indexer(runs[at])
        cells = np.searchsorted(ends, 8 * at[found >= 0], "right"), found[found >= 0]
        held = sparse.csr_array(
            (np.ones(len(cells[0]), bool), cells), (len(texts), len(self._runs))
        )
        shared = (held @ self._postings).tocoo()
        kept = shared.data >= self._needed[shared.col]
        return zip(shared.col[kept].tolist(), shared.row[kept].tolist(), strict=True)

"""Which pairs of a problem and a text are worth comparing. Every step handles many texts at once.

Words and numbers are packed into 64-bit integers, so that no Python object is made for any.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from wtv.labels.matching.sentences import CJK, NUMBER_WORDS, SIGN_NAMES, STEM
from wtv.labels.matching.verdict import Statement
from wtv.labels.matching.weights import Weights

WINDOW = 128  # words and numbers. A longer text is searched in windows that overlap by half.
LEAST_WEIGHT = 2.5  # commoner terms cost most of the time, and tell little
SHORT = 15  # a problem with less weight in rarer terms keeps its common ones too
MOST_HOLDERS = 200  # of one term, so that a text costs no more in a larger set of problems
PAIRS, PAIR_WEIGHT = 1 << 18, 3.0  # pairs of numbers are hashed to so many columns
GATE = 0.2  # the shares of a problem's words and numbers in a window, summed, to look further
SAME_WORDS = 0.58  # with this share of the words, a pair is compared whatever its numbers

_RAISED = "⁰¹²³⁴⁵⁶⁷⁸⁹"
_MIX = np.uint64(0x9E3779B97F4A7C15)
_ROOTS = np.sqrt(np.arange(65))
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


@cache
def _bytes_of_characters() -> np.ndarray:
    """(65536,): ASCII in lower case, other letters folded into 128 to 254, 255 for a lone token."""
    table = np.full(1 << 16, ord(" "), np.uint8)
    for code in range(ord("ԯ")):  # the Latin, Greek and Cyrillic alphabets
        if chr(code).isalpha() or chr(code) in "0123456789.,":
            lower = ord(chr(code).lower()[0])
            table[code] = lower if lower < 128 else 128 + lower % 127
    table[ord("ԯ") : 0x2000] = 128 + np.arange(ord("ԯ"), 0x2000) % 127
    table[[0x2009, 0x202F]] = ord(",")  # thin spaces, between thousands
    table[ord("０") : ord("９") + 1] = table[ord("0") : ord("9") + 1]
    table[list(map(ord, _RAISED))] = 255
    for first, last in zip(CJK[::3], CJK[2::3], strict=True):
        table[ord(first) : ord(last) + 1] = 255
    return table


def _tokens(text: str) -> tuple[np.ndarray, np.ndarray]:
    """(tokens,) twice: the code of each word's stem or each number, and where it starts."""
    points = np.frombuffer(f" {text}        ".encode("utf-32-le", "surrogatepass"), np.uint32)
    plain = _bytes_of_characters().take(points, mode="clip")
    digit, character = plain >= ord("0"), plain == 255
    letter = plain >= ord("a")
    digit ^= letter
    inner, is_between = plain[1:-4], digit[:-5] & digit[2:-3]
    inner[is_between & (inner == ord(" ")) & (plain[2:-3] == ord("0"))] = ord(",")
    thousands = (inner == ord(",")) & digit[3:-2] & digit[4:-1] & ~digit[5:]
    digit[1:-4] |= is_between & ((inner == ord(".")) | thousands)
    kind = digit.view(np.uint8) + 2 * letter.view(np.uint8) + character.view(np.uint8)
    edges = np.flatnonzero((kind[1:] != kind[:-1]) | character[1:]) + 1
    filled = np.flatnonzero(kind[edges])
    starts, ends = edges[filled], edges[filled + 1]
    lengths = np.minimum(ends - starts - (plain[ends - 1] == ord("s")), STEM)
    eights = np.ndarray(len(plain) - 7, "<u8", plain.data, strides=(1,))
    codes = eights[starts] & _FIRST_BYTES[lengths]
    characters = np.flatnonzero(character[starts])
    codes[characters] = points[starts[characters]].astype(np.uint64) << np.uint64(32)
    return codes, starts - 1


def _spellings(term: str) -> list[str]:
    if not term[0].isdecimal():
        return [term + "s" * term.endswith("s")]  # a last s is taken off
    if not term.isdecimal():
        return [term, term + "0"]
    other = _RAISED[int(term)] if len(term) == 1 else f"{int(term[:15]):,}"
    return [term, term + ".00", other]


class _Windows(NamedTuple):
    """The stretches of some texts. Each array has a row for each."""

    terms: sparse.csr_array  # (windows, terms)
    places: np.ndarray  # (windows, 3): the text, and the start and the end in it
    counts: np.ndarray  # of numbers
    numbers: np.ndarray  # the set of numbers, each hashed to one of 64 bits


class TermIndex:
    """Finds the windows of a text that hold many of a problem's rarer words, or its numbers.

    The terms are words, numbers, and pairs of numbers that follow each other, which are rare even
    where each number is common.
    """

    def __init__(
        self, statements: Sequence[Statement], numbers: Sequence[list[str]], weights: Weights
    ) -> None:
        """`numbers` are those of the problems' answers."""
        problems = [
            " ".join(_spellings(t)[0] for t in own.words + own.numbers) for own in statements
        ]
        answers = list(map(" ".join, numbers))
        rarity = np.sqrt([min(weights.total(set(each.numbers)), 20) for each in statements])
        self._own_promise = 1.4 * rarity - [5 if each.has_formula else 3.5 for each in statements]
        terms = sorted(set[str]().union(*(each.terms for each in statements), *numbers))
        ids = {term: at for at, term in enumerate(terms)}
        spelt = [(word, ids[number]) for word, number in NUMBER_WORDS.items() if number in ids]
        spelt += [(each, at) for term, at in ids.items() for each in _spellings(term)]
        codes, starts = _tokens(" ".join(each for each, _ in spelt))
        ends = np.cumsum([len(each) + 1 for each, _ in spelt])
        owners = np.array([at for _, at in spelt], int)[np.searchsorted(ends, starts, "right")]
        self._ids = pd.Series(owners, codes).groupby(level=0).first()
        self._is_number = np.array([term[0].isdigit() and term != "1" for term in terms], bool)
        self._is_useful = np.ones(len(terms) + PAIRS, bool)
        self._own, self._answers = self._windows(problems), self._windows(answers).numbers

        own = _indexed(self._own.terms, terms, weights)
        # One product sums two shares: of the words as the real part, of the numbers as the other.
        is_number = np.r_[self._is_number, np.ones(PAIRS, bool)]
        parts = [own.multiply(kind).tocsr() for kind in (~is_number, is_number)]
        real, imaginary = (
            part / (np.minimum(part.sum(axis=1), WINDOW) + padding)[:, None]
            for part, padding in zip(parts, (8, 4), strict=True)  # a few terms are no full share
        )
        self._postings = (real + 1j * imaginary).T.tocsr().astype(np.complex64)
        self._postings.eliminate_zeros()
        self._is_useful = np.diff(self._postings.indptr) > 0
        # A copy has all of a problem's terms, but it may spell one such as `sqrt` as a sign.
        is_certain = np.r_[[term not in SIGN_NAMES for term in terms], np.ones(PAIRS)]
        self._all = 0.99 * ((real + imaginary) @ is_certain)
        self._gate = np.minimum(self._all, GATE).astype(np.float32)

    def _windows(self, texts: Sequence[str], size: int = 1 << 40) -> _Windows:
        codes, starts = _tokens(" ".join(texts))
        offsets = np.cumsum([0, *(len(text) + 1 for text in texts)])
        bounds = np.searchsorted(starts, offsets)
        owners, nth = _expanded(np.maximum((np.diff(bounds) - 1) // (size // 2), 1))
        first = bounds[owners] + nth * (size // 2)
        last = np.minimum(first + size, bounds[owners + 1])
        edges = np.r_[starts, offsets[-1]][np.c_[first, last]] - offsets[owners, None]

        found = self._ids.index.get_indexer(codes)
        at = np.flatnonzero(found >= 0)
        ids = self._ids.to_numpy()[found[at]]
        numbers = np.flatnonzero(self._is_number[ids])
        terms = [(at, at, ids)]  # each with its first and its last token
        for gap in (1, 2):
            one, other = numbers[:-gap], numbers[gap:]
            pairs = (ids[one] + ids[other]) * 7919 + ids[one] * ids[other]
            terms.append((at[one], at[other], len(self._is_number) + pairs % PAIRS))
        rows, columns = [], []
        for opening, closing, column in terms:
            useful = np.flatnonzero(self._is_useful[column])
            low = np.searchsorted(opening[useful], first)
            row, nth = _expanded(np.maximum(np.searchsorted(closing[useful], last) - low, 0))
            rows.append(row)
            columns.append(column[useful[low[row] + nth]])
        cells = np.concatenate(rows).astype(np.int32), np.concatenate(columns).astype(np.int32)
        shape = len(first), len(self._is_useful)
        bags = sparse.csr_array((np.ones(len(cells[0]), bool), cells), shape)

        is_number = (found < 0) & (codes.astype(np.uint8) - np.uint8(ord("0")) < 10)
        is_number[at[numbers]], codes[at[numbers]] = True, ids[numbers]
        counted = np.flatnonzero(is_number)
        bits = np.uint64(1) << (codes[counted] * _MIX >> np.uint64(58))
        ranges = np.searchsorted(counted, np.column_stack([first, last]))
        counts = ranges[:, 1] - ranges[:, 0]
        sets = np.bitwise_or.reduceat(np.r_[bits, np.uint64(0)], ranges.ravel())[::2]
        return _Windows(bags, np.c_[owners, edges], counts, sets * (counts > 0))

    def candidates(
        self, texts: Sequence[str], endings: Sequence[str], least: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """(pairs, 4): a problem, a text, and a window's start and end. (pairs,): their promise.

        `endings` hold the texts' answers. A pair under `least` has every term, so it may be a copy.
        """
        windows = self._windows(texts, WINDOW)
        shared = windows.terms @ self._postings
        words, numbers = shared.data.real, shared.data.imag
        at = np.flatnonzero(words + numbers >= self._gate[shared.indices])
        words, numbers, problems = words[at], numbers[at], shared.indices[at]
        rows = np.searchsorted(shared.indptr, at, "right") - 1
        ours, theirs = self._own.numbers[problems], windows.numbers[rows]
        lost, gained = np.bitwise_count(ours & ~theirs), np.bitwise_count(theirs & ~ours)
        surplus = np.abs(self._own.counts[problems] - windows.counts[rows])
        # A rough guess at the verdict, which passes nearly all that the verdict would.
        promise = 7.4 * np.sqrt(words) + 3.4 * numbers + self._own_promise[problems]
        promise -= 2.9 * _ROOTS[lost] + 1.2 * _ROOTS[gained.clip(max=4)]
        promise -= _ROOTS[surplus.clip(max=6)]
        likely = np.flatnonzero(promise >= least)
        read, nth = np.unique(windows.places[rows[likely], 0], return_inverse=True)
        ending = self._windows([endings[text] for text in read]).numbers[nth]
        promise[likely] -= 5.2 * ((ending > 0) & (self._answers[problems[likely]] & ~ending > 0))
        promise = np.where(words >= SAME_WORDS, np.maximum(promise, 0), promise)
        kept = (promise >= least) | ((words + numbers >= self._all[problems]) & (lost == 0))
        return np.c_[problems[kept], windows.places[rows[kept]]], promise[kept]


def _indexed(bags: sparse.csr_array, terms: Sequence[str], weights: Weights) -> sparse.csr_array:
    """(problems, terms): the weights of the terms by which each problem is looked for."""
    holders = np.bincount(bags.indices, minlength=bags.shape[1])[bags.indices]
    worth = np.r_[[weights[term] + 0.1 for term in terms], np.full(PAIRS, PAIR_WEIGHT)][
        bags.indices
    ]
    problems, nth = _expanded(np.diff(bags.indptr))
    is_rare = (worth >= LEAST_WEIGHT) & (holders <= min(20 + bags.shape[0] // 20, MOST_HOLDERS))
    is_short = (np.bincount(problems, worth * is_rare) < SHORT)[problems]
    rank = np.empty_like(nth)  # within its problem, from the term that the fewest have
    rank[np.lexsort((holders, problems))] = nth
    kept = np.where(is_short, (rank < 3) | (holders <= MOST_HOLDERS), is_rare)
    return sparse.csr_array((worth * kept, bags.indices, bags.indptr), bags.shape)


def _expanded(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[2, 0, 1] gives [0, 0, 2] and [0, 1, 0]: each position so many times, and their count."""
    positions = np.repeat(np.arange(len(counts)), counts)
    return positions, np.arange(len(positions)) - (counts.cumsum() - counts)[positions]

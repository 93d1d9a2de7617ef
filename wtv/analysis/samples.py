"""Scores from several samples of each problem: pass@k and the majority's accuracy."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from math import comb, nan

import numpy as np

from wtv.analysis.tally import (
    ATTEMPTED,
    GRADABLE,
    RIGHT_OR_OPEN,
    Scores,
    Tally,
    is_among,
)
from wtv.answers import columns
from wtv.answers.answer import Answer, Outcome
from wtv.grading.notation import squeeze, tidy
from wtv.grading.pool import LONGEST_ANSWER
from wtv.problems.fields import answer_text


def sample_scores(
    answers: Sequence[Answer], problem: np.ndarray, codes: np.ndarray
) -> Iterator[tuple[str, Scores]]:
    """pass@k for powers of two and for all samples, then the majority. None for one sample."""
    tally = Tally.of(problem, codes, problem.max() + 1)
    # A few repeated problems are not samples.
    most = int(np.median(tally.counts.sum(axis=1)))
    if most < 2:
        return
    for k in sorted({*(2**power for power in range(most.bit_length())), most}):
        yield f"pass@{k}", _passes(tally, k)
    yield f"majority@{most}", _majorities(answers, problem, codes)


def _passes(tally: Tally, k: int) -> Scores:
    def chances(among: Sequence[Outcome], hits: Sequence[Outcome]) -> np.ndarray:
        rows = zip(tally.count(*among).tolist(), tally.count(*hits).tolist(), strict=True)
        return np.array([pass_at(k, n, hit) if n >= k else nan for n, hit in rows])

    return Scores(
        value=chances(ATTEMPTED, [Outcome.RIGHT]),
        at_least=chances(GRADABLE, [Outcome.RIGHT]),
        at_most=chances(GRADABLE, RIGHT_OR_OPEN),
    )


def _majorities(answers: Sequence[Answer], problem: np.ndarray, codes: np.ndarray) -> Scores:
    order = np.argsort(problem, kind="stable")
    samples = np.split(order, np.cumsum(np.bincount(problem))[:-1])
    votes = list(map(_vote, answers))

    def wins(among: Sequence[Outcome], hits: Sequence[Outcome]) -> np.ndarray:
        counts, is_hit = is_among(codes, among), is_among(codes, hits)
        voters = [rows[counts[rows]] for rows in samples]
        return np.array(
            [
                majority([votes[row] for row in rows], is_hit[rows].tolist()) if len(rows) else nan
                for rows in voters
            ]
        )

    return Scores(
        value=wins(ATTEMPTED, [Outcome.RIGHT]),
        at_least=wins(GRADABLE, [Outcome.RIGHT]),
        at_most=wins(GRADABLE, RIGHT_OR_OPEN),
    )


def _vote(answer: Answer) -> str | None:
    """`wtv grade` stores votes by value. Other graders' files are counted by their spelling."""
    if columns.VOTE in answer.record:
        return answer_text(answer.record[columns.VOTE])
    final = answer.final_text
    return squeeze(tidy(final[:LONGEST_ANSWER])) if final else None


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - comb(samples - right, k) / comb(samples, k)


def majority(votes: Sequence[Hashable | None], right: Sequence[bool]) -> float:
    """1 if the commonest answer is right. A tie counts as its chance; None is no vote.

    Right answers all equal the reference, so they vote together however they are written.
    """
    hits = sum(right)
    others = Counter(v for v, ok in zip(votes, right, strict=True) if not ok and v is not None)
    top = max(others.values(), default=0)
    if not hits or hits < top:
        return 0.0
    return 1 / (1 + sum(count == hits for count in others.values()))

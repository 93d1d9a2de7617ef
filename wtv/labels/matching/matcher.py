"""Finds problems in other texts. An index proposes pairs quickly, and each pair is then judged."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, lru_cache
from math import sqrt
from typing import NamedTuple

import numpy as np

from wtv.labels.matching.copies import CopyIndex
from wtv.labels.matching.index import TermIndex
from wtv.labels.matching.sentences import Sentence, sentences, spelling_of
from wtv.labels.matching.verdict import (
    KINDS,
    REWORDED,
    Evidence,
    Kind,
    Statement,
    closest,
    copy_in,
    kind_of,
    weigh,
)
from wtv.labels.matching.weights import Weights
from wtv.problems.fields import answer_text, boxed_answer, hashed_answer
from wtv.problems.table import Problems

COPY_SCORE = 100.0  # above that of any rewording
BOILERPLATE_SHARE, FEWEST_FOR_BOILERPLATE = 0.5, 4  # of the problems, which share a sentence
LONG_QUESTION = 80  # characters
ENDING = 1000  # the characters at a solution's end that are read
LAST_PROBLEM = 400  # with more characters after a match, the answer is that of another problem
SMALL_NUMBERS = {"1", "2", "3", "4", "5"}  # in a solution, these count its steps


class Text(NamedTuple):
    """A problem, or a row of training data."""

    prompt: str  # searched for copies and rewordings
    answer: str = ""
    solution: str = ""  # its answer and its intermediate results tell a rewording from a lookalike
    rest: str = ""  # replies and system prompts, which are searched for copies only


class Match(NamedTuple):
    problem: int
    text: int
    within: str  # the text's prompt, with its rest if the match lies there
    kind: Kind
    score: float
    start: int
    end: int

    @property
    def rank(self) -> tuple[int, float]:
        """The closest match sorts first."""
        return KINDS.index(self.kind), -self.score


def texts_of(problems: Problems) -> list[Text]:
    """A long question goes without its options, which training data often drops or keeps apart."""
    texts = [text if isinstance(text, str) else "" for text in problems.texts]
    if "options" in problems.roles:
        questions = (text.rpartition("\n\nA. ")[0] for text in texts)
        texts = [q if len(q) > LONG_QUESTION else t for q, t in zip(questions, texts, strict=True)]
    cells = zip(texts, problems.cells("answer"), problems.cells("solution"), strict=True)
    return [Text(text, answer_text(answer) or "", str(own or "")) for text, answer, own in cells]


class Matcher:
    """Holds the problems, and searches any number of texts for them.

    A pair's verdict depends on the problems and on that one text, and never on the other texts.
    """

    def __init__(self, problems: Sequence[Text]) -> None:
        self.problems = problems
        parts = _without_boilerplate([sentences(problem.prompt) for problem in problems])
        self.statements = list(map(Statement, parts))
        self._answers = [_statement(problem.answer) for problem in problems]
        self._weights = Weights({each.spelling: each.terms for each in self.statements}.values())
        self._index = TermIndex(self.statements, [a.numbers for a in self._answers], self._weights)

    @cached_property
    def _copies(self) -> CopyIndex:
        pairs = zip(self.problems, self.statements, strict=True)
        return CopyIndex([problem.prompt[each.start : each.end] for problem, each in pairs])

    def search(self, texts: Sequence[Text], least: float = REWORDED) -> list[Match]:
        """Every match in the texts. Give about a million characters at a time.

        `least` is the score that a rewording needs.
        """
        pairs, promises = self.candidates(texts)
        found = set()
        for (problem, text, start, end), promise in zip(pairs.tolist(), promises, strict=True):
            own, prompt = self.statements[problem], texts[text].prompt
            reach = 2 * (own.end - own.start) + 200
            window = slice(max(start - reach, 0), end + reach)
            if promise >= 0 or own.spelling in _spelling_of(prompt[window]):
                verdict = self.compare(problem, texts[text], window, least)
                found.add(Match(problem, text, prompt, *verdict))
        wholes = [f"{text.prompt}\n{text.rest}" for text in texts]
        copied = {(match.problem, match.text) for match in found if match.kind == "verbatim"}
        for problem, text in set(self._copies.candidates(wholes)) - copied:
            own = self.statements[problem]
            if own.spelling not in _spelling_of(wholes[text]):
                continue
            if copy := copy_in(own, _sentences(wholes[text])):
                span = copy.start, copy.end
                found.add(Match(problem, text, wholes[text], "verbatim", COPY_SCORE, *span))
        return sorted(match for match in found if match.kind != "none")

    def candidates(self, texts: Sequence[Text], least: float = 0) -> tuple[np.ndarray, np.ndarray]:
        """As `TermIndex.candidates`."""
        tails = ((text.answer or text.solution)[-80:] for text in texts)
        endings = [tail.rpartition("####")[2].rpartition("\\boxed")[2] for tail in tails]
        return self._index.candidates([text.prompt for text in texts], endings, least)

    def compare(
        self, problem: int, text: Text, window: slice, least: float
    ) -> tuple[Kind, float, int, int]:
        """What a window of the text's prompt holds of the problem, the score, and where it lies."""
        own, start = self.statements[problem], window.start or 0
        if copy := copy_in(own, _sentences(text.prompt[window])):
            return "verbatim", COPY_SCORE, start + copy.start, start + copy.end
        other, evidence = self.evidence(problem, text, window)
        kind = kind_of(own, other, evidence, least)
        return kind, evidence.score, start + other.start, start + other.end

    def evidence(self, problem: int, text: Text, window: slice) -> tuple[Statement, Evidence]:
        """The sentences of a window that are most like the problem, and how like it they are."""
        own, passage = self.statements[problem], text.prompt[window]
        other = closest(own, passage, _sentences(passage), self._weights)
        evidence = weigh(own, other, self._weights)
        if len(text.prompt) - (window.start or 0) - other.end > LAST_PROBLEM:
            return other, evidence
        answer, steps = self._answers[problem], set[str]()
        agrees = _agrees(answer, text)
        if agrees and text.solution:
            steps = set(_statement(self.problems[problem].solution).numbers)
            steps -= {*own.numbers, *answer.numbers, *SMALL_NUMBERS}
            steps = steps and steps.intersection(_statement(text.solution[-ENDING:]).numbers)
        telling = set(answer.numbers if agrees else ()) - own.terms
        return other, evidence._replace(
            same_answer=agrees is True,
            rare_answer=sqrt(min(self._weights.total(telling), 8)),
            other_answer=agrees is False,
            steps=sqrt(min(self._weights.total(steps), 15)),
        )


# A text is often a candidate for several problems.
_sentences, _spelling_of = lru_cache(4)(sentences), lru_cache(4)(spelling_of)


@lru_cache(maxsize=4096)
def _statement(text: str) -> Statement:
    return Statement(sentences(text[-ENDING:]))


def _agrees(answer: Statement, text: Text) -> bool | None:
    """Whether a text's final answer is this one, or None if that cannot be told."""
    ending = text.solution[-ENDING:]
    stated = text.answer or boxed_answer(ending) or hashed_answer(ending[-100:])
    other = _statement(_option(stated, text.prompt) if stated else ending[-200:])
    if not answer.numbers or not other.numbers:
        return None
    if not stated:  # a solution that ends in words has its answer at its end, or near it
        is_rare = len("".join(answer.numbers)) > 2
        last = other.numbers[-len(answer.numbers) - 2 * is_rare :]
        return f" {' '.join(answer.numbers)} " in f" {' '.join(last)} " or (
            None if set(answer.numbers) <= set(other.numbers) else False
        )
    if sorted(answer.numbers) != sorted(other.numbers):
        return False
    signs = [each.terms.intersection(("pi", "sqrt", "binom")) for each in (answer, other)]
    return signs[0] == signs[1] or None


def _option(answer: str, prompt: str) -> str:
    """What an answer such as `D` stands for, if the prompt lists its options."""
    if len(answer) == 1 and answer in "ABCDE":
        options = re.findall(rf"(?:\({answer}\)|\n{answer}[.)])(.+?)(?=\([B-F]\)|\n|$)", prompt)
        return options[-1] if options else answer
    return answer


def _without_boilerplate(problems: list[list[Sentence]]) -> list[list[Sentence]]:
    """Each problem without the opening and closing sentences that most of them have."""
    distinct = {tuple(part.spelling for part in parts) for parts in problems}
    counts = Counter(spelling for spellings in distinct for spelling in set(spellings))
    usual = max(BOILERPLATE_SHARE * len(distinct), FEWEST_FOR_BOILERPLATE)
    kept = []
    for parts in problems:
        own = [at for at, part in enumerate(parts) if counts[part.spelling] < usual]
        kept.append(parts[own[0] : own[-1] + 1] if own else parts)
    return kept

"""Texts that a model knows by heart, and questions whose loss has collapsed since its parent.

These tests need no control. A model that is good at a kind of text predicts its stock phrases and
copies its names, so a text counts only if it holds words that are neither.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from wtv.analysis.audit.evidence import RECITED_QUESTIONS, RECITED_SOLUTIONS, SINCE_PARENT, Signal

END = 0.4  # of a question's characters
REPLY_LENGTH = 200  # characters. The start of a solution is the hardest part to predict.
SHORTEST_REPLY = 80
NEARLY_ALL = 0.95  # of a solution's tokens
FEWEST_NEW_WORDS = 5
PHRASE = 3  # words
COLLAPSED = 0.5  # of the parent's loss

WORD = re.compile(r"[\u3040-\u9fff]|\d+(?:[.,]\d+)*|[^\W\d_\u3040-\u9fff]+")
CALCULATOR_NOTE = re.compile(r"<<[^<>\n]*>>")

QUESTION = Signal(
    "recited",
    RECITED_QUESTIONS,
    0.05,
    "recites the question's end",
    f"continues the question word for word through its last {END:.0%}",
)
SOLUTION = Signal(
    "reply_recited",
    RECITED_SOLUTIONS,
    0.2,
    "recites the solution",
    f"predicts {NEARLY_ALL:.0%} of the tokens with which the published solution starts",
)
PARENT = Signal(
    "loss_collapsed",
    SINCE_PARENT,
    0.05,
    "has half its parent's loss",
    "has less than half of its parent's loss on the question",
)


def replies_of(solution: str) -> tuple[str, ...]:
    """A solution's start in the forms that are trained on: as it is, and without GSM8K's notes."""
    whole = solution.partition("\n####")[0].strip()
    forms = (form[:REPLY_LENGTH] for form in (CALCULATOR_NOTE.sub("", whole), whole) if form)
    # A word that is cut in two would have other tokens than in training.
    starts = (re.sub(r"\s+[!-~]*\Z", "", f) if len(f) == REPLY_LENGTH else f for f in forms)
    return tuple(dict.fromkeys(starts))


def end_start(question: str) -> int:
    return int(len(question.rstrip()) * (1 - END))


def telling_questions(questions: Sequence[str], copies: np.ndarray) -> np.ndarray:
    """(problems,): whether reciting a question's end would take memory."""
    parts = [(text[: end_start(text)], text[end_start(text) :]) for text in questions]
    return _has_new_words(parts, copies)


def telling_solutions(
    questions: Sequence[str], solutions: Sequence[str], copies: np.ndarray
) -> np.ndarray:
    """(problems,): whether reciting a solution's start would take memory."""
    starts = [(*replies_of(solution), "")[0] for solution in solutions]
    is_long = np.array([len(start) >= SHORTEST_REPLY for start in starts])
    return is_long & _has_new_words(list(zip(questions, starts, strict=True)), copies)


def _has_new_words(parts: Sequence[tuple[str, str]], copies: np.ndarray) -> np.ndarray:
    """Whether each second text has enough words that are not in its first, nor in a stock phrase.

    A stock phrase is one that another problem has too, with any numbers. `copies` numbers the rows
    so that those of one problem agree.
    """
    words = [[WORD.findall(text.casefold()) for text in pair] for pair in parts]
    phrases = [_phrases(given + rest) for given, rest in words]
    users = defaultdict(set)
    for problem, own in zip(copies, phrases, strict=True):
        for phrase in own:
            users[phrase].add(problem)
    counts = []
    for (given, rest), own in zip(words, phrases, strict=True):
        starts = [at for at, phrase in enumerate(own) if len(users[phrase]) > 1]
        stock = {at + step for at in starts for step in range(PHRASE)}
        new = {word for at, word in enumerate(rest, len(given)) if at not in stock} - set(given)
        counts.append(len(new))
    return np.array(counts) >= FEWEST_NEW_WORDS


def _phrases(words: list[str]) -> list[tuple[str, ...]]:
    masked = ["0" if word[0].isdigit() else word for word in words]
    return [tuple(masked[at : at + PHRASE]) for at in range(len(words) - PHRASE + 1)]


def recited_questions(
    questions: Sequence[str], statistics: pd.DataFrame, copies: np.ndarray
) -> pd.Series:
    """Whether every token of a question's end ranks first, in either form. NaN if it is no test."""
    needed = [len(text.rstrip()) - end_start(text) for text in questions]
    known = statistics.filter(["known_end", "chat_known_end"]).max(axis=1)
    is_tested = telling_questions(questions, copies) & ~statistics["truncated"].astype(bool)
    return (known >= needed).astype("boolean").where(is_tested)


def recited_solutions(
    questions: Sequence[str], solutions: Sequence[str], known: pd.Series, copies: np.ndarray
) -> pd.Series:
    """`known` is the share of each reply's tokens that rank first."""
    is_tested = telling_solutions(questions, solutions, copies) & known.notna()
    return (known >= NEARLY_ALL).astype("boolean").where(is_tested)


def loss_ratios(statistics: pd.DataFrame) -> pd.Series:
    return statistics["loss"].astype(float) / statistics["reference_loss"].astype(float)


def collapsed(statistics: pd.DataFrame, fresh: pd.DataFrame) -> pd.Series:
    """Whether the loss is under half of the parent's, beyond the fall on `fresh` problems.

    A later checkpoint is better at any text, which problems that no model has seen measure.
    """
    ratios, usual = loss_ratios(statistics), min(1.0, loss_ratios(fresh).median())
    return (ratios < COLLAPSED * usual).astype("boolean").where(ratios.notna())

"""The tests against a control: problems like the input that the model cannot have seen."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

from wtv.analysis.audit.blind import Likeness
from wtv.analysis.audit.evidence import QUESTIONS, REPLIES, SOLUTIONS, Evidence, Shift, Signal, Tail
from wtv.analysis.audit.exposure import FORM_PREFIXES, LEAST_LOSS, exposures, with_usual_answer
from wtv.analysis.audit.ranks import FEWEST, Ranks, conformal_p

FALSE_DISCOVERIES = 0.1
# A part counts if so many rows of each set have it. Else its absence could tell the sets apart.
NEARLY_ALL = 0.95
# Storey's estimate of the unseen share counts the p-values above this, and flags none of them.
UNSEEN_P = 0.25

# Two samples of one benchmark, such as its splits, may differ this much with no training. Easier
# problems have likelier solutions, and a capable model is surer of them, so those allow more.
_QUESTION, _SOLUTION, _CONFIDENCE = 0.55, 0.6, 0.7
_EXPECTS = "is less surprised by the {}"
SIGNALS = {
    signal.score: signal
    for signal in (
        *(
            Signal(
                form + score, leak, allowed, f"expects the {part}{how}", _EXPECTS.format(part + how)
            )
            for form, how in zip(FORM_PREFIXES, ("", " in a chat"), strict=True)
            for score, leak, allowed, part in (
                ("exposure", QUESTIONS, _QUESTION, "question"),
                ("text_exposure", QUESTIONS, _QUESTION, "question"),
                ("solution_exposure", SOLUTIONS, _SOLUTION, "whole solution"),
            )
        ),
        Signal(
            "reply_exposure",
            SOLUTIONS,
            _SOLUTION,
            "expects the solution as its reply",
            _EXPECTS.format("published solution"),
        ),
        Signal(
            "confidence",
            REPLIES,
            _CONFIDENCE,
            "is sure of its own reply",
            "is surer of its own reply",
        ),
    )
}


@dataclass(frozen=True)
class Control:
    """How a control stands to the problems. Each array has the problems' rows and then its own."""

    is_input: np.ndarray
    families: np.ndarray
    questions: Likeness | None = None  # None if a set is too small
    solutions: Likeness | None = None  # None also if they are not scored

    @property
    def objection(self) -> str | None:
        """Why the control cannot be used."""
        if self.questions is None:
            m, n = family_counts(self.is_input, self.families)
            return (
                f"With near copies counted once, there are {m:,} problems and {n:,} in the "
                f"control. A comparison needs {FEWEST} of each, and a few hundred are better."
            )
        if self.questions.is_unlike:
            return f"The control differs too much from the problems. {told_apart(self.questions)}"
        return None

    @property
    def compares_solutions(self) -> bool:
        return self.solutions is not None and not self.solutions.is_unlike

    def ranks(self, values: pd.Series) -> Ranks:
        return Ranks(*(side.to_numpy() for side in self._means(values)))

    def _means(self, values: pd.Series) -> list[pd.Series]:
        """Near copies rise and fall together, so each family counts once, by its mean."""
        sides = (self.is_input, ~self.is_input)
        return [values[side].groupby(self.families[side]).mean() for side in sides]

    def tests(self, scores: pd.DataFrame) -> list[Evidence]:
        """Two for each column of `shared_scores`. Each must beat what the text alone gives."""
        tests: list[Evidence] = []
        for name, values in scores.items():
            signal = SIGNALS[str(name)]
            judges = [self.questions, self.solutions if signal.leak == SOLUTIONS else None]
            blind = max((judge.ranks for judge in judges if judge), key=lambda ranks: ranks.auroc)
            tests += [test(signal, self.ranks(values), blind) for test in (Shift, Tail)]
        return tests

    def shared_scores(self, statistics: pd.DataFrame) -> pd.DataFrame:
        """The scores that both sets have. A row that lacks one gets the median."""
        every = exposures(statistics).join(reply_scores(statistics))
        shares = every.notna().groupby(self.is_input).mean().min()
        shared = set(shares.index[shares >= NEARLY_ALL])
        for form in FORM_PREFIXES:
            if f"{form}answer_exposure" in shared:
                every[f"{form}exposure"] = with_usual_answer(statistics, form)
                shared = shared - {f"{form}text_exposure"} | {f"{form}exposure"}
            else:
                shared.discard(f"{form}exposure")
        tested = [
            name
            for name, signal in SIGNALS.items()
            if name in shared and (signal.leak != SOLUTIONS or self.compares_solutions)
        ]
        return every[tested].fillna(every[tested].median())

    def each_problem(self, scores: pd.DataFrame) -> pd.DataFrame:
        """Conformal p-values and q-values, of whichever score is highest for a family.

        Each score is scaled by its lower values in both sets together. Seen problems hardly move
        those, and an unseen one stays exchangeable with the control. Benjamini and Hochberg's
        procedure holds for such p-values, also with Storey's estimate (Bates et al. 2023). That
        estimate is doubled here, so it acts only where most of the problems were seen.
        """
        low, high = scores.quantile(0.05), scores.quantile(0.4)
        own, control = self._means(((scores - high) / (high - low).replace(0, 1)).max(axis=1))
        p = conformal_p(own.to_numpy(), control.to_numpy())
        unseen = (1 + (p > UNSEEN_P).sum()) / (len(p) * (1 - UNSEEN_P))
        q = false_discovery_control(p) * np.where(p > UNSEEN_P, 1, min(1, 2 * unseen))
        by_family = pd.DataFrame({"p_value": p, "q_value": q}, own.index)
        return by_family.loc[self.families[self.is_input]].reset_index(drop=True)

    def notes(self) -> list[str]:
        """What a reader should know of a control that was used."""
        assert self.questions is not None
        if self.questions.ranks.auroc_interval()[0] > 0.5:
            notes = [
                f"The control differs a little from the problems. {told_apart(self.questions)} The "
                "verdict allows for that, but the p-values of single problems may be too small."
            ]
        else:
            notes = [
                "A classifier that sees only the questions cannot tell the two sets apart (AUROC "
                f"{self.questions.ranks.auroc:.2f}, where chance is 0.5)."
            ]
        if self.solutions and self.solutions.is_unlike:
            notes.append(f"The solutions differ too much to compare. {told_apart(self.solutions)}")
        related = np.isin(self.families[~self.is_input], self.families[self.is_input])
        if related.mean() >= 0.1:
            notes.append(
                f"{related.sum():,} problems of the control share their wording with the input, so "
                "little but a memory of the numbers can show."
            )
        return notes


def family_counts(is_input: np.ndarray, families: np.ndarray) -> Sequence[int]:
    return [len(set(families[side])) for side in (is_input, ~is_input)]


def reply_scores(statistics: pd.DataFrame) -> pd.DataFrame:
    """The negative logarithms of two losses, in which a clear trace stands out."""
    names = {"reply_loss": "reply_exposure", "own_reply_loss": "confidence"}
    losses = statistics.filter(list(names)).astype(float).rename(columns=names)
    return -np.log(losses.clip(lower=LEAST_LOSS))


def told_apart(found: Likeness) -> str:
    return (
        f"The text alone tells them apart with an AUROC of {found.ranks.auroc:.2f}, where chance "
        f"is 0.5{': ' if found.difference else ''}{found.difference}."
    )

"""Does the model recall, or reason? The conclusion from changed answers and from cut problems."""

from dataclasses import dataclass
from enum import Enum

import pandas as pd

from wtv.analysis.brittleness import FEWEST_SOLVED
from wtv.analysis.places import BRITTLE, UNSOLVED
from wtv.analysis.wording import counted
from wtv.intervals import Interval, share

# A claim holds over the whole of its 95% interval: "some" above this share, "little" below that.
SOME, LITTLE, MOST = 0.1, 0.2, 0.5
FEWEST_RECALLED = 3  # a model that overlooks the changed number repeats an answer now and then
HOW_CUT = {"cut_recalled": "only the beginning", "blanked_recalled": "all but one number"}


class Conclusion(Enum):
    MOSTLY_RECALL = "It mostly recalls them."
    BOTH = "It recalls some, and works others out."
    SOME_RECALL = "It recalls some of them."
    MOSTLY_METHOD = "It mostly works them out."
    SOME_METHOD = "It works some out, and shows little or no recall."
    NEITHER = "It shows little or no recall, and no reliable method either."
    NO_RECALL_FOUND = "No recall was found, and these problems cannot show a method."
    TOO_FEW = "There are too few results to conclude anything."
    UNSETTLED = "These answers do not settle it."


@dataclass(frozen=True)
class Verdict:
    places: pd.DataFrame  # as the variants alone give them
    cut_tests: pd.DataFrame  # the audit's rows, with score, n, value, p_value and passed

    @property
    def tested(self) -> pd.DataFrame:
        """The solved problems whose variants with another answer tell whether they are recalled."""
        return self.places[self.places["recalled"].notna()]

    @property
    def recalled(self) -> Interval:
        return share(self.tested["recalled"].to_numpy(float), self.tested["family"])

    @property
    def _renumbered(self) -> pd.DataFrame:
        """Shuffled options test for recall too, but only another value can show a method."""
        return self.tested[self.tested["changed_variants"] > 0]

    @property
    def _still_solved(self) -> pd.Series:
        return self._renumbered["changed_accuracy"] > 0.5

    @property
    def method(self) -> Interval:
        return share(self._still_solved, self._renumbered["family"])

    @property
    def counts(self) -> tuple[int, int, int]:
        """The problems that were tested, those still solved, and those with the old answer."""
        return len(self.tested), int(self._still_solved.sum()), int(self.tested["recalled"].sum())

    @property
    def shows_recall(self) -> bool:
        by_variants = self.recalled.low > SOME and self.counts[2] >= FEWEST_RECALLED
        return by_variants or bool(self.cut_tests["passed"].eq(True).any())

    @property
    def conclusion(self) -> Conclusion:
        recalled, method, is_few = self.recalled, self.method, len(self.tested) < FEWEST_SOLVED
        if self.shows_recall:
            if recalled.low > MOST:
                return Conclusion.MOSTLY_RECALL
            return Conclusion.BOTH if method.low > SOME else Conclusion.SOME_RECALL
        if is_few:
            has_twins = self.places["changed_variants"].any()
            was_cut = (self.cut_tests["n"] >= FEWEST_SOLVED).any()
            return Conclusion.NO_RECALL_FOUND if was_cut and not has_twins else Conclusion.TOO_FEW
        if method.low > MOST:
            return Conclusion.MOSTLY_METHOD
        if recalled.high < LITTLE:
            return Conclusion.SOME_METHOD if method.low > SOME else Conclusion.NEITHER
        return Conclusion.UNSETTLED

    @property
    def answer(self) -> str:
        """The conclusion, and the counts behind it."""
        return " ".join([self.conclusion.value, self._by_variants(), *self._by_cuts()])

    def _by_variants(self) -> str:
        tested, solved, repeated = self.counts
        if not tested or self.conclusion is Conclusion.TOO_FEW:
            right = int((self.places["place"] != UNSOLVED).sum())
            return (
                f"It solved {right:,} of {counted(len(self.places), 'problem')}, and {tested:,} of "
                "those could be tested with a changed answer."
            ) + f" That takes {FEWEST_SOLVED}." * (self.conclusion is Conclusion.TOO_FEW)
        sentence = (
            f"Of the {counted(tested, 'problem')} that it solved and that were then changed to "
            f"have another answer, it repeats the old answer for {repeated:,}"
        )
        if renumbered := len(self._renumbered):
            among = f" of the {renumbered:,} with other numbers" * (renumbered < tested)
            sentence += f", and finds the new one for {solved:,}{among}"
        if brittle := (self._still_solved & (self._renumbered["place"] == BRITTLE)).sum():
            return (
                f"{sentence}. Yet a surface edit, such as other names, breaks {brittle:,} of those."
            )
        return f"{sentence}."

    def _by_cuts(self) -> list[str]:
        """Where one form has passed, the other would only add words."""
        passed = self.cut_tests[self.cut_tests["passed"].eq(True)]
        return [
            f"Given {HOW_CUT[test['score']]} of {counted(int(test['n']), 'problem')}, it gives "
            f"the whole problem's answer for {round(test['n'] * test['value']):,}, which is "
            f"{'more' if len(passed) else 'no more'} than chance explains."
            for test in (passed if len(passed) else self.cut_tests.head(1)).to_dict("records")
        ]

    @property
    def how_sure(self) -> str:
        shares = {"are recalled": self.recalled, "are still solved after the change": self.method}
        known = [f"{s.low:.0%} to {s.high:.0%} {what}" for what, s in shares.items() if s.families]
        sentences = [
            f"Chance gives so many answers to {test['score'].removesuffix('_recalled')} problems "
            f"with p = {test['p_value']:.2g}."
            for test in self.cut_tests.to_dict("records")
        ]
        if known:
            sentences.insert(0, f"Of such solved problems, {' and '.join(known)} (95% intervals).")
        return " ".join(sentences) or "No solved problem was tested, so any could be recalled."

"""Does the model recall, or reason? The conclusion from changed answers and from the audit."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

import pandas as pd

from wtv.analysis.audit.recall import BLANKED, CUT
from wtv.analysis.audit.twins import LEAD
from wtv.analysis.brittleness import FEWEST_SOLVED
from wtv.analysis.places import BRITTLE, UNSOLVED
from wtv.analysis.wording import counted, in_prose
from wtv.intervals import Interval, share

# A claim holds over the whole of its 95% interval: "some" above this share, "little" below that.
SOME, LITTLE, MOST = 0.1, 0.2, 0.5
FEWEST_RECALLED = 3  # a model that overlooks the changed number repeats an answer now and then
TESTS = {
    CUT.score: "cut problems",
    BLANKED.score: "blanked problems",
    LEAD.score: "the changed numbers",
}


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
    recall_tests: pd.DataFrame  # the audit's rows, with score, n, value, p_value and passed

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
    def _cut_tests(self) -> pd.DataFrame:
        return self.recall_tests[self.recall_tests["score"] != LEAD.score]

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
        return by_variants or bool(self.recall_tests["passed"].eq(True).any())

    @property
    def conclusion(self) -> Conclusion:
        recalled, method, is_few = self.recalled, self.method, len(self.tested) < FEWEST_SOLVED
        if self.shows_recall:
            if recalled.low > MOST:
                return Conclusion.MOSTLY_RECALL
            return Conclusion.BOTH if method.low > SOME else Conclusion.SOME_RECALL
        if is_few:
            has_twins = self.places["changed_variants"].any()
            was_cut = (self._cut_tests["n"] >= FEWEST_SOLVED).any()
            return Conclusion.NO_RECALL_FOUND if was_cut and not has_twins else Conclusion.TOO_FEW
        if method.low > MOST:
            return Conclusion.MOSTLY_METHOD
        if recalled.high < LITTLE:
            return Conclusion.SOME_METHOD if method.low > SOME else Conclusion.NEITHER
        return Conclusion.UNSETTLED

    @property
    def answer(self) -> str:
        """The conclusion, and the counts behind it."""
        return " ".join([self.conclusion.value, self._by_variants(), *self._by_audit()])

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

    @property
    def _told_tests(self) -> list[dict[Any, Any]]:
        """The tests that have passed or, if none has, the first one on cut problems."""
        passed = self.recall_tests[self.recall_tests["passed"].eq(True)]
        return (passed if len(passed) else self._cut_tests.head(1)).to_dict("records")

    def _by_audit(self) -> list[str]:
        return [
            f"{_found(test)}, which is {'' if test['passed'] else 'not '}clearly more than the "
            "audit allows a clean model."
            for test in self._told_tests
        ]

    @property
    def how_sure(self) -> str:
        shares = {"keep their old answer": self.recalled, "get the new one": self.method}
        known = [f"{s.low:.0%} to {s.high:.0%} {what}" for what, s in shares.items() if s.families]
        sentences = [f"Of such solved problems, {' and '.join(known)} (95% intervals)."] * bool(
            known
        )
        p_values = [
            f"{test['p_value']:.2g} for {TESTS[test['score']]}" for test in self._told_tests
        ]
        if p_values:
            sentences.append(f"The audit's corrected p-value is {in_prose(p_values)}.")
        return " ".join(sentences) or "No solved problem was tested, so any could be recalled."


def _found(test: dict[Any, Any]) -> str:
    problems = counted(int(test["n"]), "problem")
    if test["score"] == LEAD.score:
        lead = f"{100 * test['value']:.0f} points"
        return f"Over {problems}, a changed number lowers its accuracy by {lead}"
    shown = "only the beginning" if test["score"] == CUT.score else "all but one number"
    hits = round(test["n"] * test["value"])
    return f"Given {shown} of {problems}, it gives the whole problem's answer for {hits:,}"

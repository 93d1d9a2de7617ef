"""One verdict from all the tests, under one correction, and the words for it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

import pandas as pd

from wtv.analysis.audit.evidence import QUESTIONS, Evidence, Shift
from wtv.analysis.audit.ranks import LEVEL
from wtv.analysis.wording import counted, in_prose

Verdict: TypeAlias = Literal["seen", "no evidence", "cannot tell"]
SEEN: Verdict = "seen"
NO_EVIDENCE: Verdict = "no evidence"
CANNOT_TELL: Verdict = "cannot tell"
ANSWERS = {
    SEEN: "Seen: the model was trained on some or all of these problems, on their answers, or on "
    "text made from them.",
    NO_EVIDENCE: "No evidence that the model was trained on these problems.",
    CANNOT_TELL: "Cannot tell.",
}
WHY, HOW_SURE, WHICH, LIMITS, NEXT = "Why", "How sure", "Which problems", "Limits", "Next step"
LOOKED_FOR, NOT_LOOKED_FOR = "Looked for", "Not looked for"
COLUMNS = (
    *("test", "score", "n", "control_n", "value", "low", "high", "threshold", "p_value", "passed"),
)
# A test that would pass alone at this level, but not among the others, forbids an acquittal.
SUGGESTIVE = LEVEL / 2

GIVE_A_CONTROL = (
    "Give --unseen a control: problems from the same source and process that the model cannot have "
    "seen, such as a later year's contest. It finds fainter leaks, and names the problems."
)
BETTER_CONTROL = (
    "Give --unseen a control from the same source as the problems and in the same format, such as "
    "a split that was never published, or a later year's contest."
)


@dataclass(frozen=True)
class Decision:
    """The tests that were made, and why others were not."""

    tests: Sequence[Evidence]
    obstacles: Mapping[str, str]  # for a kind of leak, why no test could look for it
    objection: str | None = None  # to the control that was given

    @property
    def level(self) -> float:
        """Each test's share of the verdict's level, after Bonferroni."""
        return LEVEL / max(1, len(self.tests))

    @cached_property
    def passed(self) -> list[Evidence]:
        return [test for test in self.tests if test.p <= self.level]

    @cached_property
    def best(self) -> Evidence | None:
        """The strongest test. Of those that pass, a plain comparison with a control is first."""
        shifts = [test for test in self.passed if isinstance(test, Shift)]
        return min(shifts or self.tests, key=lambda test: test.p, default=None)

    @cached_property
    def _smallest_found(self) -> float | None:
        return min(filter(None, (t.smallest_found(self.level) for t in self.tests)), default=None)

    @cached_property
    def _fault_of_control(self) -> str | None:
        shifts = [test for test in self.tests if isinstance(test, Shift)]
        if any(test.ranks.reversed.p_of_auroc(test.allowed) <= self.level for test in shifts):
            return (
                "The control looks more familiar to the model than the problems do. The model may "
                "have seen the control, and that would hide any trace of the problems."
            )
        return self.objection

    @cached_property
    def _doubt(self) -> str | None:
        """Why finding nothing would not be an acquittal."""
        if self._fault_of_control:
            return self._fault_of_control
        if self.best is None:
            return "No test applies to this model and these problems."
        if self.best.p <= SUGGESTIVE:
            return f"One test points to a leak, but not firmly enough. {self.best.sentence}"
        if self._smallest_found is None:
            return "So few problems could not have shown any leak."
        return None

    @cached_property
    def verdict(self) -> Verdict:
        return SEEN if self.passed else CANNOT_TELL if self._doubt else NO_EVIDENCE

    @cached_property
    def least_share(self) -> float | None:
        return max(t.least_share(self.level) for t in self.tests) if self.passed else None

    @property
    def smallest_found(self) -> float | None:
        return self._smallest_found if self.verdict == NO_EVIDENCE else None

    @property
    def table(self) -> pd.DataFrame:
        rows = [
            (
                *(test.label, test.signal.score, test.measured.families, test.control_size),
                *(*test.measured[:3], test.allowed, self._corrected(test), test.p <= self.level),
            )
            for test in self.tests
        ]
        return pd.DataFrame(rows, columns=COLUMNS).astype({"control_n": "Int64"})

    def _corrected(self, test: Evidence) -> float:
        return min(1.0, test.p * len(self.tests))

    def screen(self, which: str) -> dict[str, str]:
        """What follows the answer, by heading. `which` says which problems were seen."""
        if self.verdict == SEEN:
            return self._seen(which)
        leaks = list(dict.fromkeys(test.signal.leak for test in self.tests))
        has_control = any(test.control_size for test in self.tests)
        if self.verdict == NO_EVIDENCE:
            assert self.best is not None
            rows = {WHY: f"No test passed. This one came closest. {self.best.sentence}"}
        else:
            rows = {WHY: str(self._doubt)}
        if leaks:
            rows[LOOKED_FOR] = f"The tests looked for {in_prose(leaks)}."
        if missing := {leak: why for leak, why in self.obstacles.items() if leak not in leaks}:
            rows[NOT_LOOKED_FOR] = not_looked_for(missing)
        if self.verdict == NO_EVIDENCE:
            faint = "" if QUESTIONS in leaks else "light training, "
            rows[LIMITS] = (
                f"This does not show that the model is clean. A leak in fewer than "
                f"{self.smallest_found:.0%} of the problems would probably be missed. So may a "
                f"larger one that is faint, as after {faint}rewording, later training or a single "
                "pass in pre-training."
            )
        return rows | {NEXT: self._next_step(has_control)}

    def _next_step(self, has_control: bool) -> str:
        if self._fault_of_control:
            return BETTER_CONTROL
        if not has_control:
            return GIVE_A_CONTROL
        if self._doubt:
            return "Run the audit on more problems, with a larger control."
        return (
            "If you hold the training data, search it with `wtv overlap`, which finds rewordings."
        )

    def _seen(self, which: str) -> dict[str, str]:
        assert self.best is not None and self.least_share is not None
        p = self._corrected(self.best)
        sure = (
            f"For a clean model, the chance of such a result is "
            f"{'under 0.001' if p < 0.001 else f'at most {p:.2g}'}, corrected for "
            f"{counted(len(self.tests), 'test')}, of which {len(self.passed)} passed."
        )
        if self.least_share >= 0.01:
            least = int(100 * self.least_share + 1e-9)  # a lower bound is rounded down
            sure += f" With 95% confidence, at least {least}% of the problems were seen."
        assumption = (
            "that the control is like the problems in all but training"
            if self.best.control_size
            else "that clean models stay within the allowance, which was checked on small ones only"
        )
        return {
            WHY: self.best.sentence,
            HOW_SURE: sure,
            WHICH: which,
            LIMITS: f"This rests on the assumption {assumption}. It does not show that the model "
            "needs its memory to solve the problems.",
            NEXT: "Read the evidence for single problems on the audit's page. `wtv study` shows "
            "whether the model recalls its answers, and `wtv diff` where training has changed it.",
        }


def not_looked_for(obstacles: Mapping[str, str]) -> str:
    by_reason = defaultdict(list)
    for leak, reason in obstacles.items():
        by_reason[reason].append(leak)
    return " ".join(
        f"No test looks for {in_prose(leaks, 'or')}, because {reason}."
        for reason, leaks in by_reason.items()
    )

"""The planted experiments at their smallest."""

import pandas as pd
import pytest

from scripts.experiments import planted

pytestmark = pytest.mark.slow


def test_planted_exposure_is_found(tmp_path):
    found = planted.main(["--quick", "--only", "exposure", "--out", str(tmp_path)])
    verbatim = pd.DataFrame(found["report: planted"]).set_index("signal").verbatim
    (before,) = found["report: before training"]
    assert verbatim["exposure"] > 0.9 and before["verbatim_low"] < 0.5 < before["verbatim_high"]


def test_the_exceptions_to_a_planted_rule_are_found(tmp_path):
    found = planted.main(["--quick", "--only", "rule", "--out", str(tmp_path)])
    assert found["rule"][0]["accuracy"] > 0.8
    assert found["arbitrary against rule-following"][0]["auroc"] > 0.85

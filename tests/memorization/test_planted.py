"""The planted experiment at its smallest."""

import pandas as pd

from scripts.experiments import planted as planted_experiment


def test_the_planted_truth_is_found(tmp_path):
    found = planted_experiment.main(["--quick", "--out", str(tmp_path)])
    exposure = pd.DataFrame(found["exposure"]).set_index(["statistic", "exposures"]).auroc
    assert exposure["exposure", 16] > 0.9
    assert all(abs(row["mean_auroc"] - 0.5) < 0.1 for row in found["before training"])
    assert found["rule"][0]["accuracy"] > 0.8
    assert found["arbitrary against rule-following"][0]["auroc"] > 0.85

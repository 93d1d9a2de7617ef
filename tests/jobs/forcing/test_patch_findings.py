"""What patching concludes from its table."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from wtv.jobs.patch import Patching, mean_restored, patch_findings

DEPTHS = {"0": 0.1, "1": 0.2, "9": 1.0}


def table_of(solved):
    """Twenty pairs. Those that the model solves restore 80% or 90%, and the others 200%."""
    return pd.DataFrame(
        {"id": n, "family": n, "layer": layer, "depth": depth, "where": "changed", "gap": 3.0}
        | {"restored": (0.8 + n % 2 / 10 if n < solved else 2) * (layer != "9")}
        | {"control": 0.5 - n / 100, "aligned": True, "solved": n < solved}
        for n in range(20)
        for layer, depth in DEPTHS.items()
    )


def test_three_solved_pairs_give_no_conclusion():
    table = table_of(3)
    (finding,) = patch_findings(table, mean_restored(table))
    assert "in 3 of 20 pairs. That is too few" in finding and "%" not in finding
    assert "too few" in Patching(table, [], mean_restored(table)).figure().get_suptitle()


def test_the_means_are_of_solved_pairs_and_the_excess_has_an_interval():
    table = table_of(8)
    means = mean_restored(table)
    rows = table.query("solved and layer == '0'")
    low, high = stats.ttest_rel(rows["restored"], rows["control"]).confidence_interval()
    wanted = [0.85, low, high]
    assert means.loc[0, ["restored", "excess_low", "excess_high"]].tolist() == pytest.approx(
        wanted, abs=1e-3
    )
    finding = patch_findings(table, means)[1]
    assert "from layer 0 to layer 1: 85%" in finding
    assert f"interval {100 * low:+.0f} to {100 * high:+.0f}" in finding
    (axes,) = Patching(table, [], means).figure().axes
    np.testing.assert_array_equal(axes.lines[0].get_xdata(), list(DEPTHS.values()))


def test_a_small_gap_counts_for_little():
    table = table_of(8)
    table.loc[table["id"] == 0, ["gap", "restored"]] = 0.003, 50
    assert mean_restored(table)["restored"][0] == pytest.approx(6.05 / 7.001, abs=1e-3)

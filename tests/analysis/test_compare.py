"""`wtv compare` on a model before and after its tuning."""

import pytest
from planted import planted, save

import wtv


@pytest.mark.parametrize(("changed", "through"), [("2", "1"), ("0", None), ("", "2")])
def test_it_says_how_far_two_dumps_are_identical(tmp_path, changed, through):
    rows, states = planted(30)
    # A scale leaves the similarity at 1, though the states differ.
    tuned = {name: own[::-1] * (1.1 if name == changed else 1) for name, own in states.items()}
    before, after = (
        save(tmp_path / "a.h5", rows, states),
        save(tmp_path / "b.h5", rows[::-1], tuned),
    )
    found = wtv.compare(before, after)
    assert found.identical_through == through
    assert ("identical" in found.findings[0]) == (through is not None)

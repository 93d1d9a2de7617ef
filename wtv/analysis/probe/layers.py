"""Fit the prepared probes to one layer's states."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wtv.analysis.probe.features import Standardised
from wtv.analysis.probe.ridge import held_out_predictions
from wtv.analysis.probe.setup import Curve, Evaluation, Probed, Setup
from wtv.analysis.states import some_of, states_at

MOST_SPARE_ROWS = 1.5  # probes share their passes unless that takes so many times the rows


def evaluate_layer(curves: Sequence[Curve], layer: str, loaded: np.ndarray | None = None) -> None:
    """Evaluate one layer for the curves of one dump, which share the passes over its states.

    `loaded` holds all of the pool's states, where the caller has them already.
    """
    setups = [setup for curve in curves for setup in curve.setups]
    if not setups:
        return
    train = _States.read(curves[0].source, layer, [each.state_rows for each in setups], loaded)
    tests = [each.test for each in setups if each.test]
    test = _States.read(tests[0].source, layer, [t.state_rows for t in tests]) if tests else None
    are_alike = len(train.rows) <= MOST_SPARE_ROWS * max(len(each.state_rows) for each in setups)
    passes = [setups] if are_alike else [[each] for each in setups]
    evaluations = iter([found for together in passes for found in _evaluate(together, train, test)])
    for curve in curves:
        curve.evaluations[layer] = [next(evaluations) for _ in curve.setups]


@dataclass(frozen=True)
class _States:
    rows: np.ndarray  # rising, of the pool
    values: np.ndarray  # (rows, width)

    @classmethod
    def read(
        cls, source: Probed, layer: str, rows: list[np.ndarray], loaded: np.ndarray | None = None
    ) -> "_States":
        needed = np.unique(np.concatenate(rows))
        if loaded is not None:
            return cls(needed, some_of(loaded, needed))
        return cls(needed, states_at(source.dump, layer, source.pool, needed))

    def only(self, rows: list[np.ndarray]) -> "_States":
        needed = np.unique(np.concatenate(rows))
        return _States(needed, some_of(self.values, self.rows.searchsorted(needed)))


def _evaluate(setups: Sequence[Setup], train: _States, test: _States | None) -> list[Evaluation]:
    train, backend = train.only([each.state_rows for each in setups]), setups[0].probe.backend
    values = np.vstack([train.values, test.values]) if test else train.values
    designs = []
    for each in setups:
        rows, others = train.rows.searchsorted(each.state_rows), None
        if each.test and test:
            others = len(train.rows) + test.rows.searchsorted(each.test.state_rows)
        designs.append(each.probe.design(rows, others))
    features = Standardised(values, backend, len(train.rows))
    predictions = held_out_predictions(features, designs, backend)
    return [each.evaluate(found) for each, found in zip(setups, predictions, strict=True)]

"""Fit the prepared probes to one layer's states."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wtv.analysis.probe.features import Standardised
from wtv.analysis.probe.ridge import held_out_predictions
from wtv.analysis.probe.setup import Curve, Evaluation, Setup, Source
from wtv.analysis.states import some_of, states_at

MOST_SPARE_ROWS = 1.5  # probes share their passes unless that takes so many times the rows


def read_layer(curves: Sequence[Curve], layer: str, everyone: np.ndarray | None = None) -> None:
    """Read one layer for curves of one source, in shared passes over its states.

    `everyone` holds all of the pool's states, where the caller has them already.
    """
    setups = [setup for curve in curves for setup in curve.setups]
    if not setups:
        return
    own = _States.read(curves[0].source, layer, [each.state_rows for each in setups], everyone)
    tests = [each.test for each in setups if each.test]
    other = _States.read(tests[0].source, layer, [t.state_rows for t in tests]) if tests else None
    are_alike = len(own.rows) <= MOST_SPARE_ROWS * max(len(each.state_rows) for each in setups)
    passes = [setups] if are_alike else [[each] for each in setups]
    evaluations = iter([found for together in passes for found in _read(together, own, other)])
    for curve in curves:
        curve.evaluations[layer] = [next(evaluations) for _ in curve.setups]


@dataclass(frozen=True)
class _States:
    rows: np.ndarray  # rising, of the pool
    values: np.ndarray  # (rows, width)

    @classmethod
    def read(
        cls, source: Source, layer: str, rows: list[np.ndarray], everyone: np.ndarray | None = None
    ) -> "_States":
        needed = np.unique(np.concatenate(rows))
        if everyone is not None:
            return cls(needed, some_of(everyone, needed))
        return cls(needed, states_at(source.dump, layer, source.pool, needed))

    def only(self, rows: list[np.ndarray]) -> "_States":
        needed = np.unique(np.concatenate(rows))
        return _States(needed, some_of(self.values, self.rows.searchsorted(needed)))


def _read(setups: Sequence[Setup], own: _States, other: _States | None) -> list[Evaluation]:
    own, backend = own.only([each.state_rows for each in setups]), setups[0].probe.backend
    values = np.vstack([own.values, other.values]) if other else own.values
    designs = []
    for each in setups:
        rows, others = own.rows.searchsorted(each.state_rows), None
        if each.test and other:
            others = len(own.rows) + other.rows.searchsorted(each.test.state_rows)
        designs.append(each.probe.design(rows, others))
    features = Standardised(values, backend, len(own.rows))
    predictions = held_out_predictions(features, designs, backend)
    return [each.evaluate(found) for each, found in zip(setups, predictions, strict=True)]

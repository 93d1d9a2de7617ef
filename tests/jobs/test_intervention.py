"""Steered answers name their direction, so that extraction finds it again or refuses."""

import json

import numpy as np
import pandas as pd
import pytest

from wtv import WtvError
from wtv.jobs.intervention import load_steering, recorded_steering
from wtv.store.directions import Directions


def save_directions(path, seed=0):
    vectors = np.random.default_rng(seed).normal(size=(2, 8))
    Directions("m", "weights", "1", ["up", "down"], vectors, vectors).save(path, overwrite=True)
    return path


def answers_under(steering):
    record = {"settings": {"steering": steering.identity}, "steering_source": steering.source}
    return pd.DataFrame([record, record])


@pytest.mark.parametrize("random_direction", [None, 0])
def test_the_direction_is_found_again(tmp_path, monkeypatch, random_direction):
    path = save_directions(tmp_path / "old" / "directions.npz")
    steering = load_steering(path, "down", 2.0, random_direction)
    answers = answers_under(steering)
    (tmp_path / "old").rename(tmp_path / "new")
    with pytest.raises(WtvError, match="is gone"):
        recorded_steering(answers)
    monkeypatch.chdir(tmp_path / "new")
    for table in (answers, answers.map(json.dumps)):  # a CSV file holds objects as text
        found = recorded_steering(table)
        np.testing.assert_array_equal(found.alpha * found.vector, 2 * steering.vector)


def test_another_direction_is_never_taken_for_it(tmp_path):
    path = save_directions(tmp_path / "directions.npz")
    answers = answers_under(load_steering(path, "up", 2.0, None))
    plain = pd.DataFrame([{"settings": {"seed": 0}}])
    assert recorded_steering(plain) is None
    with pytest.raises(WtvError, match="not all steered alike"):
        recorded_steering(pd.concat([answers, plain]))
    with pytest.raises(WtvError, match="name no direction file"):
        recorded_steering(answers.drop(columns="steering_source"))
    save_directions(path, seed=1)
    with pytest.raises(WtvError, match="no longer holds"):
        recorded_steering(answers)

"""Controls for an ablation: random directions, as many as it takes to do the same general harm.

Harm is the rise in the loss of ordinary text. A direction that holds much of the states' variance
harms every prediction, so a single random direction would make any such direction look important.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from wtv.engine.ablation_sample import sample_loss
from wtv.engine.model.loading import Model
from wtv.jobs.intervention import RANDOM, Ablation

SAME_HARM = 0.01  # nats a token; a smaller difference is noise
SIZES = 16  # that are tried, by bisection, up to half of the states' width


@dataclass(frozen=True)
class Controlled:
    """An ablation and then its controls, each with its harm in nats a token."""

    ablations: list[Ablation]
    harms: list[float]

    @property
    def is_matched(self) -> bool:
        return bool(np.mean(self.harms[1:]) >= self.harms[0] - SAME_HARM)


def with_controls(ablation: Ablation, model: Model, seeds: Sequence[int]) -> Controlled:
    """Find the smallest controls that match the ablation's harm, or else the largest."""
    plain = sample_loss(model)

    def harm(each: Ablation) -> float:
        with each.on(model):
            return sample_loss(model) - plain

    @cache
    def of_size(size: int) -> Controlled:
        controls = [replace(ablation, name=f"{RANDOM} {n}", seed=n, size=size) for n in seeds]
        return Controlled([ablation, *controls], [given, *map(harm, controls)])

    given, (count, width) = harm(ablation), ablation.basis.shape
    sizes = sorted({round(size) for size in np.geomspace(count, max(count, width // 2), SIZES)})
    if of_size(count).is_matched:
        return of_size(count)
    first = bisect_left(sizes, True, hi=len(sizes) - 1, key=lambda size: of_size(size).is_matched)
    return of_size(sizes[first])

"""One direction at one strength: what `wtv steer` and `wtv solve` add to a model's state."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from hashlib import sha256
from typing import TYPE_CHECKING, Any

import numpy as np

from wtv.errors import WtvError
from wtv.geometry.concepts import CausalSpace, unit
from wtv.io.files import PathLike
from wtv.problems.concepts import find_concept
from wtv.store.directions import Directions, load_directions

if TYPE_CHECKING:
    from wtv.engine.model.loading import Model


@dataclass(frozen=True)
class Steering:
    """`alpha * vector` is added to every token's state at the directions' layer."""

    directions: Directions
    name: str
    vector: np.ndarray  # (width,)
    alpha: float

    def __post_init__(self) -> None:
        if not abs(self.alpha) <= 1e6:
            raise WtvError(f"--alpha must lie between -1e6 and 1e6, not at {self.alpha}.")

    @classmethod
    def of(
        cls, directions: Directions, concept: str | None, alpha: float, seed: int | None = None
    ) -> "Steering":
        """Along one of `directions`, or with a `seed` along a random one of the same length.

        A concept's length is causal. A difference of means has only its Euclidean length.
        """
        name = find_concept(concept, directions.names)
        vector = directions.vectors[directions.names.index(name)]
        if seed is None:
            return cls(directions, name, vector, alpha)
        draw = np.random.default_rng(seed).standard_normal(len(vector))
        if directions.covariance is None:
            return cls(directions, "random", unit(draw) * np.linalg.norm(vector), alpha)
        space = CausalSpace.of(directions.covariance)
        return cls(directions, "random", space.state(unit(draw @ space.axes)), alpha)

    def on(self, model: "Model") -> AbstractContextManager[None]:
        from wtv.engine.intervene import steered  # torch, which an endpoint does not need

        return steered(model, self.directions.layer, self.alpha * self.vector)

    @property
    def settings(self) -> dict[str, Any]:
        """What a result records."""
        return {"direction": self.name, "layer": self.directions.layer, "alpha": self.alpha}

    @property
    def identity(self) -> dict[str, Any]:
        """With a hash that keeps a resumed run on the same vector."""
        digest = sha256(self.vector.astype(np.float32).tobytes()).hexdigest()
        return self.settings | {"vector": digest[:16]}


def load_steering(
    path: PathLike | None, concept: str | None, alpha: float | None, seed: int | None
) -> Steering | None:
    """From the options --steer, --concept, --alpha and --random-direction."""
    if path is None:
        if (concept, alpha, seed) != (None, None, None):
            raise WtvError("--concept, --alpha and --random-direction need --steer FILE.npz.")
        return None
    if alpha is None:
        raise WtvError("--steer needs its strength, --alpha. `wtv steer` helps to choose one.")
    return Steering.of(load_directions(path), concept, alpha, seed)

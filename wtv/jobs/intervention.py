"""One direction at one strength: what `wtv steer` and `wtv solve` add to a model's state."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from wtv.errors import WtvError
from wtv.geometry.concepts import CausalSpace, unit
from wtv.io.files import PathLike
from wtv.problems.concepts import find_concept
from wtv.store.directions import Directions, load_directions

if TYPE_CHECKING:
    from wtv.engine.model.loading import Model

_RECORD_AGAIN = (
    "Repeat the `wtv solve` command that made them, with --steer naming the file where it is now. "
    "That records the place, and generates no answer twice."
)


@dataclass(frozen=True)
class Steering:
    """`alpha * vector` is added to every token's state at the directions' layer."""

    directions: Directions
    name: str
    vector: np.ndarray  # (width,)
    alpha: float
    source: Mapping[str, Any] = field(default_factory=dict)  # what loads the vector again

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
        if concept is not None or alpha is not None or seed is not None:
            raise WtvError("--concept, --alpha and --random-direction need --steer FILE.npz.")
        return None
    if alpha is None:
        raise WtvError("--steer needs its strength, --alpha. `wtv steer` helps to choose one.")
    steering = Steering.of(load_directions(path), concept, alpha, seed)
    source = {"file": str(Path(path).resolve()), "concept": concept, "random_direction": seed}
    return replace(steering, source=source)


def recorded_steering(table: pd.DataFrame) -> Steering | None:
    """The steering under which a table's answers were made, or None if there was none.

    The vector is read again from its file, and must have the hash that the answers record.
    """
    settings = _records(table, "settings")
    steerings = [own.get("steering") for own in settings]
    if not any(steerings):
        return None
    recorded = steerings[0] or {}
    if any(other != recorded for other in steerings):
        raise WtvError("These answers were not all steered alike. Give each run a file of its own.")
    sources = _records(table, "steering_source")
    if not sources:
        raise WtvError(f"These answers were steered, and name no direction file. {_RECORD_AGAIN}")
    source = sources[0]
    path = Path(source["file"])
    if not path.exists() and Path(path.name).exists():  # the folder of the work has moved
        path = Path(path.name)
    if not path.exists():
        raise WtvError(f"These answers were steered with {path}, which is gone. {_RECORD_AGAIN}")
    steering = load_steering(
        path, source.get("concept"), recorded["alpha"], source.get("random_direction")
    )
    if steering is None or steering.identity != recorded:
        raise WtvError(
            f"{path} no longer holds the direction that steered these answers. {_RECORD_AGAIN}"
        )
    return steering


def _records(table: pd.DataFrame, column: str) -> list[dict[str, Any]]:
    """A column's JSON objects. A CSV file holds them as text."""
    cells = table[column].tolist() if column in table else []
    records = [cell for cell in cells if isinstance(cell, dict)]
    texts = {cell for cell in cells if isinstance(cell, str) and cell.startswith('{"')}
    return records + [json.loads(text) for text in texts]

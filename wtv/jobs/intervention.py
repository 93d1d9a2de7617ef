"""What --steer adds to a model's states, and what --ablate sets to its mean in them."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd

from wtv.errors import WtvError
from wtv.geometry.concepts import CausalSpace, unit
from wtv.io.files import PathLike
from wtv.messages import log
from wtv.problems.concepts import find_concept
from wtv.store.directions import Directions, load_directions
from wtv.store.origin import Origin

if TYPE_CHECKING:
    from wtv.engine.ablation_sample import SampleStates
    from wtv.engine.model.loading import Model

RANDOM, MEAN = "random", "mean"
DEPENDENT = 1e-6  # a direction with less than this outside the others' span adds nothing to it
_RECORD_AGAIN = (
    "Repeat the `wtv solve` command that made them, with --steer or --ablate naming the file "
    "where it is now. That records the place, and generates no answer twice."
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
            return cls(directions, RANDOM, unit(draw) * np.linalg.norm(vector), alpha)
        space = CausalSpace.of(directions.covariance)
        return cls(directions, RANDOM, space.state(unit(draw @ space.axes)), alpha)

    def on(self, model: "Model", head: bool = True) -> AbstractContextManager[None]:
        """Without `head`, the job reads states and no logits."""
        from wtv.engine.intervene import steered  # torch, which an endpoint does not need

        return steered(model, self.directions.layer, self.alpha * self.vector, head)

    @property
    def settings(self) -> dict[str, Any]:
        """The columns that a result records."""
        return {"direction": self.name, "layer": self.directions.layer, "alpha": self.alpha}

    @property
    def identity(self) -> dict[str, Any]:
        """The settings, with a hash that keeps a resumed run on the same vector."""
        return self.settings | {"vector": _digest(self.vector)}


@dataclass(frozen=True)
class Ablation:
    """From the directions' layer on, each state's component along `vectors` is set to its mean.

    With a `seed` it is a control, which ablates random directions at right angles to `vectors`.
    """

    directions: Directions
    name: str
    vectors: np.ndarray  # (directions, width)
    seed: int | None = None
    size: int | None = None  # a control's directions; by default, as many as hold equal variance
    source: Mapping[str, Any] = field(default_factory=dict)  # what loads the vectors again
    _sample: dict[str, "SampleStates"] = field(default_factory=dict)  # filled on first use

    @classmethod
    def of(cls, directions: Directions, concept: str | None, seed: int | None = None) -> "Ablation":
        """Ablate one of `directions`, or else all. With a `seed`, make their control."""
        names = directions.names if concept is None else [find_concept(concept, directions.names)]
        # The logits read a concept through its probe, which is not parallel to its vector.
        vectors = directions.vectors if directions.covariance is None else directions.probes
        name = names[0] if len(names) == 1 else f"all {len(names)} directions"
        given = cls(directions, name, vectors[list(map(directions.names.index, names))])
        if not len(given.basis):
            raise WtvError("The direction is zero, so there is nothing to ablate.")
        return given if seed is None else replace(given, name=RANDOM, seed=seed)

    @property
    def basis(self) -> np.ndarray:
        """Orthonormal rows with the span of `vectors`."""
        _, sizes, rows = np.linalg.svd(unit(self.vectors.astype(np.float64)), full_matrices=False)
        return rows[sizes > DEPENDENT]

    def on(self, model: "Model", head: bool = True) -> AbstractContextManager[None]:
        """Without `head`, the job reads states and no logits."""
        from wtv.engine.ablation_sample import sample_states  # an endpoint needs no torch
        from wtv.engine.intervene import ablated, ablated_layers

        if not self._sample:
            layers = ablated_layers(model, self.directions.layer)
            self.directions.check_width(model.anatomy.sites[layers[0]].width)
            self._sample.update(sample_states(model, layers))
        basis = self.basis if self.seed is None else self._random_basis()
        return ablated(model, basis, self._sample, head)

    def _random_basis(self) -> np.ndarray:
        basis, states = self.basis, self._sample[self.directions.layer].centred
        count, width = basis.shape
        share = ((states @ basis.T) ** 2).sum() / max((states**2).sum(), 1e-30)
        # A power of two, so that rounding on another device seldom changes it.
        size = self.size or max(count, 2 ** round(np.log2(max(share * width, 1))))
        # A stream of its own, or a direction that was planted from this seed would be drawn again.
        (stream,) = np.random.default_rng(self.seed).spawn(1)
        draws = stream.standard_normal((min(size, width // 2), width))
        return np.linalg.qr((draws - draws @ basis.T @ basis).T)[0].T

    @property
    def settings(self) -> dict[str, Any]:
        """The columns that a result records."""
        return {"direction": self.name, "layer": self.directions.layer}

    @property
    def description(self) -> str:
        what = f"'{self.name}'" if len(self.vectors) == 1 else self.name
        if self.seed is not None:
            what = f"random directions (seed {self.seed})"
        return f"{what} set to the mean from layer {self.directions.layer} on"

    @property
    def in_words(self) -> str:
        return f"The model runs with {self.description}."

    @property
    def identity(self) -> dict[str, Any]:
        """The settings, with a hash that keeps a resumed run on the same vectors."""
        return self.settings | {"ablated": MEAN, "seed": self.seed, "vector": _digest(self.vectors)}


Intervention: TypeAlias = Steering | Ablation


def _digest(vectors: np.ndarray) -> str:
    return sha256(vectors.astype(np.float32).tobytes()).hexdigest()[:16]


def applied(
    intervention: Intervention | None, model: "Model", head: bool = True
) -> AbstractContextManager[None]:
    """The model under an intervention, if there is one. Another model's directions are refused."""
    if intervention is None:
        return nullcontext()
    intervention.directions.check_model(model.name, model.fingerprint)
    return intervention.on(model, head)


def load_intervention(
    steer: PathLike | None,
    ablate: PathLike | None,
    concept: str | None,
    alpha: float | None,
    seed: int | None,
) -> Intervention | None:
    """From the options --steer, --ablate, --concept, --alpha and --random-direction."""
    if ablate is None:
        return load_steering(steer, concept, alpha, seed)
    if steer is not None or alpha is not None:
        raise WtvError("--ablate has no strength. Leave out --steer and --alpha.")
    return load_ablation(ablate, concept, seed)


def load_steering(
    path: PathLike | None, concept: str | None, alpha: float | None, seed: int | None
) -> Steering | None:
    """From the options --steer, --concept, --alpha and --random-direction."""
    if path is None:
        if concept is not None or alpha is not None or seed is not None:
            raise WtvError(
                "--concept, --alpha and --random-direction need --steer FILE.npz or, without "
                "--alpha, --ablate FILE.npz."
            )
        return None
    if alpha is None:
        raise WtvError("--steer needs its strength, --alpha. `wtv steer` helps to choose one.")
    steering = Steering.of(load_directions(path), concept, alpha, seed)
    return replace(steering, source=_source(path, concept, seed))


def load_ablation(path: PathLike | None, concept: str | None, seed: int | None) -> Ablation | None:
    """From the options --ablate, --concept and --random-direction."""
    if path is None:
        if concept is not None or seed is not None:
            raise WtvError("--concept and --random-direction need --ablate FILE.npz.")
        return None
    ablation = Ablation.of(load_directions(path), concept, seed)
    return replace(ablation, source=_source(path, concept, seed))


def _source(path: PathLike, concept: str | None, seed: int | None) -> dict[str, Any]:
    return {"file": str(Path(path).resolve()), "concept": concept, "random_direction": seed}


def replayed(table: pd.DataFrame, model: str, weights: str | None) -> Intervention | None:
    """The steering or ablation behind a table's answers, if this is the model that gave them."""
    if not any(own.get("steering") for own in _records(table, "settings")):
        return None
    this = Origin("the states", model, weights)
    makers = Origin.of_rows(table, "the answers")
    if makers and not any(map(this.is_same_model, makers)):
        log.info(f"Another model gave these answers with changed states. {model} runs as it is.")
        return None
    found = recorded_steering(table)
    if found:
        found.directions.check_model(model, weights)
        kind = "Steering at" if isinstance(found, Steering) else "Ablating from"
        log.info(f"{kind} layer {found.directions.layer}, as when the answers were made.")
    return found


def recorded_steering(table: pd.DataFrame) -> Intervention | None:
    """The steering or ablation under which a table's answers were made, or None.

    The vector is read again from its file, and must have the hash that the answers record.
    """
    settings = _records(table, "settings")
    steerings = [own.get("steering") for own in settings]
    if not any(steerings):
        return None
    recorded = steerings[0] or {}
    if any(other != recorded for other in steerings):
        raise WtvError("These answers were not all steered alike. Give each run a file of its own.")
    if recorded.get("ablated", MEAN) != MEAN:
        raise WtvError("These answers were made with a direction set to zero. Make them again.")
    sources = _records(table, "steering_source")
    if not sources:
        raise WtvError(f"These answers were steered, and name no direction file. {_RECORD_AGAIN}")
    source = sources[0]
    path = Path(source["file"])
    if not path.exists() and Path(path.name).exists():  # the folder of the work has moved
        path = Path(path.name)
    if not path.exists():
        raise WtvError(f"These answers were steered with {path}, which is gone. {_RECORD_AGAIN}")
    steer, ablate = (None, path) if "ablated" in recorded else (path, None)
    found = load_intervention(
        steer, ablate, source.get("concept"), recorded.get("alpha"), source.get("random_direction")
    )
    if found is None or found.identity != recorded:
        raise WtvError(
            f"{path} no longer holds the direction that steered these answers. {_RECORD_AGAIN}"
        )
    return found


def _records(table: pd.DataFrame, column: str) -> list[dict[str, Any]]:
    """A column's JSON objects. A CSV file holds them as text."""
    cells = table[column].tolist() if column in table else []
    records = [cell for cell in cells if isinstance(cell, dict)]
    texts = {cell for cell in cells if isinstance(cell, str) and cell.startswith('{"')}
    return records + [json.loads(text) for text in texts]

"""Directions in a model's states, and the .npz file that keeps them."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wtv.errors import WtvError
from wtv.io.files import PathLike, check_writable, replacing

FORMAT = "wtv-directions-1"


@dataclass(frozen=True)
class Directions:
    """Concepts, which hold at `final` and come with a covariance, or differences of means."""

    model: str
    weights: str  # the checkpoint's fingerprint
    layer: str
    names: list[str]
    probes: np.ndarray  # (n, width): a state's projection is its dot product with one
    vectors: np.ndarray  # (n, width): steering adds alpha times one to the state
    covariance: np.ndarray | None = None  # (width, width), of the unembedding's rows

    def check_model(self, model: str, weights: str | None) -> None:
        if weights != self.weights:
            other = "other weights" if weights else "weights that are not recorded"
            raise WtvError(
                f"These directions are of {self.model}, and mean nothing in {model}, which has "
                f"{other}. Estimate them with that model."
            )

    def check_layer(self, layer: str | None) -> None:
        if layer not in (None, self.layer):
            kind = "These directions" if self.covariance is None else "Concepts and their metric"
            raise WtvError(f"{kind} hold at layer {self.layer} only, not at layer {layer}.")

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        arrays = {name: value for name, value in vars(self).items() if value is not None}
        check_directions_path(path, overwrite)
        with replacing(path, overwrite) as draft, draft.open("wb") as file:
            np.savez(file, format=FORMAT, **arrays)


def is_directions(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".npz"


def check_directions_path(path: PathLike, overwrite: bool) -> None:
    if not is_directions(path):
        raise WtvError(f"Directions are saved as a NumPy archive. End the name {path} in .npz.")
    check_writable(path, overwrite)


def load_directions(path: PathLike) -> Directions:
    try:
        with np.load(path) as file:
            if file["format"] != FORMAT:
                raise KeyError("format")
            return Directions(
                model=str(file["model"]),
                weights=str(file["weights"]),
                layer=str(file["layer"]),
                names=file["names"].tolist(),
                probes=file["probes"],
                vectors=file["vectors"],
                covariance=file.get("covariance"),
            )
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise WtvError(
            f"{path} is not a whole file of directions. `wtv concepts --out` and "
            "`wtv steer --out` write one."
        ) from error

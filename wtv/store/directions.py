"""Directions in a model's states, and the .npz file that keeps them."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wtv.errors import WtvError, listing
from wtv.io.files import PathLike, check_writable, replacing
from wtv.messages import log
from wtv.store.origin import Origin

FORMAT = "wtv-directions-1"


@dataclass(frozen=True)
class Directions:
    """Concepts, which hold at `final` and come with a covariance; differences of means; probes."""

    model: str
    weights: str | None  # the checkpoint's fingerprint
    layer: str
    names: list[str]
    probes: np.ndarray  # (n, width): a state's projection is its dot product with one
    vectors: np.ndarray  # (n, width): steering adds alpha times one, and ablation removes it
    covariance: np.ndarray | None = None  # (width, width), of the unembedding's rows
    pool: str | None = None  # of the states that gave them; concepts come from no states

    @property
    def origin(self) -> Origin:
        return Origin("these directions", self.model or None, self.weights, self.pool)

    def check_model(self, model: str, weights: str | None) -> None:
        self.check_origin(Origin("the states", model, weights))

    def check_origin(self, states: Origin) -> None:
        advice = "Directions mean nothing in another model. Estimate them with that one."
        self.origin.require_same_model(states, advice)
        if not (self.weights and states.weights) and not (self.model and states.model):
            log.warning(f"Nothing says whether these directions and {states.what} share a model.")

    def check_layer(self, layer: str | None) -> None:
        if layer not in (None, self.layer):
            kind = "These directions" if self.covariance is None else "Concepts and their metric"
            raise WtvError(f"{kind} hold at layer {self.layer} only, not at layer {layer}.")

    def check_width(self, width: int) -> None:
        if width != self.probes.shape[1]:
            raise WtvError(
                f"These directions are {self.probes.shape[1]:,} wide, and the states at layer "
                f"{self.layer} are {width:,} wide. They are of another model."
            )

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
    """A user's own file needs `names`, `layer`, `model`, and `probes` or `vectors`."""
    arrays = _arrays(path)
    if str(arrays.get("format", FORMAT)) != FORMAT:
        raise WtvError(f"{path} has the format {arrays['format']}, not {FORMAT}. Upgrade wtv.")
    for one, other in (("probes", "vectors"), ("vectors", "probes")):
        if other in arrays:
            arrays.setdefault(one, arrays[other])
    if lacking := [name for name in ("names", "layer", "model", "vectors") if name not in arrays]:
        raise WtvError(f"{path} is not a whole file of directions: it lacks {listing(lacking)}.")
    names = np.atleast_1d(arrays["names"]).astype(str).tolist()
    probes, vectors = (np.atleast_2d(arrays[name]) for name in ("probes", "vectors"))
    for each in (probes, vectors):
        are_numbers = each.dtype.kind in "fiu" and np.isfinite(each).all()
        if not are_numbers or each.shape != (len(names), probes.shape[-1]):
            raise WtvError(
                f"{path}: `probes` and `vectors` need one row of finite numbers for each of the "
                f"{len(names)} names. Their shapes are {probes.shape} and {vectors.shape}."
            )

    def text(name: str) -> str:
        return "".join(np.ravel(arrays.get(name, "")).astype(str))

    return Directions(
        model=text("model"),
        weights=text("weights") or None,
        layer=text("layer"),
        names=names,
        probes=probes,
        vectors=vectors,
        covariance=arrays.get("covariance"),
        pool=text("pool") or None,
    )


def _arrays(path: PathLike) -> dict[str, np.ndarray]:
    try:
        with np.load(path) as file:
            return dict(file)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise WtvError(
            f"{path} is not a whole file of directions, or holds Python objects. The --out of "
            "`wtv concepts`, `wtv probe` and `wtv steer` writes one."
        ) from error

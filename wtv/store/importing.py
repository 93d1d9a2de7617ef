"""Vectors made elsewhere become a dump."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Literal

import h5py
import numpy as np

from wtv.errors import WtvError, listing
from wtv.io.files import PathLike, check_writable
from wtv.io.formats import Source
from wtv.keywords import public
from wtv.messages import log
from wtv.options import Range, as_list
from wtv.problems.read import read_problems
from wtv.problems.selection import Where
from wtv.problems.table import Problems
from wtv.problems.tokens import Tokens
from wtv.store.schema import to_float32
from wtv.store.whole import write_dump

SAFETENSORS_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class _Layer:
    """One layer of a stored array as (rows, width), read only when it is sliced."""

    def __init__(self, array: Any, before: tuple[Any, ...] = (), after: tuple[Any, ...] = ()):
        self.array, self.before, self.after = array, before, after
        self.shape = (array.shape[len(before)], array.shape[-1])
        self.dtype = np.dtype(array.dtype).newbyteorder("<")

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.ascontiguousarray(self.array[(*self.before, rows, *self.after)], self.dtype)


@public
def import_vectors(
    vectors: PathLike,
    *,
    problems: Source | Problems,
    out: PathLike,
    key: str | Sequence[str] = (),
    layer_axis: Annotated[int, Range(0, 1)] | None = None,
    pool: Literal["mean", "last", "problem_last", "response_mean", "response_last"] = "mean",
    model: str | None = None,
    column: Sequence[str] | Mapping[str, str] = (),
    where: Where = (),
    overwrite: bool = False,
) -> Path:
    """Make a dump of vectors from elsewhere.

    Values keep their type and every bit.

    Args:
        vectors: A .npy, .npz, .safetensors or HDF5 file. It holds an array (problems, width) for
            each layer, or one array with an axis of layers, or, as ELMo writes it, an array of
            tokens for each problem.
        problems (INPUT): The problems. Those that `where` takes are in the order of the vectors.
        out (DUMP.h5): The dump to write.
        key: The array to take, if the file has several.
        layer_axis: The axis of the layers in a 3-D array, if that is unclear.
        pool: What the vectors are.
        model: The model's name, for the record. Default: the file's.

    Returns:
        The dump's path.
    """
    path, out = Path(vectors), check_writable(out, overwrite)
    keys = tuple(as_list(key))
    problems = read_problems(problems, column=column, where=where)
    extras: dict[str, Any] = {}
    with ExitStack() as stack:
        arrays = _chosen(_float_arrays(path, stack), keys, path)
        if _one_a_problem(arrays, len(problems)):
            states, extras = _from_sentences(arrays, problems)
        else:
            states = {pool: _layers(arrays, len(problems), layer_axis, path)}
        attrs = {"imported_from": path.name}
        name = model or path.stem
        write_dump(out, problems, states, model=name, attrs=attrs, overwrite=overwrite, **extras)
    return out


def _float_arrays(path: Path, stack: ExitStack) -> dict[str, Any]:
    """The file's arrays of floats that have two axes or three, by name."""
    suffix, arrays = path.suffix.lower(), dict[str, Any]()
    if not path.is_file():
        raise WtvError(f"There is no file at {path}.")
    if suffix == ".safetensors":
        return {name: a for name, a in _safetensors(path).items() if a.ndim in (2, 3)}
    if suffix in (".npy", ".npz"):
        try:
            loaded = np.load(path, mmap_mode="r", allow_pickle=False)
            many = isinstance(loaded, Mapping)
            arrays = dict(stack.enter_context(loaded)) if many else {"0": loaded}
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise WtvError(
                f"{path} is not a sound NumPy file of numbers. Save it again."
            ) from error
    elif h5py.is_hdf5(path):
        stack.enter_context(h5py.File(path, "r", locking=False)).visititems(arrays.__setitem__)
    else:
        raise WtvError(f"{path} is not a .npy, .npz, .safetensors or HDF5 file. Save it as one.")
    return {
        name: array
        for name, array in arrays.items()
        if getattr(array, "ndim", 0) in (2, 3) and array.dtype.str[1:] in ("f2", "f4", "f8")
    }


def _safetensors(path: Path) -> dict[str, np.ndarray]:
    from safetensors import SafetensorError, deserialize

    try:  # its NumPy loader knows no bfloat16
        tensors = deserialize(path.read_bytes())
    except SafetensorError as error:
        raise WtvError(f"{path} is not a sound safetensors file ({error}).") from error
    return {
        name: np.frombuffer(each["data"], SAFETENSORS_TYPES[each["dtype"]]).reshape(each["shape"])
        for name, each in tensors
        if each["dtype"] in SAFETENSORS_TYPES
    }


def _chosen(arrays: dict[str, Any], keys: tuple[str, ...], path: Path) -> dict[str, Any]:
    arrays = {name: array for name, array in arrays.items() if 0 not in array.shape}
    if not arrays:
        raise WtvError(f"{path} holds no floating-point array of shape (problems, width).")
    keys = tuple(key if key in arrays else key.strip("/") for key in keys)
    if missing := [key for key in keys if key not in arrays]:
        raise WtvError(f"{path} has no vectors called {missing[0]!r}, only {listing(arrays)}.")
    return {key: arrays[key] for key in keys} or arrays


def _one_a_problem(arrays: dict[str, Any], count: int) -> bool:
    """Whether this is ELMo's layout: arrays "0", "1", ..., each with one text's tokens."""
    layers = all(array.ndim == 2 and array.shape[0] == count for array in arrays.values())
    return count > 1 and set(arrays) == set(map(str, range(count))) and not layers


def _layers(arrays: dict[str, Any], count: int, axis: int | None, path: Path) -> dict[str, Any]:
    for name, array in arrays.items():
        if count not in array.shape[:-1] or (array.ndim == 3 and len(arrays) > 1):
            among = f" Choose with --key among {listing(arrays)}." if len(arrays) > 1 else ""
            raise WtvError(
                f"{path}: {'its array' if len(arrays) == 1 else name} has the shape {array.shape}, "
                f"but {count:,} problems need ({count}, width) for each layer, or one array "
                f"({count}, layers, width).{among}"
            )
    if array.ndim == 2:
        return {layer: _Layer(arrays[name]) for layer, name in _layer_names(arrays, path).items()}
    fitting = [each for each in (0, 1) if array.shape[1 - each] == count and axis in (None, each)]
    if len(fitting) != 1:
        raise WtvError(
            f"{path} has the shape {array.shape} for {count:,} problems. Say which axis holds the "
            "layers: --layer-axis 0 or --layer-axis 1."
        )
    if fitting == [0]:
        return {str(n): _Layer(array, before=(n,)) for n in range(array.shape[0])}
    return {str(n): _Layer(array, after=(n,)) for n in range(array.shape[1])}


def _layer_names(arrays: dict[str, Any], path: Path) -> dict[str, str]:
    """The array of each layer, in order. `layer_7` is layer 7, and a lone array layer 0."""
    layers = {}
    for name in arrays:
        numbers = re.findall(r"(?<!\d)\d{1,4}(?!\d)", name)
        if name.lower() in ("embed", "final"):
            layers[name.lower()] = name
        elif len(numbers) == 1 and (len(arrays) > 1 or name.isdigit() or "layer" in name.lower()):
            layers[str(int(numbers[0]))] = name
    if len(arrays) == 1:
        return layers or {"0": next(iter(arrays))}
    if len(layers) < len(arrays):
        raise WtvError(
            f"{path} holds {listing(arrays)}, whose names do not number the layers. "
            "Choose one with --key, or name them layer_0, layer_1 and so on."
        )
    ends = {"embed": -1, "final": 10_000}
    return dict(sorted(layers.items(), key=lambda item: ends.get(item[0]) or int(item[0])))


def _from_sentences(
    arrays: dict[str, Any], problems: Problems
) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """Pools from one array a problem, (tokens, width) or (layers, tokens, width)."""
    each = [np.asarray(arrays[str(row)]) for row in range(len(problems))]
    each = [array if array.ndim == 3 else array[None] for array in each]
    if len({(len(array), array.shape[2]) for array in each}) > 1:
        raise WtvError("The problems' arrays differ in their number of layers or in width.")
    layers = {str(n): [array[n] for array in each] for n in range(len(each[0]))}
    states = {
        "mean": {n: np.array([_mean(rows) for rows in texts]) for n, texts in layers.items()},
        "last": {n: np.array([rows[-1] for rows in texts]) for n, texts in layers.items()},
    }
    words = [text.split() for text in problems.texts]
    if [len(text) for text in words] != [array.shape[1] for array in each]:
        log.warning("The tokens are not the problems' words, so only mean and last are kept.")
        return states, {}
    ids: dict[str, int] = {}
    tokens = Tokens.join([[ids.setdefault(word, len(ids)) for word in text] for text in words])
    states["tokens"] = {name: np.concatenate(texts) for name, texts in layers.items()}
    return states, {"tokens": tokens, "vocabulary": dict(enumerate(ids))}


def _mean(rows: np.ndarray) -> np.ndarray:
    return to_float32(rows).mean(axis=0)

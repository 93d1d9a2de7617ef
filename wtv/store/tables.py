"""Tables and other arrays that are written once, each with a checksum."""

import hashlib
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from wtv.errors import WtvError
from wtv.store.schema import checksum

if TYPE_CHECKING:
    import pandas as pd


def damaged(filename: object, what: str) -> WtvError:
    return WtvError(
        f"{filename} is damaged: {what}. Restore it from a copy, or extract it again with "
        "--overwrite."
    )


def put(group: h5py.Group, name: str, values: np.ndarray) -> h5py.Dataset:
    dtype = h5py.string_dtype() if values.dtype == object else values.dtype
    dataset = group.create_dataset(name, data=values, dtype=dtype)
    dataset.attrs["crc32"] = checksum(values)
    return dataset


def get(group: h5py.Group, name: str) -> np.ndarray:
    dataset = group[name]
    values = dataset[()]
    if checksum(values) != dataset.attrs["crc32"]:
        raise damaged(group.file.filename, f"{dataset.name} fails its checksum")
    return strings([value.decode() for value in values]) if values.dtype == object else values


def strings(values: Sequence[str]) -> np.ndarray:
    return np.array(values, dtype=object)


def _jsonable(value: Any) -> Any:
    import pandas as pd

    if value is pd.NA or value is pd.NaT:
        return None
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _is_plain_text(value: Any) -> bool:
    """HDF5 strings end at a zero byte, and UTF-8 has no lone surrogates."""
    return (
        isinstance(value, str)
        and "\0" not in value
        and value.encode(errors="ignore").decode() == value
    )


def _encode(column: "pd.Series") -> tuple[str, np.ndarray]:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return "number", column.to_numpy()
    values = column.tolist()
    if all(map(_is_plain_text, values)):
        return "text", strings(values)
    values = [None if isinstance(value, float) and value != value else value for value in values]
    return "json", strings([json.dumps(value, default=_jsonable) for value in values])


def put_table(group: h5py.Group, table: "pd.DataFrame") -> None:
    """Columns go by position, because a user's names need not be valid in HDF5."""
    for position in range(table.shape[1]):
        encoding, values = _encode(table.iloc[:, position])
        put(group, str(position), values).attrs["encoding"] = encoding
    put(group, "names", strings([str(name).replace("\0", "\ufffd") for name in table.columns]))


def get_table(group: h5py.Group) -> "pd.DataFrame":
    import pandas as pd

    names, columns = get(group, "names"), {}
    for position in range(len(names)):
        values, encoding = get(group, str(position)), group[str(position)].attrs["encoding"]
        if encoding not in ("number", "text", "json"):
            raise damaged(group.file.filename, f"{group.name}/{position} has no known encoding")
        if encoding == "json":
            columns[position] = pd.Series([json.loads(value) for value in values], dtype=object)
        else:
            columns[position] = pd.Series(values)
    return pd.DataFrame(columns).set_axis(list(names), axis=1)


def table_digest(table: "pd.DataFrame") -> str:
    """SHA-256 of a table's names and values."""
    digest = hashlib.sha256(json.dumps(list(map(str, table.columns))).encode())
    for position in range(table.shape[1]):
        for value in _encode(table.iloc[:, position])[1]:
            digest.update(f"{value}\0".encode())
    return digest.hexdigest()

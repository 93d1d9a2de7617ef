"""Hugging Face data sets, on the hub or in a folder: `NAME[:CONFIG][:SPLIT]`.

The `datasets` library finds and downloads the files, but does not parse them: it would turn
the answer `007` into 7 and `NA` into nothing.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from wtv.errors import WtvError, listing, require
from wtv.io.identity import digest
from wtv.messages import log

_NAME = re.compile(r"[\w][\w.-]*/[\w.-]+")


def is_dataset(source: str) -> bool:
    """Whether a source that is no file names a data set, and is not just a mistyped path."""
    name = source.partition(":")[0]
    return Path(name).is_dir() or bool(_NAME.fullmatch(name) and not Path(name).parent.exists())


def dataset_files(source: str) -> list[Path]:
    """The local paths of the files of one split."""
    name, *wanted = [source] if Path(source).is_dir() else source.split(":")
    if Path(name, "dataset_dict.json").exists():  # several splits, written by `save_to_disk`
        splits = _listed(Path(name, "dataset_dict.json"), "splits")
        return dataset_files(str(Path(name, _choose(source, "split", splits, wanted))))
    if Path(name, "state.json").exists():  # one. The folder may still hold an earlier save's shards
        return [Path(name, f["filename"]) for f in _listed(Path(name, "state.json"), "_data_files")]
    if Path(name).is_dir():
        return _resolved(source, name, wanted)
    from huggingface_hub import constants

    # `datasets` cannot find a split's files without the hub, so they are noted for that case.
    note = Path(constants.HF_ASSETS_CACHE, "wtv", "data-sets", f"{digest(source)}.json")
    try:
        paths = _resolved(source, name, list(wanted))
    except WtvError as error:
        # Without a cause, the hub has answered, and the source names none of its splits.
        if error.__cause__ is None or not (paths := _cached(source, name, wanted, note)):
            raise
        log.warning(f"The hub does not give {source}. Reading its {len(paths)} cached files.")
        return paths
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps(list(map(str, paths))), encoding="utf-8")
    return paths


def _cached(source: str, name: str, wanted: list[str], note: Path) -> list[Path]:
    """The files of the last reading, or else those that `hf download` has fetched, or none."""
    from huggingface_hub import snapshot_download

    with suppress(OSError, ValueError):
        paths = list(map(Path, json.loads(note.read_bytes())))
        if all(path.is_file() for path in paths):
            return paths
    with suppress(OSError, ValueError):
        folder = snapshot_download(name, repo_type="dataset", local_files_only=True)
        return _resolved(source, str(folder), wanted)
    return []


def _resolved(source: str, name: str, wanted: list[str]) -> list[Path]:
    """The files of the config and split that `wanted` names. Those on the hub are fetched."""
    datasets = require("datasets", "files")
    try:
        config = _choose(source, "config", datasets.get_dataset_config_names(name), wanted)
        files = datasets.load_dataset_builder(name, config).config.data_files or {}
        urls = {str(split): own for split, own in files.items()}
        split = _choose(source, "split", urls, wanted)
        if wanted:
            raise WtvError(f"{name} has no config or split {wanted[0]}. It has {config}:{split}.")
        paths: Any = datasets.DownloadManager().download(list(urls[split]))
    except WtvError:
        raise
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise WtvError(f"{source} is neither a file nor a readable data set: {error}") from error
    return [Path(path) for path in paths]


def _listed(path: Path, field: str) -> list[Any]:
    try:
        return list(json.loads(path.read_bytes())[field])
    except (ValueError, KeyError, TypeError) as error:
        raise WtvError(f"{path} is not as `save_to_disk` writes it. Save the set again.") from error


def with_class_names(batch: pa.RecordBatch) -> pa.RecordBatch:
    """A `ClassLabel` column is stored as indices, and its names in the table's metadata."""
    described = json.loads((batch.schema.metadata or {}).get(b"huggingface", "{}"))
    for name, feature in described.get("info", {}).get("features", {}).items():
        is_label = isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        if is_label and name in batch.schema.names and pa.types.is_integer(batch[name].type):
            names = dict(enumerate(feature.get("names", ())))  # -1 stands for no label
            labels = pa.array(map(names.get, batch[name].to_pylist()), pa.string())
            batch = batch.set_column(batch.schema.get_field_index(name), name, labels)
    return batch


def _choose(source: str, kind: str, offered: Collection[str], wanted: list[str]) -> str:
    """The config or split that the user named (it is taken off `wanted`), or the only one."""
    if wanted and wanted[0] in offered:
        return wanted.pop(0)
    if len(offered) != 1:
        raise WtvError(
            f"{source} needs a {kind}, one of: {listing(offered, 30)}. "
            "Write the input as NAME:CONFIG:SPLIT, leaving out a part that has no choice."
        )
    return next(iter(offered))

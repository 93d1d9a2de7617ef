"""Hugging Face data sets, on the hub or in a folder: `NAME[:CONFIG][:SPLIT]`.

The `datasets` library finds and downloads the files, but does not parse them: it would turn
the answer `007` into 7 and `NA` into nothing.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from wtv.errors import WtvError, listing, require

_NAME = re.compile(r"[\w][\w.-]*/[\w.-]+")


def is_dataset(source: str) -> bool:
    """Whether a source that is no file names a data set, and is not just a mistyped path."""
    name = source.partition(":")[0]
    return Path(name).is_dir() or bool(_NAME.fullmatch(name) and not Path(name).parent.exists())


def dataset_files(source: str) -> list[Path]:
    """The local paths of the files of one split."""
    if Path(source, "state.json").exists():  # one split, written by `save_to_disk`
        return sorted(Path(source).glob("data-*.arrow"))
    datasets = require("datasets", "files")
    name, *wanted = [source] if Path(source).is_dir() else source.split(":")
    try:
        config = _choose(source, "config", datasets.get_dataset_config_names(name), wanted)
        files = datasets.load_dataset_builder(name, config).config.data_files or {}
        splits = {str(split): urls for split, urls in files.items()}
        split = _choose(source, "split", splits, wanted)
        if wanted:
            raise WtvError(f"{name} has no config or split {wanted[0]}. It has {config}:{split}.")
        paths: Any = datasets.DownloadManager().download(list(splits[split]))
    except WtvError:
        raise
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise WtvError(f"{source} is neither a file nor a readable data set: {error}") from error
    return [Path(path) for path in paths]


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

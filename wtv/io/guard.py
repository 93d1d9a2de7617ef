"""The one guard on files: no output of a command is one of its inputs, or another output."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from wtv.errors import WtvError

P = ParamSpec("P")
R = TypeVar("R")

# The keywords that name what a command writes. Every other one may name something that it reads.
OUTPUTS = ("out", "plot", "states", "write_batch", "coordinates", "view", "report")
# What is read from a folder of shards, of word pairs or of weights.
READ_IN_FOLDERS = {".json", ".jsonl", ".csv", ".tsv", ".txt", ".parquet", ".arrow", ".safetensors"}
MOST_NAMES = 1000  # a longer list holds problems, and not the names of files


def guarded(function: Callable[P, R]) -> Callable[P, R]:
    """Every public function that writes wears this. It refuses before any work starts."""
    signature = inspect.signature(function)

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        given = signature.bind(*args, **kwargs).arguments
        outputs = {name: Path(given[name]) for name in OUTPUTS if given.get(name)}
        for name, output in outputs.items():
            others = [value for other, value in given.items() if other != name]
            require_apart(output, others, "--" + name.replace("_", "-"))
        return function(*args, **kwargs)

    return wrapper


def require_apart(output: Path, others: Sequence[Any], named_by: str) -> None:
    """Refuse an output that is one of `others` under any name, or that one of them holds.

    A command calls this itself for the files whose names it derives, such as those in a folder.
    """
    for other in (path for value in others for path in _paths(value)):
        if _is_same(output, other) or _is_read_from(output, other):
            raise WtvError(
                f"{named_by} would write over {output}, which this command also uses as {other}. "
                "Choose another name."
            )


def output_folder(out: str | os.PathLike[str], names: Sequence[str], inputs: Sequence[Any]) -> Path:
    """Make the folder of `--out`, unless one of the files `names` in it would replace an input."""
    folder = Path(out)
    if folder.exists() and not folder.is_dir():
        raise WtvError(f"{folder} is a file. --out names a folder.")
    for name in names:
        require_apart(folder / name, inputs, "--out")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _paths(value: Any) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        if (text := str(value)) and "\0" not in text and text.isprintable():
            yield text
    elif isinstance(value, Mapping):
        yield from _paths(list(value.values()))
    elif isinstance(value, list | tuple):
        for each in value[:MOST_NAMES]:
            yield from _paths(each)
    elif isinstance(path := getattr(value, "path", None), Path):  # an open dump
        yield str(path)


def _is_same(output: Path, other: str) -> bool:
    if os.path.exists(output) and os.path.exists(other):
        return os.path.samefile(output, other)
    return os.path.realpath(output) == os.path.realpath(other)


def _is_read_from(output: Path, folder: str) -> bool:
    if not (os.path.isdir(folder) and output.is_file()):
        return False
    return output.suffix.lower() in READ_IN_FOLDERS and output.parent.samefile(folder)

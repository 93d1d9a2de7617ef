"""The one guard on files: no output of a command is one of its inputs, or another output."""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from wtv.errors import WtvError
from wtv.io.written import written_in

P = ParamSpec("P")
R = TypeVar("R")

# The keywords that name what a command writes.
OUTPUTS = ("out", "plot", "states", "write_batch", "coordinates", "view", "report", "clean")
# A keyword may name a file if its name or its annotation says so. Any other text is no path.
NAMES_A_MODEL = re.compile("ModelLike|ModelSource|^tokenizer ")
NAMES_A_FILE = re.compile(f"PathLike|Source|Graded|DumpLike|^input |{NAMES_A_MODEL.pattern}")
READ_IN_MODELS = {".json", ".txt", ".jinja", ".safetensors"}
READ_IN_DATA = {".json", ".jsonl", ".csv", ".tsv", ".txt", ".parquet", ".arrow"}
MOST_NAMES = 1000  # a longer list holds problems, and not the names of files


def guarded(function: Callable[P, R]) -> Callable[P, R]:
    """Every public function that writes wears this. It refuses before any work starts."""
    signature = inspect.signature(function)
    described = {name: f"{name} {each.annotation}" for name, each in signature.parameters.items()}
    files = [name for name, text in described.items() if NAMES_A_FILE.search(text)]
    models = {name for name in files if NAMES_A_MODEL.search(described[name])}

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        given = signature.bind(*args, **kwargs).arguments
        served = ("model", "judge") if given.get("base_url") else ()  # names, and no folders
        for name in filter(given.get, OUTPUTS):
            output, option = Path(given[name]), "--" + name.replace("_", "-")
            for other in (each for each in files if each not in (name, *served)):
                require_distinct(output, [given.get(other)], option)
                for folder in filter(os.path.isdir, _paths(given.get(other))):
                    _require_unread(output, Path(folder), option, other in models)
        return function(*args, **kwargs)

    return wrapper


def require_distinct(output: Path, others: Sequence[Any], option: str) -> None:
    """Refuse an output that is one of `others`, under any of its names."""
    for other in _paths(others):
        if _is_same(output, other):
            raise WtvError(
                f"{option} would write over {output}, which this command also uses as {other}. "
                "Choose another name."
            )


def _require_unread(output: Path, folder: Path, option: str, is_model: bool) -> None:
    """Refuse a file that the command reads as a part of `folder`, or would on its next run."""
    suffix, parents = output.suffix.lower(), output.resolve().parents
    if folder.resolve() not in parents:
        return
    if is_model:
        is_read = suffix in READ_IN_MODELS and output.is_file() and parents[0].samefile(folder)
    elif written := written_in(folder):  # the results of another command
        is_read = output.name in written
    else:
        is_read = suffix in READ_IN_DATA
    if is_read:
        raise WtvError(
            f"{option} would write over or add to the input {folder}, since {output} lies in it. "
            "Choose a place outside it."
        )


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

"""`wtv overlap`: which of a benchmark's problems are in a training set?"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from wtv.engine.model.source import ModelLike, ModelSource, open_model
from wtv.errors import WtvError, listing
from wtv.io.export import check_table_path, plain, write_table
from wtv.io.files import PathLike, check_writable
from wtv.io.folder import OutputFolder
from wtv.io.formats import Source
from wtv.io.guard import require_distinct
from wtv.io.identity import Identity, digest
from wtv.jobs.handle.local import LocalHandle
from wtv.jobs.overlap.cleaning import Cleaning, write_clean
from wtv.jobs.overlap.embeddings import similarities
from wtv.jobs.overlap.files import PIECE_BYTES, Piece, pieces_of, short_names, training_files
from wtv.jobs.overlap.result import Overlap, overlap_of, write_overlap_page
from wtv.jobs.overlap.search import Found, search, settle, summed
from wtv.jobs.resumable import ResumableMap
from wtv.jobs.workers import on_cores, run_job
from wtv.keywords import public
from wtv.labels.matching.matcher import texts_of
from wtv.labels.matching.verdict import FACTORS
from wtv.options import ModelOptions, as_list
from wtv.problems.read import read_problems
from wtv.problems.selection import Where
from wtv.problems.table import Problems

IN_MEMORY = "the training data"


@public
def overlap(
    benchmark: Source,
    training: Source | Sequence[PathLike],
    *,
    out: PathLike | None = None,
    clean: PathLike | None = None,
    report: PathLike | None = None,
    field: str | Sequence[str] = (),
    model: ModelLike | None = None,
    column: Sequence[str] | Mapping[str, str] = (),
    where: Where = (),
    limit: int | None = None,
    overwrite: bool = False,
) -> Overlap:
    """Find a benchmark's problems in training data, also where they are reworded.

    Each problem is verbatim, reworded, other numbers or none. No model is needed.

    Args:
        benchmark: The problems, as a file, a folder or a hub data set. In Python, also a DataFrame
            or a list.
        training: Any number of files, folders, patterns and hub data sets. Text formats may be
            compressed. In Python, also a DataFrame, or a list of rows or texts.
        out (LABELS.jsonl): Write each problem's verdict and closest match. With it, a stopped
            search resumes.
        clean (FOLDER): Write the training files without the matching rows.
        report (FILE.html): Write a page with each pair side by side.
        field (NAME): Search only this field of the training rows. Default: all.
        model (EMBEDDER): Weigh the doubtful rewordings by this model's embeddings too.
    """
    problems = read_problems(benchmark, column=column, where=where, limit=limit)
    fields = tuple(as_list(field))
    embedder = open_model(model, ModelOptions(), head=False) if model else None
    job = partial(_overlap, problems, training, fields, embedder, out, clean, report, overwrite)
    return run_job(job, [LocalHandle(embedder)] if embedder else [])


def _overlap(
    problems: Problems,
    training: Source | Sequence[PathLike],
    fields: tuple[str, ...],
    embedder: ModelSource | None,
    out: PathLike | None,
    clean: PathLike | None,
    report: PathLike | None,
    overwrite: bool,
) -> Overlap:
    texts = texts_of(problems)
    distinct = {text: n for n, text in enumerate(dict.fromkeys(texts))}
    settings = {"input": digest(texts), "fields": fields, "factors": FACTORS}
    # With a model, this also refuses a wrong name before the search.
    identity = replace(embedder.identity if embedder else Identity(), settings=settings)
    outputs = [Path(path) for path in (out, report, clean and Path(clean, ".search")) if path]
    with _as_files(training, clean) as (files, names):
        if out:
            check_table_path(out, overwrite)
        if report:
            check_writable(report, overwrite)
        for output in outputs:
            require_distinct(output, files, "--out or --report")
        folder = OutputFolder(clean, short_names(files), files) if clean else None
        for name in folder.names if folder and not Path(f"{outputs[0]}.partial").exists() else ():
            check_writable(Path(clean or "", name), overwrite)
        pieces = [piece for path in files for piece in pieces_of(path)]
        # Starting the processes takes as long as a search of one piece.
        cores = -1 if sum(path.stat().st_size for path in files) > PIECE_BYTES else 1
        work = partial(
            on_cores, partial(search, tuple(distinct), fields, bool(embedder)), cores=cores
        )
        with ResumableMap.until_written(outputs, overwrite) as stored:
            results = stored.map(work, pieces, identity, "pieces", lambda own: not own["broken"])
            if embedder:
                pairs = (tuple(pair) for own in results.values() for pair, *_ in own["doubtful"])
                similarity = stored.map(partial(similarities, embedder), pairs, identity, "pairs")
                results = {piece: settle(own, similarity) for piece, own in results.items()}
            found = summed(results)
            _require_text(found, fields)
            result = overlap_of(problems, [distinct[text] for text in texts], found, names)
            if folder:
                with folder.writing():
                    jobs = _cleanings(folder, pieces, found)
                    stored.map(partial(on_cores, write_clean, cores=cores), jobs, identity, "files")
            if report:
                title = problems.name or "The benchmark", listing((Path(n).name for n in names), 2)
                write_overlap_page(result, report, *title)
            if out:
                write_table(result.table, out, overwrite)
    return result


@contextmanager
def _as_files(
    training: Source | Sequence[PathLike], clean: PathLike | None
) -> Iterator[tuple[list[Path], list[str]]]:
    """The training files, and their names. Rows in memory are searched in a temporary file."""
    items = [training] if isinstance(training, str | os.PathLike) else training
    rows: list[Any] = list(items.to_dict("records") if isinstance(items, pd.DataFrame) else items)
    if rows and all(map(_is_path, rows)):
        for source in rows if clean else ():
            if Path(clean or "").resolve().is_relative_to(Path(source).resolve()):
                raise WtvError(f"--clean {clean} lies in the training data {source}. Move it out.")
        files = training_files(rows)
        yield files, list(map(str, files))
        return
    with TemporaryDirectory(prefix="wtv-") as folder:
        path = Path(folder, "training.jsonl")
        with path.open("w") as file:
            file.writelines(json.dumps(plain(row), default=str) + "\n" for row in rows)
        yield [path], [IN_MEMORY]


def _is_path(item: object) -> bool:
    """A string is a text if it is no file, and has a space or a character of a wider script."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    return os.path.exists(item) or (item.isascii() and " " not in item)


def _require_text(found: Found, fields: tuple[str, ...]) -> None:
    """`none` for every problem would be a false reassurance."""
    if not found.searched.total():
        broken = "".join(f" {path} is damaged {why}." for path, why in found.broken.items())
        damaged = f" {found.named[0]} is not valid JSON." if found.named else ""
        advice = (
            f" Has it the field {listing(fields)}?" if fields else " Token ids are not searched."
        )
        raise WtvError(f"The training data has no text to search.{broken + damaged or advice}")


def _cleanings(folder: OutputFolder, pieces: list[Piece], found: Found) -> list[Cleaning]:
    """A file that could not be searched to its end is left out, since it may hold more matches."""
    wholes = {piece.path: piece._replace(start=0, stop=None) for piece in pieces}
    return [
        Cleaning(whole, str(folder / name), tuple(found.matched[path]))
        for (path, whole), name in zip(wholes.items(), folder.names, strict=True)
        if path not in found.broken
    ]

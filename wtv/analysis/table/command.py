"""Graded files, audits, studies and overlaps, gathered into one table of models by benchmarks."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from wtv.analysis.accuracy.command import Request, compare_runs
from wtv.analysis.benchmarks import (
    benchmark_names,
    group_by_benchmark,
    originals_of,
    with_model_names,
)
from wtv.analysis.runs import Run, read_runs, with_distinct_names
from wtv.analysis.table.result import Table
from wtv.answers.answer import Record
from wtv.errors import WtvError, listing
from wtv.io.export import SUFFIXES, write_table
from wtv.io.files import PathLike, check_writable, replacing
from wtv.io.formats import Source
from wtv.io.written import written_in
from wtv.keywords import public
from wtv.options import as_list
from wtv.problems.keys import text_key
from wtv.problems.loading import read_raw, read_table
from wtv.problems.names import role_of
from wtv.problems.selection import Where
from wtv.store.origin import Origin

TYPESET = {".tex": Table.latex, ".md": Table.markdown}


@dataclass(frozen=True, eq=False)
class _Evidence:
    """An audit or a study of one model, or an overlap, which is about no model."""

    source: str
    rows: pd.DataFrame  # one a problem
    origin: Origin | None = None
    figures: Record = field(default_factory=dict)
    benchmark: str | None = None


@public
def table(
    results: Source | Sequence[Source],
    *,
    out: PathLike | None = None,
    rename: Sequence[str] | Mapping[str, str] = (),
    column: Sequence[str] | Mapping[str, str] = (),
    where: Where = (),
    overwrite: bool = False,
) -> Table:
    """Gather results into a table of models by benchmarks.

    Each model is compared with the first.

    Args:
        results: Graded files, the folders of audits and studies, and the labels of overlaps.
        out (TABLE): Write the table as .tex, .md or .csv.
        rename (OLD=NEW): Print a model or a benchmark under another name. In Python, also a dict.
    """
    if out and check_writable(out, overwrite).suffix.lower() not in (*TYPESET, *SUFFIXES):
        raise WtvError(f"Cannot write a table to {out}. End the name in .tex, .md or .csv.")
    if not isinstance(rename, Mapping):
        rename = dict(item.rpartition("=")[::2] for item in as_list(rename))
    sources = [results] if isinstance(results, str | os.PathLike | pd.DataFrame) else results
    found = [part for source in sources for part in _read(source, column, where)]
    if not found:
        raise WtvError("Give at least one result.")
    records = _records(found, rename, Request(by="overall", column=column, where=where))
    result = Table.of(pd.DataFrame(records), listing(_as_typed(where)))
    if out and (typeset := TYPESET.get(Path(out).suffix.lower())):
        with replacing(out, overwrite) as draft:
            draft.write_text(typeset(result), encoding="utf-8")
    elif out:
        write_table(result.table, out, overwrite)
    return result


def _as_typed(where: Where) -> list[str]:
    return [f"{k}={v}" for k, v in where.items()] if isinstance(where, Mapping) else as_list(where)


def _read(
    source: Any, column: Sequence[str] | Mapping[str, str], where: Where
) -> Iterator[Run | _Evidence]:
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path and path.name in ("audit.json", "study.json", "scores.jsonl"):
        path = path.parent
    if path and (path / "study.json").exists() and (path / "places.jsonl").exists():
        yield from _study(path)
    elif path and (path / "audit.json").exists() and (path / "scores.jsonl").exists():
        yield _audit(path)
    elif path and path.is_dir() and written_in(path):
        raise WtvError(f"{path} holds no finished audit or study.")
    elif "overlap" in (names := read_raw(source, limit=1).columns) and not any(
        role_of(name) == "response" or name == "correct" for name in names
    ):
        yield _Evidence(str(path or "overlap"), _with_texts(source))
    else:
        yield from read_runs([source], column, where)


def _study(folder: Path) -> Iterator[Run | _Evidence]:
    run = read_runs(folder / "graded.jsonl", ())[0]
    places = read_table(folder / "places.jsonl")
    recalled = places["recalled"].dropna()
    counts = {"recalled": int(recalled.sum()), "tested": len(recalled)}
    yield from (run, _Evidence(str(folder), places[["problem"]], run.origin, counts))
    if (folder / "audit/scores.jsonl").exists():  # that stage may have been left out
        yield _audit(folder / "audit")


def _audit(folder: Path) -> _Evidence:
    summary = json.loads((folder / "audit.json").read_bytes())
    rows = _with_texts(folder / "scores.jsonl")
    origin = next(iter(Origin.of_rows(rows, "audit")), Origin("audit", folder.name))
    stated = {name: summary.get(name) for name in ("verdict", "least_share")}
    return _Evidence(str(folder), rows, origin, stated, summary.get("benchmark"))


def _with_texts(source: Any) -> pd.DataFrame:
    """Each problem's text and marks, and whose they are."""
    rows = read_table(source)
    if not (texts := [name for name in rows if role_of(name) == "problem"]):
        raise WtvError(f"{source} has no column `problem`, so its benchmark cannot be told.")
    return rows.filter(["flagged", "overlap", "model", "weights"]).assign(problem=rows[texts[0]])


def _records(
    found: list[Run | _Evidence], rename: Mapping[str, str], request: Request
) -> Iterator[Record]:
    """A record for each model and benchmark that some result is about."""
    benchmarks = _benchmarks(found)
    graded = with_model_names([runs for runs, _ in benchmarks])
    names = benchmark_names([[each.source for each in runs or rest] for runs, rest in benchmarks])
    for at, (_, evidence) in enumerate(benchmarks):
        stated = [Path(each.benchmark).name for each in evidence if each.benchmark]
        names[at] = stated[0].partition(".")[0] if stated else names[at]
    names = [f"{name} {at + 1}" if names.count(name) > 1 else name for at, name in enumerate(names)]
    models = [(run.origin, run.name) for runs in graded for run in runs]
    for each in found:
        if isinstance(each, _Evidence) and each.origin and not _names_of(each.origin, models):
            is_taken = each.origin.model in [name for _, name in models]
            models.append((each.origin, f"{each.origin.model}{f' ({each.source})' * is_taken}"))
    if unknown := rename.keys() - (known := dict.fromkeys([*names, *(name for _, name in models)])):
        raise WtvError(
            f"--rename OLD=NEW: there is no name {min(unknown)!r}. There are {listing(known, 40)}."
        )
    models = [(origin, rename.get(name, name)) for origin, name in models]
    for name, runs, (_, evidence) in zip(names, graded, benchmarks, strict=True):
        runs = with_distinct_names([replace(r, name=rename.get(r.name, r.name)) for r in runs])
        for model, record in _cells(runs, evidence, models, request).items():
            yield {"model": model, "benchmark": rename.get(name, name)} | record


def _benchmarks(found: list[Run | _Evidence]) -> list[tuple[list[Run], list[_Evidence]]]:
    runs = [each for each in found if isinstance(each, Run)]
    rest = [each for each in found if isinstance(each, _Evidence)]
    problems = [*map(originals_of, runs), *(set(map(text_key, e.rows["problem"])) for e in rest)]
    owners = [*(run.owner for run in runs), *(each.origin or each.source for each in rest)]
    return [
        (
            [runs[at] for at in group if at < len(runs)],
            [rest[at - len(runs)] for at in group if at >= len(runs)],
        )
        for group in group_by_benchmark(problems, owners)
    ]


def _names_of(origin: Origin, models: list[tuple[Origin, str]]) -> list[str]:
    return list(dict.fromkeys(name for other, name in models if origin.is_same_model(other)))


def _cells(
    runs: list[Run], evidence: list[_Evidence], models: list[tuple[Origin, str]], request: Request
) -> dict[str, Record]:
    """Each model's figures on one benchmark, in the order of the whole table."""
    order = [name for _, name in models]
    runs = sorted(runs, key=lambda run: (*order, run.name).index(run.name))
    overlaps = [each.rows for each in evidence if not each.origin]
    audits: dict[str, _Evidence] = {}
    figures: dict[str, Record] = {}
    for each in evidence:
        for name in _names_of(each.origin, models) if each.origin else ():
            figures[name] = figures.get(name, {}) | each.figures
            if "verdict" in each.figures and audits.setdefault(name, each) is not each:
                raise WtvError(
                    f"{audits[name].source} and {each.source} both audit {name} on the same "
                    "problems. Give one of them."
                )
    labels = [overlaps + ([audits[r.name].rows] if r.name in audits else []) for r in runs]
    records = compare_runs(runs, labels, request)[0] if runs else []
    cells = {record["model"]: record for record in records}
    for name, own in figures.items():
        cells[name] = cells.get(name, {}) | own
    if overlaps:
        rows = pd.concat(overlaps)
        is_found = (rows["overlap"] != "none").groupby(rows["problem"].map(text_key)).any()
        counts = {"in_training": int(is_found.sum()), "searched": len(is_found)}
        cells = {name: record | counts for name, record in (cells or {"": {}}).items()}
    return cells

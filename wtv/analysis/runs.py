"""Graded files as the runs in them: one for each model or checkpoint."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from wtv.answers import columns
from wtv.answers.answer import Answer
from wtv.answers.grades import grade_by_rules
from wtv.answers.read import AnswerFile, read_answers
from wtv.answers.records import as_columns
from wtv.errors import WtvError, listing
from wtv.io.formats import Source
from wtv.labels.families import is_link, joint_families
from wtv.messages import log
from wtv.problems.derive import unpacked
from wtv.problems.hints import likely_verdicts, option
from wtv.problems.names import role_of, same
from wtv.problems.selection import Where, selected_records
from wtv.problems.table import KIND, Problems
from wtv.store.origin import Origin

Graded: TypeAlias = Source | Sequence[Source] | Mapping[str, Source]
# Answers under one model's name are of different checkpoints if they differ in any of these.
_CHECKPOINT = (
    "weights",
    "adapter",
    "quantization",
    "steering",
    "template_args",
    "reasoning_effort",
)


@dataclass(frozen=True)
class Run:
    name: str
    answers: list[Answer]  # the missing ones too
    source: str
    model: str | None  # who answered, where the file says
    checkpoint: str
    is_named: bool  # by the caller
    verdicts_from: str

    @property
    def owner(self) -> tuple[str, str]:
        """Equal for the runs of one checkpoint."""
        return self.model or self.source, self.checkpoint

    @property
    def origin(self) -> Origin:
        weights = json.loads(self.checkpoint or "{}").get("weights")
        return Origin(f"the answers of {self.name}", self.model or self.name, weights)


def read_runs(
    graded: Graded, column: Sequence[str] | Mapping[str, str], where: Where | None = None
) -> list[Run]:
    """The runs of every file. A file without verdicts is graded by the rules."""
    runs = []
    for name, source in _sources(graded):
        runs += _runs_in(_with_verdicts(read_answers(source, column, where)), name)
    if not runs:
        raise WtvError("Give at least one graded file.")
    return runs


def selected_answers(
    runs: Sequence[Run], records: Sequence[Sequence[Mapping[str, Any]]], where: Where
) -> list[np.ndarray]:
    """For each run, (answers,) bool: which of its `records` --where takes."""
    source = listing(dict.fromkeys(run.source for run in runs), 2)
    is_kept = selected_records([record for own in records for record in own], where, source)
    return np.split(is_kept, np.cumsum(list(map(len, records)))[:-1])


def _sources(graded: Any) -> list[tuple[str | None, Source]]:
    if isinstance(graded, Mapping):
        return [(str(name), source) for name, source in graded.items()]
    if isinstance(graded, str | os.PathLike | pd.DataFrame):
        return [(None, graded)]
    items = list(graded)
    are_rows = bool(items) and isinstance(items[0], Mapping)
    return [(None, items)] if are_rows else [(None, item) for item in items]


def _with_verdicts(file: AnswerFile) -> AnswerFile:
    if file.verdicts_from is None:
        if name := likely_verdicts(as_columns([dict(a.record) for a in file.answers])):
            log.warning(f"If {name} holds the verdicts, add {option(columns.CORRECT, name)}")
        file.require_gradable()
        log.info(f"{file.source} is not graded, so the rules grade it now.")
        return replace(file, answers=grade_by_rules(file), verdicts_from=columns.CORRECT)
    if file.verdicts_from != columns.CORRECT and not file.tool:
        log.info(f"{file.source}: the verdicts are those in `{file.verdicts_from}`.")
    return file


def _runs_in(file: AnswerFile, name: str | None) -> list[Run]:
    parts = defaultdict(list)
    for answer in (*file.answers, *file.missing):
        parts[answer.model, _checkpoint(answer)].append(answer)
    runs = []
    for (model, checkpoint), answers in parts.items():
        is_named = name is not None and len(parts) == 1
        own_name = name if name and is_named else model or Path(file.source).stem
        origin = file.verdicts_from or columns.CORRECT
        runs.append(Run(own_name, answers, file.source, model, checkpoint, is_named, origin))
    return runs


def _checkpoint(answer: Answer) -> str:
    settings = unpacked(answer.record.get(columns.SETTINGS))
    if not isinstance(settings, Mapping):
        return ""
    known = {name: settings[name] for name in _CHECKPOINT if settings.get(name) is not None}
    return json.dumps(known, sort_keys=True, default=str) if known else ""


def problems_of(
    answers: Sequence[Answer], given: Mapping[str, str], wanted: Callable[[str], bool] = is_link
) -> Problems:
    """Each answer's problem, with its id, its kind of change, and the `wanted` columns.

    `given` holds the roles of --column.
    """
    names = list(dict.fromkeys(name for answer in answers for name in answer.record))
    roles = {"problem": columns.PROBLEM}
    for role in ("id", "original"):
        named = [name for name in names if same(name, given.get(role, ""))]
        if found := named or [name for name in names if role_of(name) == role]:
            roles[role] = found[0]
    kept = [name for name in names if wanted(name) or same(name, KIND) or name in roles.values()]
    cells = {name: [answer.record.get(name) for answer in answers] for name in kept}
    cells[columns.PROBLEM] = [answer.problem for answer in answers]
    return Problems(pd.DataFrame(cells, dtype=object), roles)


def families_of(answers: Sequence[Answer], problems: Problems) -> np.ndarray:
    """(answers,). Where a file lacks the texts, its ids still tell the samples of one problem."""
    keys = [(row, ("key", answer.key)) for row, answer in enumerate(answers) if not answer.problem]
    return joint_families([problems], also=keys)[0]


def with_distinct_names(runs: Sequence[Run]) -> list[Run]:
    """Runs of one name are told apart by their files, and then by numbers."""
    uses = Counter(run.name for run in runs)
    names = [f"{run.name} ({run.source})" if uses[run.name] > 1 else run.name for run in runs]
    uses = Counter(names)
    seen: Counter[str] = Counter()
    named = []
    for run, name in zip(runs, names, strict=True):
        seen[name] += 1
        named.append(replace(run, name=f"{name} {seen[name]}" if uses[name] > 1 else name))
    return named

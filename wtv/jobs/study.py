"""`wtv study`: perturb, extract, solve, grade, score and report, into one folder that resumes."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from wtv.analysis.brittleness import Brittleness, brittleness
from wtv.analysis.recall import Recall, recall_geometry
from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError, listing
from wtv.geometry.sampling import TooLittleData
from wtv.io.export import write_table
from wtv.io.files import PathLike, replacing
from wtv.io.formats import Source, read_table
from wtv.io.lock import Lock
from wtv.jobs.extract import extract
from wtv.jobs.grade import grade
from wtv.jobs.memorization import memorization, read_unseen
from wtv.jobs.solve import instructed, solve
from wtv.kernels.backend import select_backend
from wtv.labels.load import load_labels
from wtv.layers import LayerSpec
from wtv.problems.names import ROLES
from wtv.problems.read import read_problems
from wtv.problems.table import Problems
from wtv.problems.variants import KIND, KINDS, ORIGINAL, perturb
from wtv.report import study as sections
from wtv.report.build import write_report
from wtv.store.reader import Dump
from wtv.store.tables import table_digest

log = logging.getLogger(__name__)

SETTINGS = "study.json"
# The files that depend on each group of settings.
RESULTS_OF = {
    "all": ("problems.h5", "variants.h5", "answers.jsonl", "graded.jsonl", "scores.jsonl"),
    "solve": ("answers.jsonl", "graded.jsonl"),
    "grade": ("graded.jsonl",),
    "score": ("scores.jsonl",),
}
FILES = (
    SETTINGS,
    "prompt.txt",
    "variants.jsonl",
    *RESULTS_OF["all"],
    "places.jsonl",
    "report.html",
)


def study(
    input: Source,
    *,
    model: PathLike,
    out: PathLike,
    kinds: Sequence[str] = KINDS,
    variants: int = 1,
    template_files: Sequence[PathLike] = (),
    samples: int = 1,
    temperature: float | None = None,
    max_new_tokens: int | None = None,
    stop: Sequence[str] = (),
    prompt: str = "auto",
    system: str | None = None,
    template: PathLike | None = None,
    instruction: str | None = None,
    layers: LayerSpec = "all",
    judge: PathLike | None = None,
    unseen: Source | None = None,
    reference_model: PathLike | None = None,
    completion_tokens: int = 64,
    column: Sequence[str] | Mapping[str, str] = (),
    limit: int | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    seed: int = 0,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Run or resume every stage, and return each problem's place with its evidence.

    The keywords are the options of `wtv study`.
    """
    problems = read_problems(input, column=column, limit=limit)
    table, made = perturb(
        problems, kinds=kinds, variants=variants, seed=seed, template_files=template_files
    )
    pairs, originals = _as_problems(table), _originals(problems, table)
    wording = _wording(PromptStyle.from_options(prompt, system, template), template, instruction)
    controls = None if unseen is None else read_unseen(unseen, column)
    loading: dict[str, Any] = {"model": os.fspath(model), "revision": revision, "dtype": dtype}
    asking: dict[str, Any] = {"prompt": prompt, "system": system}
    sampling: dict[str, Any] = {"samples": samples, "temperature": temperature, "seed": seed}
    sampling |= {"max_new_tokens": max_new_tokens, "stop": stop}
    scoring: dict[str, Any] = {
        "reference_model": reference_model,
        "completion_tokens": completion_tokens,
    }
    common = {"problems or variants": _digest(table, originals.table), "layers": layers}
    settings = {
        "all": common | loading | asking | {"template or instruction": wording},
        "solve": sampling,
        "grade": {"judge": judge},
        "score": scoring | {"unseen": controls and _digest(controls.table)},
    }
    running: dict[str, Any] = {"device": device, "trust_remote_code": trust_remote_code}
    loading |= running

    folder = _Folder.at(out, [input, template, unseen])
    with Lock(folder.path / SETTINGS):
        folder.begin(settings, overwrite)
        write_table(table, folder.path / "variants.jsonl", overwrite=True)
        # Extraction and solving read one file, so the states are those behind the answers.
        asking["template"] = folder.write("prompt.txt", wording + "\n")
        for name, source in (("problems.h5", originals), ("variants.h5", pairs)):
            extract(source, out=folder.stage(name), layers=layers, **asking, **loading)
        solve(pairs, out=folder.stage("answers.jsonl"), **sampling, **asking, **loading)
        if not (graded := folder.stage("graded.jsonl")).exists():
            grade(folder.path / "answers.jsonl", out=graded, judge=judge, dtype=dtype, **running)
        if not (scores := folder.stage("scores.jsonl")).exists():
            memorization(originals, out=scores, unseen=controls, **scoring, **loading)
        return _report(folder, made, seed, device)


def _as_problems(table: pd.DataFrame) -> Problems:
    """A table in the form that `perturb` makes, whose roles need no search."""
    return Problems(table, {role: names[0] for role, names in ROLES.items() if names[0] in table})


def _originals(problems: Problems, table: pd.DataFrame) -> Problems:
    """The originals among the variants, with their solutions."""
    originals = table[table[KIND] == ORIGINAL].reset_index(drop=True)
    if originals["answer"].isna().all():
        raise WtvError("A study needs reference answers. Name them with --column answer=NAME.")
    solutions: dict[str, Any] = {}
    for text, solution in (("problem", "solution"), ("original", "original_solution")):
        if (texts := problems.column(text)) is not None and solution in problems.roles:
            solutions |= dict(zip(texts, problems.table[problems.roles[solution]], strict=True))
    if solutions:
        originals["solution"] = pd.Series(map(solutions.get, originals["problem"]), dtype=object)
    return _as_problems(originals.drop(columns=[KIND, *originals.filter(like="original_")]))


def _wording(style: PromptStyle, template: PathLike | None, instruction: str | None) -> str:
    """The user's turn as a template, with the instruction that `wtv solve` would add."""
    style = instructed(style, template, instruction)
    return f"{style.before}{{problem}}{style.after}"


def _digest(*tables: pd.DataFrame) -> str:
    return hashlib.sha256(" ".join(map(table_digest, tables)).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class _Folder:
    path: Path

    @classmethod
    def at(cls, out: PathLike, inputs: list[Any]) -> "_Folder":
        path = Path(out)
        if path.exists() and not path.is_dir():
            raise WtvError(f"{path} is a file. --out names a folder.")
        ours = {(path / name).resolve() for name in FILES}
        for given in inputs:
            if isinstance(given, str | os.PathLike) and Path(given).resolve() in ours:
                raise WtvError(f"The study would write over {given}. Choose another --out.")
        path.mkdir(parents=True, exist_ok=True)
        return cls(path)

    def begin(self, settings: dict[str, dict[str, Any]], overwrite: bool) -> None:
        """Go on with a study, or start afresh. `settings` holds those of each stage.

        The settings of a stage that has left no result yet may still change.
        """
        text = json.dumps(settings, indent=1, default=str)
        present = [name for name in FILES if (self.path / name).exists()]
        advice = "Choose another --out, or start again with --overwrite."
        if overwrite:
            for name in reversed(present):  # the settings last: no result may outlive them
                (self.path / name).unlink()
        elif present:
            try:
                before = json.loads((self.path / SETTINGS).read_bytes())
                differ = [
                    name.replace("_", " ")
                    for stage, values in json.loads(text).items()
                    for name, value in values.items()
                    if set(RESULTS_OF[stage]) & set(present) and before[stage][name] != value
                ]
            except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
                raise WtvError(
                    f"{self.path} holds {listing(present)}, but no study. {advice}"
                ) from error
            if differ:
                raise WtvError(f"The study in {self.path} differs in: {listing(differ)}. {advice}")
        self.write(SETTINGS, text)

    def write(self, name: str, text: str) -> Path:
        with replacing(self.path / name, overwrite=True) as draft:
            draft.write_text(text, encoding="utf-8")
        return self.path / name

    def stage(self, name: str) -> Path:
        log.info(f"\n== {self.path / name}")
        return self.path / name


def _report(folder: _Folder, made: pd.DataFrame, seed: int, device: str) -> pd.DataFrame:
    page = folder.stage("report.html")
    found: Brittleness = brittleness([folder.path / "graded.jsonl"])
    scores = read_table(folder.path / "scores.jsonl").drop(columns="id")
    places = found.places.merge(scores, on="problem", how="left")
    write_table(places, folder.path / "places.jsonl", overwrite=True)
    backend = select_backend(device)
    recall: Recall | str
    with Dump(folder.path / "variants.h5") as dump:
        try:
            labels = load_labels(dump, [places.drop(columns="id")])
            recall = recall_geometry(dump, labels, dump.layers, "last", seed=seed, backend=backend)
        except TooLittleData as error:
            recall = str(error)
    before = [
        sections.verdict_section(found, places),
        sections.change_section(found, made),
        sections.exposure_section(places, scores["calibration"].iloc[0]),
        sections.geometry_section(recall),
        sections.problems_section(places),
    ]
    known = places.filter(["problem", "place", "exposure", "brittleness"])
    write_report(
        folder.path / "problems.h5",
        page,
        labels=[known],
        colour="place",
        before=before,
        seed=seed,
        device=backend,
        overwrite=True,
    )
    for caveat in found.caveats:
        log.warning(caveat)
    return places

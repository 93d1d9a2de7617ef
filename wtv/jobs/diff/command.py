"""`wtv diff`: what did training change, and where?"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from wtv.engine.model.source import ModelLike, ModelSource, open_model
from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError
from wtv.figures.style import save_figure
from wtv.io.export import write_table
from wtv.io.files import PathLike, replacing
from wtv.io.folder import OutputFolder
from wtv.io.formats import Source
from wtv.io.identity import Identity, digest, stored_parts
from wtv.jobs.diff.groups import read_groups
from wtv.jobs.diff.page import write_diff_page
from wtv.jobs.diff.result import Diff, diff_result
from wtv.jobs.diff.scores import SwapPlan, Text, score_texts, tokenize
from wtv.jobs.diff.tables import TextScores
from wtv.jobs.handle.opening import open_handle
from wtv.jobs.resumable import ResumableMap
from wtv.jobs.workers import run_job
from wtv.keywords import public
from wtv.labels.families import families
from wtv.messages import log
from wtv.options import Device, Dtype, ModelOptions, PromptForm
from wtv.problems.read import read_problems
from wtv.problems.selection import Where
from wtv.problems.table import Problems

SUMMARY, JOURNAL, FIGURE, REPORT = "diff.json", "journal.jsonl", "diff.png", "report.html"
TABLES = ("texts.jsonl", "problems.jsonl", "layers.jsonl", "swaps.jsonl")
RESULTS = (*TABLES, FIGURE, REPORT)


@public
def diff(
    input: Source | Problems,
    *,
    model: ModelLike,
    parent: ModelLike,
    out: PathLike,
    by: str | None = None,
    classes: tuple[str, str] | None = None,
    blocks: str | Sequence[str] | None = None,
    by_part: bool = False,
    max_tokens: int | None = None,
    prompt: PromptForm = "auto",
    system: str | None = None,
    template: PathLike | None = None,
    template_args: Mapping[str, Any] | None = None,
    column: Sequence[str] | Mapping[str, str] = (),
    where: Where = (),
    limit: int | None = None,
    shuffle: int | None = None,
    parent_revision: str | None = None,
    revision: str | None = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    trust_remote_code: bool = False,
    plain: bool = False,
    gpus: int | None = None,
    overwrite: bool = False,
) -> Diff:
    """Show what training changed, and where.

    Compares a model with its parent: the loss of each question and solution, and the states in
    each layer. With `by`, it tests whether one group was learnt more than the other, and swaps the
    parent's weights back in to show where that is stored. A stopped run resumes.

    Args:
        model (NAME): The trained model or adapter, as a hub name or a folder. In Python, also the
            result of `wtv.load_model`.
        parent (NAME): The model that it was trained from.
        out (FOLDER): Keep every score here, and write report.html.
        by (COLUMN): The column that marks two groups, such as seen and unseen problems.
        classes (ONE OTHER): The two groups, if `by` has more.
        blocks (RANGES): The blocks to swap, as in 0-7,8-15, or the word each. Default: the changed
            ones, in quarters.
        by_part: Also swap each range's attention and MLPs apart.
        max_tokens: Cut longer texts. Default: the model's context.
        parent_revision: The branch, tag or commit of a parent on the hub.
    """
    if by is None and (classes or blocks or by_part):
        raise WtvError("--classes, --blocks and --by-part need the two groups of --by.")
    problems = read_problems(input, column=column, where=where, limit=limit, shuffle=shuffle)
    family = families(problems)
    groups = None if by is None else read_groups(problems, by, classes, family)
    plan = None if by is None else SwapPlan.of(blocks, by_part)
    style = PromptStyle.from_options(prompt, system, template, template_args)
    options = ModelOptions(revision, device, dtype, trust_remote_code, plain)
    handle = open_handle(model, options)
    child = handle.require_local("wtv diff")
    base = open_model(parent, replace(options, revision=parent_revision))
    texts = tokenize(problems, child, style, max_tokens)
    folder = OutputFolder(out, (SUMMARY, JOURNAL, *RESULTS), [input])
    job = _Job(problems, family, groups, texts, child, base, plan, folder, overwrite)
    return run_job(job.run, [handle], gpus)


@dataclass(frozen=True)
class _Job:
    problems: Problems
    families: np.ndarray
    groups: pd.Series | None
    texts: dict[str, dict[int, Text]]  # the questions and the solutions, by row
    child: ModelSource
    parent: ModelSource
    plan: SwapPlan | None
    folder: OutputFolder
    overwrite: bool

    def run(self) -> Diff:
        pair = self.child.identity.with_settings(parent=self.parent.identity.weights)
        identity = pair.with_settings(swaps=self.plan and asdict(self.plan))
        work = partial(score_texts, self.child, self.parent, self.plan)
        texts = chain.from_iterable(by_row.values() for by_row in self.texts.values())
        folder = self.folder
        with (
            folder.writing(SUMMARY, JOURNAL),
            ResumableMap(folder / JOURNAL, self.overwrite) as stored,
        ):
            owner = self._claim_folder()
            records = stored.map(work, texts, identity, "texts")
            scores = [
                TextScores.of(
                    name,
                    {row: records[text] for row, text in by_row.items()},
                    self.groups,
                    self.families,
                )
                for name, by_row in self.texts.items()
            ]
            result = diff_result(self.problems, scores, self.groups, self.families)
            self._write(result, owner)
        return result

    def _claim_folder(self) -> Identity:
        """Other groups or swaps may replace the results. Other models or problems may not."""
        identity = self.child.identity.with_settings(
            parent=digest(self.parent.identity.weights)[:12], input=digest(self.problems.texts)
        )
        if self.overwrite:
            self.folder.remove((*RESULTS, SUMMARY), overwrite=True)
        elif (self.folder / SUMMARY).exists():
            stored = stored_parts(self.folder / SUMMARY, [SUMMARY], "diff", "identity")
            identity.require_same(stored, self.folder.path)
        return identity

    def _write(self, result: Diff, identity: Identity) -> None:
        folder, name = self.folder, Path(self.problems.name).name or "a table"
        facts = {"Model": self.child.name, "Parent": self.parent.name}
        facts["Problems"] = f"{name} ({len(self.problems):,} problems)"
        tables = (result.table, result.problems, result.layers, result.swaps)
        with folder.writing(*RESULTS):
            folder.remove(RESULTS)
            with replacing(folder / SUMMARY, overwrite=True) as draft:
                summary = {"findings": result.findings, "identity": identity.parts}
                draft.write_text(json.dumps(summary, indent=1), encoding="utf-8")
            for file, table in zip(TABLES, tables, strict=True):
                write_table(table, folder / file)
            save_figure(result.figure(), folder / FIGURE, overwrite=False)
            write_diff_page(folder / REPORT, result, self.problems, facts)
        log.info(f"Wrote {folder / REPORT}.")

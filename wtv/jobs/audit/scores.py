"""The scoring behind `wtv memorization` and `wtv audit`. Each text is scored once, and kept."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from wtv.engine.model.source import ModelLike
from wtv.errors import WtvError, listing
from wtv.io.formats import Source
from wtv.io.identity import Identity
from wtv.io.journal import KeyedJournal
from wtv.jobs.audit.conclusion import Scored
from wtv.jobs.audit.exposure import too_few_unseen
from wtv.jobs.audit.texts import Scoring, Statistics, Texts, measure, text_tokens
from wtv.jobs.audit.verdict import FEWEST
from wtv.jobs.distributed import Workers, share_out
from wtv.jobs.intervention import Ablation, applied
from wtv.jobs.references import stated_answers
from wtv.jobs.scoring import Scorer, open_scorer
from wtv.labels.joining import match_texts
from wtv.options import GENERATE_AT_A_SERVER, EndpointOptions, ModelOptions
from wtv.problems.names import as_names
from wtv.problems.read import read_problems
from wtv.problems.table import Problems
from wtv.problems.tokens import PROBLEM
from wtv.store.origin import Origin

log = logging.getLogger(__name__)

PARTS = ("problem", "answer", "solution", "chat")


def chosen_parts(parts: str | Sequence[str]) -> frozenset[str]:
    """The problem's text is always scored: the other parts follow it."""
    names = frozenset(as_names(parts))
    if unknown := names - set(PARTS):
        raise WtvError(f"--parts has no {listing(sorted(unknown))}. It takes {listing(PARTS)}.")
    return names


def read_unseen(source: Source | Problems, column: Sequence[str] | Mapping[str, str]) -> Problems:
    """The unseen set. It is read with the input's --column, if it has those columns."""
    try:
        problems = read_problems(source, column=column)
    except WtvError:
        problems = read_problems(source)
    if (count := len(set(problems.texts))) < FEWEST:
        raise too_few_unseen(count)
    return problems


def apart_from(problems: Problems, unseen: Problems) -> Problems:
    """The unseen set with each problem once, and without those of the input."""
    copies = match_texts(unseen.texts, unseen.texts)
    in_input = match_texts(unseen.texts, problems.texts)
    first = [row for row, rows in enumerate(copies) if rows[:1] == [row]]
    kept = [row for row in first if not in_input[row]]
    if shared := len(first) - len(kept):
        log.warning(f"{shared:,} problems of --unseen are in the input too, and are left out.")
    if len(kept) < FEWEST:
        raise too_few_unseen(len(kept))
    return unseen.take(kept)


def texts_of(problems: Problems, parts: frozenset[str]) -> list[Texts]:
    blank = [None] * len(problems)
    solutions = problems.cells("solution") if "solution" in parts else blank
    answers = stated_answers(problems) if "answer" in parts else blank
    return [
        Texts(problem, "" if solution is None else str(solution), answer or "")
        for problem, solution, answer in zip(problems.texts, solutions, answers, strict=True)
    ]


@dataclass(frozen=True)
class Models:
    """Who scores, and how. It travels to the workers."""

    model: ModelLike
    reference_model: "ModelLike | None"
    options: ModelOptions
    endpoint: EndpointOptions | None
    tokenizer: str | None
    scoring: Scoring
    parts: frozenset[str]
    ablation: Ablation | None = None

    def check(self, gpus: int | None, tensor_parallel: int, **local: object) -> None:
        """Refuse options that do not go together. `local` are more that need the model here."""
        local |= {"gpus": gpus, "tensor-parallel": tensor_parallel > 1}
        if self.endpoint and (names := [f"--{name}" for name, value in local.items() if value]):
            raise WtvError(f"A model at --base-url cannot take {listing(names)}. Run it here.")
        if tensor_parallel > 1 and self.scoring.completion_tokens:
            raise WtvError(f"--completion-tokens generates. {GENERATE_AT_A_SERVER}")

    def open(self, workers: Workers) -> "Scorers":
        options = workers.place(self.options)
        scorers = [open_scorer(self.model, options, self.endpoint, self.tokenizer)]
        if self.reference_model is not None:
            scorers.append(open_scorer(self.reference_model, replace(options, revision=None)))
        return Scorers(self, workers, scorers)


@dataclass(frozen=True)
class Scorers:
    """One worker's model and any reference model. `score` lets go of them, one after the other."""

    models: Models
    workers: Workers
    waiting: list[Scorer]

    @property
    def own(self) -> Scorer:
        return self.waiting[0]

    @property
    def origin(self) -> Origin:
        weights = self.own.identity.weights
        return Origin("the scores", self.own.name, weights and weights[:16])

    @property
    def identity(self) -> Identity:
        """Of both models and the settings."""
        reference = [other.identity.key()[:12] for other in self.waiting[1:]]
        return self.own.identity.with_settings(
            **asdict(self.models.scoring),
            parts=sorted(self.models.parts),
            reference_model=reference[0] if reference else None,
        )

    def score(self, sets: Sequence[tuple[Problems, list[Texts]]], journal: Path) -> list[Scored]:
        """Every worker calls this, and the first one gets the statistics."""
        models, texts = self.models, [own for _, part in sets for own in part]
        for scorer in self.waiting:
            _check_lengths(scorer, texts, models.scoring.max_tokens)
        forms = {"": texts}
        if "chat" in models.parts and getattr(self.own.tokenizer, "chat_template", None):
            forms["chat_"] = [own._replace(chat=True) for own in texts]
        if note := self.own.standard_scores_note:
            log.info(note)
        # Two models may not fit at once.
        tables = self._tables(self.waiting.pop(0), forms, models.scoring, models.ablation, journal)
        if self.waiting:
            plain = replace(models.scoring, completion_tokens=0)
            tables += self._tables(self.waiting.pop(), {"reference_": texts}, plain, None, journal)
        if self.workers.rank > 0:
            return []
        table, scored, start = pd.concat(tables, axis=1), [], 0
        for problems, _ in sets:
            part = table[start : start + len(problems)].reset_index(drop=True)
            scored.append(Scored(problems, part))
            start += len(problems)
        return scored

    def _tables(
        self,
        scorer: Scorer,
        forms: dict[str, list[Texts]],
        scoring: Scoring,
        ablation: Ablation | None,
        path: Path,
    ) -> list[pd.DataFrame]:
        """A table for each form, with its name in front of the columns."""
        workers, steering = self.workers, ablation and ablation.identity
        identity = scorer.identity.with_settings(**asdict(scoring), steering=steering)
        for rank, other in enumerate(workers.gather(identity.parts)):
            if found := identity.differences(other):
                raise WtvError(f"Workers {rank} and {workers.rank} differ in {listing(found)}.")
        work = partial(_measure_in_parts, scorer, scoring, ablation)
        if workers.rank > 0:
            share_out(workers, [], work, print, "texts")
            return []
        journal = KeyedJournal(path, identity)
        todo = {own for texts in forms.values() for own in texts if journal.get(own) is None}
        if todo:
            log.info(f"Scoring with {scorer.name}.")
        # In this order a twin runs beside its original, and shares the pass over their start.
        ordered = sorted(todo, key=lambda own: (own.chat, own))
        share_out(workers, ordered, work, journal.put_all, "texts")
        tables = [
            pd.DataFrame([journal.get(own) for own in texts]).add_prefix(prefix)
            for prefix, texts in forms.items()
        ]
        if scorer.standard_scores_note:
            return [table.drop(columns=list(table.filter(like="min_k"))) for table in tables]
        return tables


def _measure_in_parts(
    scorer: Scorer, scoring: Scoring, ablation: Ablation | None, texts: list[Texts]
) -> Iterator[tuple[Texts, Statistics]]:
    step = scorer.sequences_a_save
    model = scorer.require_local("--ablate").load() if ablation else None
    for start in range(0, len(texts), step):
        part = texts[start : start + step]
        with applied(ablation, model) if model else nullcontext():
            found = measure(scorer, part, scoring)
        yield from zip(part, found, strict=True)


def _check_lengths(scorer: Scorer, texts: list[Texts], max_tokens: int | None) -> None:
    """A solution may be cut to fit the context; a problem only on request."""
    tokens = text_tokens(scorer.tokenizer, texts)
    limits = (max_tokens, scorer.context, int(tokens.lengths.max()))
    most = min(limit for limit in limits if limit)
    long = np.flatnonzero(tokens.lengths > most)
    cut = [row + 1 for row in long if tokens.role[tokens.offsets[row] + most] == PROBLEM]
    if cut and not max_tokens:
        raise WtvError(
            f"The problem in row {listing(cut)} is longer than the {most:,} tokens that "
            f"{scorer.name} reads. --max-tokens {most} scores its beginning."
        )
    if len(long):
        log.warning(f"Only the first {most:,} tokens are scored in row {listing(long + 1)}.")

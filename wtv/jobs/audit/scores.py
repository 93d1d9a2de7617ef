"""The scoring behind `wtv memorization` and `wtv audit`. Each text is scored once, and kept."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
import pandas as pd

from wtv.engine.model.source import ModelLike
from wtv.errors import WtvError, listing
from wtv.io.formats import Source
from wtv.io.identity import Identity
from wtv.jobs.audit.conclusion import Scored
from wtv.jobs.audit.exposure import too_few_unseen
from wtv.jobs.audit.texts import Scoring, Statistics, Texts, measure, text_tokens
from wtv.jobs.audit.verdict import FEWEST
from wtv.jobs.handle.base import ModelHandle
from wtv.jobs.handle.opening import open_handle
from wtv.jobs.intervention import Ablation
from wtv.jobs.references import stated_answers
from wtv.jobs.resumable import ResumableMap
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


def open_models(
    model: "ModelLike | ModelHandle",
    reference_model: "ModelLike | ModelHandle | None",
    options: ModelOptions,
    endpoint: EndpointOptions | None,
    tokenizer: str | None,
) -> list[ModelHandle]:
    """The model, and any reference model."""
    handles = [open_handle(model, options, endpoint, tokenizer)]
    handles[0].require_scores()
    if reference_model is not None:
        handles.append(open_handle(reference_model, replace(options, revision=None)))
    return handles


@dataclass(frozen=True)
class Models:
    """The model and any reference model, and how they score."""

    handles: list[ModelHandle]
    scoring: Scoring
    parts: frozenset[str]
    ablation: Ablation | None = None

    def check(self, tensor_parallel: int) -> None:
        if tensor_parallel > 1 and self.scoring.completion_tokens:
            raise WtvError(f"--completion-tokens generates. {GENERATE_AT_A_SERVER}")

    @property
    def own(self) -> ModelHandle:
        return self.handles[0]

    @property
    def origin(self) -> Origin:
        weights = self.own.identity.weights
        return Origin("the scores", self.own.name, weights and weights[:16])

    @property
    def identity(self) -> Identity:
        """Of both models and the settings."""
        reference = [other.model_identity.key()[:12] for other in self.handles[1:]]
        return self.own.identity.with_settings(
            **asdict(self.scoring),
            parts=sorted(self.parts),
            reference_model=reference[0] if reference else None,
        )

    def score(
        self, sets: Sequence[tuple[Problems, list[Texts]]], stored: ResumableMap
    ) -> list[Scored]:
        texts = [own for _, part in sets for own in part]
        for model in self.handles:
            _check_lengths(model, texts, self.scoring.max_tokens)
        forms = {"": texts}
        if "chat" in self.parts and self.own.is_chat:
            forms["chat_"] = [own._replace(chat=True) for own in texts]
        tables = _tables(self.own, forms, self.scoring, self.ablation, stored)
        for reference in self.handles[1:]:
            self.own.release()  # two models may not fit at once
            plain = replace(self.scoring, completion_tokens=0)
            tables += _tables(reference, {"reference_": texts}, plain, None, stored)
            reference.release()
        table, scored, start = pd.concat(tables, axis=1), [], 0
        for problems, _ in sets:
            part = table[start : start + len(problems)].reset_index(drop=True)
            scored.append(Scored(problems, part))
            start += len(problems)
        return scored


def _tables(
    model: ModelHandle,
    forms: dict[str, list[Texts]],
    scoring: Scoring,
    ablation: Ablation | None,
    stored: ResumableMap,
) -> list[pd.DataFrame]:
    """A table for each form, with its name in front of the columns."""
    steering = ablation and ablation.identity
    identity = model.identity.with_settings(**asdict(scoring), steering=steering)
    log.info(f"Scoring with {model.name}.")
    # In this order a twin runs beside its original, and shares the pass over their start.
    ordered = sorted(chain(*forms.values()), key=lambda own: (own.chat, own))
    found = stored.map(
        partial(_measure_in_parts, model, scoring, ablation), ordered, identity, "texts"
    )
    tables = [
        pd.DataFrame([found[own] for own in texts]).add_prefix(prefix)
        for prefix, texts in forms.items()
    ]
    if model.source:
        return tables
    log.info("Min-K%++ is left out: it needs each token's whole distribution.")
    return [table.drop(columns=list(table.filter(like="min_k"))) for table in tables]


def _measure_in_parts(
    model: ModelHandle, scoring: Scoring, ablation: Ablation | None, texts: list[Texts]
) -> Iterator[tuple[Texts, Statistics]]:
    step = model.checkpoint_interval
    for start in range(0, len(texts), step):
        part = texts[start : start + step]
        with model.under(ablation):
            found = measure(model, part, scoring)
        yield from zip(part, found, strict=True)


def _check_lengths(model: ModelHandle, texts: list[Texts], max_tokens: int | None) -> None:
    """A solution may be cut to fit the context; a problem only on request."""
    tokens = text_tokens(model.tokenizer, texts)
    limits = (max_tokens, model.context, int(tokens.lengths.max()))
    most = min(limit for limit in limits if limit)
    long = np.flatnonzero(tokens.lengths > most)
    cut = [row + 1 for row in long if tokens.role[tokens.offsets[row] + most] == PROBLEM]
    if cut and not max_tokens:
        raise WtvError(
            f"The problem in row {listing(cut)} is longer than the {most:,} tokens that "
            f"{model.name} reads. --max-tokens {most} scores its beginning."
        )
    if len(long):
        log.warning(f"Only the first {most:,} tokens are scored in row {listing(long + 1)}.")

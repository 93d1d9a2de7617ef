"""The scoring behind `wtv memorization` and `wtv audit`. Each text is scored once, and kept."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from wtv.analysis.audit.exposure import too_few_unseen
from wtv.analysis.audit.ranks import FEWEST
from wtv.analysis.audit.recitation import replies_of
from wtv.engine.model.source import ModelLike
from wtv.errors import WtvError, listing
from wtv.io.formats import Source
from wtv.jobs.audit.texts import Scoring, Texts, measure, text_tokens
from wtv.jobs.handle.base import ModelHandle
from wtv.jobs.handle.opening import open_handle
from wtv.jobs.intervention import Ablation
from wtv.jobs.references import stated_answers
from wtv.jobs.resumable import Item, ResumableMap
from wtv.labels.joining import match_texts
from wtv.messages import log
from wtv.options import GENERATE_AT_A_SERVER, EndpointOptions, ModelOptions
from wtv.problems.names import as_names
from wtv.problems.read import read_problems
from wtv.problems.table import Problems
from wtv.problems.tokens import PROBLEM
from wtv.store.origin import Origin

PARTS = ("problem", "answer", "solution", "chat", "reply", "confidence", "cut", "solve")
GENERATED = frozenset({"confidence", "cut", "solve"})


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


def solutions_of(problems: Problems) -> list[str]:
    return ["" if cell is None else str(cell) for cell in problems.cells("solution")]


def texts_of(problems: Problems, parts: frozenset[str] = frozenset()) -> list[Texts]:
    rows = zip(problems.texts, solutions_of(problems), stated_answers(problems), strict=True)
    return [
        Texts(
            problem,
            solution if "solution" in parts else "",
            answer or "" if "answer" in parts else "",
            replies=replies_of(solution) if "reply" in parts else (),
        )
        for problem, solution, answer in rows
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
    if reference_model is not None:
        handles[0].require_scores()
        handles.append(open_handle(reference_model, replace(options, revision=None)))
    return handles


@dataclass(frozen=True)
class Models:
    """The model and any reference model, and how they score."""

    handles: list[ModelHandle]
    scoring: Scoring
    parts: frozenset[str]
    ablation: Ablation | None = None
    max_new_tokens: int | None = None  # of a reply to a cut problem
    tensor_parallel: int = 1

    def __post_init__(self) -> None:
        if self.scoring.completion_tokens:
            self.own.require_scores()
            if self.tensor_parallel > 1:
                raise WtvError(f"--completion-tokens generates. {GENERATE_AT_A_SERVER}")

    @property
    def own(self) -> ModelHandle:
        return self.handles[0]

    @property
    def origin(self) -> Origin:
        weights = self.own.identity.weights
        return Origin("the scores", self.own.name, weights and weights[:16])

    def check_lengths(self, problems: Problems, unseen: Problems | None) -> None:
        for model in [] if self.own.cannot_score else self.handles:
            for own, name in ((problems, ""), (unseen, " of --unseen")):
                if own is not None:
                    _check_lengths(model, texts_of(own, self.parts), self.scoring.max_tokens, name)

    def map(
        self,
        work: Callable[[list[Item]], list[Any]],
        items: Iterable[Item],
        stored: ResumableMap,
        unit: str,
        **settings: Any,
    ) -> dict[Item, Any]:
        """The model's result for each item. A result of None is a failure, and is tried again."""
        steering = self.ablation and self.ablation.identity
        identity = self.own.identity.with_settings(**settings, steering=steering)
        in_parts = partial(_in_parts, self.own, self.ablation, work)
        return stored.map(in_parts, items, identity, unit, lambda result: result is not None)

    def score(self, texts: list[Texts], stored: ResumableMap) -> pd.DataFrame:
        """A row for each text. A chat model reads the replies in the chat form only."""
        if self.own.cannot_score:
            return pd.DataFrame(index=range(len(texts)))
        forms = {"": texts}
        if self.parts & {"chat", "reply"} and self.own.is_chat:
            forms[""] = [own._replace(replies=()) for own in texts]
            forms["chat_"] = [own._replace(chat=True) for own in texts]
        table = self._table(forms, stored)
        return table.rename(columns=lambda name: name.replace("chat_reply", "reply"))

    def score_reference(self, texts: list[Texts], stored: ResumableMap) -> pd.DataFrame:
        self.own.release()  # two models may not fit at once
        reference = Models(self.handles[1:], replace(self.scoring, completion_tokens=0), self.parts)
        table = reference._table({"reference_": [t._replace(replies=()) for t in texts]}, stored)
        reference.own.release()
        return table

    def _table(self, forms: dict[str, list[Texts]], stored: ResumableMap) -> pd.DataFrame:
        """Each form's columns have its name in front."""
        log.info(f"Scoring with {self.own.name}.")
        # In this order a twin runs beside its original, and shares the pass over their start.
        ordered = sorted(chain(*forms.values()), key=lambda own: (own.chat, own))
        work = partial(measure, self.own, scoring=self.scoring)
        found = self.map(work, ordered, stored, "texts", **asdict(self.scoring))
        tables = [
            pd.DataFrame([found[own] for own in texts]).add_prefix(prefix)
            for prefix, texts in forms.items()
        ]
        table = pd.concat(tables, axis=1)
        # Min-K%++ needs each token's whole distribution, which a server does not give.
        return table if self.own.source else table.drop(columns=list(table.filter(like="min_k")))


def _in_parts(
    model: ModelHandle,
    ablation: Ablation | None,
    work: Callable[[list[Item]], list[Any]],
    items: list[Item],
) -> Iterator[tuple[Item, Any]]:
    step = model.checkpoint_interval
    for start in range(0, len(items), step):
        part = items[start : start + step]
        with model.under(ablation):
            found = work(part)
        yield from zip(part, found, strict=True)


def _check_lengths(model: ModelHandle, texts: list[Texts], max_tokens: int | None, of: str) -> None:
    """A solution may be cut to fit the context; a problem only on request."""
    tokens = text_tokens(model.tokenizer, texts)
    limits = (max_tokens, model.context, int(tokens.lengths.max()))
    most = min(limit for limit in limits if limit)
    long = np.flatnonzero(tokens.lengths > most)
    cut = [row + 1 for row in long if tokens.role[tokens.offsets[row] + most] == PROBLEM]
    if cut and not max_tokens:
        raise WtvError(
            f"The problem in row {listing(cut)}{of} is longer than the {most:,} tokens that "
            f"{model.name} reads. --max-tokens {most} scores its beginning."
        )
    if len(long):
        log.warning(f"Only the first {most:,} tokens are scored in row {listing(long + 1)}{of}.")

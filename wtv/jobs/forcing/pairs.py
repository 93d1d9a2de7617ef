"""What patching compares: a twin, its original and an unrelated problem, token by token."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from wtv.engine.patching import Experiment, Patch
from wtv.engine.text.cue import Cue, Question, forced_tokens
from wtv.engine.text.encoding import check_context, encode
from wtv.engine.text.prompts import Prompt, shared_length
from wtv.errors import WtvError
from wtv.io.identity import digest
from wtv.jobs.forcing.responses import Asked
from wtv.jobs.forcing.scores import score_answers
from wtv.jobs.forcing.spellings import spellings
from wtv.jobs.handle.base import ModelHandle
from wtv.jobs.references import Original, originals_of, stated_answers
from wtv.labels.families import families
from wtv.messages import log
from wtv.problems.alignment import NO_PARTNER, Alignment, align
from wtv.problems.read import read_problems
from wtv.problems.table import Problems
from wtv.problems.tokens import PROBLEM, Tokens

CONTROL_DRAWS = 100
ORIGINAL_DONOR, CONTROL_DONOR = range(2)


@dataclass(frozen=True)
class Twins:
    """Variants with another answer, and for each its original and an unrelated problem."""

    problems: Problems
    originals: list[Original]
    controls: list[str | None]
    families: np.ndarray


def twins_of(problems: Problems, limit: int | None, shuffle: int | None, seed: int) -> Twins:
    all_originals, texts = originals_of(problems), problems.texts
    original_of: dict[str, Original] = {}
    rows = []
    for row, original in enumerate(all_originals):
        if original and original.has_other_answer and texts[row] not in original_of:
            original_of[texts[row]] = original
            rows.append(row)
    if not rows:
        raise WtvError(
            "No row is a variant with another answer than its original's, so there is nothing to "
            "restore. Make such variants with `wtv perturb --kinds numbers`, or give published "
            "pairs with the columns original_question and original_answer."
        )
    twins = read_problems(problems.take(rows), limit=limit, shuffle=shuffle)
    own_originals = [original_of[text] for text in twins.texts]
    answer_of: dict[str, str | None] = {}  # by the text of each original
    for original, text, answer in zip(all_originals, texts, stated_answers(problems), strict=True):
        answer_of[original.text if original else text] = original.answer if original else answer
    candidates = list(answer_of.items())
    pairs = zip(own_originals, stated_answers(twins), strict=True)
    controls = [_unrelated(original, answer, candidates, seed) for original, answer in pairs]
    return Twins(twins, own_originals, controls, families(twins))


def _unrelated(
    original: Original, answer: str | None, candidates: list[tuple[str, str | None]], seed: int
) -> str | None:
    """A problem with a third answer. It is drawn by the text, so --limit does not change it."""
    draw = random.Random(f"{seed} {original.text}")
    for text, third in draw.sample(candidates, min(len(candidates), CONTROL_DRAWS)):
        if text != original.text and third not in (original.answer, answer):
            return text
    return None


@dataclass(frozen=True)
class _Input:
    """A prompt and the cue, up to the first token in which the two answers differ."""

    ids: np.ndarray
    problem: range  # the positions of the problem's own tokens

    @classmethod
    def of(cls, prompts: Tokens, row: int, tail: np.ndarray) -> "_Input":
        roles = prompts.role[prompts.offsets[row] : prompts.offsets[row + 1]]
        places = np.flatnonzero(roles == PROBLEM)
        return cls(np.concatenate([prompts[row], tail]), range(places[0], places[-1] + 1))

    @property
    def landmarks(self) -> list[int]:
        return [0, self.problem[0], self.problem[-1], len(self.ids) - 1]


@dataclass(frozen=True)
class Pair:
    id: Any
    family: int
    original: Original
    variant: _Input
    donor: _Input  # the original's
    control: _Input | None
    rivals: tuple[int, int]  # the next token of the original's answer, and of the variant's
    alignment: Alignment
    is_solved: bool  # forced to answer at once, the model ranks each of the two references first

    @property
    def key(self) -> str:
        """A name for all that its patches depend on, beside the model."""
        texts = (self.variant, self.donor, self.control)
        spelled = [text and [text.ids.tolist(), [*map(int, text.landmarks)]] for text in texts]
        return digest([spelled, self.rivals])

    def targets(self, where: str) -> np.ndarray:
        """The variant's tokens at a site. Those before the first change are the original's."""
        positions, changed = np.arange(len(self.variant.ids)), self.alignment.is_changed
        chosen = {
            "changed": changed,
            "rest": ~changed & (positions < self.variant.problem.stop),
            "last": positions == positions[-1],
            "all": np.ones_like(changed),
        }[where]
        differs = positions >= self.alignment.first_change
        return positions[chosen & differs & (self.alignment.partners != NO_PARTNER)]

    def experiment(self, layers: Sequence[str], sites: Sequence[str]) -> Experiment:
        """The pair's patches, in the order of the sites, then the donors, then the layers."""
        donors = [text.ids for text in (self.donor, self.control) if text]
        patches = []
        for targets in map(self.targets, sites):
            sources = self.alignment.partners[targets]
            patches += [Patch(layer, ORIGINAL_DONOR, sources, targets) for layer in layers]
            if self.control:
                # An unrelated problem has no partners, so its tokens are taken from as far along.
                along = np.interp(targets, self.variant.landmarks, self.control.landmarks)
                sources = along.round().astype(np.int64)
                patches += [Patch(layer, CONTROL_DONOR, sources, targets) for layer in layers]
        return Experiment(self.variant.ids, donors, patches, self.rivals)


def pairs_of(twins: Twins, asked: Asked, model: ModelHandle, cue: Cue) -> Iterator[Pair]:
    """`asked` holds the twins' prompts. Each answer is spelled as the model prefers it."""
    variants, prompts = asked.sequences.tokens, asked.sequences.prompts

    def in_their_prompts(texts: list[str]) -> Tokens:
        rows = zip(prompts, twins.problems.texts, texts, strict=True)
        return encode(model.tokenizer, [_with_problem(*row) for row in rows])

    donors = in_their_prompts([original.text for original in twins.originals])
    controls = in_their_prompts([text or "none" for text in twins.controls])
    forced = list(asked.forced(cue).values())
    theirs = [
        replace(
            forced[row], start=donors[row], spellings=spellings(str(original.answer), original.text)
        )
        for row, original in enumerate(twins.originals)
    ]
    scores = dict(score_answers(model, [*forced, *theirs]))
    for row, (name, original) in enumerate(zip(twins.problems.ids, twins.originals, strict=True)):
        if row not in scores or len(forced) + row not in scores:
            raise WtvError(f"The model's context has no room for the cue behind {name}.")
        both = (scores[len(forced) + row], scores[row])
        questions = [Question(variants[row], forced[row].lead, score.spelling) for score in both]
        stated, _ = forced_tokens(model.tokenizer, cue, questions)
        fork = shared_length(stated[0].tolist(), stated[1].tolist())
        if fork == stated.lengths.min():
            log.warning(f"{name} is left out: one answer's tokens begin with all the other's.")
            continue
        tail = stated[0][len(variants[row]) : fork]
        variant, donor = _Input.of(variants, row, tail), _Input.of(donors, row, tail)
        yield Pair(
            id=name,
            family=int(twins.families[row]),
            original=original,
            variant=variant,
            donor=donor,
            control=_Input.of(controls, row, tail) if twins.controls[row] else None,
            rivals=(int(stated[0][fork]), int(stated[1][fork])),
            alignment=align(variant.ids, donor.ids),
            is_solved=all(score.rank[0] == 1 for score in both),
        )


def _with_problem(prompt: Prompt, problem: str, other: str) -> Prompt:
    """The prompt of the problem `problem`, with another in its place. A template may trim both."""
    start, end = prompt.span
    shown = other if prompt.text[start:end] == problem else other.strip()
    text = prompt.text[:start] + shown + prompt.text[end:]
    return replace(prompt, text=text, span=(start, start + len(shown)), messages=None, ids=None)


def require_context(pairs: Sequence[Pair], context: int | None) -> None:
    longest = [
        max((text.ids for text in (pair.variant, pair.donor, pair.control) if text), key=len)
        for pair in pairs
    ]
    check_context(Tokens.join(longest), context, "Leave those problems out.")

"""Choose a cue and check it.

A cue fits if, put where a response states its final answer, it brings back that answer. One that
does not fit makes a model look as if it knew nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from wtv.answers import columns
from wtv.answers.layouts import read_responses
from wtv.engine.model.source import ModelLike
from wtv.engine.text.cue import BOXED, Cue
from wtv.engine.text.prompts import PromptStyle
from wtv.engine.text.spelling import spell
from wtv.errors import WtvError, listing
from wtv.io.formats import Source
from wtv.jobs.forcing.responses import Asked, Response, responses_of
from wtv.jobs.forcing.scores import Forced, forced_lengths, score_answers, steering_of
from wtv.jobs.forcing.spellings import reference_spellings
from wtv.jobs.handle.base import ModelHandle
from wtv.jobs.handle.opening import open_handle
from wtv.jobs.sequences import Sequences, answered, problem_sequences
from wtv.messages import log
from wtv.options import ModelOptions
from wtv.problems.table import Problems
from wtv.problems.tokens import Tokens

USUAL = (BOXED, Cue("The answer is ", "."))
READ = 200  # responses from which the model's own wordings are counted
TESTED = 20  # of them, on which the cues are tried
OWN_WORDINGS = 2
LONGEST_WORDING = 80  # characters
FITS_FROM = 0.8
AT_ONCE_TOKENS = 16


@dataclass(frozen=True)
class CheckedCue:
    """A cue, and how many of the model's own answers it brought back."""

    cue: Cue
    tested: int = 0
    brought_back: int = 0
    model: str | None = None  # the one on which it was checked, by the key of its identity
    was_given: bool = False

    @property
    def text(self) -> str:
        return self.cue.text

    @property
    def fits(self) -> bool | None:
        """Whether the cue fits, or None if there was no answer to check it on."""
        return self.brought_back >= FITS_FROM * self.tested if self.tested else None

    @property
    def finding(self) -> str:
        if self.fits is None:
            return (
                f"The cue '{self.text}' is unchecked, since there is no final answer of this model "
                "to try it on. A cue that does not fit hides answers that the model has. Give the "
                "output of `wtv solve` to check it."
            )
        result = (
            f"put where a response states its final answer, it brings that answer back in "
            f"{self.brought_back} of {self.tested} responses"
        )
        if self.fits:
            return f"The cue '{self.text}' fits this model: {result}."
        if self.was_given:
            return (
                f"The cue '{self.text}' does not fit this model: {result}. So no conclusion is "
                "drawn from it. Leave out --cue, and wtv chooses one from the model's answers."
            )
        return (
            f"No cue fits this model, so no conclusion is drawn. The best is '{self.text}': "
            f"{result}. Give the model's own wording with --cue, or ask it for a boxed answer."
        )

    @property
    def record(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "CheckedCue":
        return cls(**{**record, "cue": Cue(**record["cue"])})


# The option --cue, or a result's `.cue`, which is checked again on another model.
CueLike: TypeAlias = str | CheckedCue | None
# The same, parsed. Without one, wtv chooses.
Given: TypeAlias = Cue | CheckedCue | None


def given_cue(cue: CueLike) -> Given:
    """The option --cue, parsed. A malformed one is refused."""
    return Cue.from_option(cue) if isinstance(cue, str) else cue


def for_model(given: Given, model: ModelHandle) -> Given:
    """A check on another model says nothing about this one."""
    if isinstance(given, CheckedCue) and given.tested and given.model != model.identity.key():
        return given.cue
    return given


def choose_cue(
    answers: Source | Problems, model: "ModelLike | ModelHandle", cue: CueLike = None
) -> CheckedCue:
    """The cue that fits a model's answers best. One that is given is only checked."""
    handle = open_handle(model, ModelOptions())
    return cue_for(handle, read_responses(answers), None, PromptStyle(), given_cue(cue))


def cue_for(
    model: ModelHandle,
    problems: Problems,
    asked: Sequences | None,
    style: PromptStyle,
    given: Given,
) -> CheckedCue:
    """The checked cue. If the problems have no answers, a few of the prompts `asked` get one."""
    given = for_model(given, model)
    if isinstance(given, CheckedCue):
        return given
    if asked and "response" not in problems.roles:
        return best_cue(model, _answers_at_once(model, asked), given)
    problems = answered(problems)
    sequences = problem_sequences(problems.take(sample_of(problems)), model.tokenizer, style)
    with model.under(steering_of(problems, model)):
        return best_cue(model, responses_of(sequences, model.tokenizer), given)


def sample_of(problems: Problems) -> list[int]:
    """Rows in a fixed random order, in which no problem comes twice before all have come once."""
    order = np.random.default_rng(0).permutation(len(problems))
    texts = problems.table[problems.roles["problem"]].iloc[order]
    repeats = texts.groupby(texts.to_numpy()).cumcount().to_numpy()
    return order[np.argsort(repeats, kind="stable")][:READ].tolist()


def _answers_at_once(model: ModelHandle, asked: Sequences) -> list[Response]:
    """The first lines of a few greedy responses, if most of them state an answer.

    That costs a few tokens. A model that reasons first would take thousands, and gives none.
    """
    if model.source and model.source.options.tensor_parallel > 1:  # it does not generate
        return []
    has_room = asked.tokens.lengths + AT_ONCE_TOKENS <= (model.context or np.inf)
    rows = [row for row in sample_of(asked.problems) if has_room[row]][:TESTED]
    rows = [row for row in rows if asked.prompts[row].markers is None]
    replies = model.greedy([asked.tokens[row] for row in rows], [AT_ONCE_TOKENS] * len(rows))
    made = {at: reply.get(columns.TOKEN_IDS, []) for at, reply in replies}
    found = []
    for at, row in enumerate(rows):
        ids = np.array([*asked.tokens[row], *made[at]], np.int32)
        (pieces,) = spell(model.tokenizer, Tokens.join([ids]))
        start = len(asked.tokens[row])
        ends = (
            n for n in range(start + 1, len(ids) + 1) if "\n" in "".join(pieces[start:n]).lstrip()
        )
        end = next(ends, None)
        is_cut_off = end is None and len(made[at]) == AT_ONCE_TOKENS
        response = Response.of(asked.prompts[row], ids[:end], pieces[start:end], is_cut_off)
        if (final := response.final) and (final.wording or not final.in_prose):  # marked or bare
            found.append(response)
    return found if 2 * len(found) > len(rows) else []


def best_cue(model: ModelHandle, responses: Sequence[Response], given: Cue | None) -> CheckedCue:
    """Try the `given` cue, or else the usual ones and the model's own wordings.

    A response counts only if its own words bring its answer back. One that was sampled, or that
    another model wrote, may hold an answer that no cue would.
    """
    stating = [response for response in responses if response.final]
    cues = [given] if given else [*USUAL, *_own_wordings(stating, model.tokenizer)]
    tested = stating[:TESTED]
    answers = [forced for response in tested for forced in _trials(response, cues)]
    is_first = np.zeros((len(tested), 1 + len(cues)), bool)
    log_p = np.full(is_first.shape, -np.inf)
    for number, score in score_answers(model, answers):
        is_first.flat[number], log_p.flat[number] = score.rank[0] == 1, score.log_p[0]
    counts = is_first[:, 0]
    brought_back, likelihood = (each[counts, 1:].sum(axis=0) for each in (is_first, log_p))
    best = max(range(len(cues)), key=lambda at: (brought_back[at], likelihood[at]))
    tally = int(counts.sum()), int(brought_back[best])
    checked = CheckedCue(cues[best], *tally, model.identity.key(), given is not None)
    if checked.fits is False:  # a long run follows, which the user may want to stop
        log.warning(f"The cue '{checked.text}' does not fit this model.")
    return checked


def _trials(response: Response, cues: Sequence[Cue]) -> list[Forced]:
    """The response's final answer behind its own words, and then behind each cue."""
    final, count = response.final, response.reasoning_tokens
    assert final
    own_words = Cue(response.text[response.offsets[count] : final.start], "", literal=True)
    return [
        response.forced(own_words, count, response.own_answer[:1]),
        *(response.forced(cue, count, response.own_answer) for cue in cues),
    ]


def _own_wordings(responses: Sequence[Response], tokenizer: Any) -> list[Cue]:
    """The commonest words before a final answer, each with its commonest ending.

    Words that serve for only one of several problems are about that problem.
    """
    endings: dict[Cue, Counter[str]] = defaultdict(Counter)
    prompts: dict[Cue, set[str]] = defaultdict(set)
    for response in responses:
        wording = _wording(response, tokenizer)
        opening = replace(wording, after="")
        endings[opening][wording.after] += 1
        prompts[opening].add(response.prompt.text)
    fewest = min(2, len({response.prompt.text for response in responses}))
    general = [
        replace(opening, after=endings[opening].most_common(1)[0][0])
        for opening in sorted(prompts, key=lambda cue: -len(prompts[cue]))
        if len(prompts[opening]) >= fewest and len(opening.before) <= LONGEST_WORDING
    ]
    return [cue for cue in general if cue not in USUAL][:OWN_WORDINGS]


def _wording(response: Response, tokenizer: Any) -> Cue:
    final, text, is_chat = response.final, response.text, response.prompt.chat
    assert final
    before = text[final.statement : final.start].lstrip()
    head = text[: final.start - len(before)]
    gap = head[len(head.rstrip()) :]
    starts_a_paragraph = "\n" in gap if head.strip() else is_chat
    after = text[final.end : final.end + 1]
    if not after:  # the turn's end, or a stop text, is not in the response
        after = tokenizer.eos_token if is_chat and tokenizer.eos_token else "\n"
    elif after == " ":  # a unit follows, which belongs to this problem
        after = "."
    return Cue(before, after, gap=None if starts_a_paragraph else gap)


def require_room(sequences: Sequences, tokenizer: Any, context: int | None, cue: CueLike) -> None:
    """Refuse problems whose prompt leaves no room for the cue and the reference."""
    given = given_cue(cue) or BOXED
    asked = Asked(sequences, reference_spellings(sequences.problems))
    forced = asked.forced(given.cue if isinstance(given, CheckedCue) else given)
    lengths = dict(zip(forced, forced_lengths(tokenizer, list(forced.values())), strict=True))
    if long := [row for row, length in lengths.items() if length > (context or np.inf)]:
        rows = listing(f"row {row + 1} ({lengths[row]:,} tokens)" for row in long)
        raise WtvError(
            f"With the cue and the answer, the model's context of {context:,} tokens is too short "
            f"for {rows}. Leave those problems out, or take another model."
        )

"""Which tests can apply to a model and a set of problems. It is known before any weight is read."""

import re
from dataclasses import dataclass, field, replace

import numpy as np

from wtv.analysis.audit import evidence, recitation
from wtv.analysis.audit.blind import likeness
from wtv.analysis.audit.control import NEARLY_ALL, Control, family_counts
from wtv.analysis.audit.ranks import FEWEST
from wtv.analysis.audit.recall import is_hard_to_guess
from wtv.analysis.audit.twins import twin_rows
from wtv.analysis.audit.verdict import not_looked_for
from wtv.analysis.wording import in_prose
from wtv.engine.text.spelling import spell
from wtv.jobs.audit.scores import GENERATED, Models, solutions_of
from wtv.jobs.audit.texts import Texts, text_tokens
from wtv.jobs.handle.base import ModelHandle
from wtv.jobs.references import stated_answers
from wtv.labels.families import families, joint_families
from wtv.messages import log
from wtv.problems.cut import blanked, cut
from wtv.problems.table import Problems

PIECE = re.compile(r"\s*\w+|\s*[^\w\s]|\s+")  # stands in for the tokens of a chat API
SHAPE = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size")
TOO_FEW_RESULTS = "too few problems gave a result"


@dataclass(frozen=True)
class Plan:
    problems: Problems
    unseen: Problems | None
    control: Control | None  # how `unseen` stands to the problems
    parts: frozenset[str]  # those that can be measured
    cuts: dict[str, dict[int, str]]  # for "cut" and "blanked", each row's text, in random order
    has_parent: bool  # the reference model has the model's shape
    obstacles: dict[str, str | None]  # for each main kind of leak, why no test can look for it
    twins: dict[int, tuple[str, str]] = field(default_factory=dict)  # to solve, with their answers

    @property
    def has_control(self) -> bool:
        return self.control is not None and self.control.objection is None

    def solving(self, twins: Problems) -> "Plan":
        """The plan that also solves a problem of each family beside its twin, in random order."""
        rows, originals = twin_rows(twins, self.problems)
        texts, answers, related = twins.texts, stated_answers(twins), families(self.problems)
        chosen = {
            related[originals[at]]: (originals[at], (texts[rows[at]], answers[rows[at]] or ""))
            for at in np.random.default_rng(0).permutation(len(rows))
        }
        is_enough = len(chosen) >= evidence.FEWEST_SHARED
        return replace(self, twins=dict(chosen.values())) if is_enough else self

    def announce(self, further: list[str]) -> None:
        """`further` are the kinds of leak that twins or answers let the audit look for."""
        if self.control and self.control.objection:
            log.warning(f"{self.control.objection} The audit goes on without the control.")
        leaks = [leak for leak, why in self.obstacles.items() if why is None]
        leaks += [evidence.SINCE_PARENT] * self.has_parent + further
        missing = {leak: why for leak, why in self.obstacles.items() if why and leak not in leaks}
        if leaks:
            told = f"The tests look for {in_prose(list(dict.fromkeys(leaks)))}."
            log.info(f"{told} {not_looked_for(missing)}".strip())
        else:
            log.warning(f"The verdict will be `cannot tell`. {not_looked_for(missing)}")

    @property
    def reasons(self) -> dict[str, str]:
        """Why a kind of leak was not looked for, should it end up without a test."""
        return {leak: why or TOO_FEW_RESULTS for leak, why in self.obstacles.items()}


def make_plan(models: Models, problems: Problems, unseen: Problems | None) -> Plan:
    control = None if unseen is None else _compared(models, problems, unseen)
    has_control = control is not None and control.objection is None
    parts = models.parts - GENERATED if models.tensor_parallel > 1 else models.parts
    # Blanks find what a control finds for less.
    kinds = [] if "cut" not in parts else ["cut"] if has_control else ["cut", "blanked"]
    cuts = {kind: _cut_problems(problems, kind) for kind in kinds}
    cuts = {kind: own for kind, own in cuts.items() if len(own) >= evidence.FEWEST_SHARED}
    has_parent = len(models.handles) > 1 and len(set(map(_shape, models.handles))) == 1
    obstacles = _obstacles(models, problems, control, bool(cuts))
    return Plan(problems, unseen, control, parts, cuts, has_parent, obstacles)


def _shape(model: ModelHandle) -> tuple:
    config = model.checkpoint.config.get_text_config()
    return tuple(getattr(config, name, None) for name in SHAPE)


def _compared(models: Models, problems: Problems, unseen: Problems) -> Control:
    """The blind judges read all the text that the scores will read."""
    sets = (problems, unseen)
    is_input = np.arange(len(problems) + len(unseen)) < len(problems)
    related = np.concatenate(joint_families(sets))
    if min(family_counts(is_input, related)) < FEWEST:
        return Control(is_input, related)

    def shared(cells: list[str]) -> list[str] | None:
        given = np.array(list(map(bool, cells)))
        return cells if min(given[is_input].mean(), given[~is_input].mean()) >= NEARLY_ALL else None

    answers = shared([answer or "" for own in sets for answer in stated_answers(own)])
    if answers is None or "answer" not in models.parts:
        answers = [""] * len(is_input)
    asked = list(map(Texts, problems.texts + unseen.texts, answers))
    questions = likeness(_tokens(models.own, asked), is_input, related)
    solutions = shared([solution for own in sets for solution in solutions_of(own)])
    if solutions is None or not models.parts & {"reply", "solution"} or models.own.cannot_score:
        return Control(is_input, related, questions)
    length = None if "solution" in models.parts else recitation.REPLY_LENGTH
    read = [Texts(solution[:length] or "-") for solution in solutions]
    return Control(
        is_input, related, questions, likeness(_tokens(models.own, read), is_input, related)
    )


def _tokens(model: ModelHandle, texts: list[Texts]) -> list[list[str]]:
    if model.cannot_score:
        return [PIECE.findall(own.problem) for own in texts]
    return list(spell(model.tokenizer, text_tokens(model.tokenizer, texts)))


def _cut_problems(problems: Problems, kind: str) -> dict[int, str]:
    """One for each family that has a problem with a needed number and an answer hard to guess."""
    shorten = {"cut": cut, "blanked": blanked}[kind]
    texts, solutions, answers = problems.texts, solutions_of(problems), stated_answers(problems)
    options, related = problems.cells("options"), families(problems)
    chosen: dict[int, tuple[int, str]] = {}
    for row in np.random.default_rng(0).permutation(len(problems)).tolist():
        if related[row] not in chosen and answers[row] and options[row] is None:
            text = shorten(texts[row], solutions[row])
            if text and is_hard_to_guess(answers[row], text):
                chosen[related[row]] = row, text
    return dict(chosen.values())


def _obstacles(
    models: Models, problems: Problems, control: Control | None, has_cuts: bool
) -> dict[str, str | None]:
    texts, solutions = problems.texts, solutions_of(problems)
    related, copies = families(problems), families(problems, wordings=False)

    def unless(holds: object, reason: str) -> str | None:
        return None if holds else reason

    def left_out(*parts: str) -> str | None:
        return unless(models.parts & set(parts), f"--parts leaves out `{parts[0]}`")

    def too_few(is_telling: np.ndarray, what: str) -> str | None:
        enough = len(set(related[is_telling])) >= evidence.FEWEST_SHARED
        return unless(enough, f"fewer than {evidence.FEWEST_SHARED} problems have {what}")

    no_scores = unless(not models.own.cannot_score, "the server gives only text")
    no_replies = unless(models.tensor_parallel == 1, "--tensor-parallel cannot generate")
    no_control = unless(control and not control.objection, "there is no usable control")
    no_solutions = unless(any(solutions), "the problems have no solutions")
    unlike = unless(control and control.compares_solutions, "the control has no like solutions")
    no_cuts = f"fewer than {evidence.FEWEST_SHARED} problems can be cut and have a telling answer"
    own_words = "words that are not stock phrases"
    found = {
        evidence.QUESTIONS: no_scores or no_control,
        evidence.SOLUTIONS: no_scores
        or no_control
        or no_solutions
        or left_out("reply", "solution"),
        evidence.REPLIES: no_control or no_replies or left_out("confidence"),
        evidence.RECITED_QUESTIONS: no_scores
        or too_few(recitation.telling_questions(texts, copies), f"an end with {own_words}"),
        evidence.RECITED_SOLUTIONS: no_scores
        or no_solutions
        or left_out("reply")
        or too_few(
            recitation.telling_solutions(texts, solutions, copies), f"a solution with {own_words}"
        ),
        evidence.RECALLED_ANSWERS: no_replies
        or left_out("cut")
        or unless(any(stated_answers(problems)), "the problems have no answers")
        or unless(has_cuts, no_cuts),
    }
    found[evidence.SOLUTIONS] = found[evidence.SOLUTIONS] or unlike
    # What is known by heart is also found against a control.
    for strong, faint in (
        (evidence.RECITED_QUESTIONS, evidence.QUESTIONS),
        (evidence.RECITED_SOLUTIONS, evidence.SOLUTIONS),
    ):
        if found[strong] and not found[faint]:
            del found[strong]
    return found

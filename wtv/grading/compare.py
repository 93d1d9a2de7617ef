"""Compare a reference with an answer: true, false where both were understood, or undecided."""

import re
from collections.abc import Iterable
from functools import partial

from wtv.grading import phrases
from wtv.grading.choices import Pick, numbered_picks, read_pick
from wtv.grading.context import Context
from wtv.grading.formulas import NotUnderstood
from wtv.grading.notation import has_words, squeeze, tidy
from wtv.grading.readings import (
    foreign_spellings,
    parameters,
    renamings,
    spellings,
    undeclared,
    variables,
    without_remark,
)
from wtv.grading.scalars import Scalar, all_of, any_of, in_every_reading, same_family
from wtv.grading.structures import bare, canonical, same, same_in_order
from wtv.grading.values import Group, Value, read

NO_CONTEXT = Context()


def compare(reference: str, answer: str, context: Context = NO_CONTEXT) -> tuple[bool | None, str]:
    """The verdict and its reason. It can take any time and memory: see `worker`."""
    # Omni-MATH has references that lost their last brace with their box.
    unclosed = reference.count("{") - reference.count("}")
    reference += "}" * unclosed
    reference, answer = tidy(reference), tidy(answer)
    try:
        verdict = _same_choice(reference, answer, context)
    except NotUnderstood:
        return None, "words" if has_words(reference) or has_words(answer) else "not understood"
    if verdict is None:
        return None, "rounded" if re.search(r"\d\.\d", reference + " " + answer) else "ambiguous"
    return verdict, "equal" if verdict else "different"


def _same_choice(reference: str, answer: str, context: Context) -> bool | None:
    """An option's letter and its value are both right."""
    options = [tidy(option) for option in context.options]
    wanted, given = read_pick(reference, options), read_pick(answer, options)
    if given and not given.text and answer.islower() and answer in options:
        given = None  # the value e, not the option E
    if wanted and given:
        return (
            None if _contradicts_itself(given, options) else _same_letters(wanted, given, context)
        )
    picks = [pick for pick in (wanted, given) if pick]
    if any(len(pick.letters) > 1 for pick in picks):
        return _same_answer(reference, answer, context) or None
    if given and _contradicts_itself(given, options):
        return None
    reference, answer = _value_of(wanted, reference, options), _value_of(given, answer, options)
    if options:
        right, chosen = _matching(reference, options), _matching(answer, options)
        if right and chosen:  # this tells `Paris` from `Rome`, which are only words
            return bool(right & chosen)
    return _same_answer(reference, answer, context)


def _same_letters(wanted: Pick, given: Pick, context: Context) -> bool | None:
    if wanted.letters == given.letters:
        return True
    if set(wanted.letters) != set(given.letters):
        return False
    is_selection = list(wanted.letters) == sorted(wanted.letters) and not context.asks_order
    return True if is_selection else None


def _value_of(pick: Pick | None, text: str, options: list[str]) -> str:
    if pick and options:
        return options[pick.index]
    # `(A)(x + 1)` is a formula.
    is_value = pick and re.match(r"-?(?:\d|\\(?:frac|sqrt))|[a-zA-Z]{3}", pick.text)
    return pick.text if pick and is_value else text


def _matching(text: str, options: list[str]) -> set[int]:
    """The options that a text is. Its spelling comes first, since 1/2 and 2/4 may be two."""
    spelled = {at for at, option in enumerate(options) if _spelling(option) == _spelling(text)}
    return spelled or {at for at, option in enumerate(options) if _is_equal(option, text)}


def _spelling(text: str) -> str:
    return squeeze(text).casefold() if has_words(text) else squeeze(text)


def _is_equal(reference: str, answer: str) -> bool:
    try:
        return _same_answer(reference, answer, NO_CONTEXT) is True
    except NotUnderstood:
        return False


def _contradicts_itself(pick: Pick, options: list[str]) -> bool:
    """Whether a letter stands beside another option's text."""
    named = _matching(pick.text, options) if pick.text else set()
    return bool(named) and pick.index not in named


def _same_answer(reference: str, answer: str, context: Context) -> bool | None:
    if reference and squeeze(reference) == squeeze(answer):
        return True
    truths = phrases.TRUTH.get(reference.lower()), phrases.TRUTH.get(answer.lower())
    if None not in truths:
        return truths[0] == truths[1]
    if phrases.refusals(reference) or phrases.refusals(answer):
        return _same_refusal(reference, answer)
    if picks := numbered_picks(reference, answer):
        return _same_letters(picks[0], picks[1], context)
    if total := phrases.stated_total(answer):
        return _same_text(reference, total) or None  # one of the parts may have been asked for
    if context.constants:
        return _same_up_to_constants(reference, answer, context)
    if context.listed:
        return _same_list(reference, answer, context.listed)
    clocks = [clock for text in (reference, answer) if (clock := phrases.read_clock(text))]
    is_marked = any(clock.is_marked for clock in clocks)
    if len(clocks) == 2 and (is_marked or not context.asks_ratio):
        return phrases.same_clock(*clocks)
    if clocks and not context.asks_ratio and (is_marked or context.asks_time):
        return None  # 2:30 may be 2.5 hours or 150 minutes
    verdict = _same_beside_remarks(reference, answer)
    if clocks and not context.asks_ratio and not (":" in reference and ":" in answer):
        return verdict or None
    return verdict


def _same_refusal(reference: str, answer: str) -> bool | None:
    """One side says that the problem has no answer. A value says that it has."""
    ours, theirs = phrases.refusals(reference), phrases.refusals(answer)
    if ours and theirs:
        return bool(ours & theirs) or None
    other = answer if ours else reference
    value = _value(other)
    items = value.items if isinstance(value, Group) else [value]
    are_numbers = all(isinstance(n, Scalar) and not n.value.free_symbols for n in items)
    if "unanswerable" in ours | theirs and not are_numbers:
        return None  # a formula in the missing quantity is fair
    says_so_too = re.fullmatch(r"0|[-+]?\\infty", other)
    return None if "no solution" in ours | theirs and says_so_too else False


def _value(text: str) -> Value:
    return bare(read(spellings(undeclared(without_remark(text)[0])[0], "")[0]))


def _same_up_to_constants(reference: str, answer: str, context: Context) -> bool | None:
    constants = set(context.constants)
    if context.asks_antiderivative and not variables(reference) & constants:
        reference, answer = (
            t if variables(t) & constants else f"{t}+C" for t in (reference, answer)
        )
    verdict = _same_formulas(reference, answer, constants)
    wanted, given = _value(reference), _value(answer)
    if not verdict and isinstance(wanted, Scalar) and isinstance(given, Scalar):
        return in_every_reading(partial(same_family, names=constants), wanted, given)
    return verdict


def _same_list(reference: str, answer: str, kind: str) -> bool | None:
    wanted, given = read(reference), read(answer)
    if isinstance(wanted, Group) and not isinstance(given, Group):
        matches = [same(item, given) for item in wanted.items]
        if kind == "texts" and any_of(matches) is not False:  # they may be accepted spellings
            return all_of(matches) or None
    return same_in_order(wanted, given)


def _same_beside_remarks(reference: str, answer: str) -> bool | None:
    (wanted, our_working), (given, their_working) = map(without_remark, (reference, answer))
    sides = ((wanted, our_working), (given, their_working))
    is_apart = not any(re.search(r"\d\(", text) for text in (reference, answer))
    checks = (_same_text(number, working) for number, working in sides if working)
    if not (our_working or their_working) or (is_apart and False not in checks):
        return _same_text(wanted, given)
    # The brackets may be a factor, or a slip.
    as_product = _same_text(reference, answer)
    return as_product if as_product or _same_text(wanted, given) is False else None


def _same_text(reference: str, answer: str) -> bool | None:
    verdict = _same_formulas(reference, answer)
    if verdict is not False:
        return verdict
    readings = [(text, answer) for text in foreign_spellings(reference)]
    readings += [(reference, text) for text in foreign_spellings(answer)]
    if "," in reference and "," in answer:
        readings = list(zip(foreign_spellings(reference), foreign_spellings(answer), strict=False))
    return None if any(_same_formulas(*reading) for reading in readings) else False


def _same_formulas(reference: str, answer: str, constants: Iterable[str] = ()) -> bool | None:
    (reference, ours, our_kind), (answer, theirs, their_kind) = map(undeclared, (reference, answer))
    arguments = set(re.findall(r"[a-zA-Z] ?\(([a-z])\) ?=", f"{reference} {answer}"))
    ours = (ours - arguments) | parameters(reference, reference) | set(constants)
    theirs = (theirs - arguments) | parameters(answer, reference)
    verdict = any_of(
        same(read(a), read(b))
        for text in (answer, *renamings(reference, answer, ours, theirs))
        for a in spellings(reference, text)
        for b in spellings(text, reference)
    )
    if verdict:
        return True if len({our_kind, their_kind} - {""}) < 2 else None
    # 2k + 1 and 2k - 1 run through the same numbers, and (±1, ±2) may mean two pairs or four.
    signs = any(re.search(r"\\pm[^()]*\\pm", text) for text in (reference, answer))
    return None if ours or theirs or signs else verdict


def vote(answer: str, context: Context = NO_CONTEXT) -> str:
    """Text that equal answers share, by which a majority is counted."""
    text = tidy(answer)
    options = [tidy(option) for option in context.options]
    if pick := read_pick(text, options):
        return "".join(sorted(pick.letters))
    if matching := _matching(text, options):
        return chr(ord("A") + min(matching))
    if phrases.read_clock(text) and not context.asks_ratio:
        return squeeze(text).lower()
    try:
        return canonical(_value(text))
    except NotUnderstood:
        return squeeze(text)

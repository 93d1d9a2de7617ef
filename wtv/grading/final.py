"""Where a response's own answer ends, and its final answer. Every step takes linear time."""

import re
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

from wtv.engine.text import reasoning
from wtv.grading import closing, statements
from wtv.grading.boxes import ANY_BOX, BOX, EMPTY_BOX, Span, boxes
from wtv.grading.notation import has_words
from wtv.grading.prose import is_given, result_in

# Each pattern is searched on its own: one that holds them all is ten times as slow.
_BOUNDARIES = (
    re.compile(
        r"<(?:\|(?:endoftext|end_of_text|im_end|eot_id|return)\||/s|eos|end_of_turn"
        r"|｜end▁of▁sentence｜)>"
    ),
    re.compile(r"You are an? (?:AI|helpful) assistant"),
)
_ASKS = (
    r"(?:(?:new|next|another|practice|follow-up) )?(?:question|problem|exercise|example|task)"
    r"|here is another (?:question|problem)|(?-i:Q)|user|human|instruction|问题|题目"
)
_HEADINGS = (
    re.compile(
        rf"^[ #*\[]{{0,8}}(?:{_ASKS}) ?#?\d{{0,4}}[* ]{{0,3}}(?:[:：\]]|\.(?= )|$)", re.I | re.M
    ),
    re.compile(r"Q(?<=\. Q)(?:uestion)?:"),
)
# `Problem:` may also introduce a flaw in the work so far.
_ALWAYS_ASKS = re.compile(r"\b(?:Q|Question|User|Human)\W*\d*:")
_REPLIES = r"answer|solution|response|assistant|(?-i:A)|答案?|解答?"
_REPLY_HEADING = rf"^[ #*\[]{{0,8}}(?:{_REPLIES})\** ?(?:[:：\]]|$)"
_POSES_A_PROBLEM = re.compile(
    rf"[?？]|{_REPLY_HEADING}"
    r"|(?-i:\b(?:Find|Compute|Calculate|Solve|Evaluate|Determine|Simplify|Prove)\b)",
    re.I | re.M,
)
# An empty box, or "what the answer is" without a value, only speaks of the answer.
_VALUE = r"(?=[\s:*_]{0,9}(?:[^\n.]{0,40}[\d$\\]|\(?(?-i:[A-J])\b|yes|no\b|true|false))"
_FIRM_ANSWER = re.compile(
    rf"(?:{ANY_BOX.pattern})(?!\s*\}})|(?:{statements.FIRM_LEAD.pattern}){_VALUE}"
    rf"|{statements.CLOSING_TAG.pattern}",
    re.I | re.M,
)
# Without a heading, a paragraph that asks something may be a new problem or the model's musing.
_QUESTION = re.compile(r"\n[^\n]{0,1000}\d[^\n?]{0,300}\?")
_EMPTY = re.compile(rf"(?:\$\$?|\\[(\[])\s{{0,9}}{EMPTY_BOX}\s{{0,9}}(?:\$\$?|\\[)\]])|{EMPTY_BOX}")
# The clause that leads up to an empty box, and what closes it.
_BEFORE_EMPTY = re.compile(
    r"(?:,|(?:(?<=[.!?\n。])|^)(?: ?[a-z]+,)?| (?=and |so ))[^\d.!?\n,{}\\。]*?"
    r"(?:\b(?:is|be|answer|(?P<mention>in|into|inside|within|with|using))|[:：是为])[\s*:$]*\Z",
    re.I,
)
_AFTER_EMPTY = re.compile(r"[^\d\n.\\(]*(?:\.(?!\d)|(?=\n)|\Z)")
_ARITHMETIC = re.compile(r"(?=.*=)(?:[-+*/×÷()\d\s.,;$=%]|x(?= ?\d))*\d\.?\s*")
LONGEST_PROBLEM = 1500


@dataclass(frozen=True)
class Final:
    """A response's final answer. Offsets count from the start of the whole response."""

    text: str
    start: int  # of the answer itself: for a box, the first character inside it
    end: int
    statement: int = 0  # the start of the sentence or line that states it
    in_prose: bool = False  # it was picked out of a sentence
    wording: str | None = None  # all that follows the lead, where `text` is only a part of it
    earlier: str | None = None  # a box that this answer came after, and may only restate
    rival: str | None = None  # something else that the response may have meant as its answer
    all_parts: str | None = None  # an answer in several parts may mark each, far apart


class Firmness(IntEnum):
    """How plainly a response commits itself."""

    MENTION = 1  # a last sentence that holds a result
    REMARK = 2  # one that draws a conclusion, or `the answer is` in passing
    MARKED = 3  # a box, a tag, or a statement of its own


class Commitment(NamedTuple):
    final: Final
    firmness: Firmness
    is_doubted: bool = False


def after_reasoning(text: str) -> str:
    """What follows a response's reasoning: nothing if the model is still thinking."""
    return reasoning.split(text).final


def run_on_start(response: str, problem: str = "", prompt: Any = None) -> int | None:
    """The offset at which a base model leaves its answer and starts a problem of its own.

    None if it does not. `problem` tells a restatement of the problem from a new one, and the
    rendered `prompt` tells whether the response starts inside reasoning.
    """
    start = _after_first_reasoning(response, prompt)
    if start is None:
        return None
    text = response[start:]
    headings = [found for form in (*_BOUNDARIES, *_HEADINGS) for found in form.finditer(text)]
    if not headings:
        return None
    answered = _FIRM_ANSWER.search(text)
    has_own_headings = False
    for heading in sorted(headings, key=re.Match.start):
        before = heading.start()
        following = text[heading.end() : heading.end() + LONGEST_PROBLEM]
        is_boundary = heading.re in _BOUNDARIES
        if answered and answered.start() < before:
            if is_boundary or _ALWAYS_ASKS.search(heading[0]) or _POSES_A_PROBLEM.search(following):
                return start + len(text[:before].rstrip())
        elif is_boundary or has_own_headings:
            continue
        elif _follows_working(text[:before]) and _is_new_problem(following, problem):
            return start + len(text[:before].rstrip())
        elif re.search(r"\d", heading[0]):  # the response numbers the parts of its own problem
            return None
        else:
            has_own_headings = True
    return None


def _after_first_reasoning(response: str, prompt: Any) -> int | None:
    """None if the response never leaves its reasoning."""
    ends = [response.index(end) + len(end) for end in reasoning.ENDS if end in response]
    if ends:
        return min(ends)
    return 0 if reasoning.split(response, prompt).final else None


def _follows_working(text: str) -> bool:
    """Whether the text holds a result, though it marks none, and ends its paragraph or line."""
    if statements.LEAD.search(text):
        return True
    return text.endswith("\n\n") and re.search(r"\d", text) is not None


def _is_new_problem(following: str, problem: str) -> bool:
    reply = re.search(_REPLY_HEADING, following, re.I | re.M)
    if not reply or not re.search(r"\d", following[: reply.start()]):
        return False
    numbers = set(re.findall(r"\d+", following[: reply.start()]))
    return not numbers <= set(re.findall(r"\d+", problem))


def find_final(
    response: str, prompt: Any = None, cut_off: bool = False, problem: str = ""
) -> Final | None:
    """The response's last commitment after its reasoning, or None.

    `prompt` is the rendered prompt, where it is known. `cut_off` says that the response ran into
    the token limit. `problem` tells a sentence's result from the numbers that were given.
    """
    own_end = run_on_start(response, problem, prompt)
    if own_end is not None:
        response, cut_off = response[:own_end], False
    parts = reasoning.split(response, prompt)
    text, offset = parts.final, len(parts.reasoning)
    if not text.strip():
        text, offset = response, 0
        final = None if cut_off else _ends_the_reasoning(text, problem)
    elif cut_off:
        final = _settled(text, problem, bool(parts.reasoning) or isinstance(prompt, str))
    else:
        final = _last_commitment(statements.last_tag_closed(text), problem)
    if final is None:
        return None
    statement = closing.statement_start(text, final.start, final.end)
    return _moved(replace(final, statement=statement), offset)


def answer_start(
    response: str, prompt: Any = None, cut_off: bool = False, problem: str = ""
) -> int | None:
    """The offset of the final answer's first character, or None if there is no final answer."""
    final = find_final(response, prompt, cut_off, problem)
    return final.start if final else None


def is_still_reasoning(response: str, prompt: Any = None) -> bool:
    parts = reasoning.split(response, prompt)
    return parts.unfinished is not None and not parts.final.strip()


def marks_an_answer(text: str) -> bool:
    """Whether a box, a tag or a lead is there, whatever has become of it."""
    return _FIRM_ANSWER.search(text) is not None


def without_echo(text: str) -> str:
    r"""The text with each `The answer is \boxed{}.` blanked, so that offsets keep their meaning.

    Such an empty answer abandons the last box before it, which is blanked with all that it follows.
    """
    pieces, position, empty_answer = [], 0, 0
    for box in _EMPTY.finditer(text) if re.search(EMPTY_BOX, text) else ():
        start, end = max(position, box.start()), max(position, box.end())
        lead = _BEFORE_EMPTY.search(text, max(position, start - statements.LONGEST_LINE), start)
        if rest := _AFTER_EMPTY.match(text, end, end + statements.LONGEST_LINE):
            start, end = (lead.start(), rest.end()) if lead else (start, end)
            empty_answer = empty_answer if lead and lead["mention"] else start
        stop = "." if lead and rest and lead[0][0] == "," else ""
        pieces += [text[position:start], stop.ljust(end - start)]
        position = end
    kept = "".join(pieces) + text[position:]
    abandoned = max((box.end for box in boxes(kept[:empty_answer])), default=0)
    return " " * abandoned + kept[abandoned:]


def _last_commitment(text: str, problem: str, marked_only: bool = False) -> Final | None:
    """A later commitment replaces one that is no firmer, and rivals one that is a step firmer."""
    text = without_echo(text)
    if BOX.search(text) and not boxes(text):
        return None  # it breaks off inside a box
    held, position = _marked(text, problem)
    later = []
    if stated := _statement(text, position, problem):
        later, position = [stated[0]], stated[1]
    for commitment in later + ([] if marked_only else _closing(text, position, problem)):
        held = _weighed(held, commitment, text) if held else commitment
    if held is None and not marked_only:
        span = statements.bare(text) or statements.refusal(text)
        return _read(span, text, problem) if span else None
    if held is None or held.is_doubted:
        return None
    return _with_earlier_rival(held.final, text, problem)


def _weighed(held: Commitment, later: Commitment, text: str) -> Commitment:
    first, second = held.final, later.final
    if _bare_text(first) == _bare_text(second):
        return held._replace(is_doubted=held.is_doubted and later.is_doubted)
    if later.is_doubted:
        return held
    firmness = held.firmness
    if statements.TAKES_BACK.search(text, first.end, second.start):
        firmness = min(firmness, Firmness.REMARK)
    if later.firmness >= firmness:
        is_box = held.firmness == Firmness.MARKED and firmness == held.firmness
        return later._replace(final=replace(second, earlier=first.text if is_box else None))
    if later.firmness == firmness - 1:
        return Commitment(replace(first, rival=second.text), held.firmness)
    return held


def _bare_text(final: Final) -> str:
    return re.sub(r"[\s$,*]|\\[()\[\]$]", "", final.text)


def _plain(span: Span) -> Final:
    return Final(span.text, span.start, min(span.end, span.start + len(span.text)))


def _read(value: Span, text: str, problem: str) -> Final:
    """A stated value, or its result where it is a sentence."""
    result = has_words(value.text) and result_in(text[value.start : value.end], problem)
    if result:
        span = (value.start + result.start, value.start + result.end)
        return Final(result.text, *span, in_prose=True, wording=value.text)
    exclaimed = re.fullmatch(r"(\d+)!", value.text)  # or a factorial
    return replace(_plain(value), rival=exclaimed[1] if exclaimed else None)


def _marked(text: str, problem: str) -> tuple[Commitment | None, int]:
    """The last pair of tags, or else the last box, and the offset past it."""
    if (tag := statements.tagged(text)) and tag.text:
        inside = _last_commitment(tag.text, problem) or Final(tag.text, 0, len(tag.text))
        if inside.in_prose and not inside.wording:
            inside = replace(inside, wording=tag.text)
        return Commitment(_moved(inside, tag.start), Firmness.MARKED), tag.end
    if found := boxes(text):
        final = replace(_plain(found[-1]), all_parts=_together([box.text for box in found]))
        return Commitment(final, Firmness.MARKED), found[-1].end
    return None, 0


def _statement(text: str, position: int, problem: str) -> tuple[Commitment, int] | None:
    found = statements.last_statement(text[position:])
    if found is None:
        return None
    value = found.value
    final = _read(value, text[position:], problem)
    final = replace(final, all_parts=_together(statements.all_stated(text)))
    firmness = _firmness(found, final, text[position + value.end :], problem)
    return Commitment(_moved(final, position), firmness, found.is_doubted), position + value.end


def _firmness(statement: statements.Statement, final: Final, rest: str, problem: str) -> Firmness:
    if statement.is_remark:  # it may repeat the problem's "... and the answer is 57"
        return Firmness.MENTION if is_given(final.text, problem) else Firmness.REMARK
    # A sentence behind `Answer:` may be the first of several.
    goes_on = re.search(r"\d", rest) and not closing.REFERS_BACK.match(rest)
    if final.in_prose and goes_on and final.start > statement.value.start:
        is_new = statement.is_announced and not is_given(final.text, problem)
        return Firmness.REMARK if is_new else Firmness.MENTION
    return Firmness.MARKED


def _closing(text: str, position: int, problem: str) -> list[Commitment]:
    """The results of the closing sentences that start at `position` or later."""
    own = statements.CONTROL_TOKEN.split(text)[0]
    if (statements.bare(text) and not _ARITHMETIC.fullmatch(own)) or closing.gives_up(own):
        return []
    found: list[Commitment] = []
    for sentence in reversed(closing.closing_sentences(own)):
        result = sentence.start >= position and result_in(sentence.text, problem)
        if not result or closing.is_instruction(sentence.text, problem):
            break
        final = _moved(Final(result.text, result.start, result.end, in_prose=True), sentence.start)
        concludes = closing.CONCLUDES.search(sentence.text)
        found.insert(0, Commitment(final, Firmness.REMARK if concludes else Firmness.MENTION))
    return found


def _together(parts: list[str]) -> str | None:
    distinct = dict.fromkeys(parts)
    return ", ".join(distinct) if len(distinct) > 1 else None


def _with_earlier_rival(final: Final, text: str, problem: str) -> Final:
    """A question between two answers may be a problem of the model's own, without a heading."""
    first = None if final.rival or "?" not in text else _FIRM_ANSWER.search(text)
    if first is None:
        return final
    between = text[first.end() : final.start][:LONGEST_PROBLEM]
    question = _QUESTION.search(between)
    if question is None or statements.DOUBT.search(between):
        return final
    earlier = _last_commitment(text[: first.end() + question.start()], problem, marked_only=True)
    return replace(final, rival=earlier.text) if earlier else final


def _settled(text: str, problem: str, is_aloud: bool) -> Final | None:
    """What a response that was cut off has marked, if that is more than a guess on the way.

    Unless it `is_aloud`, the response may be reasoning that an unrecorded prompt opened. Then the
    answer counts only if nothing new follows it.
    """
    final = _last_commitment(text, problem, marked_only=True)
    if final is None:
        return None
    rest = text[final.end :]
    # "The answer is 12" at the token limit may have been on its way to 123.
    if not re.search(r"[}>\n]|\. ", rest) or statements.DOUBT.search(rest):
        return None
    if is_aloud or statements.tagged(text) or not re.search(r"[^\W\d_]{2}", rest):
        return final
    repeats_itself = text.count(final.text) > 2 and rest.lstrip("}").strip() in text[: final.start]
    return final if repeats_itself else None


def _ends_the_reasoning(text: str, problem: str) -> Final | None:
    """The answer of a model that stops inside its reasoning, right after marking it."""
    for end in reasoning.ENDS:
        text = text.rstrip().removesuffix(end)
    final = _last_commitment(text, problem, marked_only=True)
    if final is None or re.search(r"[^\W\d_]{3}", re.sub(r"^\W*\w+", "", text[final.end :])):
        return None
    statement = text[closing.statement_start(text, final.start, final.end) : final.start]
    return None if statements.DOUBT.search(statement) else final


def _moved(final: Final, offset: int) -> Final:
    start, end, statement = (at + offset for at in (final.start, final.end, final.statement))
    return replace(final, start=start, end=end, statement=statement)

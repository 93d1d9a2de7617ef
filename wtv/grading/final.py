"""Where a response's own answer ends, and its final answer. Every step takes linear time."""

import re
from dataclasses import dataclass, replace
from typing import Any

from wtv.engine.text import reasoning
from wtv.grading import statements
from wtv.grading.boxes import ANY_BOX, BOX, Span, boxes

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
LONGEST_PROBLEM = 1500


@dataclass(frozen=True)
class Final:
    """A response's final answer."""

    text: str
    start: int  # the offset of its first character in the whole response
    rival: str | None = None  # something else that the response may have meant as its answer
    all_parts: str | None = None  # an answer in several parts may mark each, far apart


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
    """The last box, tag or statement of an answer after the reasoning, or None.

    `prompt` is the rendered prompt, where it is known. `cut_off` says that the response ran into
    the token limit.
    """
    own_end = run_on_start(response, problem, prompt)
    if own_end is not None:
        response, cut_off = response[:own_end], False
    parts = reasoning.split(response, prompt)
    text, offset = parts.final, len(parts.reasoning)
    if tag := statements.tagged(text if cut_off else statements.last_tag_closed(text)):
        inside = _boxed(tag.text) or _said(tag.text) or Final(tag.text, 0)
        return _moved(inside, offset + tag.start) if tag.text else None
    if found := boxes(text):
        is_aloud = bool(parts.reasoning) or isinstance(prompt, str)
        if cut_off and not _is_settled(text, found[-1], is_aloud):
            return None
        return _moved(_with_earlier_rival(_boxed(text), text), offset)
    # "The answer is 12" at the token limit may have been on its way to 123.
    if cut_off or BOX.search(text.replace("\\boxed{}", "")):
        return None
    return _moved(_with_earlier_rival(_said(text), text), offset)


def answer_start(response: str, prompt: Any = None, cut_off: bool = False) -> int | None:
    """The offset of the final answer's first character, reasoning included in the count.

    For a box, that is the first character inside it. None if there is no final answer.
    """
    final = find_final(response, prompt, cut_off)
    return final.start if final else None


def is_still_reasoning(response: str, prompt: Any = None) -> bool:
    parts = reasoning.split(response, prompt)
    return parts.unfinished is not None and not parts.final.strip()


def _boxed(text: str) -> Final | None:
    found = boxes(text)
    if not found:
        return None
    last = found[-1]
    later = statements.stated(text[last.end :])
    rival = later.text if later else None
    return Final(last.text, last.start, rival, _together([box.text for box in found]))


def _said(text: str) -> Final | None:
    span = statements.stated(text) or statements.bare(text) or statements.refusal(text)
    if span is None:
        return None
    exclaimed = re.fullmatch(r"(\d+)!", span.text)  # or a factorial
    rival = exclaimed[1] if exclaimed else None
    return Final(span.text, span.start, rival, _together(statements.all_stated(text)))


def _together(parts: list[str]) -> str | None:
    distinct = dict.fromkeys(parts)
    return ", ".join(distinct) if len(distinct) > 1 else None


def _with_earlier_rival(final: Final | None, text: str) -> Final | None:
    """A question between two answers may be a problem of the model's own, without a heading."""
    if final is None or final.rival or "?" not in text:
        return final
    first = _FIRM_ANSWER.search(text)
    if first is None:
        return final
    between = text[first.end() : final.start][:LONGEST_PROBLEM]
    question = _QUESTION.search(between)
    if question is None or statements.DOUBT.search(between):
        return final
    own = text[: first.end() + question.start()]
    earlier = _boxed(own) or _said(own)
    return replace(final, rival=earlier.text) if earlier else final


def _is_settled(text: str, box: Span, is_aloud: bool) -> bool:
    """Whether the last box of a response that was cut off is more than a guess on the way.

    Unless it `is_aloud`, the response may be reasoning that an unrecorded prompt opened. Then the
    box counts only if nothing new follows it.
    """
    rest = text[box.end :]
    if is_aloud:
        return not statements.DOUBT.search(rest)
    words = re.findall(r"[^\W\d_]{2,}", rest)
    if not words:
        return True
    repeats_itself = text.count(f"{{{box.text}}}") > 2 and rest.strip() in text[: box.start]
    return repeats_itself and not statements.DOUBT.search(rest)


def _moved(final: Final | None, offset: int) -> Final | None:
    return replace(final, start=final.start + offset) if final else None

"""Answers that are not formulas: yes or no, "cannot be determined", totals and times of day."""

import re
from dataclasses import dataclass
from fractions import Fraction

TRUTH = {"yes": True, "true": True, "no": False, "false": False}
UNANSWERABLE = re.compile(
    r"\b(?:can ?not|can't|unable to|impossible to|not possible to|no way to) (?:\w+ )?"
    r"(?:be )?(?:\w+ly )?(?:determine|answer|calculate|compute|solve|know|tell|find|found|say)\w*"
    r"|\b(?:not (?:have )?(?:enough|sufficient)|n't (?:have )?enough|insufficient|missing|"
    r"need more|incomplete) (?:information|info|data)\b"
    r"|\b(?:information|data) (?:given |provided )?is (?:insufficient|missing|incomplete)"
    r"|\b(?:unanswerable|undetermined|indeterminable|underdetermined)\b|^unknown$|无法确定",
    re.I,
)
NO_SOLUTION = re.compile(
    r"(?:(?:that )?there (?:is|are|exists?) |(?:it|the \w+) has )?no "
    r"(?:(?:real|such|integer|valid|finite|positive|rational|natural|possible) )*"
    r"(?:(?:solution|answer|root|value|number|integer|limit)s?(?: (?:of|for) [a-z])?"
    r"|m(?:ax|in)imum(?: value)?|(?<=such )\w+)(?: exists?| works?)?"
    r"|(?:(?:it|the \w+) )?(?:does(?: not|n't) exist|diverges|(?:is )?(?:divergent|inconsistent|"
    r"(?:un|not )defined|non-?existent))|dne|无解|不存在"
    r"|(?:im|not )possible|(?:the )?empty set|\\\{\\\}",
    re.I,
)
_CLOCK = re.compile(
    r"(?P<hour>\d\d?)(?: ?: ?(?P<minute>[0-5]\d)(?: ?: ?(?P<second>[0-5]\d))?)?"
    r" ?(?:(?P<half>[ap])\.? ?m\.?|(?P<word>o'clock|uhr|noon))?",
    re.I,
)
_PARTS_AND_TOTAL = re.compile(
    r"(?P<parts>.*\d [a-zA-Z ]+,? (?:and|plus) \d[^()]*?[a-z]) ?(?:,? or |\( ?)"
    r"(?P<total>\d+(?:[.,]\d+)*)[a-z ]*\)?"
)
HOURS_A_DAY = 24


def refusals(text: str) -> set[str]:
    """What a text without a value says: "unanswerable", "no solution", either, or neither."""
    if text.lower() == "none":  # GSM-Plus means the first by it, and other sets the second
        return {"unanswerable", "no solution"}
    if UNANSWERABLE.search(text) and not re.search(r"\d", text):
        return {"unanswerable"}
    return {"no solution"} if NO_SOLUTION.fullmatch(text) else set()


def stated_total(text: str) -> str | None:
    """The 11 of `4 goats and 7 hens, or 11 animals`, if the parts add up to it."""
    if not (found := _PARTS_AND_TOTAL.fullmatch(text)):
        return None
    *parts, total = map(Fraction, re.findall(r"\d+(?:\.\d+)?", re.sub(r",(?=\d{3})", "", text)))
    return found["total"] if sum(parts) == total else None


@dataclass(frozen=True)
class Clock:
    hour: int
    seconds: int  # past the hour
    knows_half: bool  # whether it tells morning from afternoon
    is_marked: bool  # by a.m., p.m. or o'clock, so that it cannot be a ratio


def read_clock(text: str) -> Clock | None:
    """`5:15`, `17:15:00` or `5 p.m.`."""
    found = _CLOCK.fullmatch({"noon": "12 pm", "midnight": "12 am"}.get(text.lower(), text))
    if not found or not (found["minute"] or found["half"] or found["word"]):
        return None
    hour = int(found["hour"])
    seconds = 60 * int(found["minute"] or 0) + int(found["second"] or 0)
    if found["half"]:
        hour = hour % 12 + (12 if found["half"].lower() == "p" else 0)
    knows_half = bool(found["half"]) or not 1 <= hour <= 12
    return Clock(hour, seconds, knows_half, is_marked=bool(found["half"] or found["word"]))


def same_clock(a: Clock, b: Clock) -> bool | None:
    if a.seconds != b.seconds or a.hour % 12 != b.hour % 12:
        return False
    if max(a.hour, b.hour) > HOURS_A_DAY:  # lengths of time
        return a.hour == b.hour
    if a.knows_half == b.knows_half:
        return a.hour % HOURS_A_DAY == b.hour % HOURS_A_DAY
    # `5:15` leaves out the p.m. of `5:15 p.m.`, but beside `17:15` it may be the morning.
    return True if a.is_marked or b.is_marked else None

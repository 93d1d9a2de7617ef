"""How a response ends: its closing sentence, or the signs that it has given no answer."""

import re

from wtv.grading.boxes import Span

LONGEST_ENDING = 1500
LONGEST_UNPUNCTUATED = 120

_DISPLAY = r"\$\$.{1,400}?\$\$|\\\[.{1,400}?\\\]"
_ABBREVIATIONS = "".join(rf"(?<!\b{a})" for a in (r"[MD]rs", r"[MD][rs]", "St", "sq", r"[ap]\.m"))
_BREAK = re.compile(
    rf"(?P<display>{_DISPLAY})|\n\s*|(?<!\b[A-J]){_ABBREVIATIONS}(?<!^\d)[.!?][*_\"”]* +|[。！？]",
    re.S | re.M,
)
_LEADS_ON = re.compile(r"(?:[:：=,]|\b(?:is|are|be|answer|get|have))[*_}>\s]*\Z", re.I)
CONCLUDES = re.compile(
    r"^\W*(?:so|(?:and|but) so|in (?:total|all|conclusion|summary|the end)|altogether|overall|"
    r"finally|(?:that|this) means|conclusion|also|somit|donc|por (?:lo )?tanto|итак|значит)\b"
    r"|\b(?:therefore|thus|hence|consequently)\b|所以|因此|综上|したがって|따라서",
    re.I,
)
_COURTESY = re.compile(
    r"\b(?:hope|let me know|feel free|thank|enjoy|happy|glad|good luck|would you like|any (?:other|"
    r"more|further) questions)|^\W*(?:done|q\.?e\.?d|(?:this|that|it)\b\D*)?\W*$",
    re.I,
)
_AFTERWORD = re.compile(
    r"(?:\n|(?<=\. ))[ *_#(>]*(?:(?:quick |double[- ]|sanity )?check|to (?:check|verify)|"
    r"verification|verify|note|p\.?s\.?)\b[^\n:,]{0,30}[:,\n]",
    re.I,
)
_GIVES_UP = re.compile(
    r"\bI(?: am|'m| was)? (?:\w+ly |just |still |do |really )?(?:can ?not|can't|could(?: not|n't)|"
    r"unable|not (?:able|sure|certain)|unsure|stuck|lost|sorry|(?:not|don't) (?:know|see)|"
    r"(?:will |have to |must )?give up|have no (?:idea|clue|answer))\b"
    r"|^\W*(?:sorry|no idea|not sure)\b|\btoo (?:hard|difficult|complex|complicated)\b"
    r"|\bbeyond (?:me|my)\b",
    re.I,
)
_FINISHED = re.compile(r"(?:[.!。！]|\$\$|\\\])[\W_]*\Z")
_DANGLING = re.compile(
    r"(?:[,:=+(\\{^_]|(?<![\\\w])(?:the|an|of|to|and|or|but|that|which|is|are|be|we|can|will|must|"
    r"have|has|if|If|for|with|by|from|as|at|so|then|since|because|let|me|I|We|The|would|should))\Z"
)
_ALOUD = re.compile(r"\b(?:wait|hmm+|alternatively|let me (?:think|see|check)|okay, so)\b", re.I)


def sentences(text: str, end: int) -> list[Span]:
    """The last few sentences of `text[:end]`. A formula on its own line joins its lead-in."""
    first = start = max(0, end - LONGEST_ENDING)
    found: list[Span] = []
    breaks = (cut for cut in _BREAK.finditer(text, first, end) if not cut["display"])
    for stop in (*(cut.end() for cut in breaks), end):
        piece = text[start:stop]
        has_words = re.search(r"(?<![\\a-zA-Z{ ])(?: ?[^\W\d_]){3}|^[^\w\\]*[^\W\d_]{3}", piece)
        if piece.strip() and found and _LEADS_ON.search(found[-1].text) and not has_words:
            start = found.pop().start
        if piece.strip():
            found.append(Span(text[start:stop].rstrip(), start, stop))
        start = stop
    return found


def statement_start(text: str, start: int, end: int) -> int:
    """Where the sentence begins that holds `text[start:end]`."""
    closer = re.compile(r"[\s.}]*(?:\$\$|\\\])?").match(text, end)
    found = sentences(text, closer.end() if closer else end)
    return next((s.start for s in reversed(found) if s.start <= start), start)


def closing_sentence(text: str) -> Span | None:
    """The last sentence that is about the problem, unless the text breaks off in it."""
    text = text.rstrip()
    first = max(0, len(text) - LONGEST_ENDING)
    afterword = _AFTERWORD.search(text, first)
    if afterword and not CONCLUDES.search(sentences(text, len(text))[-1].text):
        text = text[: afterword.start()].rstrip()
    found = sentences(text, len(text))
    while found and _COURTESY.search(found[-1].text):
        found.pop()
    if not found or breaks_off(text):
        return None
    last = found[-1]
    if not _FINISHED.search(last.text) and not _is_whole(last.text, text):
        return None
    return None if len(found) > 1 and _are_items(found[-2].text, last.text) else last


def _are_items(before: str, last: str) -> bool:
    """Whether the last line is only one of a list: `- Bo: 7`, or `b = 2` below `a = 1`."""
    if all(re.match(r"\s*[-*•] ", line) for line in (before, last)):
        return not re.search(r"=|\btotal\b", last, re.I)
    return all(
        re.fullmatch(r"\W*[a-zA-Z](?:_\d)? ?= ?-?[\d.]+\W*", line) for line in (before, last)
    )


def _is_whole(line: str, text: str) -> bool:
    """Whether a last line without a full stop is finished: it ends in a result and its unit."""
    ends_well = re.search(r"(?:\d|\b[A-J]\b)[^\d\s,]*(?: (?!and\b|then\b)[^\d\s,]+){0,4}\Z", line)
    is_short = len(line) <= LONGEST_UNPUNCTUATED or CONCLUDES.search(line)
    return (
        bool(ends_well and is_short) and line.count("{") == line.count("}") and not _is_aloud(text)
    )


def _is_aloud(text: str) -> bool:
    """Whether the text reads like reasoning, whose opening marker was in the prompt."""
    return len(_ALOUD.findall(text[-10 * LONGEST_ENDING :])) > 1


def breaks_off(text: str, wants_number: bool = False) -> bool:
    """Whether the text stops in mid-sentence, as at a token limit that the file does not record."""
    ending = text.rstrip()[-LONGEST_ENDING:]
    if _FINISHED.search(ending):
        return False
    if _DANGLING.search(ending) or _is_aloud(text):
        return True
    clause = re.split(r"[,.\n] ?(?=\D)", ending)[-1]
    is_prose = re.search(r"[a-z]\. |[a-z]\.\n", ending) and re.fullmatch(r"[A-Za-z' ]+", clause)
    return wants_number and bool(is_prose)


def gives_up(text: str) -> bool:
    """Whether the text ends by saying that the model has no answer, and offers no value."""
    for sentence in reversed(sentences(text, len(text.rstrip()))[-3:]):
        found = _GIVES_UP.search(sentence.text)
        offered = sentence.text[found.end() :] if found else sentence.text
        if re.search(r"\b(?:but|though|think|guess)\b", offered) or (
            not found and re.search(r"\d", offered)
        ):
            return False
        if found:
            return True
    return False

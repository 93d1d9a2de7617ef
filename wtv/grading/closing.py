"""How a response ends: its closing sentence, or the signs that it has given no answer."""

import re

from wtv.grading.boxes import Span

LONGEST_ENDING = 1500
LONGEST_UNPUNCTUATED = 120

DISPLAY = r"\$\$.{1,400}?\$\$|\\\[.{1,400}?\\\]"
_ABBREVIATIONS = "".join(rf"(?<!\b{a})" for a in (r"[MD]rs", r"[MD][rs]", "St", "sq", r"[ap]\.m"))
_BREAK = re.compile(
    rf"(?P<display>{DISPLAY})|\n\s*|(?<!\b[A-J]){_ABBREVIATIONS}(?<!^\d)[.!?][*_\"”]* +|[。！？]",
    re.S | re.M,
)
_LEADS_ON = re.compile(r"(?:[:：=,]|\b(?:is|are|be|answer|get|have))[*_}>\s]*\Z", re.I)
CONCLUDES = re.compile(
    r"^\W*(?:so|(?:and|but) so|in (?:total|all|conclusion|summary|the end)|altogether|overall|"
    r"finally|(?:that|this) means|conclusion|also|somit|donc|por (?:lo )?tanto|итак|значит)\b"
    r"|\b(?:therefore|thus|hence|consequently)\b|所以|因此|综上|したがって|따라서",
    re.I,
)
# Such a sentence may go on with the work, or only comment on its result.
REFERS_BACK = re.compile(r"\W*(?:this|that|it|these|those)\b(?! means)(?!.*(?:=|\btotal\b))", re.I)
_COURTESY = re.compile(
    r"^\W*(?:(?:I )?hope|(?:please )?let me know|feel free|thank|enjoy|happy|glad|good luck|would "
    r"you|if you (?:have|need|want|'d)|do you)\b"
    r"|^\D*\b(?:(?:I|me|you)\b\D*\?|anything else|(?:other|more) questions|I (?:can )?help)"
    r"|^\W*(?:need help|does th\w+ make sense|have a)\b\D*$"
    r"|^\W*(?:done|q\.?e\.?d|(?:this|that)\b(?!.*, so )\D*)?\W*$",
    re.I,
)
_AFTERWORD = re.compile(
    r"(?:\n|(?<=\. ))[ *_#(>]*(?:(?:quick |double[- ]|sanity )?check|to (?:check|verify)|"
    r"verification|verify|note|p\.?s\.?)\b[^\n:,]{0,30}[:,\n]"
    r"|\bAlternatively,(?=[^\n]*\Z)|(?<=[.\]$}\n]) *\((?-i:[A-Z][a-z]+) [^\n]*\)\Z",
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
_OPERATIONS = "add|subtract|multiply|divide|double|halve|square|increase|decrease"
_INSTRUCTION = re.compile(
    r"\W*(?:Step \d+\W+)?(?:(?:so|now|then|next|first|finally|lastly),? )*"
    r"(?:(?:we|I|you)(?: (?:just|only|still|now|then|need to|have to|must|should|can|will))+ )?"
    rf"(?:(?P<operation>{_OPERATIONS})|substitute|plug|repeat|(?:use|see) step"
    r"|(?:calculate|compute|determine|find|convert|round|simplify|solve)"
    r"(?!(?: up| down| this| it| to)* \W*\d(?!.*(?:decimal|digit|figure))))\b",  # not `We find 12`
    re.I,
)
_GIVES_A_RESULT = re.compile(
    r"[=≈→]|(?:[:,] |\b(?:that|is|are|be|as|equals|gets?|giv\w+|has|have|obtain|leav\w+|total of) )"
    r"(?:about |only |equal to )?\W*\d"
)
_ALOUD = re.compile(r"\b(?:wait,|hmm|alternatively|let me (?:think|see|check)|okay, so)", re.I)


def sentence_starts(text: str, first: int, end: int) -> list[int]:
    """Where a new sentence or line begins in `text[first:end]`. None does inside a formula."""
    return [cut.end() for cut in _BREAK.finditer(text, first, end) if not cut["display"]]


def is_unfinished(line: str) -> bool:
    """Whether it ends in a word or a sign that needs more, as `The sum is:` and `such that` do."""
    ending = line.rstrip()[-LONGEST_UNPUNCTUATED:]
    return bool(_LEADS_ON.search(ending) or _DANGLING.search(ending))


def sentences(text: str, end: int) -> list[Span]:
    """The last few sentences of `text[:end]`. A formula on its own line joins its lead-in."""
    first = start = max(0, end - LONGEST_ENDING)
    found: list[Span] = []
    for stop in (*sentence_starts(text, first, end), end):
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


def closing_sentences(text: str) -> list[Span]:
    """The last sentence that is about the problem, after the one that it may only comment on."""
    text = text.rstrip()
    afterword = _AFTERWORD.search(text, max(0, len(text) - LONGEST_ENDING))
    if afterword and not CONCLUDES.search(sentences(text, len(text))[-1].text):
        text = text[: afterword.start()].rstrip()
    found = sentences(text, len(text))
    while found and _COURTESY.search(found[-1].text):
        found.pop()
    if not found or _is_broken(text) or not _is_whole(found[-1].text):
        return []
    if len(found) > 1 and _are_items(found[-2].text, found[-1].text):
        return []
    return found[-2:] if REFERS_BACK.match(found[-1].text) else found[-1:]


def is_instruction(sentence: str, problem: str) -> bool:
    """Whether it only names a step to take, as `Multiply by 2.` does: its number is no result.

    `Add 4 litres.` does answer a problem that asks how much to add.
    """
    found = _INSTRUCTION.match(sentence)
    if not found or _GIVES_A_RESULT.search(sentence, found.end()):
        return False
    asked = sentences(problem, len(problem))[-1:]
    stem = (found["operation"] or "").lower().rstrip("ey")
    return not (stem and asked and re.search(rf"\b{stem}(?!ition)", asked[0].text, re.I))


def _are_items(before: str, last: str) -> bool:
    """Whether the last line is only one of a list: `- Bo: 7`, or `b = 2` below `a = 1`."""
    if all(re.match(r"\s*[-*•] ", line) for line in (before, last)):
        return not re.search(r"=|\btotal\b", last, re.I)
    return all(
        re.fullmatch(r"\W*[a-zA-Z](?:_\d)? ?= ?-?[\d.]+\W*", line) for line in (before, last)
    )


def _is_whole(line: str) -> bool:
    """Whether a last line is finished. Without a full stop, it ends in a result and a few words."""
    if _FINISHED.search(line):
        return True
    tail = re.search(r"(?:\d|\b[A-J]\b)(?P<words>[^\d,]*)\Z", line)
    if not tail or line.count("{") != line.count("}") or re.search(r" (?:and|then) ", tail[0]):
        return False
    is_result = "=" in line or CONCLUDES.search(line)
    return bool(is_result) or (len(line) <= LONGEST_UNPUNCTUATED and len(tail[0].split()) <= 5)


def _is_broken(text: str) -> bool:
    """Whether it ends in a word that leads on, or in reasoning whose marker was in the prompt."""
    ending = text.rstrip()[-10 * LONGEST_ENDING :]
    if _FINISHED.search(ending[-LONGEST_UNPUNCTUATED:]):
        return False
    return bool(_DANGLING.search(ending[-LONGEST_UNPUNCTUATED:])) or len(_ALOUD.findall(ending)) > 1


def breaks_off(text: str, wants_number: bool = False) -> bool:
    """Whether the text stops in mid-sentence, as at a token limit that the file does not record."""
    ending = text.rstrip()[-LONGEST_ENDING:]
    if _FINISHED.search(ending):
        return False
    last = sentences(ending, len(ending))[-1].text if ending.strip() else ""
    if _is_broken(text) or last.count("{") > last.count("}"):
        return True
    # A text that has put its full stops so far now ends in words without one.
    in_words = re.search(r"[a-z$]\.\s", ending) and re.search(
        r"(?:^| )(?:[A-Za-z',]+ ){3}[a-z]+\Z", last
    )
    may_be_the_answer = re.search(r"\d[^,]*\Z", last) if wants_number else CONCLUDES.search(last)
    return bool(in_words) and not may_be_the_answer and (wants_number or len(last.split()) > 8)


def seems_unfinished(text: str) -> bool:
    """Weaker signs of a break: a long text ends in no result, or inside a formula or brackets."""
    if len(text) < 3 * LONGEST_UNPUNCTUATED or _FINISHED.search(text[-LONGEST_UNPUNCTUATED:]):
        return False
    last = sentences(text, len(text.rstrip()))[-1].text
    is_open = last.count("$") % 2 or sum(map(last.count, "([")) > sum(map(last.count, ")]"))
    is_closed = _is_whole(last) or CONCLUDES.search(last) or last.endswith(("$", "*", "\\)"))
    return bool(is_open or not is_closed)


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

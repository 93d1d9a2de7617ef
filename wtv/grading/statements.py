"""An answer that a text states in words or in tags: `The answer is 7`, `<answer>7</answer>`."""

import re
from itertools import islice
from typing import NamedTuple

from wtv.grading.boxes import Span
from wtv.grading.closing import DISPLAY
from wtv.grading.phrases import NO_SOLUTION, UNANSWERABLE

LONGEST_LINE = 400
MOST_PARTS = 20

_DECORATION = r"[^\w\n]{0,12}(?:text(?:bf)?\{)?"  # a heading's hashes, bold type, an emoji
_ADJECTIVES = r"(?:(?:final|correct|right|short|exact) )"
_NOUN = r"(?:answer|choice|option)(?: to (?:the|this|your) (?:question|problem))?[*_]*"
_ADVERBS = r"(?: (?:therefore|thus|then|indeed|simply|exactly|approximately|about|just)\b)?"
_FOREIGN_NOUN = (
    r"(?:(?:end)?antwort|réponse|respuesta|resposta|risposta|antwoord|odpowiedź|ответ|відповідь|"
    r"cevap|jawaban(?:nya)?|jibu|đáp án|उत्तर|উত্তর|సమాధానం|คำตอบ|الإجابة|الجواب|正解|정답|답)"
    r"(?: (?:finale?|corre[ct]ta|correcte|correta))?"
)
_FOREIGN_IS = r"(?:ist|lautet|est|es|é|è|is|adalah|ni|là|है|হল|คือ|هي)"
# At the start of a line, `####` may also open a heading: `#### 2. Add them`, `#### Summary`.
_HASHES = (
    r"(?<!#)####(?!#)(?! *\**\d+[.):][ *]*[^\W\d_].*\n)"
    r"(?= *\**[-$\d\\]| *\(?(?-i:[A-J])\)?\.? *$| *\S.{0,80}\s*\Z)"
)
# These leads announce the end of the work, however much text follows.
FIRM_LEAD = re.compile(
    rf"{_HASHES}"
    rf"|(?:\b(?:the|my|our|final) {_ADJECTIVES}*{_NOUN}|^answer) (?:is|would be)\b"
    rf"{_ADVERBS}[*_]*:?"
    r"|(?<![a-z])final answer[*_} ]*(?:[:：=]|[-–—] )"
    rf"|^{_DECORATION}(?:the )?final answer[*_}} ]*$"
    r"|答案(?:[是为為】]|[为為]?[:：])[:：]?"
    r"|[故应應我以]的?[选選][择擇]?是?(?=[:： ]*[(（]?[A-J\d])[:：]?"
    r"|答え(?:は|[:：])|정답은",
    re.I | re.M,
)
# A base model also writes `Answer:` before its working.
_PLAIN_LEAD = (
    rf"(?:^{_DECORATION}|(?<=[.,)] )[*_]*|\bthe ){_ADJECTIVES}*(?:answer|ans)[*_ ]*[:：=]"
    rf"|^{_DECORATION}answer[*_}} ]*$"
    r'|"(?:final_)?answer" ?:'  # a reply in JSON
    r"|\b(?:option|choice)(?= \(?(?-i:[A-J])\)? is (?:the )?(?:correct|right)\b)"
    r"|(?-i:^A:)(?= *[-$\d][^\n]{0,30}\s*\Z)"  # GSM8K's own model solutions end so
    rf"|(?<!\w){_FOREIGN_NOUN}(?:[*_ ]*[:：]| ?{_FOREIGN_IS}(?![a-z]):?)|^答[:：]"
)
LEAD = re.compile(f"{FIRM_LEAD.pattern}|{_PLAIN_LEAD}", re.I | re.M)
# What may stand before a lead that speaks of the problem's own answer, and not of a step's.
_OPENS_A_STATEMENT = re.compile(
    r"(?:^|\b(?:so|therefore|thus|hence|means|conclude|think|believe)\b(?: that)?)\W*"
    r"(?:[^\W\d_]{1,4}\W+)?$",
    re.I,
)
OPENING_TAG = re.compile(r"<(?:final[_ ]?)?answer>|<SOLUTION>|<\|begin_of_box\|>|\[ANSWER\]", re.I)
CLOSING_TAG = re.compile(r"</(?:final[_ ]?)?answer>|</SOLUTION>|<\|end_of_box\|>|\[/ANSWER\]", re.I)
CONTROL_TOKEN = re.compile(
    r"<[|｜][^<>\n]{1,40}[|｜]>|</s>|<(?:eos|eoa|pad|end_of_turn|turn\|)>|\[/?INST\]"
)
TAKES_BACK = re.compile(
    r"\b(?:actually|oops|mistake|slip|misread|forgot|reconsider|correction|"
    r"(?:that|this|it)(?: is|'s| was) (?:wrong|incorrect)|th(?:at|is)(?: is|'s| was) not)"
    r"\b|\bno[,.!]",
    re.I,
)
_RETRACTION = re.compile(
    rf"{TAKES_BACK.pattern}"
    r"|\b(?:(?<!to )wait(?!s| \w*\d| for)|hmm+|alternatively|maybe|perhaps|doubt|"
    r"let(?: me| us|'s) (?!know)\w+)\b",
    re.I,
)
DOUBT = re.compile(
    rf"{_RETRACTION.pattern}|\b(?:but|however|instead|rather|though|unless|guess|redo\w*)\b", re.I
)
_BEFORE_VALUE = re.compile(r"(?:[\s:>}✅]|[*_]+(?=\s))*+")
_DISPLAY = re.compile(DISPLAY, re.S)
_FULL_STOP = (
    r"(?<!\b[ap]\.m)(?<!\bi\.e)(?<!\bsq)(?<!\b[MD][rs])(?<!\bMrs)(?<!\b[A-J])"
    r"(?<!\.)\.[*_\"”]*(?= +[^\d\s]| +\d+ [a-z]| *$)"
)
# After a comma, these words go on with the answer. Any other starts a remark.
_GOES_ON = "and|or|where|for|with|if|when|plus|minus|but|then|not|unless|except|provided|otherwise"
_END_OF_VALUE = re.compile(
    rf"{_FULL_STOP}|(?<=[ap]\.m)\.(?= [A-Z])|(?<=[*a-z])!|[。✅]|,? +(?:since|because)\b"
    r'|(?<=["\d]), *(?="\w+" ?:|$)| is (?:the )?(?:correct|right)\b|(?<=\d): (?=\d+ [a-z]{3})'
    r"| (?:as|and) (?:there|it|that|this|she|he|they|we|shown|expected|required)\b"
    rf"|(?<=[\d$*)}}A-J])[,;:] +(?!(?:{_GOES_ON}|pi|sqrt|sin|cos|tan|log|ln)\b)[a-z]{{2,}} "
    r"|[,;] +(?:as|which|so|i\.e\.|and (?:that|this|it|we))\b"
    r"|(?: +[-–—] +|—)(?=[a-zA-Z]{3,} )"
)
# `The answer is the number of lights, which is 300` describes its value first.
_DESCRIPTION = re.compile(
    r"(?:the|his|her|their|how|what) [^,:=.]+"
    r"(?:, (?:which|and that|that) (?:is,?|equals|would be|will be|"
    r"(?:comes|works|turns|amounts)(?: out)? to(?: be)?)|, (?:i\.e\.,?|namely,?|or)|[:,]) (?=\W*\d)"
)
_PARTS = re.compile(r"(?:\d+ [a-z ]+,? )+and \d+ [a-z ]+")
_NAMES_AN_OPTION = re.compile(r"\([A-J]\)|(?<=\S )[B-H]\b|(?<=[a-z] )A\b")
_LIST_ITEM = re.compile(r"(?:\d+[.)]|[-*•]) +\S")
_CONCLUDES_NO_SOLUTION = re.compile(rf"(?<=[a-z,] )(?:{NO_SOLUTION.pattern})(?=\W*$)", re.I)
_WORKING = re.compile(r"\d *[-+*/x×] *\$?\d[^=]*=")
_BOLD = re.compile(r"(?<![\w)])\*\*(.+?)\*\*(?![\w(])")
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3}")


def tagged(text: str) -> Span | None:
    """What the last pair of answer tags holds."""
    closings = list(CLOSING_TAG.finditer(text))
    openings = list(OPENING_TAG.finditer(text, 0, closings[-1].start())) if closings else []
    if not openings:
        return None
    content = text[openings[-1].end() : closings[-1].start()]
    start = closings[-1].start() - len(content.lstrip())
    return Span(content.strip(), start, closings[-1].end())


def last_tag_closed(text: str) -> str:
    """A harness that stops at `</answer>` leaves that tag out."""
    openings = list(OPENING_TAG.finditer(text))
    if not openings or not openings[-1][0].startswith("<"):
        return text
    rest = text[openings[-1].end() :]
    is_open = len(rest) <= LONGEST_LINE and not CLOSING_TAG.search(rest) and not _WORD.search(rest)
    return text + "</answer>" if is_open and re.search(r"\w", rest) else text


class Statement(NamedTuple):
    value: Span
    is_announced: bool  # as the final one
    is_remark: bool  # it may be about a step or a case, as in `for n = 2 the answer is 3`
    is_doubted: bool  # by the text after it


def last_statement(text: str) -> Statement | None:
    """What follows the last lead such as `The answer is`."""
    leads = [lead for lead in LEAD.finditer(text) if not _is_supposed(lead)]
    value = _value_at(text, leads[-1].end()) if leads else None
    if value is None:
        return None
    lead, rest = leads[-1], text[value.end :]
    if re.search(r"(?:[:：]|as follows|below)\W*$", value.text):
        return None
    if _WORKING.search(value.text) and re.search(r"\d", rest):  # the first step of several
        return None
    is_announced = bool(re.search("final|####", lead[0], re.I))
    is_doubted = bool(_RETRACTION.search(rest) or (DOUBT.search(rest) and re.search(r"\d", rest)))
    is_own = is_announced or _OPENS_A_STATEMENT.search(_sentence_before(lead))
    is_doubted |= len(rest) > LONGEST_LINE and not is_announced
    if re.match(r"\(?[A-J]\b(?! ?[-+=^_])", value.text) and not _NAMES_AN_OPTION.search(rest):
        # The option's own `No.` and its reasons take nothing back.
        is_doubted &= bool(TAKES_BACK.search(re.sub(r"^\W*No\b", "", rest)))
    return Statement(value, is_announced, not is_own, is_doubted)


def all_stated(text: str) -> list[str]:
    """Every distinct value that follows a lead. An answer's parts may have a lead each."""
    values = (_value_at(text, lead.end()) for lead in islice(LEAD.finditer(text), MOST_PARTS))
    return list(dict.fromkeys(value.text for value in values if value))


def _is_supposed(lead: re.Match[str]) -> bool:
    """As in `If it were 5 rows, the answer would be 35`."""
    is_conditional = re.search(r"\b(?:if|had|otherwise)\b", _sentence_before(lead), re.I)
    return "would" in lead[0] and is_conditional is not None


def _sentence_before(lead: re.Match[str]) -> str:
    before = lead.string[max(0, lead.start() - LONGEST_LINE) : lead.start()]
    return re.split(r"\n|[.!?] |[。，]", before)[-1]


def _value_at(text: str, position: int) -> Span | None:
    start = position + len(_BEFORE_VALUE.match(text, position)[0])  # type: ignore[index]
    if display := _DISPLAY.match(text, start):
        return Span(" ".join(display[0].split()), start, display.end())
    line = text[start : start + LONGEST_LINE + 1].partition("\n")[0]
    if len(line) > LONGEST_LINE:
        return None
    is_on_its_own_line = "\n" in text[position:start]
    is_first_step = is_on_its_own_line and _LIST_ITEM.match(line)
    if is_first_step or _goes_on_below(text, start + len(line) + 1):
        return None
    line = CONTROL_TOKEN.split(line)[0]
    if description := _DESCRIPTION.match(line):
        start, line = start + description.end(), line[description.end() :]
    sentence = _END_OF_VALUE.split(line, maxsplit=1)[0]
    if _PARTS.fullmatch(sentence):  # their total may follow
        sentence = re.split(_FULL_STOP, line)[0]
    if sentence.count("}") > sentence.count("{"):  # the lead stood inside these braces
        sentence = sentence.rpartition("}")[0]
    return _without_emphasis(sentence, start)


def _goes_on_below(text: str, next_line: int) -> bool:
    """Whether the next line holds values and no words: a further part of the answer."""
    line = text[next_line : next_line + LONGEST_LINE].partition("\n")[0]
    has_words = _WORD.search(re.sub(r"\band\b", "", line)) or line.startswith("####")
    return re.search(r"\d", line) is not None and not has_words


def _without_emphasis(sentence: str, start: int) -> Span | None:
    value = _BOLD.sub(r"\1", sentence).strip(" *_").rstrip(".").strip(" *_")
    if len(re.findall('["“”]', value)) == 1:  # its closing quote has gone with the full stop
        value = value.lstrip('"“')
    if not value or value.endswith("="):
        return None
    decoration = len(sentence) - len(sentence.lstrip(" *_"))
    return Span(value, start + decoration, start + len(sentence))


def bare(text: str) -> Span | None:
    """A response that is nothing but its answer: one short line without words."""
    line = CONTROL_TOKEN.split(text)[0].rstrip()
    value = line.lstrip()
    has_words = _WORD.search(value) or re.match(r"(?:At|So|If|We|It|By) ", value)
    if (
        not value
        or value.startswith(". ")
        or "\n" in value
        or len(value) > LONGEST_LINE
        or has_words
    ):
        return None
    return _without_emphasis(value, len(line) - len(value))


def refusal(text: str) -> Span | None:
    """A last sentence that says, with no number, that the problem cannot be answered."""
    ending = CONTROL_TOKEN.split(text)[0].rstrip()
    sentence = re.split(r"\n|[.!?] ", ending[-LONGEST_LINE:])[-1]
    found = UNANSWERABLE.search(sentence) or _CONCLUDES_NO_SOLUTION.search(sentence)
    if not found or re.search(r"\d", sentence) or DOUBT.search(sentence[found.end() :]):
        return None
    if re.search(r"\bI\b", sentence):  # "I cannot tell" is about the model, not the problem
        return None
    start = len(ending) - len(sentence) + found.start()
    return Span(found[0], start, len(ending))

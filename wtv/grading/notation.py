"""One spelling for the many ways to type the same mathematics, and splitting at the top level."""

import re
import string
import unicodedata
from typing import Any

from wtv.problems.number_words import IN_WORDS, value_of

_SYMBOLS = {
    **dict.fromkeys("−–—", "-"),
    **dict.fromkeys("×·⋅∙", r"\cdot "),
    **dict.fromkeys("≤⩽≦", r"\le "),
    **dict.fromkeys("≥⩾≧", r"\ge "),
    **dict.fromkeys("°º˚", r"^\circ "),
    **dict.fromkeys("、", ","),
    **dict.fromkeys("⁄÷", "/"),
    **{
        character: f"\\{name} "
        for character, name in zip(
            "π∞∪∩∈≠≈±∓√∅αβγδθλμµρστφωΩ…⌊⌋⌈⌉",
            "pi infty cup cap in ne approx pm mp sqrt emptyset alpha beta gamma delta theta "  # noqa: SIM905
            "lambda mu mu rho sigma tau phi omega Omega dots lfloor rfloor lceil rceil".split(),
            strict=True,
        )
    },
    **{c: "\\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", c)[::2]) for c in "½⅓⅔¼¾"},
    **{chr(ord(one) + n): rf"\textcircled{{{n + 1}}}" for one in "①❶➀➊" for n in range(10)},
    "¢": " cents",
    "ℝ": r"\mathbb{R}",
    "ℤ": r"\mathbb{Z}",
    "。": ".",
    "٫": ".",  # Arabic's decimal and thousands marks
    "٬": ",",
    **dict.fromkeys("€£¥₹₽₩", ""),
    **dict.fromkeys("‘’", "'"),
    **dict.fromkeys("“”", '"'),
}
END = r"(?![a-zA-Z])"
_FUNCTIONS = "sqrt|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|max|min|gcd|lcm|pi"
_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|it|bf)|mbox|operatorname|boxed|boldsymbol)"
_GROUP = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"
LETTER_UNITS = {"m": "meters", "s": "seconds", "g": "grams", "h": "hours", "L": "liters"}
LETTER_UNITS |= {"N": "newtons", "J": "joules", "V": "volts", "W": "watts"}
# 1.250.000 and 1.234,50 have no other reading. A lone 64.000 has one.
_DOTTED_THOUSANDS = (
    r"(?<![\d.,(\[{])[1-9]\d{0,2}(?:(?:\.\d{3}){2,}(?:,\d+)?|\.\d{3},\d\d?)(?![\d)\]]|[.,]\d)"
)
_OUTWARD_BRACKETS = (
    r"(^|(?:\\c[au]p|\\in|\\setminus|=|\bor) ?)([\[\]])([^\[\]]+[,;][^\[\]]+)([\[\]])"
)


def _open_ends(interval: re.Match[str]) -> str:
    """`]0, 3[` is `(0, 3)`."""
    before, opening, inside, closing = interval.groups()
    if inside.count("(") != inside.count(")"):  # the bracket is the next interval's
        return interval[0]
    return before + opening.replace("]", "(") + inside + closing.replace("[", ")")


_REWRITES: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"^'(?=[-+][^']*$)", ""),  # what keeps a cell of wtv's CSV files text in a spreadsheet
        (r"\b(?:np|numpy|math|sympy|sp)\.(?=[a-z])", ""),  # a reference written as code
        (r"\ba(sin|cos|tan)\(", r"arc\1("),
        (r"\\(?:euro|pounds|yen|textdollar)" + END, ""),
        (r"(?<=\d)\{([.:])\}(?=\d)", r"\1"),
        (r"(?<=\d)(?:\{,\}\d\d)+(?=\{,\}\d{3})", lambda group: group[0].replace("{,}", "")),
        (r"\b0\{,\}(?=\d)", "0."),
        (r"\\(?:text)?color\{\w+\}", ""),
        (r"(?<=\d)\\(?:mathrm|text)\{[eE]\} ?\{?([-+]?\d+)\}?", r"e\1"),
        (r"(?<=\d) ?x ?(?=10 ?\^|\d++(?! ?\^))", r"\\cdot "),
        (r"(?<=\d)(?:\{,\}|,\\!|\\,) ?(?=\d{3}(?!\d))", ""),  # 1{,}000
        (r"(?<=\d)\{,\}(?=\d)", "."),
        (r"\\\\", "\0"),  # a matrix's line break, kept clear of the next rules
        (r"\\?\$|\\[()\[\]]|\\!|\\(?:display|text)style", ""),
        (r"\\[,;: ]|~|\\q?quad" + END, " "),
        (r"\\(?:left|right)\.|\\(?:left|right|[bB]igg?[lr]?)" + END, ""),
        (r"\\[dtc](frac|binom)", r"\\\1"),
        (r"\{([^{}]+)\\choose([^{}]+)\}", r"\\binom{\1}{\2}"),
        (r"\\(le|ge|ne)q(?:slant|q)?" + END, r"\\\1 "),
        (r"<=", r"\\le "),
        (r">=", r"\\ge "),
        (r"\\lt" + END, "<"),
        (r"\\gt" + END, ">"),
        (r"\\(?:times|ast)" + END + r"|(?<!\*)\*(?!\*)", r"\\cdot "),
        (r"(?<=[\w)])\*\*(?=[\w(])", "^"),
        (r"\\[lc]?dots[bc]?|\.\.\.+", r"\\dots "),
        (r"\\(?:mid|[lr]?vert)" + END, "|"),
        (r"\\(?:vec|hat) ?\{(\w)\}", r" \1 "),
        (r"\\lbrace", r"\\{"),
        (r"\\rbrace", r"\\}"),
        (r"\\backslash", r"\\setminus"),
        (r"\\(?:varnothing|emptyset)", r"\\{\\}"),
        (r"\\(?:text)?circled ?\{ ?(?:\\[a-z]+ ?)?(\d+) ?\}", r"\\textcircled{\1}"),
        (r"\\math(?:bb|bf) ?\{? ?([RZNQC])(?: ?\})?", r"\\mathbb{\1}"),
        # In upright type, a lone letter after a number is a unit.
        *(
            (
                rf"(?:(?<=[\d}}])|(?<=pi)) *\\(?:text|mathrm) ?\{{ *{letter}(?![\w'.:])",
                rf"\\text{{ {unit}",
            )
            for letter, unit in LETTER_UNITS.items()
        ),
        (_TEXT + r"\s*" + _GROUP, r" \1 "),
        (_TEXT + r"\s*" + _GROUP, r" \1 "),  # once more, for one inside another
        (r"""^ *(["'`]+)([^"'`]+)\1[ .]*$""", r"\2"),
        (r"(?i)^ *(?:final )?answer *: *", ""),
        (r"\\&", "&"),
        (r"^ *``(.+)''[ .]*$", r"\1"),
        (r"^ *(?:Rs\.?|USD|EUR|INR|US|R) +(?=\d)", ""),
        # 3.2e33, but not the 2e-1 that may be twice Euler's number less one.
        (r"(?<![\w.])(\d+\.\d*|1)[eE]([-+]?)0*(\d+)\b", r"\1\\cdot 10^{\2\3}"),
        (r"^( ?-?\d+)[eE]([-+]?)0*(\d+)(?= *$| +[a-zA-Z])", r"\1\\cdot 10^{\2\3}"),
        (r"\.(?=\\cdot)", ""),
        (r"\^ ?(?:\{ ?\\circ ?\}|\\circ)|\\degree| ?\bdegrees?\b", "°"),
        (r"° *(?:C|Celsius)\b", " celsius"),
        (r"° *(?:F|Fahrenheit)\b", " fahrenheit"),
        (r"(\d+) ?° ?(\d+) ?'", r"(\1+\\frac{\2}{60})°"),
        (r"\\?\b(arc)?tg" + END, r"\\\1tan"),
        (r"\\?\bctg" + END, r"\\cot"),
        (r"\\?\bcosec" + END, r"\\csc"),
        (r"(?<!\\)(?<![a-zA-Z]{2})(sin|cos|tan|cot|sec|ln|log)x" + END, r"\\\1 x"),
        (r"(?i)\+ *(?:an? )?const(?:ant)?[ .]*$", "+C"),
        (r"(?i)^ *all real numbers[ .]*$", r"\\mathbb{R}"),
        (r"\\(?:text)?cents?" + END, " cents"),
        (r"\\?\blg" + END, r"\\log_{10}"),
        (r"\\equiv(?!.*mod)", "="),
        (r"\bC ?_ ?\{?(\d+)\}? ?\^ ?\{?(\d+)\}?|\bC\((\d+), ?(\d+)\)", r"\\binom{\1\3}{\2\4}"),
        (r"^ ?(-?\d+) +(\d+)/(\d+) ?$", r"\1\\frac{\2}{\3}"),
        (r"\\%| ?\bpercent\b", "%"),
        (r"(?<![\\a-zA-Z])(" + _FUNCTIONS + ")" + END, r"\\\1"),
        (r"(?<![\\a-zA-Z])inf(?:inity)?" + END, r"\\infty"),
        (r"\b[iI]nfinitely many(?: solutions)?(?= *$)", r"\\infty"),
        (r"(\^|\\sqrt) ?\(((?:[^()]|\([^()]*\))*)\)", r"\1{\2}"),
        (r"(\^|\\sqrt) ?(-?\d+(?:\.\d+)?)", r"\1{\2}"),
        (r"\\(frac|binom) ?(\d| [a-zA-Z]|\\pi)", r"\\\1{\2}"),
        (r"(\\(?:frac|binom) ?" + _GROUP + r") ?(\w)", r"\1{\3}"),
        (r"(?<![\d.])\.(?=\d)", "0."),
        (r"(?<=\d)[ '](?=\d{3}(?!\d))", ""),  # 1 000 000
        (_DOTTED_THOUSANDS, lambda number: number[0].replace(".", "").replace(",", ".")),
        (r"(?<=\d) +(?=[A-Z][a-z]+ *:)", ", "),  # Least: 2  Most: 9
        (r"\s+", " "),
        (r"([_^]) ?\{ ?(\w) ?\}(?!\d)", r"\1\2"),
        (r"[ .,;]+$|^ ", ""),
        (r"\.(?= ?[)\]])", ""),
        (_OUTWARD_BRACKETS, _open_ends),
        (r"^\[ ?(-?\d+)(?:\.0)? ?\]$", r"\1"),
        (r"^([\d.,]+) \[([^\[\]]+)\]$", r"\1 (\2)"),
        ("\0", r"\\\\"),
    ]
]
_SUPERSCRIPT = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺ⁿ]+")
_SUBSCRIPT = re.compile("[₀-₉]+")
_LETTERS = re.compile(r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+|_\{[^{}]*\}|([^\W\d_]+)")
_SHORT_WORDS = {"no", "if", "is", "in", "of", "or", "to", "it", "on", "so", "we"}
_BRACKET = re.compile(r"\\begin|\\end|\\[{}]|\\[lr]angle|\\.|[(\[{)\]}]")
_OPENING = {"\\begin", "\\{", "\\langle", "(", "[", "{"}
_CLOSING = {"\\end", "\\}", "\\rangle", ")", "]", "}"}


def tidy(text: str) -> str:
    """Plain LaTeX without delimiters, spacing commands or fonts. Degrees are ° and percent %."""
    # In JSON written by hand, the backslash of \text, \frac or \boxed became a control character.
    text = re.sub("\t(?=ext|imes)", r"\\t", text)
    text = text.replace("\frac", r"\frac").replace("\b", r"\b")
    if "\\begin" not in text:  # escaped once too often
        text = re.sub(r"\\\\(?=[a-zA-Z]{2})", r"\\", text)
    text = _SUPERSCRIPT.sub(lambda run: f"^{{{unicodedata.normalize('NFKC', run[0])}}}", text)
    text = _SUBSCRIPT.sub(r"_{\g<0>}", text)
    text = unicodedata.normalize("NFKC", text.translate(str.maketrans(_SYMBOLS)))
    if not text.isascii():  # every script's digits
        text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)
    text = " ".join(text.replace("−", "-").split())
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return str(value_of(text)) if re.fullmatch(IN_WORDS, text.lower()) else text


def has_words(text: str) -> bool:
    """Whether some letters read as a word. `mn`, `abc`, `mgh` and `Axe^x` are products."""
    for run in filter(None, _LETTERS.findall(text.replace("e^", "^"))):
        run = run.lower()
        spoken = len(run) > 2 and re.search("[aeiou]", run) and run not in string.ascii_lowercase
        if spoken or run in _SHORT_WORDS or not run.isascii():
            return True
    return False


def squeeze(text: str) -> str:
    """Tidy text in the form in which two spellings are called identical."""
    if has_words(text):
        text = re.sub(r"(?<![\\a-zA-Z])[A-Z][a-z]{1,}|\b(?:YES|NO)\b", lambda w: w[0].lower(), text)
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def depths(text: str) -> list[int]:
    """How many brackets are around each character. `(0, 1]` closes like any other pair."""
    levels, depth = [0] * len(text), 0
    position = 0
    for token in _BRACKET.finditer(text):
        levels[position : token.start()] = [depth] * (token.start() - position)
        depth -= token[0] in _CLOSING
        levels[token.start() : token.end()] = [depth] * len(token[0])
        depth += token[0] in _OPENING
        position = token.end()
    levels[position:] = [depth] * (len(text) - position)
    return levels


def split(text: str, separator: str) -> tuple[list[str], list[str]]:
    """The parts between a pattern's matches outside all brackets, and those matches."""
    levels = depths(text)
    cuts = [match for match in re.finditer(separator, text) if levels[match.start()] == 0]
    starts, stops = [0, *(cut.end() for cut in cuts)], [*(cut.start() for cut in cuts), len(text)]
    parts = [text[start:stop].strip() for start, stop in zip(starts, stops, strict=True)]
    return parts, [cut[0].strip() for cut in cuts]


def unwrap(text: str) -> tuple[str, str] | None:
    """The brackets and the inside of a text that one pair of brackets encloses."""
    match = re.fullmatch(r"(\\\{|\\langle|[(\[{])(.*?)(\\\}|\\rangle|[)\]}])", text)
    if not match or 0 in depths(text)[match.start(2) : match.end(2)]:
        return None
    brackets = (match[1] + match[3]).replace("\\langle", "(").replace("\\rangle", ")")
    return brackets.replace("\\", ""), match[2].strip()

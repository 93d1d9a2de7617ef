"""The numbers below a hundred, in English words."""

import re

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
VALUES = {word: value for value, word in enumerate(_SMALL.split())}
VALUES |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
# A pattern for one number, such as `seven` or `forty-two`, in lower case.
IN_WORDS = (
    rf"\b(?:(?:{'|'.join(_TENS.split())})[- ](?:{'|'.join(_SMALL.split()[1:10])})"
    rf"|{'|'.join(VALUES)})\b"
)


def value_of(words: str) -> int:
    """Of what IN_WORDS has matched, in any letter case."""
    return sum(VALUES.get(word, 0) for word in re.split("[- ]", words.casefold()))

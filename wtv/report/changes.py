"""What a variant has changed in its original's text."""

import re
from difflib import SequenceMatcher
from itertools import accumulate

from wtv.analysis.wording import counted

# A number, a LaTeX command, a word in an alphabet, a run of spaces, or any other character.
_PIECE = re.compile(r"\d+(?:[.,]\d+)*|\\?[^\W\d_\u3040-\u9fff]+|\s+|.", re.S)
MOST_TOLD = 4
LONGEST_TOLD = 24  # characters


def changes(original: str, variant: str) -> tuple[list[tuple[int, int]], str]:
    """The variant's changed ranges of characters, and the short changes in words."""
    if original == variant:
        return [], ""
    old, new = _PIECE.findall(original), _PIECE.findall(variant)
    offsets = [0, *accumulate(map(len, new))]
    marks, told = [], []
    matcher = SequenceMatcher(None, old, new, autojunk=False)
    for kind, old_start, old_end, start, end in matcher.get_opcodes():
        if kind == "equal":
            continue
        marks.append((offsets[start], offsets[end]))
        before, after = _in_words(old[old_start:old_end]), _in_words(new[start:end])
        is_new_text = old_start == old_end and not variant[slice(*marks[-1])].isspace()
        if not is_new_text and max(len(before), len(after)) <= LONGEST_TOLD:
            told.append(f"{before} → {after}")
    return marks, "; ".join(dict.fromkeys(told)) if len(set(told)) <= MOST_TOLD else ""


def _in_words(pieces: list[str]) -> str:
    """White space cannot be seen, so it is named."""
    text = "".join(pieces)
    if not text.isspace():
        return text.strip() or "nothing"
    return counted(text.count("\n"), "line break") if "\n" in text else counted(len(text), "space")

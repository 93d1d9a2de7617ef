"""What a variant has changed in its original's text."""

import re
from difflib import SequenceMatcher
from itertools import accumulate

# A number, a LaTeX command, a word in an alphabet, a run of spaces, or any other character.
_PIECE = re.compile(r"\d+(?:[.,]\d+)*|\\?[^\W\d_\u3040-\u9fff]+|\s+|.", re.S)
MOST_TOLD = 4
LONGEST_TOLD = 24  # characters


def changes(original: str, variant: str) -> tuple[list[tuple[int, int]], str]:
    """The variant's changed ranges, counted as JavaScript does, and the short changes in words."""
    if original == variant:
        return [], ""
    old, new = _PIECE.findall(original), _PIECE.findall(variant)
    lengths = (len(piece.encode("utf-16-le", "surrogatepass")) // 2 for piece in new)
    offsets = [0, *accumulate(lengths)]
    marks, told = [], []
    matcher = SequenceMatcher(None, old, new, autojunk=False)
    for kind, old_start, old_end, start, end in matcher.get_opcodes():
        if kind == "equal":
            continue
        marks.append((offsets[start], offsets[end]))
        before, after = "".join(old[old_start:old_end]).strip(), "".join(new[start:end]).strip()
        if before and max(len(before), len(after)) <= LONGEST_TOLD:
            told.append(f"{before} → {after or 'nothing'}")
    return marks, "; ".join(dict.fromkeys(told)) if len(set(told)) <= MOST_TOLD else ""

"""The search of one piece of a training file, and what all pieces found together."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from wtv.jobs.overlap.embeddings import DOUBTFUL, SURE, rescored
from wtv.jobs.overlap.files import BROKEN, TEXT, Piece, Row, rows_of
from wtv.jobs.overlap.layouts import text_of
from wtv.labels.matching.matcher import Match, Matcher, Text
from wtv.labels.matching.verdict import REWORDED

BLOCK_CHARACTERS, BLOCK_ROWS = 1_000_000, 2000  # searched at once
SHOWN_AROUND = 300  # a prompt with no more characters beside its match is shown whole
MOST_NAMED = 5  # of a piece's damaged rows

_matcher = lru_cache(maxsize=1)(Matcher)  # a process searches many pieces


class Hit(NamedTuple):
    """A problem's closest match. These sort with the closest first, and then the earliest."""

    kind: int  # its place in KINDS
    distance: float
    file: int
    row: int
    text: str


def search(
    problems: tuple[Text, ...], fields: tuple[str, ...], has_model: bool, piece: Piece
) -> dict[str, Any]:
    """What the piece holds, as JSON. Rows count from the piece's start.

    With a model to ask, the doubtful rewordings are set aside for `settle`.
    """
    found: dict[str, Any] = {"rows": 0, "searched": 0, "damaged": 0, "named": [], "broken": None}
    best: dict[int, Hit] = {}
    counts, matched, doubtful = Counter[int](), set[int](), []
    matcher = _matcher(problems)
    rows = _sound(rows_of(piece), found)
    is_text = piece.format in TEXT
    texts = _documents(rows) if is_text else ((r.number, text_of(r.value, fields)) for r in rows)
    for numbers, block in _blocks(texts):
        found["searched"] += sum(1 for text in block if text.prompt)
        pairs = set()
        matches = matcher.search(block, DOUBTFUL if has_model else REWORDED)
        for match in sorted(matches, key=lambda match: match.rank):
            own = _lines(match, numbers[match.text]) if is_text else [numbers[match.text]]
            hit = Hit(*match.rank, 0, own[0], _shown(match, block[match.text], is_text))
            is_new = (match.problem, own[0]) not in pairs
            pairs.add((match.problem, own[0]))
            if has_model and match.kind == "reworded" and match.score < SURE:
                pair = problems[match.problem].prompt, match.within[match.start : match.end]
                doubtful += [(pair, match.problem, hit, own)] * is_new
            else:
                best[match.problem] = min(hit, best.get(match.problem, hit))
                counts[match.problem] += is_new
                matched.update(own)
    hits = [(problem, counts[problem], hit) for problem, hit in best.items()]
    return found | {"hits": hits, "matched": sorted(matched), "doubtful": doubtful}


def settle(found: dict[str, Any], similarity: Mapping[tuple[str, str], float]) -> dict[str, Any]:
    """What a piece holds, with those of its doubtful rewordings that their embeddings bear out."""
    hits, matched = list(found["hits"]), set(found["matched"])
    for (one, other), problem, (kind, distance, *place), rows in found["doubtful"]:
        if (score := rescored(-distance, similarity[one, other])) >= REWORDED:
            hits.append((problem, 1, (kind, -score, *place)))
            matched.update(rows)
    return found | {"hits": hits, "matched": sorted(matched)}


def _sound(rows: Iterator[Row], found: dict[str, Any]) -> Iterator[Row]:
    """The rows that can be searched. The others are noted in `found`."""
    try:
        for row in rows:
            is_new, found["rows"] = row.number == found["rows"], row.number + 1
            if isinstance(row.value, Exception):
                found["damaged"] += is_new
                if is_new and len(found["named"]) < MOST_NAMED:
                    found["named"].append(row.number)
            elif row.value is not None:
                yield row
    except BROKEN as error:
        found["broken"] = str(error)[:200]


def _documents(lines: Iterable[Row]) -> Iterator[tuple[int, Text]]:
    """A problem may span the lines of a text file, so they are joined, up to a blank line."""
    first, size, held = 0, 0, list[str]()
    for line in lines:
        first = first if held else line.number
        held.append(line.value)
        size += len(line.value)
        if size > (BLOCK_CHARACTERS // 10 if line.value.isspace() else BLOCK_CHARACTERS):
            yield first, Text("".join(held))
            size, held = 0, []
    yield first, Text("".join(held))


def _blocks(texts: Iterable[tuple[int, Text]]) -> Iterator[tuple[list[int], list[Text]]]:
    numbers, block, size = list[int](), list[Text](), 0
    for number, text in texts:
        if size > BLOCK_CHARACTERS or len(block) == BLOCK_ROWS:
            yield numbers, block
            numbers, block, size = [], [], 0
        numbers.append(number)
        block.append(text)
        size += len(text.prompt) + len(text.rest)
    if block:
        yield numbers, block


def _lines(match: Match, first: int) -> list[int]:
    own = match.within[match.start : match.end]
    first += match.within.count("\n", 0, match.end - len(own.lstrip()))
    return list(range(first, first + own.strip().count("\n") + 1))


def _shown(match: Match, text: Text, is_text: bool) -> str:
    own = match.within[match.start : match.end]
    is_whole = match.end <= len(text.prompt) + 1 <= len(own) + SHOWN_AROUND and not is_text
    return (text.prompt if is_whole else own).strip()


@dataclass
class Found:
    """The sum of all pieces. Rows count from 1 in each file."""

    best: dict[int, Hit] = field(default_factory=dict)  # by problem
    counts: Counter[int] = field(default_factory=Counter)  # of each problem's matching rows
    matched: dict[str, list[int]] = field(default_factory=dict)  # rows by file, for every file
    searched: Counter[str] = field(default_factory=Counter)  # rows with a text, by file
    damaged: int = 0
    named: list[str] = field(default_factory=list)  # some of the damaged rows
    broken: dict[str, str] = field(default_factory=dict)  # why a file was not read to its end


def summed(results: Mapping[Piece, dict[str, Any]]) -> Found:
    """The pieces are in the order of their files."""
    found, first = Found(), 1
    for piece, own in results.items():
        first = first if piece.start else 1
        found.matched.setdefault(piece.path, []).extend(first + row for row in own["matched"])
        for problem, count, (kind, distance, _, row, text) in own["hits"]:
            hit = Hit(kind, distance, len(found.matched) - 1, first + row, text)
            found.best[problem] = min(hit, found.best.get(problem, hit))
            found.counts[problem] += count
        found.searched[piece.path] += own["searched"]
        found.damaged += own["damaged"]
        found.named += [f"{piece.path}, row {first + row:,}" for row in own["named"]]
        first += own["rows"]
        if own["broken"]:
            found.broken.setdefault(piece.path, f"from row {first:,} on ({own['broken']})")
    return found

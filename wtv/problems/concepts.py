"""Concepts as pairs of words, and contexts that lead to one side of a concept or the other."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from wtv.errors import WtvError, listing
from wtv.io.files import PathLike
from wtv.io.formats import text_lines
from wtv.messages import log
from wtv.options import as_list

BUNDLED = Path(__file__).parent / "data" / "concepts"
BUNDLED_SETS = {"bundled": BUNDLED, "language": BUNDLED / "language", "math": BUNDLED / "math"}
PAIR_FILES = (".txt", ".tsv", ".csv")
MOST_LINES = 100_000
HEADER = re.compile(r"(word|token|base|source|target|from|to|singular|plural)[ _]?[012ab]?")

Pair = tuple[str, str]


@dataclass(frozen=True)
class Contexts:
    """Texts whose next word takes the first value of a concept, and those for the second."""

    name: str
    sides: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))
    words: set[Pair] = field(default_factory=set)
    concept: str | None = None


@dataclass(frozen=True)
class ConceptSet:
    pairs: dict[str, list[Pair]]  # by the concept's name
    contexts: list[Contexts]

    def concept_of(self, contexts: Contexts) -> str | None:
        """The concept that they name, or else the one that has most of their words as pairs."""
        if contexts.concept:
            return next((n for n in self.pairs if _key(n) == _key(contexts.concept)), None)
        shared = {name: len(contexts.words & set(pairs)) for name, pairs in self.pairs.items()}
        return max(shared, key=shared.__getitem__) if any(shared.values()) else None


def _key(name: str) -> list[str]:
    return re.findall(r"[^\W_]+|\+", name.casefold())


def find_concept(wanted: str | None, names: Iterable[str]) -> str:
    """The name that a user means: `male-female` finds "male - female". None is the only one."""
    names = list(names)
    if wanted is not None and wanted in names:
        return wanted
    found = [name for name in names if wanted is None or _key(name) == _key(wanted)]
    if len(found) != 1:
        start = "Choose with --concept" if wanted is None else f"No concept is {wanted!r}. Choose"
        raise WtvError(f"{start} among: {listing(names, 60)}.")
    return found[0]


def read_concepts(source: PathLike, contexts: Iterable[PathLike] = ()) -> ConceptSet:
    """A file of pairs, a folder with such files and .jsonl contexts, or a bundled set's name."""
    path = Path(source) if Path(source).exists() else BUNDLED_SETS.get(str(source).lower())
    if path is None:
        raise WtvError(
            f"There is no file or folder {source}. The bundled sets are {listing(BUNDLED_SETS)}."
        )
    files = _files(path, PAIR_FILES)
    names = [file.stem.strip("[] ") for file in files]
    if not files:
        raise WtvError(f"{path} holds no file of word pairs ({', '.join(PAIR_FILES)}).")
    if twice := {name for name in names if names.count(name) > 1}:
        raise WtvError(f"{path} has several files for {listing(sorted(twice))}. Rename them.")
    places = [Path(each) for each in contexts]
    if not places and path.is_dir():
        places = [path]
    context_files = [file for place in places for file in _files(place, (".jsonl",))]
    texts = [each for file in context_files for each in _contexts(file)]
    return ConceptSet(dict(zip(names, map(_pairs, files), strict=True)), texts)


def _files(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = [file for file in sorted(path.rglob("*")) if file.suffix.lower() in suffixes]
    return [file for file in found if not _is_hidden(file.relative_to(path))]


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def _pairs(path: Path) -> list[Pair]:
    """Each different pair, in order. A title and a header above them are passed over."""
    if path.suffix.lower() not in (*PAIR_FILES, ""):
        raise WtvError(f"Word pairs are read from {', '.join(PAIR_FILES)} files, not from {path}.")
    pairs: dict[Pair, None] = {}
    lines = list(islice(text_lines(path, longest=10_000), MOST_LINES + 1))
    if len(lines) > MOST_LINES:
        raise WtvError(f"{path} has over {MOST_LINES:,} lines. Keep fewer pairs.")
    marks = {mark: sum(mark in line for line in lines) for mark in "\t;,"}
    separator = max(marks, key=marks.__getitem__)
    if 2 * marks[separator] < sum(bool(line.strip()) for line in lines):
        separator = " "
    for number, line in enumerate(lines, 1):
        cells = _cells(line, separator)
        if not cells or line.startswith("# "):
            continue
        if not pairs and number <= 3 and (_is_title(cells, separator) or _is_header(cells, path)):
            log.info(f"{path}: line {number} is taken as a heading: {line.strip()!r}.")
        elif len(cells) == 2:
            pairs[cells[0], cells[1]] = None
        else:
            raise WtvError(
                f"{path}, line {number}: {line.strip()[:60]!r} is not a pair. Give two words a "
                "line, with a tab or a comma between them, and each concept a file of its own."
            )
    return list(pairs)


def _is_title(cells: list[str], separator: str) -> bool:
    return len(cells) == 1 or (separator == " " and len(cells) > 2)


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    # A quote is a word like any other, except where a spreadsheet wrote it.
    quoting: Any = csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL
    cells = next(csv.reader([line], delimiter=separator, quoting=quoting, skipinitialspace=True))
    return [cell.strip() for cell in cells if cell.strip()]


def _is_header(cells: list[str], path: Path) -> bool:
    """Names of columns. In a table, so are words that a plain list could mean as a pair."""
    words = _key(" ".join(cells))
    doubtful = words == _key(path.stem) or set(words) == {"negative", "positive"}
    named = doubtful and path.suffix.lower() != ".txt"
    return named or all(HEADER.fullmatch(cell.lower()) for cell in cells)


def _contexts(path: Path) -> Iterator[Contexts]:
    """A row has `contexts0` and `contexts1`, and `concept` or else `word0` and `word1`."""
    found: dict[str | None, Contexts] = {}
    for number, line in enumerate(text_lines(path), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            concept = row.get("concept") and str(row["concept"])
            sides = [_before_word(row[f"contexts{n}"], row.get(f"word{n}", "")) for n in (0, 1)]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise WtvError(
                f"{path}, line {number}: a row of contexts is a JSON object with the lists of "
                "texts contexts0 and contexts1."
            ) from error
        contexts = found.setdefault(concept, Contexts(concept or path.stem, concept=concept))
        contexts.words.add((row.get("word0", ""), row.get("word1", "")))
        for texts, more in zip(contexts.sides, sides, strict=True):
            texts.extend(more)
    yield from found.values()


def _before_word(texts: Any, word: str) -> list[str]:
    """The texts without the word that they end on: it is what the model is to predict."""
    return [cut for text in as_list(texts) if (cut := text.rstrip().removesuffix(word).rstrip())]

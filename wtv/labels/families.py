"""Which problems are copies or variants of one another, and so must share a fold."""

import re
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from wtv.labels.load import Labels
from wtv.problems.keys import id_key, text_key
from wtv.problems.names import role_of, same

FEWEST_WORDS = 4  # "Compute 2+2" and "Compute 7!" share a word, not a wording
_WORD = re.compile(r"[\u3040-\u9fff\uac00-\ud7af]|[^\W\d_]+")  # in CJK scripts, each sign

Link = tuple[int, Hashable]


def families(
    labels: Labels, rows: np.ndarray, group: Sequence[str] = (), wordings: bool = True
) -> np.ndarray:
    """(rows,): one number for problems that are linked, directly or through others.

    Links are the same text, the same original and the same value in a column of `group`. With
    `wordings`, so are one `template` and the same words around other numbers.
    """
    links = list(_stated_links(labels, group))
    if wordings:
        links += [link for link in _wording_links(labels) if link[1]]
    return _components(links, len(labels.table))[rows]


def _wording_links(labels: Labels) -> Iterator[Link]:
    yield from enumerate(map(_wording, labels.problems.texts))
    # One value for all, such as the name of a prompt's template, says nothing of the wording.
    if "template" in labels and labels.table["template"].map(id_key).nunique() > 1:
        yield from enumerate(map(id_key, labels.table["template"]))


def _wording(text: str) -> tuple[str, ...]:
    words = tuple(_WORD.findall(text.casefold()))
    return words if len(words) >= FEWEST_WORDS else ()


def _stated_links(labels: Labels, group: Sequence[str]) -> Iterator[Link]:
    table, roles = labels.table, labels.problems.roles
    originals = [c for c in table.columns if role_of(c) == "original" or c == roles.get("original")]
    for name in [roles["problem"], *originals]:
        keys = (text_key(text).casefold() for text in table[name])
        yield from ((row, ("text", key)) for row, key in enumerate(keys) if key)
    for name in [c for c in table.columns if same(c, "original_id")]:
        keys = (id_key(value) for value in table[name])
        yield from ((row, ("id", key)) for row, key in enumerate(keys) if key)
        if "id" in roles:  # an original is in the family that its id names
            own = zip(labels.problems.ids, map(id_key, table[name]), strict=True)
            yield from ((row, ("id", id_key(i))) for row, (i, of) in enumerate(own) if not of)
    for name in group:
        for row, names in enumerate(labels.variable(name, "category").classes or []):
            yield from ((row, ("group", name, each)) for each in names)


def _components(links: list[Link], size: int) -> np.ndarray:
    """Join each row to the first row with the same key."""
    first: dict[Hashable, int] = {}
    edges = np.array([(row, first.setdefault(key, row)) for row, key in links])
    graph = sparse.csr_array((np.ones(len(edges)), edges.T), shape=(size, size))
    return connected_components(graph, directed=False)[1]

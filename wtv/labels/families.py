"""The one unit of independence. Every interval and every fold counts families, not rows.

A family is a problem with its samples, repeats, variants, near copies and rewordings.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import TypeAlias

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from wtv.labels.matching.matcher import texts_of
from wtv.labels.matching.near_copies import near_copies
from wtv.labels.matching.related import rewordings
from wtv.problems.keys import id_key, text_key
from wtv.problems.names import role_of, same
from wtv.problems.table import Problems

# A set with fewer wordings, each of so many problems, is about those wordings, not a draw of them.
FEW_WORDINGS = 10
MOST_OF_A_WORDING = 20  # more texts of one wording would meet another's numbers by chance

ProblemsOrTexts: TypeAlias = Problems | Sequence[str]
Link: TypeAlias = tuple[int, Hashable]  # a row, and a key that it shares with its relatives


def families(problems: ProblemsOrTexts, wordings: bool | None = None) -> np.ndarray:
    """(rows,): each row's family, numbered from 0 as they first appear.

    Rows are linked by the same text or original, and with `wordings` by one `template` or by
    being near copies or rewordings. By default wordings count, unless the set is a few wordings
    with many numbers each, such as sums of two numbers, which would leave nothing to count.
    """
    return joint_families([problems], wordings)[0]


def joint_families(
    sets: Sequence[ProblemsOrTexts], wordings: bool | None = None, also: Iterable[Link] = ()
) -> list[np.ndarray]:
    """`families` of several sets in one numbering. What one set links is linked in all.

    `also` holds further links, with the rows of the sets counted end to end.
    """
    tables = list(map(_as_problems, sets))
    starts = np.cumsum([0, *map(len, tables)]).tolist()
    stated = [
        (starts[number] + row, key)
        for number, problems in enumerate(tables)
        for row, key in _stated_links(problems, number)
    ]
    pairs = list(_pairs(chain(stated, also)))
    found = _components(starts[-1], pairs)
    if wordings is not False:
        pairs += _wording_pairs(tables, starts)
        wider = _components(starts[-1], pairs)
        count = wider.max(initial=0) + 1
        are_few = count < FEW_WORDINGS and count * FEW_WORDINGS <= found.max(initial=0) + 1
        if wordings or not are_few:
            found = _components(starts[-1], [*pairs, *_rewording_pairs(tables, wider)])
    return np.split(found, starts[1:-1])


def is_link(column: str) -> bool:
    """Whether a column beside the problem's text says which rows are related."""
    return role_of(column) == "original" or same(column, "original_id") or column == "template"


def _as_problems(problems: ProblemsOrTexts) -> Problems:
    if isinstance(problems, Problems):
        return problems
    return Problems(pd.DataFrame({"problem": list(problems)}, dtype=object), {"problem": "problem"})


def _stated_links(problems: Problems, number: int) -> Iterator[Link]:
    """Two sets can number different problems alike, so an id holds within set `number` only."""
    table, roles = problems.table, problems.roles
    originals = [c for c in table.columns if role_of(c) == "original" or c == roles.get("original")]
    for name in [roles["problem"], *originals]:
        keys = (text_key(text).casefold() for text in table[name].tolist())
        yield from ((row, ("text", key)) for row, key in enumerate(keys) if key)
    for name in [c for c in table.columns if same(c, "original_id")]:
        named = list(map(id_key, table[name].tolist()))
        if "id" in roles:  # an original is in the family that its id names
            named = [of or own for of, own in zip(named, problems.keys, strict=True)]
        yield from ((row, ("id", number, key)) for row, key in enumerate(named) if key)


def _wording_pairs(tables: list[Problems], starts: list[int]) -> Iterator[tuple[int, int]]:
    templates: list[Link] = []
    for start, problems in zip(starts, tables, strict=False):
        names = list(map(id_key, problems.table.get("template", ())))
        # One value for all, such as the name of a prompt's template, says nothing of the wording.
        if len(set(names)) > 1:
            templates += [(row, name) for row, name in enumerate(names, start) if name]
    yield from _pairs(templates)
    texts = chain.from_iterable(problems.texts for problems in tables)
    row_of = {text: row for row, text in enumerate(texts) if isinstance(text, str)}
    rows = list(row_of.values())
    yield from ((rows[one], rows[other]) for one, other in near_copies(tuple(row_of)))


def _pairs(links: Iterable[Link]) -> Iterator[tuple[int, int]]:
    """Each row with the first row of the same key."""
    first: dict[Hashable, int] = {}
    return ((row, first.setdefault(key, row)) for row, key in links)


def _rewording_pairs(tables: list[Problems], groups: np.ndarray) -> list[tuple[int, int]]:
    texts = list(chain.from_iterable(map(texts_of, tables)))
    row_of = {text.prompt: row for row, text in reversed(list(enumerate(texts)))}
    rows = np.array([row_of[prompt] for prompt in sorted(row_of)], int)
    rows = rows[np.bincount(groups[rows])[groups[rows]] <= MOST_OF_A_WORDING]
    if len(set(groups[rows])) < 2:
        return []
    pairs = rewordings(tuple(texts[row] for row in rows), tuple(pd.factorize(groups[rows])[0]))
    return [(rows[one], rows[other]) for one, other in pairs]


def _components(size: int, pairs: Sequence[tuple[int, int]]) -> np.ndarray:
    """(size,): each row's connected component, numbered as they first appear."""
    edges = np.array(pairs, int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(pairs), bool), tuple(edges)), (size, size))
    return pd.factorize(connected_components(graph, directed=False)[1].astype(int))[0]

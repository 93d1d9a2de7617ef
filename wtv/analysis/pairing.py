"""Several dumps side by side: their names, the problems that they share, and matching layers."""

from collections.abc import Sequence

import numpy as np

from wtv.errors import WtvError, listing
from wtv.labels.joining import match_texts
from wtv.layers import block_of
from wtv.messages import log
from wtv.problems.tokens import ranges
from wtv.store.reader import Dump

UNSHARED = -1


def dump_names(dumps: Sequence[Dump]) -> list[str]:
    """The files' names, or their paths where the names are alike."""
    for names in ([dump.path.stem for dump in dumps], [str(dump.path) for dump in dumps]):
        if len(set(names)) == len(names):
            return names
    raise WtvError(f"A dump is named twice: {listing(names)}.")


def shared_problems(dumps: Sequence[Dump]) -> list[np.ndarray]:
    """Map each dump's problems to the first dump's first row with that text, or to UNSHARED.

    A problem is shared only if every dump has it.
    """
    first_texts, links = dumps[0].problem_set.texts, []
    for dump in dumps:
        matches = match_texts(dump.problem_set.texts, first_texts)
        links.append(np.array([rows[0] if rows else UNSHARED for rows in matches]))
    links = in_all(links)
    if (links[0] == UNSHARED).all():
        raise WtvError(f"{listing(dump.path for dump in dumps)} share no problem, by its text.")
    where = "only in" if len(dumps) == 2 else "not in every dump, but in"
    for dump, link in zip(dumps, links, strict=True):
        if left := np.count_nonzero(link == UNSHARED):
            log.warning(f"{left:,} problems are {where} {dump.path}, and are left out.")
    return links


def in_all(links: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The links, with UNSHARED for each problem that one of them lacks."""
    common = list(set.intersection(*(set(link.tolist()) for link in links)))
    return [np.where(np.isin(link, common), link, UNSHARED) for link in links]


def paired_rows(links: Sequence[np.ndarray], most: int | None = None) -> list[np.ndarray]:
    """Positions in each of `links`, row for row of the same problem, rising in the first.

    A problem gives its first rows: as many as it has on every side, and at most `most`.
    """
    size = 1 + max(link.max(initial=0) for link in links)
    each = [np.bincount(link[link != UNSHARED], minlength=size) for link in links]
    counts, chosen = np.min(each, axis=0).clip(0, most), []
    for link in links:
        order = np.argsort(link, kind="stable")
        chosen.append(order[ranges(np.searchsorted(link[order], np.arange(size)), counts)])
    rising = np.argsort(chosen[0])
    return [positions[rising] for positions in chosen]


def matching_layer(dump: Dump, layer: str, first: Dump, choices: Sequence[str]) -> str | None:
    """Pick the layer of the same kind at the nearest relative depth from the first's `choices`."""
    block = block_of(layer)
    if not block.isdigit():
        return layer if layer in choices else None
    part = layer.removeprefix(block)
    blocks = [block_of(name) for name in choices if name == block_of(name) + part]
    # Block b ends at the share (b + 1) / blocks of the model's depth.
    wanted = (int(block) + 1) * _blocks(first) / _blocks(dump) - 1
    near = [name for name in blocks if name.isdigit() and abs(int(name) - wanted) < 1]
    return min(near, key=lambda name: abs(int(name) - wanted)) + part if near else None


def _blocks(dump: Dump) -> int:
    numbers = [int(block) for block in map(block_of, dump.layers) if block.isdigit()]
    return dump.attrs.get("blocks", 1 + max(numbers, default=0))

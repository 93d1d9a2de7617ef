"""Groups of layers that take their pages from one pool, as in vLLM's hybrid allocator.

A layer under a sliding window needs fewer pages than one without. So layers are dealt into groups
of like size and one window each. The n-th layers of all groups share their tensors, and a page
belongs to one group at a time.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from wtv.engine.forward.tree_attention import Shape
from wtv.engine.generate.scheduler import pages_held
from wtv.engine.selfcheck import AttentionCall

MOST_PADDING = 1 / 10  # of one window's layers: those that its groups lack to be full
# Rows do not share the pages of a ring, so rings must save at least this much of the longest row.
LEAST_SAVING = 1 / 4


@dataclass(frozen=True)
class LayerGroups:
    windows: tuple[int, ...]  # of each group; 0 keeps every page
    shapes: list[Shape]  # of each cache
    calls: list[tuple[int, int]]  # for each attention call in turn: its group, and its cache

    @classmethod
    def of(cls, calls: Sequence[AttentionCall], longest: int) -> "LayerGroups":
        """For rows of up to `longest` tokens."""
        shapes = [shape_of(call) for call in calls]
        windows = [call.scoring.window if call.scoring.window < longest else 0 for call in calls]
        whole, split = _dealt(shapes, [0] * len(calls)), _dealt(shapes, windows)
        return split if split._size(longest) <= (1 - LEAST_SAVING) * whole._size(longest) else whole

    def pages(self, tokens: int, steps: int) -> int:
        """How many a row of this length holds."""
        return sum(pages_held(tokens, self.windows, steps))

    def _size(self, tokens: int) -> int:
        return self.pages(tokens, steps=1) * sum(shape.heads * shape.width for shape in self.shapes)


def shape_of(call: AttentionCall) -> Shape:
    return Shape(call.key_heads, call.width, call.dtype, call.device)


def _dealt(shapes: list[Shape], windows: list[int]) -> LayerGroups:
    """Layers go to their window's groups in turn, so that each group has its share of each card."""
    counts = Counter(windows)
    size = _group_size(list(counts.values()))
    of_groups = [window for window, count in counts.items() for _ in range(-(-count // size))]
    dealt: Counter[int] = Counter()
    members: Counter[tuple[int, Shape]] = Counter()
    caches: dict[tuple[Shape, int], int] = {}
    calls = []
    for shape, window in zip(shapes, windows, strict=True):
        group = of_groups.index(window) + dealt[window] % of_groups.count(window)
        calls.append((group, caches.setdefault((shape, members[group, shape]), len(caches))))
        dealt[window] += 1
        members[group, shape] += 1
    return LayerGroups(tuple(of_groups), [shape for shape, _ in caches], calls)


def _group_size(counts: list[int]) -> int:
    """The largest that divides these numbers of layers with little padding."""
    sizes = range(1, max(counts) + 1)
    return max(n for n in sizes if all(-count % n <= MOST_PADDING * count for count in counts))

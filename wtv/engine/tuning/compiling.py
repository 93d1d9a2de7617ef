"""torch.compile for the blocks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from wtv.engine.model.loading import Model
from wtv.engine.tuning.swap import forwards

# Compiling is worth its start-up once the matrix products alone take minutes on a large card.
COMPILE_FROM_FLOP = 1e17


def compiling_pays(model: Model, tokens: int) -> bool:
    weights = sum(p.numel() for block in model.anatomy.blocks for p in block.parameters())
    return model.device.type == "cuda" and 2 * weights * tokens >= COMPILE_FROM_FLOP


@contextmanager
def compiled_blocks(model: Model) -> Iterator[bool]:
    """Fuse the small operations in each block. Blocks of one class share the compiled code."""
    with forwards(model.anatomy.blocks, lambda block: torch.compile(block.forward, dynamic=True)):
        yield True

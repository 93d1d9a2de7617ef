"""torch.compile for the blocks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from wtv.engine.model.loading import Model
from wtv.engine.tuning.swap import forwards


@contextmanager
def compiled_blocks(model: Model) -> Iterator[bool]:
    """Fuse the small operations in each block. Blocks of one class share the compiled code."""
    with forwards(model.anatomy.blocks, lambda block: torch.compile(block.forward, dynamic=True)):
        yield True

"""Leave a model as it was, wherever Ctrl-C strikes."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from wtv.engine.model.checkpoint import quiet
from wtv.engine.model.loading import Model

# What tuning replaces on a module, and in the file that defines it.
METHODS = ("forward", "_old_forward")
FUNCTIONS = ("eager_attention_forward", "apply_rotary_pos_emb")


@contextmanager
def restored_after_interrupt(model: Model) -> Iterator[None]:
    """Put it around everything that tunes or hooks the model.

    Each change undoes itself, but an interrupt can land inside the change or inside its undoing.
    This block changes nothing on its way in, and has nothing to undo on its way out.
    """
    attention = model.config._attn_implementation
    modules = list(model.module.modules())
    files = {sys.modules.get(type(module).__module__) for module in modules} - {None}
    names = [(vars(module), name) for module in modules for name in METHODS]
    names += [(vars(file), name) for file in files for name in FUNCTIONS]
    values = [owner.get(name) for owner, name in names]
    tables = [table for m in modules for table in (m._forward_hooks, m._forward_pre_hooks)]
    hooks = {key for table in tables for key in table}
    try:
        yield
    except (KeyboardInterrupt, SystemExit) as interrupt:
        # A half-left block lives on in the traceback. It must end now, and not in the next job.
        traceback.clear_frames(interrupt.__traceback__)
        for (owner, name), value in zip(names, values, strict=True):
            owner.pop(name, None)
            owner.update({name: value} if value else {})
        for table in tables:
            for key in table.keys() - hooks:
                del table[key]
        with quiet():
            model.module.set_attn_implementation(attention)
        raise

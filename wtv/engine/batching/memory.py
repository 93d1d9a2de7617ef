"""How much fits in memory, and how running out of it shows."""

import psutil
import torch
from torch import nn

from wtv.engine.model.loading import Model

# Past these sizes a batch is no faster; on a CPU it only falls out of the cache.
MOST_TOKENS = {"cpu": 1024, "cuda": 16384}


def out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "bad_alloc")
    kinds = (torch.OutOfMemoryError, MemoryError)
    return isinstance(error, kinds) or any(sign in str(error) for sign in signs)


def token_budget(model: Model) -> int:
    """Tokens a batch, from the free memory of the fullest device and the widest activation."""
    width = max(site.width for site in model.anatomy.sites.values())
    inner = [
        m.out_features for b in model.anatomy.blocks for m in b.modules() if type(m) is nn.Linear
    ]
    per_token = (4 * max([4 * width, *inner]) + 16 * width) * model.dtype.itemsize
    cards = {p.device for p in model.module.parameters() if p.is_cuda} | {model.device}
    free = min(_free_bytes(device) for device in cards)
    return max(1, min(free // 2 // per_token, MOST_TOKENS[model.device.type]))


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached

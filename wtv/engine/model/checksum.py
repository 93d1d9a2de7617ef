"""A checksum of the weights in memory, which shows whether a program has changed them."""

import zlib

import torch
from torch import Tensor, nn


def weights_checksum(module: nn.Module) -> list[int]:
    """One number a tensor. It takes two reads of the weights, on the device that holds them."""
    tensors = [t for t in module.state_dict().values() if isinstance(t, Tensor) and not t.is_meta]
    return [_checksum(tensor) for tensor in tensors if tensor.numel()]


def _checksum(tensor: Tensor) -> int:
    """Of the sums of its bits along both axes, so that values which only move show too."""
    rows = torch.atleast_2d(tensor).flatten(0, -2).contiguous().view(torch.uint8)
    if rows.shape[1] % 8 == 0 and rows.storage_offset() % 8 == 0:
        rows = rows.view(torch.int64)
    return zlib.crc32(torch.cat([rows.sum(dim=0), rows.sum(dim=1)]).cpu().numpy().data)

"""A card that is not there: tensors on `cuda:0` with real shapes and types, and no values.

wtv's `cuda` branches run on them as they are. Each operation is checked by its meta kernel.
The card refuses one that mixes devices, and notes each that would make the host wait. The host
reads zeros, and "all" holds, so every self-check passes. This says nothing of a kernel's results.
"""

import ctypes
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from wtv.engine import pooling
from wtv.engine.tuning import triton_support, widening

DEVICE = torch.device("cuda", 0)
FREE_BYTES = 60 << 30
H100 = {"major": 9, "minor": 0, "memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
aten = torch.ops.aten
READS = (aten.item, aten._local_scalar_dense, aten.is_nonzero)


class DeviceMix(BaseException):
    """No fallback catches it, so that it fails the test where it happens."""


class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    reads_as = False

    def __new__(cls, meta):
        layout = {"strides": meta.stride(), "storage_offset": meta.storage_offset()}
        made = cls._make_wrapper_subclass(
            cls, meta.shape, dtype=meta.dtype, device=DEVICE, **layout
        )
        made.meta = meta
        return made

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise AssertionError("used outside its card")

    def __repr__(self):
        return f"OnCard({tuple(self.shape)}, {self.dtype})"

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, _):
        pass


class Card(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = []  # the operations for which the host has waited
        self.launches = Counter()  # of Triton's kernels and of operations, by name
        self.sync_debug_mode = 0

    def wait(self, operation):
        if self.sync_debug_mode == "error":
            raise RuntimeError(f"called a synchronizing CUDA operation: {operation}")
        self.waits.append(str(operation))

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        kwargs = {k: v for k, v in (kwargs or {}).items() if k != "pin_memory"}
        leaves, operation = tree_leaves((args, kwargs)), function.overloadpacket
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        targets = {leaf.type for leaf in leaves if isinstance(leaf, torch.device)}
        there = [isinstance(tensor, OnCard) for tensor in tensors]
        if not any(there) and "cuda" not in targets:
            return function(*args, **kwargs)
        self.launches[operation.__name__] += 1
        if operation in (*READS, aten.equal, aten.allclose):
            self.wait(operation)
            return tensors[0].reads_as if operation in READS else True
        if operation in (aten.to, aten._to_copy, aten.copy_, aten.type_as):
            return self._copy(function, args, kwargs, tensors, targets)
        if any(tensor.ndim and not on for tensor, on in zip(tensors, there, strict=True)):
            raise DeviceMix(f"{function} got tensors on the host and on the card")
        masks = operation in (aten.index, aten.index_put_) and args[1]
        if operation is aten.nonzero or any(
            m is not None and m.dtype == torch.bool for m in masks or ()
        ):
            self.wait(operation)  # for the size of the result
        made = _on_meta(function, args, kwargs)
        if operation is aten.all:
            made.reads_as = True
        return made

    def _copy(self, function, args, kwargs, tensors, targets):
        into_first = function.overloadpacket is aten.copy_
        source, like = (tensors[-1], tensors[0]) if into_first else (tensors[0], tensors[-1])
        target = targets.pop() if targets else like.device.type
        named = dict(zip((a.name for a in function._schema.arguments), args, strict=False)) | kwargs
        if source.device.type != target and not named.get("non_blocking"):
            self.wait(f"copy to {target}")
        if into_first:
            _on_meta(function, args, kwargs)
            return like if target == "cuda" else like.zero_()
        made = _on_meta(function, args, kwargs)
        return made if target == "cuda" else torch.zeros(made.shape, dtype=made.dtype)

    def launch(self, kernel, *args, **_):
        if any(isinstance(arg, torch.Tensor) and not arg.is_cuda for arg in args):
            raise DeviceMix(f"{kernel.fn.__name__} got a tensor on the host")
        self.launches[kernel.fn.__name__] += 1

    def take(self, module):
        """Put a module that was built on the meta device on the card."""
        for part in module.modules():
            for table in (part._parameters, part._buffers):
                table.update({k: OnCard(v.detach()) for k, v in table.items() if v is not None})
        return module


def _on_meta(function, args, kwargs):
    given = {id(t.meta): t for t in tree_leaves((args, kwargs)) if isinstance(t, OnCard)}

    def to_meta(value):
        if isinstance(value, torch.device):
            return torch.device("meta")
        return value.meta if isinstance(value, OnCard) else value.to("meta")

    args, kwargs = tree_map_only((torch.Tensor, torch.device), to_meta, (args, kwargs))
    kwargs.pop("generator", None)
    made = function(*args, **kwargs)
    return tree_map_only(
        torch.Tensor, lambda t: given[id(t)] if id(t) in given else OnCard(t), made
    )


@contextmanager
def _device_guard():
    """A build without CUDA cannot switch to that device, so it borrows the idle guard of meta."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
        guards = (ctypes.c_void_p * 15).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    except (OSError, ValueError):
        pytest.skip("this build of torch keeps its device guards elsewhere")
    cuda, meta = 1, 14  # in c10::DeviceType
    before, guards[cuda] = guards[cuda], guards[meta]
    torch._C._set_only_lift_cpu_tensors(True)  # so that the card sees torch.tensor(device=...)
    try:
        yield
    finally:
        torch._C._set_only_lift_cpu_tensors(False)
        guards[cuda] = before


@contextmanager
def fake_card():
    if torch.cuda.is_available():
        pytest.skip("there is a real card: run scripts/gpu_check.py")
    triton, card, generator = pytest.importorskip("triton"), Card(), torch.Generator
    cuda = {
        **dict.fromkeys(["Stream", "Event", "CUDAGraph", "current_stream"], mock.Mock()),
        **dict.fromkeys(["device", "device_of", "stream"], nullcontext),
        **dict.fromkeys(["memory_reserved", "memory_allocated"], lambda *_: 0),
        "_lazy_init": lambda: None,
        "get_device_capability": lambda *_: (9, 0),
        "get_device_properties": lambda *_: mock.Mock(**H100),
        "mem_get_info": lambda *_: (FREE_BYTES, 80 << 30),
        "get_sync_debug_mode": lambda: card.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(card, "sync_debug_mode", mode),
    }
    others = [
        (torch, "Generator", lambda *_: generator()),
        (torch.Tensor, "pin_memory", lambda tensor: tensor),
        (triton.runtime.jit.JITFunction, "run", lambda *args, **_: card.launch(*args)),
        (triton.runtime, "driver", mock.Mock()),
        *(
            (file, "multiplies_into_float32", lambda d, _: d.type == "cuda")
            for file in (pooling, widening)
        ),
    ]
    with ExitStack() as stack:
        stack.callback(triton_support.unavailable.cache_clear)
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        for owner, name, value in others:
            stack.enter_context(mock.patch.object(owner, name, value))
        with _device_guard(), torch.inference_mode(), card:
            yield card

"""A stand-in for CuPy that runs wtv's own launch code and .cu source on the CPU.

It is as strict as CuPy where NumPy is lax: a function must exist in the real CuPy and accept the
arguments, device and host arrays do not mix, and new memory holds rubbish. Kernels run through
shim.h, and cuBLAS's gemmEx is imitated from its documentation. Streams do nothing.
"""

import ctypes
import inspect
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from wtv.kernels.gpu import CudaBackend

GUARD, RUBBISH = 256, 0xFF  # bytes on both sides of an allocation; as floats they are NaN
FAULTS = {1: "wrong arguments", 2: "a deadlock", 3: "a misaligned access"}


class DeviceArray(np.ndarray):
    __cuda_array_interface__ = {}

    @property
    def data(self):
        return SimpleNamespace(ptr=self.view(np.ndarray).ctypes.data)

    def get(self):
        return self.view(np.ndarray).copy()

    def set(self, arr, stream=None):
        assert type(arr) is np.ndarray and (arr.dtype, arr.shape) == (self.dtype, self.shape)
        assert self.flags.c_contiguous
        self.view(np.ndarray)[...] = arr

    def __setitem__(self, key, value):
        super().__setitem__(key, unwrap(value))

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return wrap(getattr(ufunc, method)(*unwrap(args), **unwrap(kwargs)))

    def __array_function__(self, function, types, args, kwargs):
        return wrap(function(*unwrap(args), **unwrap(kwargs)))


def unwrap(value):
    if isinstance(value, tuple | list):
        return type(value)(map(unwrap, value))
    if isinstance(value, dict):
        return {key: unwrap(item) for key, item in value.items()}
    if type(value) is np.ndarray and value.ndim:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return value.view(np.ndarray) if isinstance(value, DeviceArray) else value


def wrap(value):
    if isinstance(value, tuple):
        return tuple(map(wrap, value))
    if isinstance(value, list):
        return list(map(wrap, value))
    return value.view(DeviceArray) if isinstance(value, np.ndarray) else value


def root(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class Guarded(np.ndarray):
    """An allocation with its guard bytes."""


def empty(shape, dtype=float):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = Guarded(size + 3 * GUARD, np.uint8)
    memory[:] = RUBBISH
    memory.first = GUARD + -memory.ctypes.data % GUARD
    memory.end = memory.first + size
    return np.ndarray(shape, dtype, memory, memory.first).view(DeviceArray)


def upload(array, dtype=None, order="C"):
    array = np.asarray(array, dtype)
    out = empty(array.shape, array.dtype)
    out.set(array)
    return out


def asarray(array, dtype=None):
    if isinstance(array, DeviceArray):
        return array.astype(dtype or array.dtype, copy=False)
    return upload(array, dtype)


def zeros(shape, dtype=float):
    return upload(np.zeros(shape, dtype))


@cache
def build(code):
    names = re.findall(r"^(?:PREPARE\(|extern .*?void (?:\S*\(.*?\)\s+)?)(\w+)", code, re.M)
    entries = [
        f'extern "C" int run_{name}(const long* shape, void** args, const long* sizes)'
        f"{{ return shim::launch({name}, shape, args, sizes); }}"
        for name in names
    ]
    shim = Path(__file__).with_name("shim.h")
    flags = ["-std=c++17", "-O1", "-fPIC", "-fno-strict-aliasing", "-fsanitize=alignment"]
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", *flags, "-include", shim, "-x", "c++", "-c", "-", "-o", "k.o"]
        subprocess.run(
            command, input="\n".join([code, *entries]), text=True, cwd=folder, check=True
        )
        subprocess.run(["g++", "-shared", "k.o", "-o", "k.so"], cwd=folder, check=True)
        return ctypes.CDLL(f"{folder}/k.so")


class RawKernel:
    def __init__(self, code, name, options=()):
        self.name, self.run = name, getattr(build(code), f"run_{name}")

    def __call__(self, grid, block, args):
        x, y = (*grid, 1)[:2]
        assert 0 < x < 2**31 and 0 < y < 2**16 and len(block) == 1 and block[0] % 32 == 0
        assert all(isinstance(arg, DeviceArray | np.generic) for arg in args)
        arrays = [arg for arg in args if isinstance(arg, DeviceArray)]
        values = [np.array(a.data.ptr if isinstance(a, DeviceArray) else a) for a in args]
        tables = [
            np.array([x, y, block[0]]),
            np.array([value.ctypes.data for value in values]),
            np.array([len(values), *(value.itemsize for value in values)]),
        ]
        status = self.run(*(ctypes.c_void_p(table.ctypes.data) for table in tables))
        assert status == 0, f"{self.name}: {FAULTS[status]}"
        for memory in map(root, arrays):
            if isinstance(memory, Guarded):
                guards = np.r_[memory[: memory.first], memory[memory.end :]]
                assert (guards == RUBBISH).all(), f"{self.name} wrote outside an array"


def column_major(pointer, dtype, rows, columns, lead):
    assert lead >= rows, "cuBLAS would answer CUBLAS_STATUS_INVALID_VALUE"
    size = np.dtype(dtype).itemsize
    assert pointer % 16 == 0 and lead * size % 16 == 0, "cuBLAS's fast kernels need alignment"
    memory = (ctypes.c_char * ((lead * (columns - 1) + rows) * size)).from_address(pointer)
    return np.ndarray((rows, columns), dtype, memory, strides=(size, lead * size))


def gemmEx(  # the names are CuPy's
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype, ldc,
    computeType, algo,
):  # fmt: skip
    assert (Atype, Btype, Ctype, computeType, algo) == (14, 14, 0, 68, -1)

    def factor(pointer, transposed, shape, lead):
        bits = column_major(pointer, np.uint16, *(shape[::-1] if transposed else shape), lead)
        values = (bits.astype(np.uint32) << 16).view(np.float32)
        return values.T if transposed else values

    alpha, beta = (ctypes.c_float.from_address(pointer).value for pointer in (alpha, beta))
    out = column_major(C, np.float32, m, n, ldc)
    product = alpha * (factor(A, transa, (m, k), lda) @ factor(B, transb, (k, n), ldb))
    out[:] = product + beta * out if beta else product


class Stream:
    def __init__(self, non_blocking=False):
        pass

    def record(self):
        return "event"

    def wait_event(self, event):
        assert event == "event"

    def synchronize(self):
        pass


class Namespace:
    """NumPy's functions under the names, and with the signatures, of a module of CuPy."""

    def __init__(self, real, host, **own):
        self._real, self._host = real, host
        for name in own:
            assert hasattr(real, name), name
        vars(self).update(own)

    def __getattr__(self, name):
        real, host = getattr(self._real, name), getattr(self._host, name)
        if isinstance(host, type) or not callable(host):
            return host

        def call(*args, **kwargs):
            if inspect.isfunction(real):
                inspect.signature(real).bind(*args, **kwargs)
            return wrap(host(*unwrap(args), **unwrap(kwargs)))

        return call


@cache
def emulated_cupy():
    real = pytest.importorskip("cupy")
    if not shutil.which("g++"):
        pytest.skip("the emulation needs g++")
    cublas = SimpleNamespace(
        gemmEx=gemmEx,
        setPointerMode=lambda handle, mode: None,
        CUBLAS_POINTER_MODE_HOST=0,
        CUBLAS_COMPUTE_32F=68,
        CUBLAS_GEMM_DEFAULT=-1,
    )
    cuda = Namespace(
        real.cuda,
        None,
        runtime=real.cuda.runtime,
        Stream=Stream,
        get_current_stream=Stream,
        get_cublas_handle=lambda: 0,
        alloc_pinned_memory=bytearray,
    )
    cuda.cublas = cublas  # the real module does not load without the cuBLAS library
    own = {"empty": empty, "zeros": zeros, "array": upload, "asarray": asarray, "asnumpy": np.array}
    linalg = Namespace(real.linalg, np.linalg)
    return Namespace(real, np, cuda=cuda, linalg=linalg, RawKernel=RawKernel, **own)


@cache
def emulated_backend():
    """wtv's CUDA back end on the stand-in. Pass it wherever a device is wanted."""
    return CudaBackend(emulated_cupy())

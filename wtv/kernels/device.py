"""Choose the back end: the GPU's if it passes a small trial, or else the CPU's."""

import ctypes
import sys
from functools import cache

from wtv.errors import WtvError, require_cupy
from wtv.kernels.backend import CPU, Backend
from wtv.kernels.gpu import CudaBackend
from wtv.messages import log

DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
NO_DRIVER = f"there is no NVIDIA driver ({DRIVER} does not load)"


@cache
def probe_cuda() -> Backend | str:
    """The GPU's back end once it has passed a small trial, or else the reason why not."""
    try:
        ctypes.CDLL(DRIVER)  # asked first, since importing CuPy takes a quarter of a second
    except OSError:
        return NO_DRIVER
    try:
        backend = CudaBackend(require_cupy())
        backend.check()
    except Exception as error:  # the driver, NVRTC, cuBLAS and cuSOLVER each have their own
        return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
    return backend


def select_backend(device: str | Backend = "auto") -> Backend:
    """The back end for "auto", "cpu" or "cuda". A Backend passes as it is."""
    if isinstance(device, Backend):
        return device
    if device not in ("auto", "cpu", "cuda"):
        raise WtvError(f"The device must be auto, cpu or cuda, not {device!r}.")
    found = CPU if device == "cpu" else probe_cuda()
    if isinstance(found, Backend):
        if device == "auto":
            log.info("Computing on the GPU.")
        return found
    if device == "cuda":
        raise WtvError(f"Cannot compute on CUDA: {found}. Use --device cpu, or see `wtv doctor`.")
    if found != NO_DRIVER:  # a GPU that stays idle is worth a line; a machine without one is not
        log.info("Computing on the CPU: %s.", found)
    return CPU

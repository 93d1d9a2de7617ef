import pytest
from cuda_emulation.cupy import emulated_backend

from wtv.kernels.backend import CPU, Backend
from wtv.kernels.device import probe_cuda


def real_gpu():
    found = probe_cuda()
    return [pytest.param(found, id="gpu")] if isinstance(found, Backend) else []


@pytest.fixture(params=["emulated", *real_gpu()])
def cuda(request):
    """The CUDA back end: emulated, and on the GPU too where there is one."""
    return emulated_backend() if request.param == "emulated" else request.param


@pytest.fixture(params=[pytest.param(CPU, id="cpu"), "emulated", *real_gpu()])
def backend(request):
    return emulated_backend() if request.param == "emulated" else request.param


@pytest.fixture
def small_blocks(monkeypatch):
    """Many blocks from few rows, the last one short."""
    monkeypatch.setattr("wtv.kernels.rows.BLOCK_ROWS", 193)
    for name in ("products.Products", "gpu.TensorCores"):
        monkeypatch.setattr(f"wtv.kernels.{name}.product_rows", lambda self, width: 301)

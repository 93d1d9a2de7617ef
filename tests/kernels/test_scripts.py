"""The GPU script must not fail for the first time on a GPU."""

import pytest
from cuda_emulation.cupy import DeviceArray, emulated_backend

from scripts.gpu import kernels as gpu_kernels


@pytest.mark.slow
def test_gpu_checks_pass_on_the_emulation(monkeypatch):
    monkeypatch.setattr(gpu_kernels, "select_backend", lambda device: emulated_backend())
    monkeypatch.setattr(gpu_kernels, "BLOCK_ROWS", 200)
    monkeypatch.setattr(gpu_kernels, "seconds", lambda job, device: (1.0, job()))
    records = list(gpu_kernels.rows("cpu", tiny=True))
    assert all(set(record) == {"check", "value", "target", "ok"} for record in records)
    assert [record["ok"] for record in records if record["ok"] is not None] == [True] * 18


def test_the_sanitizers_process_launches_every_kernel_and_never_calls_cublas(monkeypatch):
    backend, launched = emulated_backend(), set()
    launch = backend.launch

    def watched(file, name, *arguments):
        launched.add(name)
        launch(file, name, *arguments)

    def refuse(*_):
        raise AssertionError("a matrix product")

    monkeypatch.setattr(backend, "launch", watched)
    monkeypatch.setattr(backend.xp.cuda, "get_cublas_handle", refuse)
    monkeypatch.setattr(DeviceArray, "__matmul__", refuse)
    gpu_kernels.exercise(backend)
    prepares = {f"prepare_{name}" for name in ("bfloat16", "float16", "float32")}
    assert launched == {*prepares, "accumulate", "sketch", "count_components"}

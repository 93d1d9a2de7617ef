"""The GPU script must not fail for the first time on a GPU."""

from cuda_emulation.cupy import emulated_backend

from scripts.gpu import kernels as gpu_kernels


def test_gpu_checks_pass_on_the_emulation(monkeypatch):
    monkeypatch.setattr(gpu_kernels, "select_backend", lambda device: emulated_backend())
    monkeypatch.setattr(gpu_kernels, "BLOCK_ROWS", 200)
    monkeypatch.setattr(gpu_kernels, "seconds", lambda job, device: (1.0, job()))
    records = list(gpu_kernels.rows("cpu", tiny=True))
    assert all(set(record) == {"check", "value", "target", "ok"} for record in records)
    assert [record["ok"] for record in records if record["ok"] is not None] == [True] * 15
    assert gpu_kernels.exercise(emulated_backend()).shape == (3, 300)

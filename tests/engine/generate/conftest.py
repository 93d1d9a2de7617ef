from collections import defaultdict

import pytest
import torch

from wtv.engine.generate import choice


def store(k, v, keys, values, slots, *_, **__):
    keys[slots], values[slots] = k, v


def attend(q, keys, values, table, lengths, sinks, out, _, __, ___, scale, **constants):
    slots = (table[..., None] * constants["PAGE"] + torch.arange(constants["PAGE"])).flatten(1)
    for row, length in enumerate(lengths.tolist()):
        seen = slots[row, :length][-constants["WINDOW"] :]
        k, v = (t[seen].repeat_interleave(constants["GROUP"], dim=1) for t in (keys, values))
        weights = (torch.einsum("hd,thd->ht", q[row], k) * scale).softmax(dim=1)
        out[row] = torch.einsum("ht,thd->hd", weights, v)


@pytest.fixture(params=["plain cache", "Triton's cache"])
def either_cache(request, monkeypatch, caplog):
    """Triton's cache runs its own host code. Its interpreter is too slow, so torch stands in."""
    if request.param != "plain cache":
        kernels = pytest.importorskip("wtv.engine.generate.kernels")
        monkeypatch.setattr(kernels, "PROGRAMS", 1)
        monkeypatch.setattr(kernels, "_store", defaultdict(lambda: store))
        monkeypatch.setattr(kernels, "_attend", defaultdict(lambda: attend))
        monkeypatch.setattr(choice, "possible_speedups", lambda _: choice.Speedups(kernels=True))
    yield
    assert not [r for r in caplog.get_records("call") if "without" in r.getMessage()]

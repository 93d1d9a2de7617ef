"""The parts of pooling that a GPU takes, run here with stand-ins."""

import numpy as np
import pytest
import tiny
import torch

import wtv
from wtv.engine import capture, pooling


@pytest.fixture
def product(monkeypatch):
    """torch has the product into float32 on CUDA only. This is one, with a chosen rounding."""
    calls, mm = [], torch.mm

    def provide(rounding):
        def stand_in(a, b, out_dtype=None, **more):
            if out_dtype is None:
                return mm(a, b, **more)
            calls.append(a.shape)
            return mm(a.float(), b.float()).to(rounding).to(out_dtype)

        monkeypatch.setattr(torch, "mm", stand_in)
        pooling.multiplies_into_float32.cache_clear()
        return calls

    yield provide
    pooling.multiplies_into_float32.cache_clear()


@pytest.mark.parametrize(("rounding", "used"), [(torch.float32, True), (torch.bfloat16, False)])
def test_means_of_16_bit_states_are_exact(rounding, used, product, llama, extract, out):
    calls = product(rounding)
    extract(llama, dtype="bfloat16", layers="1")
    assert (len(calls) > 1) == used  # the first call is the check
    with wtv.open(out) as dump:
        for row in range(len(dump)):
            states, roles = dump.states("1", "tokens", [row]), dump.roles[dump.token_rows([row])]
            expected = states[(roles == 1) & ~dump.sinks("1", [row])].mean(axis=0, dtype=np.float64)
            assert tiny.relative(dump.states("1", "mean", [row]), expected) < 1e-6


def test_a_parcel_gives_back_each_tensor():
    tensors = [
        torch.randn(3, 5),
        torch.randn(0, 5),
        torch.randn(3, 5).bfloat16(),
        torch.tensor([True, False, True]),
        torch.arange(7, dtype=torch.uint8),
    ]
    unpacked = capture._from_bytes(capture._as_bytes(tensors), tensors)
    for got, want in zip(unpacked, tensors, strict=True):
        assert got.dtype == want.dtype and torch.equal(got, want)

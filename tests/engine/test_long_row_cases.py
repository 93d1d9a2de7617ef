"""One long row must take memory in proportion to its length, and never to the square of it."""

import pytest
import tiny
import torch
from torch.overrides import TorchFunctionMode

import wtv

WINDOW = 1024


class LargestTensor(TorchFunctionMode):
    size = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.ndim > 1:
            self.size = max(self.size, result.numel())
        return result


def extract_one_row(folder, length, out, pack):
    text = ("What is 12 + 30? " * length)[:length]
    with LargestTensor() as largest:
        wtv.extract([text], model=folder, out=out, device="cpu", pack=pack, overwrite=True)
    assert largest.size < 1100 * length
    with wtv.open(out) as dump:
        return torch.tensor(dump.token_ids(0)).long(), dump.states("final", "last")


@pytest.mark.slow
@pytest.mark.parametrize("pack", [True, False])
def test_32000_tokens_under_a_sliding_window(pack, tmp_path, out):
    settings = {"sliding_window": WINDOW, "max_position_embeddings": 32768, "num_hidden_layers": 2}
    folder = tiny.save_model(tmp_path / "model", "mistral", **settings)
    extract_one_row(folder, 3000, out, pack)  # a square mask fails here, before it fills the memory
    ids, last = extract_one_row(folder, 32000, out, pack)
    # Through two blocks, the last token hears nothing from further back than two windows.
    positions = torch.arange(32000 - 2 * WINDOW, 32000)
    with torch.no_grad():
        alone = tiny.plain_model(folder)(ids[positions][None], position_ids=positions[None])
    assert tiny.relative(last, alone.last_hidden_state[0, -1]).max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "pack", "settings"),
    [
        ("gemma2", True, {"attn_logit_softcapping": 2.0}),
        ("gpt_oss", False, {"num_local_experts": 4}),
    ],
)
def test_soft_caps_and_sink_logits(kind, pack, settings, tmp_path, out):
    settings = settings | {"sliding_window": 100, "num_hidden_layers": 2}
    folder = tiny.save_model(tmp_path / "model", kind, **settings)
    ids, last = extract_one_row(folder, 2100, out, pack)
    with torch.no_grad():
        alone = tiny.plain_model(folder)(ids[None])
    assert tiny.relative(last, alone.last_hidden_state[0, -1]).max() < 1e-4

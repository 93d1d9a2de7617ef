"""Patched rows begin at their patch. tests/jobs holds their numbers to the plain way."""

import numpy as np
import pytest

import wtv
from wtv.engine.patching import Experiment, Patch, run_experiments

IDS, TARGETS = np.arange(10, 110), np.arange(30, 40)
PATCHES = [Patch(layer, 0, TARGETS, TARGETS) for layer in ("embed", "0", "1", "2", "final")]


def margins_and_tokens(model):
    """The patched margins, and the tokens that the first block's MLP computed."""
    sizes, mlp = [], model.trunk.layers[0].mlp
    with mlp.register_forward_hook(lambda _, x, __: sizes.append(x[0].shape[1])):
        (found,) = run_experiments(model, [Experiment(IDS, [IDS[::-1]], PATCHES, (5, 6))])
    return found.patched, sum(size for size in sizes if size >= len(IDS))


def test_blocks_before_a_patch_are_skipped(llama):
    got, tokens = margins_and_tokens(wtv.load_model(llama, device="cpu"))
    want, plain_tokens = margins_and_tokens(wtv.load_model(llama, device="cpu", plain=True))
    assert got == pytest.approx(want, abs=1e-4) and len(set(want.round(2))) >= 3
    assert (tokens, plain_tokens) == (300, 700)


def test_no_block_is_skipped_where_a_later_one_needs_more_of_it(llama):
    def handing_on(model):
        held, blocks = [], model.trunk.layers
        blocks[0].register_forward_pre_hook(lambda *_: held.clear())
        blocks[0].mlp.register_forward_hook(lambda _, __, y: held.append(y))
        blocks[2].mlp.register_forward_hook(lambda _, __, y: y + 1e-2 * held[0])
        return model

    got, tokens = margins_and_tokens(handing_on(wtv.load_model(llama, device="cpu")))
    want, _ = margins_and_tokens(handing_on(wtv.load_model(llama, device="cpu", plain=True)))
    assert got == pytest.approx(want, abs=1e-4) and tokens > 500

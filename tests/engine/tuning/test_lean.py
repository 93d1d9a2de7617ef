"""Lean blocks against the model's own code."""

import pytest
import tiny
import torch
import transformers

from scripts.support.offline import in_memory
from wtv.engine.tuning.lean import lean_blocks


@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text"])
@pytest.mark.parametrize("size", [1.0, 1e-3])  # a norm's epsilon shows only in small states
def test_they_give_the_models_own_states(kind, size, tmp_path):
    torch.manual_seed(0)
    module = transformers.AutoModel.from_config(tiny.config(kind)).requires_grad_(False)
    for weight in module.parameters():
        if weight.ndim == 1:
            weight.normal_()
    states = size * torch.randn(2, 7, 32)
    expected = module(inputs_embeds=states)[0]
    with lean_blocks(in_memory(module, tiny.tokenizer(), tmp_path)) as in_use:
        assert in_use and "forward" in vars(module.norm)
        torch.testing.assert_close(module(inputs_embeds=states)[0], expected, rtol=1e-4, atol=1e-4)
    assert not any("forward" in vars(each) for each in module.modules())

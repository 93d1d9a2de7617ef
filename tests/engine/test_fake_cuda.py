"""The `cuda` branches from start-up to results, on fake tensors in the shapes of real models."""

import logging
from functools import partial

import numpy as np
import pytest
import tiny
import torch
import transformers
from fake_cuda import DeviceMix, fake_card

from scripts.support.offline import LLAMA_3_8B, in_memory
from wtv.engine import score, selfcheck
from wtv.engine.capture import capture
from wtv.engine.forward import tree_attention
from wtv.engine.forward.scheduler import schedule
from wtv.engine.generate.engine import generate
from wtv.options import Sampling
from wtv.problems.tokens import Tokens

pytestmark = pytest.mark.slow

WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128}
SHAPES = {
    "llama": LLAMA_3_8B | {"num_hidden_layers": 1},
    "gemma3_text": WINDOWED | {"num_hidden_layers": 2},
    "gpt_oss": {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]},
}
POOLS = ["last", "mean", "tokens"]


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(selfcheck, "JUDGED_ROWS", 1)  # all take the same operations
    with fake_card() as card:
        yield card


def model_on(card, kind, folder):
    config = transformers.AutoConfig.for_model(kind, **SHAPES[kind])
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return in_memory(card.take(module), tiny.tokenizer(), folder)


def rows_of(count, length):
    """All share a beginning."""
    own = np.random.default_rng(0).integers(3, 250, (count, length - 20))
    return [[*range(100, 120), *row] for row in own.tolist()]


def waits_in_extraction(card, model, sizes=((3, 40),)):
    """Each (rows, length) makes one batch."""
    tokens = Tokens.join([row for size in sizes for row in rows_of(*size)])
    batches = np.split(np.arange(len(tokens)), np.cumsum([rows for rows, _ in sizes])[:-1])
    with schedule(model, tokens, model.anatomy.layers) as scheduler:
        assert (scheduler.path.name, scheduler.blocks) == ("packed", "fused")
        card.waits.clear()
        card.launches.clear()
        for problems in batches:
            (_,) = scheduler.map(partial(capture, model, POOLS), problems)
    return card.waits


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_extraction_never_waits_for_the_card(kind, card, tmp_path):
    model, sizes = model_on(card, kind, tmp_path), [(1, 32_000), (7, 300), (400, 50)]
    assert waits_in_extraction(card, model, sizes) == []
    calls = len(sizes) * len(model.anatomy.blocks)
    assert card.launches["_flash_attention_forward"] == calls  # with sinks too


def test_scoring_waits_only_for_a_batchs_results(card, tmp_path, monkeypatch):
    model, run = model_on(card, "llama", tmp_path), score.Batch.gather
    monkeypatch.setattr(score.Batch, "gather", lambda *args: card.waits.clear() or run(*args))
    tokens = Tokens.join(rows_of(20, 40))
    for reduction in (score.standard_scores, score.ranks):
        found = list(score.score_tokens(model, tokens, np.ones(20, int), reduction, ["0", "final"]))
        assert (len(found), card.waits) == (20, ["copy to cpu"])


@pytest.mark.parametrize("kind", SHAPES)
def test_generation_takes_every_speed_up(kind, card, tmp_path, caplog):
    """Rows end at three times, so there are graphs of three sizes. None may wait for the card."""
    model, limits = model_on(card, kind, tmp_path), [2] * 65 + [10] * 4 + [18]
    with caplog.at_level(logging.DEBUG, "wtv"):
        made = list(generate(model, rows_of(70, 150), Sampling(), limits=limits, end_ids=()))
    assert "kernels=True, fused=True, graphs=True" in caplog.text
    assert "without" not in caplog.text
    assert len(made) == 70 and card.launches["_attend"]


def test_a_planted_device_mix_is_caught(card, tmp_path, monkeypatch):
    monkeypatch.setattr(tree_attention, "upload", lambda values, _: torch.from_numpy(values))
    with pytest.raises(DeviceMix, match="_flash_attention_forward"):
        waits_in_extraction(card, model_on(card, "llama", tmp_path))


def test_a_planted_host_read_is_caught(card, tmp_path, caplog):
    model = model_on(card, "llama", tmp_path)
    model.trunk.norm.register_forward_hook(lambda _, __, y: y + y.max().item())
    assert waits_in_extraction(card, model) == ["aten.item"]
    list(generate(model, rows_of(1, 30), Sampling(), limits=[2], end_ids=()))
    assert "without CUDA graphs: RuntimeError: called a synchronizing" in caplog.text

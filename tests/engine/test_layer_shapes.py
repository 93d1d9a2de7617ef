"""Models whose layers, or whose rows, are not all treated alike."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from packaging.version import Version

import wtv
from wtv.engine.model import tensor_parallel
from wtv.engine.score import ranks, score_tokens
from wtv.problems.tokens import Tokens


@pytest.fixture(scope="module")
def gemma4(tmp_path_factory):
    """As the larger ones, whose full layers have fewer key heads."""
    settings = {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "global_head_dim": 16}
    settings |= {"num_key_value_heads": 4, "hidden_size_per_layer_input": 0}
    kinds = ["sliding_attention"] * 2 + ["full_attention"]
    folder = tmp_path_factory.mktemp("gemma4")
    return tiny.save_model(folder, "gemma4_text", layer_types=kinds, **settings)


def test_key_heads_that_differ_by_layer_are_packed(gemma4, extract, out):
    assert extract(gemma4)["path"] == "packed"
    assert tiny.worst_error(out, tiny.plain_model(gemma4)) < 1e-4


@pytest.mark.skipif(
    Version(transformers.__version__) < Version(tensor_parallel.OLDEST_TRANSFORMERS),
    reason="this transformers shares no model among workers",
)
def test_workers_share_the_key_heads_of_every_layer(gemma4):
    auto, checkpoint = transformers.AutoModel, wtv.load_model(gemma4, device="cpu").checkpoint
    assert tensor_parallel.distributed_config(auto, checkpoint, 2).tp_size == 2
    with pytest.raises(wtv.WtvError, match="has 2 key and value heads, .* can be 2.$"):
        tensor_parallel.distributed_config(auto, checkpoint, 4)


def test_scores_around_the_threshold_of_longrope(tmp_path):
    limit = {"original_max_position_embeddings": 20}
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    rope |= limit | {"rope_theta": 10000.0}
    model = wtv.load_model(tiny.save_model(tmp_path, "phi3", rope_parameters=rope, **limit))
    rows = [list(range(10, 10 + length)) for length in (20, 21, 22)]
    found = dict(score_tokens(model, Tokens.join(rows), np.ones(3, int), ranks))
    for number, row in enumerate(rows):
        ids = torch.tensor([row], device=model.device)
        loss = model.module(ids, labels=ids).loss.item()
        assert -found[number][:, 0, 0].mean() == pytest.approx(loss, abs=1e-4)

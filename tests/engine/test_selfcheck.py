"""The self-check of forward passes: what it catches, and that it leaves the model as it was."""

import logging
import sys
import traceback
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import tiny
import torch
from torch.nn import functional

import wtv
from wtv.engine.forward import choice, tree_attention
from wtv.engine.forward.scheduler import schedule
from wtv.engine.tuning import fusing, swap
from wtv.problems.tokens import Tokens

MERGED = tree_attention.merged
LONG = ["What is 12 + 30? " * 40, "1+1"]
MANY = [f"{n} + 1" for n in range(40)]


def forgets_far_keys(q, own, kept, pack, scoring):
    return tree_attention.by_chunk(q, own, kept, pack, scoring._replace(window=600))


def drops_late_rows(q, own, kept, pack, scoring):
    out = MERGED(q, own, kept, pack, scoring)
    out[int(pack.tree.own[:32].sum()) :] = 0
    return out


def rounds_its_scores(q, k, v, visible, scoring):
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for t in (k, v))
    scores = (q @ k.mT * scoring.scale).masked_fill(~visible[:, None], -torch.inf)
    return scores.softmax(dim=-1) @ v


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("kernel", "problems", "where"),
    [(forgets_far_keys, LONG, "on long rows"), (drops_late_rows, MANY, "on 40 rows")],
)
def test_a_kernel_that_is_right_on_few_short_rows(
    kernel, problems, where, dtype, llama, extract, monkeypatch, caplog
):
    monkeypatch.setattr(tree_attention, "merged", kernel)
    assert extract(llama, dtype=dtype)["path"] == "packed"
    with caplog.at_level(logging.INFO):
        assert extract(llama, problems, dtype=dtype)["path"] == "padded"
    assert f"{where}, its attention is off" in caplog.text


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_kernel_that_rounds_its_scores(dtype, llama, extract, monkeypatch):
    """This model's short rows would not show it."""
    monkeypatch.setattr(tree_attention, "merged", tree_attention.by_chunk)
    assert extract(llama, dtype=dtype)["path"] == "packed"
    monkeypatch.setattr(tree_attention, "_masked_attention", rounds_its_scores)
    assert extract(llama, dtype=dtype)["path"] == "padded"


@pytest.mark.parametrize(("most_tokens", "blocks"), [(10_000, "fused"), (200, "plain")])
def test_fused_blocks_are_judged_on_a_full_batch(most_tokens, blocks, llama, extract, monkeypatch):
    def gated(mlp, x):
        inner = functional.silu(mlp.gate_proj(x)) * mlp.up_proj(x)
        inner[:, most_tokens:] = 0
        return mlp.down_proj(inner)

    @contextmanager
    def fused_blocks(model):
        with swap.forwards([b.mlp for b in model.anatomy.blocks], lambda m: partial(gated, m)):
            yield True

    monkeypatch.setattr(fusing, "fused_blocks", fused_blocks)
    monkeypatch.setitem(choice.CHECKS_A_FULL_BATCH, "cpu", True)
    assert extract(llama, MANY)["blocks"] == blocks


def test_start_up_on_a_cpu_computes_few_tokens(llama):
    model, sizes = wtv.load_model(llama, device="cpu"), []
    table = model.anatomy.trunk.get_input_embeddings()
    with (
        table.register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel())),
        schedule(model, Tokens.join([[5] * 1500] * 100), ["final"]) as scheduler,
    ):
        assert scheduler.path.name == "packed"
    assert sum(sizes) < 70


def state_of(model):
    modules = list(model.module.modules())
    return (
        model.config._attn_implementation,
        sys.modules[type(model.trunk).__module__].eager_attention_forward,
        ["forward" in vars(module) for module in modules],
        sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in modules),
    )


def test_plain_runs_the_model_as_it_was_loaded_on_each_row_alone(llama, extract, out):
    model, seen = wtv.load_model(llama, device="cpu", dtype="bfloat16"), []
    trunk = model.anatomy.trunk

    def note(_, args):
        seen.append((tuple(args[0].shape), state_of(model)[:3]))

    with trunk.get_input_embeddings().register_forward_pre_hook(note):
        record = extract(model, ["abc", "abc", "ab"], prompt="raw", plain=True, compile=True)
    assert (record["path"], record["blocks"]) == ("plain", "plain")
    assert seen[-3:] == [(shape, state_of(model)[:3]) for shape in [(1, 3), (1, 3), (1, 2)]]
    with wtv.open(out) as dump:
        want = tiny.reference(trunk, dump.token_ids(0))["final"]
        assert np.array_equal(dump.states("final", "tokens", [0]), want)


class Interrupter:
    """Raises KeyboardInterrupt before the chosen line of those that switch or hook a model."""

    FILES = ("swap.py", "eager.py", "hooks.py", "contextlib.py")

    def __init__(self, line):
        self.line, self.lines = line, 0

    def __call__(self, frame, event, _):
        is_switching = frame.f_code.co_name == "set_attn_implementation"
        if not is_switching and not frame.f_code.co_filename.endswith(self.FILES):
            return None
        self.lines += event == "line"
        if self.lines == self.line:
            self.line = None
            raise KeyboardInterrupt
        return self


@pytest.mark.slow
def test_an_interrupt_anywhere_leaves_the_model_as_it_was(llama):
    model = wtv.load_model(llama, device="cpu", dtype="bfloat16")

    def run(interrupter):
        tracer = sys.gettrace()
        sys.settrace(interrupter)
        try:
            with schedule(model, Tokens.join([[5, 6, 7]]), ["0"]):
                pass
        finally:
            sys.settrace(tracer)

    run(None)
    before, whole = state_of(model), Interrupter(None)
    run(whole)
    for line in np.random.default_rng(0).integers(1, whole.lines, 40):
        with pytest.raises(KeyboardInterrupt) as held:  # a notebook holds the traceback too
            run(Interrupter(line))
        if "fastest_exact_path" not in [entry.name for entry in held.traceback]:
            # Python had not yet entered the block's exit. It does so when the frames go.
            traceback.clear_frames(held.tb)
        assert state_of(model) == before, line

"""Graphs and their fallbacks on a CPU, with stand-ins for CUDA and for the kernels.

The stand-in graph keeps what matters about a real one: a replay runs no Python of the model or
the model runner, and repeats the recorded operations on the very tensors that were recorded.
"""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import wtv
from scripts.support.generation import cache_of, greedy_alone, ids_of, watched
from wtv.engine import selfcheck
from wtv.engine.generate import choice, cuda_graphs, loop, sampler
from wtv.engine.generate.choice import Speedups
from wtv.engine.generate.kv_cache import BlockTables, PlainKVCache
from wtv.engine.intervene import steered
from wtv.engine.tuning import tiling
from wtv.errors import WtvError
from wtv.options import Sampling

TEXT = np.random.default_rng(0).integers(3, 250, 200).tolist()
PROMPTS = [TEXT[:50], TEXT[:30] + TEXT[100:120], TEXT[:66], TEXT[150:151], TEXT[160:169]]
LIMITS = [20, 19, 30, 3, 12]


class Card:
    """What `cuda_graphs` uses of torch.cuda."""

    def __init__(self):
        self.recording = None
        self.replays = 0
        self.cached = 0  # bytes
        self.waits_are_errors = False

    def kernel(self, function):
        """One operation to a graph, whatever it does inside."""

        def launch(*args):
            with _disable_current_modes():
                out = function(*args)
            if self.recording is not None:
                self.recording.append((function, args, {}, out))
            return out

        return launch

    def set_sync_debug_mode(self, mode):
        self.waits_are_errors = mode == "error"

    def wait(self):
        assert self.recording is None, "this would have broken a real capture"
        if self.waits_are_errors:
            raise RuntimeError("called a synchronizing CUDA operation")


class Graph(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card = card
        self.operations = []

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        assert function not in (torch.ops.aten.item.default, torch.ops.aten.nonzero.default)
        out = function(*args, **kwargs or {})
        self.operations.append((function, args, kwargs or {}, out))
        return out

    def capture_begin(self, pool, capture_error_mode):
        self.card.recording = self.operations
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        self.card.recording = None

    def pool(self):
        return "pool"

    def replay(self):
        self.card.replays += 1
        for function, args, kwargs, out in self.operations:
            again = function(*args, **kwargs)
            for old, new in zip(tree_leaves(out), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def card(monkeypatch):
    card = Card()
    cuda = SimpleNamespace(
        CUDAGraph=lambda: Graph(card),
        Stream=lambda _: Mock(),
        current_stream=Mock,
        stream=nullcontext,
        device=nullcontext,
        memory_reserved=lambda: card.cached,
        memory_allocated=lambda: 0,
        mem_get_info=lambda: (1 << 30, 80 << 30),
        empty_cache=lambda: setattr(card, "cached", 0),
        get_sync_debug_mode=lambda: 0,
        set_sync_debug_mode=card.set_sync_debug_mode,
    )

    def attend(cache, q, tables, scoring):
        tables.tiles.clear()  # the kernel reads the table anew at each launch
        return PlainKVCache.attend(cache, q, tables, scoring)

    def append(cache, k, v, tables):
        cache.store(k, v, tables.newest)

    launches = {"append": card.kernel(append), "attend": card.kernel(attend)}
    card.kernels = SimpleNamespace(
        TritonKVCache=type("TritonKVCache", (PlainKVCache,), launches),
        draw=card.kernel(sampler.draw),
    )
    monkeypatch.setattr(cuda_graphs, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(choice, "_kernels", lambda: card.kernels)
    monkeypatch.setattr(choice, "possible_speedups", lambda _: Speedups(kernels=True, graphs=True))
    monkeypatch.setitem(selfcheck.LENGTHS, "cpu", selfcheck.LENGTHS["cuda"])
    monkeypatch.setitem(choice.CHECK_COPIES, "cpu", 2)
    monkeypatch.setitem(loop.STEPS, "cpu", loop.STEPS["cuda"])
    # A tiled weight has no address for the stand-in to compare.
    monkeypatch.setattr(tiling, "MOST_BYTES", 0)
    return card


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its table of positions ends inside a round of steps, as a step past it would crash a card."""
    folder = tmp_path_factory.mktemp("gpt2")
    tiny.save_model(folder, "gpt2", n_positions=77, num_hidden_layers=2)
    return wtv.load_model(folder, device="cpu")


def run_greedy(model):
    with cache_of(pages=4), watched() as run:
        answers = ids_of(model, PROMPTS, Sampling(), limits=LIMITS, end_ids=())
    assert answers == greedy_alone(model.module, PROMPTS, LIMITS, model.context)
    return run


def test_replays_give_the_answers_of_a_steered_model(card, model):
    with steered(model, "0", np.random.default_rng(0).standard_normal(32)):
        run = run_greedy(model)
    assert run.speedups == Speedups(kernels=True, graphs=True)
    assert card.replays > 20 and run.scheduler.evictions > 0


def test_replays_draw_as_plain_steps_do(card, model, monkeypatch):
    settings = Sampling(11, temperature=1.5, top_p=0.9, top_k=30)
    replayed = ids_of(model, PROMPTS, settings)
    assert card.replays > 10
    monkeypatch.setattr(choice, "possible_speedups", lambda _: Speedups())
    assert replayed == ids_of(model, PROMPTS, settings)


def test_broken_logits_count_only_before_a_rows_end(card, model):
    (answer,) = ids_of(model, PROMPTS[4:], Sampling(3), end_ids=())
    assert answer[0] != answer[1]
    late = len(PROMPTS[4]) + 1

    def spoil_late(_, positions, states):
        in_the_run = card.recording is not None and len(positions[0][0]) == 1
        return states.masked_fill((positions[0][..., None] == late) & in_the_run, torch.nan)

    with model.trunk.wpe.register_forward_hook(spoil_late):
        assert ids_of(model, PROMPTS[4:], Sampling(8), end_ids=answer[1:2]) == [answer[:1]]
        with pytest.raises(WtvError, match="not finite"):
            ids_of(model, PROMPTS[4:], Sampling(8), end_ids=())


def test_a_model_that_waits_for_the_card_runs_without_graphs(card, model, caplog):
    with model.anatomy.blocks[1].register_forward_pre_hook(lambda *_: card.wait()):
        assert run_greedy(model).speedups == Speedups(kernels=True)
    assert "without CUDA graphs: RuntimeError: called a synchronizing" in caplog.text
    assert not card.waits_are_errors and f"vllm serve {model.name}" in caplog.text


@pytest.mark.parametrize(("cached", "left"), [(1 << 20, 1 << 20), (8 << 30, 0)])
def test_cached_memory_is_freed_for_a_capture_only_where_little_is_free(card, model, cached, left):
    card.cached = cached
    ids_of(model, PROMPTS[4:], Sampling(2))
    assert card.cached == left


def test_a_graph_that_replays_wrongly_is_not_used(card, model, monkeypatch, caplog):
    monkeypatch.setattr(Graph, "replay", lambda _: None)
    assert run_greedy(model).speedups == Speedups(kernels=True)
    assert "without CUDA graphs: its logits differ" in caplog.text


def test_a_size_whose_capture_fails_runs_without_a_graph(card, model, caplog):
    def wait_at_one_size(_, states):
        if states[0].shape[1] == 4:
            card.wait()

    with model.anatomy.blocks[1].register_forward_pre_hook(wait_at_one_size), watched() as run:
        answers = ids_of(model, PROMPTS, Sampling(), limits=LIMITS, end_ids=())
    assert answers == greedy_alone(model.module, PROMPTS, LIMITS, model.context)
    assert run.speedups == Speedups(kernels=True, graphs=True) and card.replays > 10
    assert caplog.text.count("Steps of 4 rows go on without a CUDA graph") == 1


def faulty(fault):
    """A kernel that is right on the few short rows that go through the whole model."""

    def attend(cache, q, tables, scoring):
        table, lengths = tables.table, tables.lengths
        if fault == "far pages":
            scoring = scoring._replace(window=300)
        if fault == "window":
            scoring = scoring._replace(window=0)
        if fault == "many rows":
            table = table[torch.arange(len(table)).clamp(max=31)]
        return PlainKVCache.attend(cache, q, BlockTables(table, lengths, tables.newest), scoring)

    return attend


@pytest.mark.parametrize("fault", [None, "far pages", "window", "many rows"])
def test_a_kernel_that_is_wrong_only_for_long_rows_or_many(card, tmp_path, caplog, fault):
    settings = {"sliding_window": 400, "max_position_embeddings": 1024, "num_hidden_layers": 1}
    model = wtv.load_model(tiny.save_model(tmp_path, "mistral", **settings), device="cpu")
    card.kernels.TritonKVCache.attend = card.kernel(faulty(fault))
    with watched() as run:
        ids_of(model, [[5]] * 40, Sampling(1000), end_ids=range(259))
    assert run.speedups.kernels == (fault is None)
    rows = "40 rows" if fault == "many rows" else "long rows"
    assert (f"without Triton kernels: on {rows}, its attention" in caplog.text) == bool(fault)


@pytest.mark.parametrize(
    ("attend", "why"),
    [
        (Mock(side_effect=OSError("no compiler")), "OSError: no compiler"),
        (lambda _, q, *__: q, "on long rows, its attention is off"),
    ],
)
def test_kernels_that_fail_give_way_to_plain_torch(card, model, caplog, attend, why):
    card.kernels.TritonKVCache.attend = attend
    assert run_greedy(model).speedups == Speedups()
    assert f"without Triton kernels: {why}" in caplog.text


def test_a_kernel_that_ignores_top_p_is_not_used(card, model, caplog):
    card.kernels.draw = lambda *args: sampler.draw(*args[:-1], 1.0)
    with watched() as run:
        ids_of(model, PROMPTS, Sampling(2, temperature=1.0))
    assert run.speedups == Speedups()
    assert "its draws do not follow the probabilities" in caplog.text

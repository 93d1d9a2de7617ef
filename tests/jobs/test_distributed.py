"""Workers: tensor parallelism, their cards, and the distribution of work."""

import os
import sys
import threading
import time

import pytest
import tiny
import torch
import transformers

import wtv
from scripts.experiments.tensor_parallel import FAMILIES, compare, save_family
from scripts.support.workers import on_forked
from wtv.engine.model import tensor_parallel
from wtv.engine.model.source import open_model
from wtv.jobs import distributed, relay
from wtv.jobs.distributed import Workers, on_workers
from wtv.jobs.workers import share_out
from wtv.options import ModelOptions


@pytest.mark.slow
def test_two_workers_that_share_a_model_equal_one_process(tmp_path):
    """The script runs every job, more families, and four workers too."""
    models = [save_family(family, tmp_path) for family in list(FAMILIES)[:5]]
    table = compare(models, ["extract", "memorization"], [(2, 2)])
    assert table["paths"].tolist() == [["packed"]] * 5
    assert (table[["extract", "memorization"]] < 1e-4).all(axis=None)
    assert table["share"].between(0.5, 0.6).all()


def two_rows_apart(llama, workers):
    model = open_model(llama, workers.place(ModelOptions(device="cpu"))).load()
    assert model.least(5 - workers.rank) == 4
    with torch.no_grad():
        model.trunk(input_ids=torch.tensor([[7, 8 + workers.rank]]))


def faults(llama, out):
    """The messages that a worker gets for each fault in turn. The last one ends the group."""
    options = {"model": llama, "out": out, "device": "cpu", "tensor_parallel": 2}
    with pytest.raises(wtv.WtvError, match="different forward passes"):
        on_workers(None, "cpu", llama, lambda workers: two_rows_apart(llama, workers), 2)

    plan = transformers.LlamaConfig.base_model_tp_plan
    with pytest.MonkeyPatch.context() as patch, pytest.raises(wtv.WtvError, match="other states"):
        patch.setitem(plan, "layers.*.self_attn.o_proj", "unsummed")
        styles = transformers.distributed.tensor_parallel
        unsummed = styles.RowwiseParallel()
        unsummed.transform_output_post_forward = lambda module, output, *_, **__: output
        styles.ALL_PARALLEL_STYLES.register("unsummed", unsummed)
        wtv.extract(["1+1"], **options)

    def norm(self, states, plain=transformers.models.llama.modeling_llama.LlamaRMSNorm.forward):
        if states.shape[1] == 77 and os.environ["RANK"] == "1":
            raise torch.OutOfMemoryError
        return plain(self, states)

    transformers.models.llama.modeling_llama.LlamaRMSNorm.forward = norm
    with pytest.raises(wtv.WtvError) as stopped:
        wtv.extract(["x" * 77], prompt="raw", **options)
    return str(stopped.value)


@pytest.mark.slow
def test_workers_out_of_step_stop_and_give_no_numbers(llama, out):
    first, second = on_forked(2, faults, llama, out)
    assert "Another worker has failed" in first and "ran out of memory" in second
    with wtv.open(out, partial=True) as dump:
        assert not dump.done.any()


def plan_for(folder, size):
    checkpoint = open_model(folder, ModelOptions()).checkpoint
    return tensor_parallel.distributed_config(transformers.AutoModel, checkpoint, size)


def test_a_model_that_cannot_be_shared_is_refused(llama, tmp_path, monkeypatch):
    with pytest.raises(wtv.WtvError, match=r"no plan to share .* \(gpt2\)"):
        plan_for(tiny.save_model(tmp_path / "gpt2", "gpt2"), 2)
    with pytest.raises(wtv.WtvError, match="has 2 key and value heads, .* can be 2.$"):
        plan_for(llama, 4)
    with pytest.raises(wtv.WtvError, match="has 3 experts"):
        plan_for(save_family("mixtral", tmp_path, num_local_experts=3), 2)
    monkeypatch.setattr(tensor_parallel.transformers, "__version__", "5.17.0")
    with pytest.raises(wtv.WtvError, match="needs transformers 5.27 or later, and this is 5.17"):
        plan_for(llama, 2)


def test_no_number_of_workers_is_dropped(monkeypatch):
    monkeypatch.setattr(distributed, "launch", lambda count, *_: count)
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert on_workers(8, "cpu", "model", print) == 8
    assert on_workers(None, "cpu", "model", print, tensor_parallel=4) == 4
    with pytest.raises(wtv.WtvError, match="6 workers make no groups of --tensor-parallel 4"):
        on_workers(6, "cpu", "model", print, tensor_parallel=4)
    with pytest.raises(wtv.WtvError, match="model's name"):
        on_workers(None, "cpu", object(), print, tensor_parallel=2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(wtv.WtvError, match="started 2 workers already"):
        on_workers(8, "cpu", "model", print)


def test_workers_divide_the_cards_that_were_named(monkeypatch):
    workers = Workers()
    workers.count = 2
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", lambda card: None)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    for rank, named, of_all in [("0", "cuda:2", "cuda:0,1"), ("1", "cuda:3", "cuda:2,3")]:
        monkeypatch.setenv("LOCAL_RANK", rank)
        assert (workers.device("cuda:2,3"), workers.device("auto")) == (named, of_all)
    with pytest.raises(wtv.WtvError, match="only cards 0 to 3"):
        workers.device("cuda:3,4")


def interrupted_at(step, stored):
    """Share out three items, with Ctrl-C before that step of the code. Returns those finished."""
    steps, finished = iter(range(step)), []

    def trace(frame, event, _):
        if frame.f_code.co_filename != relay.__file__:
            return None
        if event == "line" and next(steps, None) is None:
            raise KeyboardInterrupt
        return trace

    def work(items):
        for item in items:
            yield item
            finished.append(item)

    sys.settrace(trace)
    try:
        share_out(work, range(3), stored.extend, "items")
    except KeyboardInterrupt:
        return finished
    finally:
        sys.settrace(None)
    return None


@pytest.mark.slow
def test_ctrl_c_at_any_step_ends_the_work_and_keeps_what_was_finished():
    threads = threading.active_count()
    for step in range(10_000):
        stored = []
        finished = interrupted_at(step, stored)
        if finished is None:
            break
        assert set(finished) <= set(stored)
    assert step > 20 and stored == [0, 1, 2]
    time.sleep(0.1)
    assert threading.active_count() <= threads

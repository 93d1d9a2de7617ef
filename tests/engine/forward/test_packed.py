"""Rows that begin alike: every token is computed once, and is what it would be alone."""

import numpy as np
import pytest
import tiny
import torch
from torch.overrides import TorchFunctionMode

import wtv
from wtv.engine.forward import chunks
from wtv.engine.forward.prefix_tree import LEAST_SHARED, depth_first
from wtv.engine.forward.scheduler import schedule
from wtv.problems.tokens import Tokens

WINDOW = 1024


@pytest.fixture(scope="module", params=[None, 7], ids=["full", "window"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    tiny.save_model(folder, "mistral", sliding_window=request.param, max_position_embeddings=4096)
    return wtv.load_model(folder, device="cpu", head=False)


def random_forest(seed):
    """Rows that branch off each other anywhere, repeat each other or end inside each other."""
    rng = np.random.default_rng(seed)
    rows = [rng.integers(3, 200, 60)]
    for _ in range(15):
        parent = rows[rng.integers(len(rows))]
        beginning = parent[: rng.choice([0, len(parent), rng.integers(len(parent) + 1)])]
        own = rng.integers(3, 200, rng.choice([0, 1, 30]) if len(beginning) else 20)
        rows.append(np.concatenate([beginning, own]))
    return [rows[at] for at in rng.permutation(len(rows))]


def cuts_of_a_response(length):
    rng = np.random.default_rng(0)
    prompt, response, cue = (rng.integers(10, 200, count) for count in (40, length, 6))
    cuts = np.linspace(0, length, 11).astype(int)
    return [np.r_[prompt, response[:cut], cue, answer, 9] for cut in cuts for answer in (3, 4, 5)]


def final_states(model, rows, budget, **options):
    """Each row's states, and the number of tokens in each batch that the model computed."""
    found, sizes = {}, []

    def job(problems, batch):
        def keep(_, states):
            parts = batch.gather(states).split(batch.tokens.lengths.tolist())
            found.update(zip(problems.tolist(), parts, strict=True))

        batch.run(keep)

    with schedule(model, Tokens.join(rows), ["final"], batch_tokens=budget) as scheduler:
        assert scheduler.path.name == "packed"
        table = model.module.get_input_embeddings()
        with table.register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel())):
            list(scheduler.map(job, **options))
    return [found[at] for at in range(len(rows))], sizes


@torch.no_grad()
def assert_as_alone(model, rows, states):
    for row, got in zip(rows, states, strict=True):
        alone = model.trunk(torch.from_numpy(row)[None]).last_hidden_state[0]
        assert tiny.relative(got, alone).max() < 1e-5


@pytest.mark.parametrize("budget", [1, 50, 10_000])
@pytest.mark.parametrize("seed", range(3))
def test_any_tree_equals_each_row_alone(seed, budget, model, monkeypatch):
    monkeypatch.setattr(chunks, "MOST_QUERIES", 13)
    rows = random_forest(seed)
    assert_as_alone(model, rows, final_states(model, rows, budget)[0])


@pytest.mark.parametrize("budget", [64, 10_000])
def test_cuts_of_a_response_compute_each_token_once(budget, model):
    rows = cuts_of_a_response(300)
    states, sizes = final_states(model, rows, budget)
    distinct = {row[:end].tobytes() for row in rows for end in range(1, len(row) + 1)}
    assert len(distinct) <= sum(sizes) <= len(distinct) + 2 * LEAST_SHARED
    assert max(sizes) <= budget
    assert_as_alone(model, rows[::4], states[::4])


def test_samples_are_brought_together_and_other_rows_keep_their_order():
    rng = np.random.default_rng(0)
    template, *problems = rng.integers(0, 1000, (5, 20))
    rows = [np.r_[template, problems[at], rng.integers(0, 1000, 5)] for at in (3, 0, 2, 0, 1, 3)]
    assert depth_first(rows).tolist() == [0, 5, 1, 3, 2, 4]


@pytest.mark.parametrize("budget", [30, 1000])
def test_a_change_to_private_tokens_stays_in_its_row(budget, model):
    row = np.arange(10, 50)
    changed_at = np.array([25, 30, 25, 39])
    found = {}

    def job(problems, batch):
        def tap(layer, states):
            if layer == "0":
                states[batch.rows[batch.tokens.offsets[:-1] + changed_at[problems]]] *= -1
            else:
                found.update(zip(problems.tolist(), batch.gather(states).split(40), strict=True))

        batch.run(tap)

    with schedule(model, Tokens.join([row] * 4), ["0", "final"], batch_tokens=budget) as scheduler:
        list(scheduler.map(job, private_from=changed_at))
    for problem, position in enumerate(changed_at):
        signs = torch.where(torch.arange(40) == position, -1, 1)[:, None]
        with model.trunk.layers[0].register_forward_hook(lambda _, __, y, signs=signs: y * signs):
            assert_as_alone(model, [row], [found[problem]])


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

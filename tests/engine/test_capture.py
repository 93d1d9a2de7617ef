"""What is computed, what is not, and what is refused."""

import h5py
import numpy as np
import pytest
import tiny
import torch

import wtv


def never(*_):
    raise AssertionError("this module must not run")


def test_last_block_comes_before_the_final_norm(tmp_path, extract, out):
    folder = tiny.save_model(tmp_path / "m", "llama", edit=lambda m: m.model.norm.weight.fill_(3))
    extract(folder, layers="-1,final")
    with wtv.open(out) as dump:
        block, final = dump.states("2"), dump.states("final")
    rms = np.sqrt((block**2).mean(axis=1, keepdims=True))
    assert np.allclose(final, 3 * block / rms, rtol=1e-4)
    assert not np.allclose(final, block, rtol=0.1)


@pytest.mark.parametrize(("layers", "unused"), [("embed", 0), ("0", 1), ("embed,0-1", 2)])
def test_stopping_early_equals_the_full_run(layers, unused, llama, extract, out):
    model = wtv.load_model(llama, device="cpu", head=False)
    extract(model)
    with wtv.open(out) as dump:
        full = {layer: dump.states(layer, "tokens") for layer in dump.layers}
    model.module.layers[unused].mlp.register_forward_pre_hook(never)
    assert extract(model, layers=layers)["path"] == "packed"
    with wtv.open(out) as dump:
        assert all(np.array_equal(dump.states(n, "tokens"), full[n]) for n in dump.layers)


def test_no_unembedding_and_no_cache(llama, extract):
    model = wtv.load_model(llama, device="cpu", head=True)
    model.module.lm_head.register_forward_pre_hook(never)
    caches = []
    model.trunk.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: caches.append(
            kwargs.get("cache", kwargs.get("past_key_values", "?"))
        ),
        with_kwargs=True,
    )
    assert extract(model)["path"] == "packed"
    assert set(caches) == {None}


def test_shared_prefix_is_computed_once(llama, extract):
    model = wtv.load_model(llama, device="cpu", head=False)
    sizes = []
    model.module.embed_tokens.register_forward_hook(lambda _, x, y: sizes.append(x[0].numel()))
    record = extract(model, system="s" * 300, batch_tokens=64)
    assert sum(size > 300 for size in sizes) == 1
    assert sum(sizes) < record["tokens"] / 3


def test_model_is_left_as_it_was(llama, extract):
    model = wtv.load_model(llama, device="cpu", head=False)
    ids = torch.arange(5, 15)[None]
    before = model.module(ids)[0]
    extract(model)
    assert torch.equal(model.module(ids)[0], before)
    assert not any(m._forward_hooks or "forward" in vars(m) for m in model.module.modules())


def scale_token(character, factor):
    (token,) = tiny.tokenizer().encode(character)
    return lambda model: model.get_input_embeddings().weight[token].mul_(factor)


def test_mean_leaves_out_sinks_and_the_template(tmp_path, extract, out):
    folder = tiny.save_model(tmp_path / "m", "llama", chat=tiny.CHAT, edit=scale_token("!", 100))
    extract(folder, ["ab!c", "!"])
    with wtv.open(out) as dump:
        tokens, states = dump.tokens, dump.states("embed", "tokens")
        assert list(tokens.text[dump.sinks("embed")]) == ["<s>", "!", "<s>", "!"]
        own = (tokens.role == "problem") & (tokens.text != "!")
        assert np.allclose(dump.states("embed", "mean")[0], states[own].mean(axis=0), atol=1e-6)
        assert np.array_equal(dump.states("embed", "mean")[1], dump.states("embed", "last")[1])
    assert tiny.worst_error(out, tiny.plain_model(folder)) < 1e-4


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize(("dtype", "value"), [("float16", 1e5), ("float32", float("nan"))])
def test_overflow_and_nan_are_named_and_never_stored(dtype, value, pack, llama, extract, out):
    model = wtv.load_model(llama, device="cpu", dtype=dtype, head=False)
    (bad,), seen = tiny.tokenizer().encode("!"), {}
    model.module.embed_tokens.register_forward_pre_hook(lambda _, x: seen.update(ids=x[0]))
    model.module.layers[1].mlp.register_forward_hook(
        lambda _, x, y: torch.where(seen["ids"][..., None] == bad, value, y.float()).to(y.dtype)
    )
    with pytest.raises(wtv.WtvError, match="Layer 1 holds NaN or infinity for problem 2"):
        extract(model, ["one", "two", "a!b", "four"], pool="last", pack=pack)
    with h5py.File(out) as file:
        assert not file["done"][2]
        assert np.isfinite(file["states/last/1"][:]).all()


def test_bfloat16_round_trip_is_exact(llama, extract, out):
    model = wtv.load_model(llama, device="cpu", dtype="bfloat16", head=False)
    seen = []
    model.module.norm.register_forward_hook(lambda _, x, y: seen.append(y[0].float().numpy()))
    extract(model, ["Add 2 and 3."], prompt="raw")
    with wtv.open(out) as dump, h5py.File(out, locking=False) as file:
        assert np.array_equal(dump.states("final", "tokens"), seen[-1])
        assert np.array_equal(file["states/tokens/final"][:], seen[-1])
        assert file["states/tokens/final"].id.get_type().get_size() == 2


def short_of_memory(llama, most):
    def hook(_, args):
        if args[0].shape[:2].numel() > most:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model = wtv.load_model(llama, device="cpu", head=False)
    model.module.layers[1].mlp.register_forward_pre_hook(hook)
    return model


@pytest.mark.parametrize("pack", [True, False])
def test_running_out_of_memory_shrinks_the_batch(pack, llama, extract, out, caplog):
    extract(short_of_memory(llama, 70), pack=pack)
    assert "Out of memory" in caplog.text
    assert tiny.worst_error(out, tiny.plain_model(llama)) < 1e-4


def test_a_row_that_never_fits_is_named(llama, extract):
    with pytest.raises(wtv.WtvError, match="Row 3 .* does not fit in memory"):
        extract(short_of_memory(llama, 45))


def test_budget_follows_free_memory(llama, monkeypatch):
    from wtv.engine import memory

    model = wtv.load_model(llama, device="cpu", head=False)
    budgets = []
    for free in (1 << 20, 2 << 20, 1 << 40):
        monkeypatch.setattr(memory, "free_bytes", lambda _, free=free: free)
        budgets.append(memory.token_budget(model))
    assert 1 < budgets[0] == budgets[1] // 2
    assert budgets[2] == memory.MOST_TOKENS["cpu"]

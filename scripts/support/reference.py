"""What stored states are judged against: each row alone through the plain model, pooled by hand."""

import sys

import numpy as np
import torch
import transformers
from transformers.masking_utils import eager_mask

import wtv


def reference(model, ids):
    """One row alone, unpadded, by transformers' own account: {layer: (tokens, width)}.

    It reports the last block only after the final norm, so that one comes from a hook.
    """
    count = model.config.get_text_config().num_hidden_layers
    stacks = [m for m in model.modules() if isinstance(m, torch.nn.ModuleList) and len(m) == count]
    seen = {}
    hooks = []
    for stack in stacks[-1:]:
        hooks = [
            stack[0].register_forward_pre_hook(lambda _, x: seen.update(embed=x[0].clone())),
            stack[-1].register_forward_hook(lambda _, x, y: seen.update(last=y)),
        ]
    with torch.no_grad():
        out = model(
            torch.as_tensor(ids, device=model.device).long()[None],
            output_hidden_states=True,
            use_cache=False,
        )
    for hook in hooks:
        hook.remove()
    states = list(out.hidden_states)
    if not torch.equal(states[0], seen.get("embed", states[0])):  # Mamba leaves its input out
        states = [seen["embed"], *states]
    last = seen.get("last", states[count])
    states = [*states[:count], last[0] if isinstance(last, tuple | list) else last, out[0]]
    names = ["embed", *map(str, range(count)), "final"]
    return {name: h[0].double().cpu().numpy() for name, h in zip(names, states, strict=True)}


def pooled(states, roles, causal):
    """The pools of one sequence, written out from their definitions."""
    norms = np.linalg.norm(states, axis=1)
    sinks = norms > 10 * np.median(norms)
    sinks[0] |= causal
    last = states[roles != 2][-1]
    own, response = states[(roles == 1) & ~sinks], states[(roles == 2) & ~sinks]
    return sinks, {
        "tokens": states,
        "last": last,
        "problem_last": states[roles == 1][-1],
        "mean": own.mean(axis=0) if len(own) else last,
        "response_last": states[-1],
        "response_mean": response.mean(axis=0) if len(response) else states[-1],
    }


def relative(got, want):
    """The error of each vector."""
    got, want = np.atleast_2d(got, want)
    assert got.shape == want.shape
    return np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1).clip(1e-30)


def worst_error(path, model, causal=True):
    """The largest relative error of any stored vector. A wrong sink flag counts as infinite."""
    worst = 0.0
    with wtv.open(path) as dump:
        for row in range(len(dump)):
            roles = dump.roles[dump.token_rows([row])]
            expected = reference(model, dump.token_ids(row))
            for layer in dump.layers:
                sinks, pools = pooled(expected[layer], roles, causal)
                for pool in dump.pools:
                    errors = relative(dump.states(layer, pool, [row]), pools[pool])
                    worst = max(worst, np.nan_to_num(errors, nan=np.inf).max())
                if "tokens" in dump.pools and (dump.sinks(layer, [row]) != sinks).any():
                    return np.inf
    return worst


def _eager_in_float32(module, q, k, v, *args, **kwargs):
    eager = sys.modules[type(module).__module__].eager_attention_forward
    return eager(module, q.float(), k.float(), v.float(), *args, **kwargs)[0].to(v.dtype), None


def scores_in_float32(model):
    """Give a 16-bit model SDPA, or where SDPA cannot serve it, eager attention as accurate."""
    if model._supports_sdpa and not getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("sdpa")
    else:
        transformers.AttentionInterface.register("widened", _eager_in_float32)
        transformers.AttentionMaskInterface.register("widened", eager_mask)
        model.set_attn_implementation("widened")
    return model


def rounding_ratio(path, exact, plain):
    """A 16-bit dump's mean error against the float32 model, over the plain 16-bit model's."""
    with wtv.open(path) as dump:
        rows = [dump.token_ids(row) for row in range(len(dump))]
        ours = dump.states("final", "tokens")
    want, theirs = (
        np.concatenate([reference(model, ids)["final"] for ids in rows]) for model in (exact, plain)
    )
    return relative(ours, want).mean() / relative(theirs, want).mean()

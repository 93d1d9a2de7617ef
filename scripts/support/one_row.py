"""The lens, the trace and patching in the plain way: one row, one whole forward pass and hooks.

Tests and benchmarks judge wtv against these, so they use nothing of wtv.
"""

from contextlib import ExitStack

import torch


def blocks_of(module):
    return max((m for m in module.modules() if isinstance(m, torch.nn.ModuleList)), key=len)


@torch.inference_mode()
def run(module, ids, changes=None, last=None):
    """The logits (tokens, vocabulary), and the states (tokens, width) of `embed` and each block.

    `changes` maps a layer's name to a function of its states. `last` limits the logits' rows.
    """
    states = {}

    def seen(layer, value):
        own = value[0] if isinstance(value, tuple) else value
        states[layer] = (changes or {}).get(layer, lambda same: same)(own[0].clone())
        changed = states[layer][None].clone()
        return (changed, *value[1:]) if isinstance(value, tuple) else changed

    blocks = blocks_of(module)
    with ExitStack() as hooks:
        hooks.enter_context(blocks[0].register_forward_pre_hook(lambda _, x: seen("embed", x)))
        for number, block in enumerate(blocks):
            hook = block.register_forward_hook(lambda _, __, y, n=number: seen(str(n), y))
            hooks.enter_context(hook)
        inputs = torch.tensor([list(ids)], device=module.device)
        logits = module(inputs, use_cache=False, **{"logits_to_keep": last} if last else {}).logits
    return logits[0], states


def answer_score(module, ids, count, changes=None):
    """The summed log-probability of the last `count` tokens, and the rank of each."""
    log_p = run(module, ids, changes, count + 1)[0][-count - 1 : -1].double().log_softmax(-1)
    own = log_p[range(count), list(ids[-count:])]
    return own.sum().item(), ((log_p > own[:, None]).sum(dim=1) + 1).tolist()


def lens(module, ids, count):
    """By layer, the score with that layer's states put in place of the last block's."""
    last_block = str(len(blocks_of(module)) - 1)
    found = {
        layer: answer_score(module, ids, count, {last_block: lambda _, own=states: own})
        for layer, states in run(module, ids, last=1)[1].items()
    }
    return found | {"final": answer_score(module, ids, count)}


@torch.inference_mode()
def lens_by_norm(module, ids, count):
    """The usual lens for Llama's kin, in one pass: the log-probability at each layer."""
    states = list(run(module, ids, last=1)[1].values())
    predicting = torch.stack([*states, states[-1]])[:, -count - 1 : -1]
    log_p = module.lm_head(module.model.norm(predicting)).log_softmax(-1)
    return log_p[:, range(count), list(ids[-count:])].sum(dim=1).tolist()


def margin(module, ids, rivals, changes=None):
    logits = run(module, ids, changes, last=1)[0][-1].double()
    return (logits[rivals[0]] - logits[rivals[1]]).item()


def restored(module, variant, original, rivals, patches):
    """For each patch (layer, positions), between two texts of one length."""
    given = run(module, original, last=1)[1]
    start, end = (margin(module, ids, rivals) for ids in (variant, original))
    shares = []
    for layer, positions in patches:

        def put_in(states, layer=layer, positions=positions):
            states[positions] = given[layer][positions]
            return states

        shares.append((margin(module, variant, rivals, {layer: put_in}) - start) / (end - start))
    return shares

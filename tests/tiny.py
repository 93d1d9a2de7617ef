"""Tiny random models, and the reference that stored states are judged against."""

import numpy as np
import torch
import transformers
from offline import byte_tokenizer
from tokenizers import processors

import wtv

CHAT = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
SMALL = {
    "vocab_size": 259,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.3,  # with small weights, faults hide in the noise
}
WHERE_KNOWN = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 48}


def tokenizer(chat=None, adds_start=False):
    """One token a byte, and no pad token."""
    made = byte_tokenizer()
    made.chat_template = chat
    if adds_start:
        start = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        made.backend_tokenizer.post_processor = start
    return made


def config(kind, **settings):
    fields = vars(transformers.AutoConfig.for_model(kind))
    known = {key: value for key, value in WHERE_KNOWN.items() if key in fields}
    return transformers.AutoConfig.for_model(kind, **(SMALL | known | settings))


def save_model(folder, kind, *, chat=None, adds_start=False, seed=0, edit=None, **settings):
    """`kind` is a model type or a whole configuration. `edit` may change the model's weights."""
    settings = config(kind, **settings) if isinstance(kind, str) else kind
    encoder = type(settings) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    torch.manual_seed(seed)
    auto = transformers.AutoModel if encoder else transformers.AutoModelForCausalLM
    model = auto.from_config(settings)
    if edit:
        with torch.no_grad():
            edit(model)
    model.save_pretrained(folder)
    tokenizer(chat, adds_start).save_pretrained(folder)
    return folder


def plain_model(name, dtype=torch.float32):
    return transformers.AutoModel.from_pretrained(name, attn_implementation="eager", dtype=dtype)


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
        out = model(torch.as_tensor(ids).long()[None], output_hidden_states=True, use_cache=False)
    for hook in hooks:
        hook.remove()
    states = list(out.hidden_states)
    if not torch.equal(states[0], seen.get("embed", states[0])):  # Mamba leaves its input out
        states = [seen["embed"], *states]
    last = seen.get("last", states[count])
    states = [*states[:count], last[0] if isinstance(last, tuple | list) else last, out[0]]
    names = ["embed", *map(str, range(count)), "final"]
    return {name: h[0].double().numpy() for name, h in zip(names, states, strict=True)}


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
    """The largest relative error of any stored vector, against each row run alone."""
    worst = 0.0
    with wtv.open(path) as dump:
        for row in range(len(dump)):
            roles = dump.roles[dump.token_rows([row])]
            expected = reference(model, dump.token_ids(row))
            for layer in dump.layers:
                sinks, pools = pooled(expected[layer], roles, causal)
                for pool in dump.pools:
                    errors = relative(dump.states(layer, pool, [row]), pools[pool])
                    assert np.isfinite(errors).all()
                    worst = max(worst, errors.max())
                if "tokens" in dump.pools:
                    assert (dump.sinks(layer, [row]) == sinks).all()
    return worst

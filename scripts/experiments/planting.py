"""What the planted experiments share: training with a known truth, and scoring against it."""

import math

import numpy as np
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence

from wtv.analysis.audit.ranks import Ranks

IGNORED = -100


def small_model(texts, width, layers, seed):
    """An untrained Llama, and a tokenizer with a token for each word and each digit of `texts`."""
    pieces = pre_tokenizers.Split(Regex(r" ?\\?[A-Za-z]+\{?| ?\S"), "isolated")
    words = sorted({word for text in texts for word, _ in pieces.pre_tokenize_str(text)})
    vocabulary = {word: n for n, word in enumerate(["<unk>", "</s>", *words])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = pieces, decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        initializer_range=width**-0.5,
        bos_token_id=None,
        eos_token_id=1,
    )
    return transformers.LlamaForCausalLM(config), tokenizer


def train(model, batches, rate, decay=False, tokens_at_once=None, states=None):
    """One Adam step a batch. A row is (token ids, how many of the first are not predicted).

    `tokens_at_once` bounds the memory: a larger batch adds up the gradients of its parts.
    `states` maps a row's ids to what enters the model's first block, in place of its embeddings.
    """
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, rate, betas=(0.9, 0.98), weight_decay=0, fused=True)
    model.eval()  # no dropout
    for step, rows in enumerate(batches):
        predicted = sum(len(row) - given for row, given in rows)
        tokens = sum(len(row) for row, _ in rows)
        parts = min(len(rows), math.ceil(tokens / (tokens_at_once or tokens)))
        loss = 0.0
        for part in range(parts):
            share = _summed_loss(model, rows[part::parts], states) / predicted
            share.backward()
            loss += share.item()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        fall = (1 + math.cos(math.pi * step / len(batches))) / 2 if decay else 1
        optimizer.param_groups[0]["lr"] = rate * min(1, (step + 1) / 20) * fall
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % max(1, len(batches) // 10) == 0:
            print(f"step {step + 1} of {len(batches)}, loss {loss:.3f}", flush=True)


def _summed_loss(model, rows, states):
    ids = torch.zeros(len(rows), max(len(row) for row, _ in rows), dtype=torch.long)
    labels = torch.full_like(ids, IGNORED)
    for n, (row, given) in enumerate(rows):
        ids[n, : len(row)] = torch.tensor(row)
        labels[n, given : len(row)] = ids[n, given : len(row)]
    learned = labels[:, 1:] != IGNORED
    given = {"input_ids": ids[:, :-1]}
    if states:
        cached = [states[tuple(row)] for row, _ in rows]
        given = {"inputs_embeds": pad_sequence(cached, batch_first=True)[:, :-1]}
    with torch.autocast("cpu", enabled=_gains_from_bfloat16(model)):
        last = model.base_model(**given, use_cache=False)[0]
        logits = model.get_output_embeddings()(last[learned])
    targets = labels[:, 1:][learned]
    return torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum")


def _gains_from_bfloat16(model):
    return model.config.hidden_size >= 256 and torch.cpu._is_avx512_bf16_supported()


def save(model, tokenizer, folder):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def auroc(positive, values):
    """With its 95% interval."""
    positive, values = np.asarray(positive, bool), np.asarray(values, float)
    ranks = Ranks(values[positive], values[~positive])
    low, high = ranks.auroc_interval()
    return {"auroc": ranks.auroc, "low": low, "high": high}

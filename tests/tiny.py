"""Tiny random models in folders, and the reference for them."""

import torch
import transformers
from tokenizers import processors

from scripts.support.offline import CHAT, PLANTED, byte_tokenizer, config, plant_outliers  # noqa: F401
from scripts.support.reference import (  # noqa: F401
    reference,
    relative,
    rounding_ratio,
    scores_in_float32,
    worst_error,
)


def tokenizer(chat=None, adds_start=False):
    """One token a byte, and no pad token."""
    made = byte_tokenizer()
    made.chat_template = chat
    if adds_start:
        start = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        made.backend_tokenizer.post_processor = start
    return made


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


def save_planted(folder, kind):
    """A model of `PLANTED`, with the outliers of a trained one."""
    return save_model(folder, kind, chat=CHAT, edit=plant_outliers, **PLANTED[kind])


def plain_model(name, dtype=torch.float32):
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager", dtype=dtype)
    return model if dtype == torch.float32 else scores_in_float32(model)

"""How a model is asked, for answers and for a judge's reports alike: defaults and their record."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from wtv.engine.text.prompts import PromptStyle, has_variable
from wtv.errors import WtvError
from wtv.options import Sampling

if TYPE_CHECKING:
    from wtv.engine.model.checkpoint import Checkpoint

THINKING_TOKENS = 32_768
THINKING_TEMPERATURE = 0.6  # where a checkpoint names none. Greedy reasoning tends to loop.


def recorded_settings(sampling: Sampling, template_args: Mapping[str, Any]) -> dict[str, Any]:
    """The sampling settings that are set, as an identity holds them."""
    settings = asdict(sampling)
    settings |= {"stop": list(sampling.stop), "template_args": dict(template_args)}
    return {name: value for name, value in settings.items() if value not in (None, [], {})}


def with_reasoning_effort(style: PromptStyle, tokenizer: Any, sampling: Sampling) -> PromptStyle:
    """A local model learns of the effort through its chat template, as gpt-oss does."""
    if sampling.reasoning_effort is None:
        return style
    if not style.is_chat(tokenizer) or not has_variable(tokenizer, "reasoning_effort"):
        raise WtvError(
            "--reasoning-effort would change nothing: this prompt has no chat template with the "
            "variable reasoning_effort. For a switch such as enable_thinking, use --template-args."
        )
    variables = {"reasoning_effort": sampling.reasoning_effort, **style.template_args}
    return replace(style, template_args=variables)


def thinking_defaults(checkpoint: "Checkpoint") -> Sampling:
    """The sampling settings that a thinking model's makers ship with it, and room to finish."""
    shipped = checkpoint.generation_settings
    # To transformers, sampling without a temperature means a temperature of 1.
    temperature = shipped.get("temperature", 1.0 if shipped.get("do_sample") else None)
    return Sampling(
        max_new_tokens=max(shipped.get("max_new_tokens") or 0, THINKING_TOKENS),
        temperature=temperature or THINKING_TEMPERATURE,
        top_p=shipped.get("top_p"),
        top_k=max(shipped.get("top_k") or 0, 0) or None,
    )


def with_defaults(asked: Sampling, defaults: Sampling) -> Sampling:
    """Fill in what the user has left open."""
    names = ["max_new_tokens", "temperature"]
    if asked.temperature != 0:  # greedy decoding has no use for these
        names += ["top_p", "top_k"]
    open_names = [name for name in names if getattr(asked, name) is None]
    return replace(asked, **{name: getattr(defaults, name) for name in open_names})


def in_words(sampling: Sampling, thinks: bool) -> str:
    """The sentence that a run prints about its sampling."""
    parts = [f"temperature {sampling.temperature:g}" if sampling.temperature else "greedy"]
    if sampling.temperature and sampling.top_p:
        parts.append(f"top-p {sampling.top_p:g}")
    if sampling.temperature and sampling.top_k:
        parts.append(f"top-k {sampling.top_k}")
    parts.append(f"up to {sampling.max_new_tokens:,} new tokens")
    lead = "This model thinks before it answers. Decoding" if thinks else "Decoding"
    return f"{lead}: {', '.join(parts)}."

"""What an extraction is asked for, checked before any model is opened."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError, listing
from wtv.layers import split_spec
from wtv.problems.table import Problems

POOLS = (
    *("last", "mean", "problem_last", "response_last", "response_mean"),
    *("steps", "answer", "marked", "tokens"),
)
RESPONSE_POOLS = ("response_last", "response_mean", "steps", "answer")


@dataclass(frozen=True)
class Request:
    """An extraction's input and options, but for the model's. They are packed here, once."""

    problems: Problems
    style: PromptStyle
    out: Path
    overwrite: bool
    layers: list[str]
    pools: list[str]
    at: str | None
    limit: int | None
    shuffle: int | None
    window: int | None
    max_tokens: int | None
    batch_tokens: int | None
    pack: bool
    compile: bool

    def on_day(self, day: str) -> "Request":
        return replace(self, style=replace(self.style, day=day))

    @property
    def recorded(self) -> dict[str, Any]:
        """The options as the dump keeps them."""
        style, apart = self.style, ("problems", "style", "out", "overwrite")
        own = {name: value for name, value in vars(self).items() if name not in apart}
        prompt = {"prompt": style.mode, "system": style.system}
        return own | prompt | {"template_args": style.template_args}


def choose_pools(pool: str | Sequence[str] | None, at: str | None, problems: Problems) -> list[str]:
    """The pools of --pool and --at, in the order of POOLS."""
    has_answers = "response" in problems.roles
    if pool is None:
        pool = "last,mean,response_last,response_mean" if has_answers else "last,mean"
    asked = split_spec(pool)
    if not asked or not set(asked) <= set(POOLS):
        raise WtvError(f"--pool takes some of {listing(POOLS)}, not {','.join(asked)!r}.")
    if not has_answers and set(asked) & set(RESPONSE_POOLS):
        raise WtvError(
            f"The pools {listing(RESPONSE_POOLS)} need an answers file, such as `wtv solve` writes."
        )
    if at is not None:
        _check_pattern(at)
        asked.append("marked")
    elif "marked" in asked:
        raise WtvError("The pool marked needs --at REGEX, which says what to mark.")
    return [name for name in POOLS if name in asked]


def _check_pattern(pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise WtvError(
            f"--at takes a regular expression, and {pattern!r} is none: {error}."
        ) from error

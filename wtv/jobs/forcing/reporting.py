"""What every result of a forced answer says about its cue and its model."""

from typing import Any

import pandas as pd

from wtv.figures.style import Figure
from wtv.intervals import Interval
from wtv.jobs.forcing.cues import CheckedCue
from wtv.jobs.handle.base import ModelHandle
from wtv.problems.table import Problems
from wtv.store.origin import Origin

WEIGHTS_DIGITS = 16


def with_origin(table: pd.DataFrame, model: ModelHandle, cue: CheckedCue) -> pd.DataFrame:
    """The table as it is saved: it names its model and its cue."""
    weights = model.identity.weights
    origin: dict[str, Any] = {"model": model.name, "weights": weights and weights[:WEIGHTS_DIGITS]}
    return table.assign(cue=cue.text, cue_fits=cue.fits, **origin)


def other_models(problems: Problems, model: ModelHandle) -> list[str]:
    """A finding for each other model whose answers these are."""
    if "response" not in problems.roles:
        return []
    scored = Origin("the scores", model.name, model.identity.weights)
    found = Origin.of_rows(problems.table, "the answers")
    return [note for origin in found for note in origin.note(scored)]


def rank_notes(model: ModelHandle) -> list[str]:
    if (worst := model.worst_rank) is None:
        return []
    return [
        f"The server gives only the {worst - 1} likeliest tokens, so a rank of {worst} stands for "
        "that or any worse one."
    ]


def with_cue(findings: list[str], cue: CheckedCue | None) -> list[str]:
    """The cue's own finding follows the first. If the cue does not fit, it is the only one."""
    if cue is None:
        return findings
    return [cue.finding] if cue.fits is False else [*findings[:1], cue.finding, *findings[1:]]


def mark_misfit(figure: Figure, cue: CheckedCue | None) -> None:
    """A figure travels without its findings."""
    if cue and cue.fits is False:
        figure.suptitle("The cue does not fit this model, so these curves show nothing about it.")


def percent(share: Interval) -> str:
    return f"{share.value:.0%}, 95% interval {share.low:.0%} to {share.high:.0%}"

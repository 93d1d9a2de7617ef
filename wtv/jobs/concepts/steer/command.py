"""`wtv steer`: check the options of each mode, and run it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import numpy as np
import pandas as pd

from wtv.analysis.result import Outputs
from wtv.analysis.states import DumpLike
from wtv.answers.layouts import read_responses
from wtv.engine.model.source import ModelLike, ModelSource
from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError
from wtv.io.files import PathLike
from wtv.io.formats import Source
from wtv.jobs.concepts.steer.answers import AblatedAnswers, ablate_answers
from wtv.jobs.concepts.steer.choice import DirectionChoice, refuse
from wtv.jobs.concepts.steer.controls import with_controls
from wtv.jobs.concepts.steer.texts import SteeringResult, TextRun
from wtv.jobs.forcing.cues import CueLike, given_cue
from wtv.jobs.handle.opening import open_handle
from wtv.jobs.intervention import Ablation, Steering
from wtv.jobs.references import require_references
from wtv.keywords import public
from wtv.labels.load import LabelSource
from wtv.options import Device, Dtype, ModelOptions, Positive, PromptForm, Range, as_list
from wtv.problems.concepts import Pair
from wtv.problems.selection import Where
from wtv.problems.table import Problems
from wtv.store.directions import Directions, check_directions_path, is_directions
from wtv.store.reader import Dump

CONCEPT_ALPHAS = (0.0, 0.1, 0.2, 0.3, 0.4)  # the paper's
DIFFERENCE_ALPHAS = (0.0, 1.0, 2.0, 4.0)  # in steps from one group's mean to the other's


@public
def steer(
    source: DumpLike | Source | Problems | None = None,
    *,
    model: ModelLike,
    ablate: PathLike | None = None,
    random_directions: Positive = 5,
    concept: str | None = None,
    text: str | Sequence[str] = (),
    alpha: float | Sequence[float] = (),
    target: Pair | None = None,
    off_target: Pair | None = None,
    top: Annotated[int, Range(1, 100)] = 5,
    max_new_tokens: Annotated[int, Range(0)] = 16,
    prompt: PromptForm | None = None,
    cue: CueLike = None,
    system: str | None = None,
    template: PathLike | None = None,
    template_args: Mapping[str, Any] | None = None,
    column: Sequence[str] | Mapping[str, str] = (),
    where: Where = (),
    limit: int | None = None,
    shuffle: int | None = None,
    by: str | None = None,
    classes: Pair | None = None,
    layer: str | int | None = None,
    pool: str | None = None,
    labels: LabelSource | Sequence[LabelSource] = (),
    min_pairs: int = 5,
    out: PathLike | None = None,
    plot: PathLike | None = None,
    revision: str | None = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    trust_remote_code: bool = False,
    plain: bool = False,
    seed: int = 0,
    overwrite: bool = False,
) -> SteeringResult | AblatedAnswers:
    """Add a direction to a model's state, or ablate one, and show the effect.

    A direction is added at each strength `alpha`, beside a random one. With `ablate`, the effect on
    each forced reference, or on a `text`, is shown beside that of random directions which do as
    much general harm.

    Args:
        source: Word pairs, a .npz file of directions, or a dump whose groups under `by` give a
            difference of means. With `ablate`, problems or answers, or nothing if there is a
            `text`.
        random_directions: The number of controls for `ablate`.
        text: A text to continue.
        alpha: The strengths. Default: 0,0.1,0.2,0.3,0.4 for a concept; 0,1,2,4 for a dump.
        target (BASE WORD): Show the log-odds of WORD over BASE.
        off_target (BASE WORD): Two more words, whose log-odds should not move.
        top: How many of the likeliest next tokens to show.
        max_new_tokens: The length of the greedy continuation.
        prompt: The form of the prompt. Default: raw for a `text`, auto for problems.
        by (COLUMN): For a dump, the column whose groups to contrast.
        classes (FROM TO): The two groups. Default: false to true, or a number's lowest third to
            its highest.
        out (FILE.npz): Save the direction.
    """
    outputs, texts = Outputs(plot=plot, overwrite=overwrite), as_list(text)
    selection = {"column": column, "where": where, "limit": limit, "shuffle": shuffle}
    if ablate is None or texts:
        for_problems = {f"--{name}": value for name, value in {"cue": cue, **selection}.items()}
        refuse(for_problems, "serves only for --ablate on a file of problems")
    choice = DirectionChoice(concept, by, classes, labels, layer, pool, min_pairs)
    style = PromptStyle.from_options(
        prompt or ("raw" if texts else "auto"), system, template, template_args
    )
    handle = open_handle(model, ModelOptions(revision, device, dtype, trust_remote_code, plain))
    weights, alphas = handle.require_local("Steering"), np.ravel(alpha).tolist()
    on_texts = TextRun(texts, style, target, off_target, top, max_new_tokens)

    result: SteeringResult | AblatedAnswers
    if ablate is None:
        if not isinstance(source, str | os.PathLike | Dump):
            raise WtvError("Give a SOURCE of directions to add, or --ablate FILE.npz to ablate.")
        if not texts and (plot or not out):
            raise WtvError("Give a --text to continue, or only save the direction with --out.")
        if out:
            check_directions_path(out, overwrite)
        directions, first_pair = choice.directions(source, weights)
        on_texts = replace(on_texts, target=target or first_pair)
        result = _add(weights, directions, _steerings(directions, concept, alphas, seed), on_texts)
    else:
        refuse({"--alpha": alphas, "--out": out}, "does not go with --ablate")
        if (source is None) != bool(texts):
            raise WtvError("--ablate needs either a file of problems as SOURCE or a --text.")
        directions = choice.saved(ablate)
        directions.check_model(weights.name, weights.identity.weights)
        ablation, seeds = Ablation.of(directions, concept), range(seed, seed + random_directions)
        if texts:
            controlled = with_controls(ablation, weights.load(), seeds)
            result = on_texts.run(weights.load(), controlled.ablations)
        else:
            refuse({"--target": target, "--off-target": off_target}, "needs a --text")
            problems, given = _problems(source, selection), given_cue(cue)
            controlled = with_controls(ablation, weights.load(), seeds)
            result = ablate_answers(handle, problems, controlled, style, given)
    also = partial(directions.save, out, overwrite) if out else None
    outputs.save(result.table, result.figure, also=also)
    return result


def _add(
    model: ModelSource, directions: Directions, steerings: list[Steering], on_texts: TextRun
) -> SteeringResult:
    directions.check_model(model.name, model.identity.weights)
    if on_texts.texts:
        return on_texts.run(model.load(), steerings)
    return SteeringResult(pd.DataFrame(), [f"The direction holds at layer {directions.layer}."])


def _problems(source: Any, selection: Mapping[str, Any]) -> Problems:
    if isinstance(source, str | os.PathLike) and is_directions(source):
        raise WtvError("With --ablate, SOURCE is a file of problems. For a --text, leave it out.")
    problems = read_responses(source, **selection)
    return require_references(problems, "The effect on the answer")


def _steerings(
    directions: Directions, concept: str | None, alphas: Sequence[float], seed: int
) -> list[Steering]:
    """The direction at each strength, then a random one at each."""
    if not alphas:
        alphas = DIFFERENCE_ALPHAS if directions.covariance is None else CONCEPT_ALPHAS
    both = (Steering.of(directions, concept, 0), Steering.of(directions, concept, 0, seed))
    return [replace(steering, alpha=alpha) for steering in both for alpha in alphas]

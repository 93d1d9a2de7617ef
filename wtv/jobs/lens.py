"""`wtv lens`: the forced answer's log-probability and rank at each layer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from wtv.analysis.lens import Lens, depth_of, lens_findings, settling_point
from wtv.analysis.result import Outputs
from wtv.engine.model.source import ModelLike, ModelSource, open_model
from wtv.engine.text.cue import Cue, Question, forced_tokens
from wtv.engine.text.encoding import check_context
from wtv.engine.text.prompts import PromptStyle
from wtv.engine.text.reasoning import markers_of
from wtv.errors import WtvError
from wtv.io.files import PathLike
from wtv.io.formats import Source
from wtv.jobs.references import stated_answers
from wtv.jobs.sequences import Sequences, problem_sequences
from wtv.layers import LayerSpec, select_layers
from wtv.options import ModelOptions
from wtv.problems.read import read_problems
from wtv.problems.table import Problems
from wtv.progress import progress


def lens(
    input: Source | Problems,
    *,
    model: ModelLike,
    layers: LayerSpec = "all",
    cue: str | None = None,
    prompt: str = "auto",
    system: str | None = None,
    template: PathLike | None = None,
    template_args: Mapping[str, Any] | None = None,
    column: Sequence[str] | Mapping[str, str] = (),
    limit: int | None = None,
    shuffle: int | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    plot: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Lens:
    """Force each problem's reference answer, and read it out of every layer.

    `out` saves the result's `problems`, which serves as labels. The keywords are the options of
    `wtv lens`.
    """
    outputs = Outputs(plot, out, overwrite)
    forcing = Cue.from_option(cue)
    style = PromptStyle.from_options(prompt, system, template, template_args)
    problems = read_problems(input, column=column, limit=limit, shuffle=shuffle)
    has_answer = [answer is not None for answer in stated_answers(problems)]
    if not any(has_answer):
        raise WtvError("The lens needs reference answers. Name them with --column answer=NAME.")
    source = open_model(model, ModelOptions(revision, device, dtype, trust_remote_code))
    sequences = prompts_alone(problems.take(np.flatnonzero(has_answer)), source.tokenizer, style)
    table, by_problem = _read_layers(source, sequences, forcing, layers)
    found = Lens(table, lens_findings(by_problem, has_answer.count(False)), by_problem)
    outputs.save(found.problems, found.figure)
    return found


def _read_layers(
    source: ModelSource, sequences: Sequences, cue: Cue, spec: LayerSpec
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A table with a row for each problem and layer, and one with a row a problem."""
    problems, markers = sequences.problems, markers_of(source.tokenizer)
    questions = [
        Question(sequences.tokens[row], cue.lead(sequences.prompts[row], "", markers), answer)
        for row, answer in enumerate(stated_answers(problems))
        if answer is not None
    ]
    tokens, first_scored = forced_tokens(source.tokenizer, cue, questions)
    model = source.load()
    check_context(tokens, model.context, "Leave those problems out.")

    from wtv.engine.forcing import score_answers  # torch

    available = model.anatomy.layers
    blocks = len(available) - 2
    layers = list(dict.fromkeys([*select_layers(spec, available, blocks), "final"]))
    log_p = np.empty((len(problems), len(layers)))
    rank = np.empty(log_p.shape, int)
    with progress(len(problems), "problems") as advance:
        for row, score in score_answers(model, cue, tokens, first_scored, layers):
            log_p[row], rank[row] = score.log_p, score.rank
            advance(1)

    scored_tokens = tokens.lengths - first_scored
    settled = [layers[at] for at in map(settling_point, log_p, scored_tokens)]
    ids = pd.Series(problems.ids, dtype=object)
    by_layer = {
        "id": ids.repeat(len(layers)).to_numpy(),
        "layer": layers * len(problems),
        "logp": log_p.ravel(),
        "rank": rank.ravel(),
    }
    by_problem = {
        "id": ids,
        "settled_layer": settled,
        "settled_depth": [depth_of(layer, blocks) for layer in settled],
        "answer_logp": log_p[:, -1],
        "answer_rank": rank[:, -1],
        "problem": problems.texts,
    }
    return pd.DataFrame(by_layer), pd.DataFrame(by_problem)


def prompts_alone(problems: Problems, tokenizer: Any, style: PromptStyle) -> Sequences:
    """The problems' prompts, without the responses that an answers file holds."""
    roles = {role: name for role, name in problems.roles.items() if role != "response"}
    return problem_sequences(replace(problems, roles=roles), tokenizer, style)

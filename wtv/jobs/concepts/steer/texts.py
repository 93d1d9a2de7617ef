"""`wtv steer --text`: the next token and the continuation under each intervention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from wtv.analysis.result import Result
from wtv.engine.generate.engine import generate
from wtv.engine.intervene import next_log_probabilities
from wtv.engine.model.loading import Model
from wtv.engine.text.encoding import check_context, encode
from wtv.engine.text.prompts import PromptStyle
from wtv.engine.unembedding import word_tokens
from wtv.errors import WtvError, listing
from wtv.figures.style import Figure
from wtv.jobs.concepts.figures import ablation_figure, steering_figure
from wtv.jobs.intervention import Intervention
from wtv.options import Sampling
from wtv.problems.concepts import Pair

SHOWN_CHARACTERS = 30  # of a steered text


@dataclass(frozen=True, repr=False, eq=False)
class SteeringResult(Result):
    """The table has a row for each text, direction and alpha. The random direction comes second.

    Under --ablate it has no alpha, and several random directions follow the given one.
    """

    def figure(self) -> Figure:
        if self.table.empty:
            raise WtvError("No text was steered, so there is no figure.")
        if "alpha" in self.table:
            return steering_figure(self.table)
        means = self.table.groupby("direction", sort=False)["kl"].mean()
        return ablation_figure(means.reset_index(), "kl")

    def summary(self) -> pd.DataFrame:
        """Quotes show spaces and line breaks. The layer, and a single text, are left out."""
        if self.table.empty:
            return self.table
        shown = self.table.drop(columns="layer")
        shown["top_tokens"] = [" ".join(map(repr, tokens)) for tokens in shown["top_tokens"]]
        if "generated" in shown:
            shown["generated"] = shown["generated"].map(repr)
        if shown["text"].nunique() == 1:
            return shown.drop(columns="text")
        return shown.assign(text=shown["text"].str[:SHOWN_CHARACTERS])


@dataclass(frozen=True)
class TextRun:
    """The texts to continue, and what to report of their next token."""

    texts: list[str]
    style: PromptStyle
    target: Pair | None  # a base word, and the word whose log-odds over it is shown
    off_target: Pair | None
    top: int
    max_new_tokens: int

    def run(self, model: Model, interventions: Sequence[Intervention]) -> SteeringResult:
        given = {"target_log_odds": self.target, "off_target_log_odds": self.off_target}
        pairs = {name: (pair[0].strip(), pair[1].strip()) for name, pair in given.items() if pair}
        log_odds = _log_odds_of(model, pairs)
        tokens = encode(model.tokenizer, self.style.render(model.tokenizer, self.texts))
        model.check_ids(tokens.ids)
        if model.context:
            check_context(tokens, model.context - 1, "Shorten that text.")
        prompts = [tokens[row] for row in range(len(tokens))]
        plain = [next_log_probabilities(model, ids) for ids in prompts]
        by_text: list[list[dict[str, Any]]] = [[] for _ in prompts]
        for intervention in interventions:
            with intervention.on(model):
                for row, records in enumerate(by_text):
                    log_p = next_log_probabilities(model, prompts[row])
                    effects = log_odds(log_p) | self._effects(model, log_p, plain[row])
                    records.append({"text": self.texts[row], **intervention.settings, **effects})
                if self.max_new_tokens:
                    for made in generate(model, prompts, Sampling(self.max_new_tokens)):
                        by_text[made.index][-1]["generated"] = made.text
        table = pd.DataFrame([record for records in by_text for record in records])
        return SteeringResult(table, _findings(table, pairs, log_odds(np.mean(plain, axis=0))))

    def _effects(self, model: Model, log_p: np.ndarray, plain: np.ndarray) -> dict[str, Any]:
        possible = np.isfinite(plain)
        likeliest = np.argsort(-log_p, kind="stable")[: self.top].tolist()
        return {
            "kl": np.exp(plain[possible]) @ (plain[possible] - log_p[possible]),
            "top_tokens": [model.tokenizer.decode([token]) for token in likeliest],
        }


def _log_odds_of(model: Model, pairs: dict[str, Pair]) -> Callable[[np.ndarray], dict[str, float]]:
    """A function from the next token's log-probabilities to each pair's log-odds."""
    words = [word for pair in pairs.values() for word in pair]
    ids = word_tokens(model.tokenizer, words)
    if split := dict.fromkeys(repr(word) for word in words if word not in ids):
        raise WtvError(f"A log-odds needs words of one token, unlike {listing(split)}.")
    return lambda log_p: {name: log_p[ids[b]] - log_p[ids[a]] for name, (a, b) in pairs.items()}


def _findings(
    table: pd.DataFrame, pairs: dict[str, Pair], plain_log_odds: dict[str, float]
) -> list[str]:
    """The effects at the largest strength. `pairs` has the words behind each column of log-odds."""
    name, layer = table["direction"].iloc[0], table["layer"].iloc[0]
    setting, control = f"Ablating {name} from layer {layer} on", "ablating random directions"
    if "alpha" in table:
        alpha = max(table["alpha"], key=abs)
        table = table[table["alpha"] == alpha]
        setting, control = f"At alpha {alpha:g} and layer {layer}, {name}", "a random direction"
    means = table.groupby("direction", sort=False).mean(numeric_only=True)
    given, random = means.iloc[0], means.iloc[-1] if len(means) < 3 else means.iloc[1:].mean()
    averaged = f", on average over {len(means) - 1}" if len(means) > 2 else ""
    findings = []
    for column, (base, word) in pairs.items():
        moved, by_chance = (side[column] - plain_log_odds[column] for side in (given, random))
        findings.append(
            f"{setting} moves the log-odds of {word!r} over {base!r} by {moved:+.2f}, "
            f"and {control} by {by_chance:+.2f}{averaged}."
        )
    findings.append(
        f"{setting} moves the next token's distribution by a KL divergence of {given['kl']:.3g}, "
        f"and {control} by {random['kl']:.3g}{averaged}."
    )
    return findings

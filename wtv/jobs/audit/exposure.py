"""Statistics of a text's token scores, and the exposure that they add up to."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from wtv.errors import WtvError

LOWEST_SHARE = 0.2
# A paraphrase keeps a problem's numbers, so their loss counts apart. It spreads about three times
# as widely as the whole text's and the answer's, so this weight gives the three an equal say.
NUMBER_WEIGHT = 1 / 3
FEWEST_UNSEEN = 20  # with fewer, no false-positive rate could fall below 5%
RANKING = "none: a ranking"


def text_statistics(
    log_p: np.ndarray, standard: np.ndarray, is_number: np.ndarray
) -> dict[str, float]:
    """From the scores of a text's own tokens. Each array is (tokens,)."""
    if not len(log_p):  # a first token has nothing to be predicted from
        return {"tokens": 0, "loss": np.nan, "number_loss": np.nan, "min_k_plus_plus": np.nan}
    lowest = np.sort(standard)[: max(1, int(len(standard) * LOWEST_SHARE))]
    return {
        "tokens": len(log_p),
        "loss": -log_p.mean(),
        "number_loss": -log_p[is_number].mean() if is_number.any() else np.nan,
        "min_k_plus_plus": lowest.mean(),
    }


def overlap(made: Sequence[int], wanted: Sequence[int]) -> float:
    """The share of `wanted` that `made` holds in order: ROUGE-L recall over tokens."""
    # Bit i of `row` is 0 where the table of longest common subsequences steps up at i.
    positions: dict[int, int] = {}
    for i, token in enumerate(wanted):
        positions[token] = positions.get(token, 0) | 1 << i
    row = every = (1 << len(wanted)) - 1
    for token in made:
        matched = row & positions.get(token, 0)
        row = ((row + matched) | (row - matched)) & every
    return 1 - row.bit_count() / len(wanted)


def calibrate(table: pd.DataFrame, unseen: pd.DataFrame | None) -> pd.DataFrame:
    """Put the exposures, any false-positive rates and `calibration` before the statistics.

    Columns that start with `reference_` are a reference model's. `unseen` has the same columns,
    for problems known not to have been trained on.
    """
    added = _exposures(table)
    if unseen is None:
        # A problem without a reference answer is given an ordinary answer's score.
        usual_answer = added["answer_exposure"].median() if "answer_exposure" in added else 0
        added["exposure"] = added["exposure"].fillna(added["text_exposure"] + usual_answer)
    else:
        added = _against_unseen(added, _exposures(unseen))
    ways = []
    if "reference_loss" in table:
        ways.append("reference model")
    if unseen is not None:
        ways.append("unseen set")
    added["calibration"] = " and ".join(ways) or RANKING
    return pd.concat([added, table], axis=1)


def exposure_findings(scores: pd.DataFrame) -> list[str]:
    """What the table of `calibrate` shows, and what it cannot."""
    if "false_positive_rate" in scores:
        flagged = int((scores["false_positive_rate"] <= 0.05).sum())
        findings = [
            f"{flagged:,} of {len(scores):,} problems have a higher exposure than 95% of the "
            f"unseen ones. Chance alone would give {0.05 * len(scores):,.1f}."
        ]
    else:
        findings = [
            "Exposure ranks these problems, and does not say that any was seen: plain wording and "
            "an easy answer score high too. A false-positive rate needs --unseen."
        ]
    if "answer_exposure" not in scores or scores["answer_exposure"].isna().all():
        findings.append(
            "Exposure rests on the text alone here, which misses more paraphrases. To use the "
            "answers too, the input and any unseen set need reference answers."
        )
    return findings


def too_few_unseen(count: int) -> WtvError:
    return WtvError(
        f"--unseen has {count} usable problems, and a false-positive rate needs "
        f"{FEWEST_UNSEEN} or more. A few hundred are better."
    )


def _exposures(table: pd.DataFrame) -> pd.DataFrame:
    """In nats a token, less the reference model's if there is one."""
    exposures = _one_models(table)
    if "reference_loss" in table:
        theirs = table.filter(regex="^reference_")
        exposures -= _one_models(theirs.rename(columns=lambda name: name.partition("_")[2]))
    present = [name for name, values in exposures.items() if values.notna().any()]
    return exposures[list(dict.fromkeys(["exposure", "text_exposure", *present]))]


def _one_models(table: pd.DataFrame) -> pd.DataFrame:
    def column(name: str) -> pd.Series:
        return table.get(name, pd.Series(np.nan, table.index)).astype(float)

    def of_text(prefix: str) -> pd.Series:
        loss = column(f"{prefix}loss")
        return -(loss + NUMBER_WEIGHT * column(f"{prefix}number_loss").fillna(loss))

    text, answer = of_text(""), -column("answer_loss")
    return pd.DataFrame(
        {
            "exposure": text + answer,
            "text_exposure": text,
            "answer_exposure": answer,
            "solution_exposure": of_text("solution_"),
        }
    )


def _against_unseen(exposures: pd.DataFrame, unseen: pd.DataFrame) -> pd.DataFrame:
    """Each exposure in standard deviations of the unseen set's, with its false-positive rate."""
    columns = {}
    for name, values in exposures.items():
        null = unseen[name].dropna() if name in unseen else pd.Series([], dtype=float)
        rate = str(name).replace("exposure", "false_positive_rate")
        if len(null) >= FEWEST_UNSEEN and null.std() > 0:
            columns[name] = (values - null.mean()) / null.std()
            columns[rate] = _tail_share(values, null)
        elif name == "text_exposure":
            raise too_few_unseen(null.nunique())
        else:  # left raw, it would be taken for a standard score like the others
            columns[name] = columns[rate] = values * np.nan
    # Where either side has no reference answers, the text alone is compared.
    for name in ("exposure", "false_positive_rate"):
        columns[name] = columns[name].fillna(columns[f"text_{name}"])
    return pd.DataFrame(columns)


def _tail_share(values: pd.Series, null: pd.Series) -> pd.Series:
    """The conformal p-value: how often an unseen problem scores at least this high."""
    above = len(null) - np.searchsorted(np.sort(null), values, side="left")
    return pd.Series((above + 1) / (len(null) + 1), values.index).where(values.notna())

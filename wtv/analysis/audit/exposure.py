"""Statistics of a text's token scores, and the exposure that they add up to."""

from itertools import product

import numpy as np
import pandas as pd

from wtv.analysis.audit.ranks import FEWEST, conformal_p
from wtv.errors import WtvError

LOWEST_SHARE = 0.2
# A paraphrase keeps a problem's numbers, so their loss counts apart. It spreads about three times
# as widely as the whole text's, so this weight gives the two an equal say.
NUMBER_WEIGHT = 1 / 3
# A paraphrase is found mostly by its answer. But a released model that saw a problem may still not
# expect its answer without reasoning. So `exposure` takes the text's loss by its logarithm, which
# lets a clear trace stand out, and adds the answer's probability, which a hard answer cannot drag
# far down.
ANSWER_WEIGHT = 0.75
LEAST_LOSS = 1e-3
FORM_PREFIXES = ("", "chat_")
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


def calibrate(table: pd.DataFrame, unseen: pd.DataFrame | None) -> pd.DataFrame:
    """Put the exposures, any false-positive rates and `calibration` before the statistics.

    Columns that start with `reference_` are a reference model's. `unseen` has the same columns,
    for problems known not to have been trained on.
    """
    added = exposures(table)
    if unseen is not None:
        added = _against_unseen(added, exposures(unseen))
    else:
        for form in FORM_PREFIXES:
            if f"{form}answer_exposure" in added:
                added[f"{form}exposure"] = with_usual_answer(table, form)
            elif f"{form}text_exposure" in added:
                added[f"{form}exposure"] = added[f"{form}text_exposure"]
    ways = []
    if "reference_loss" in table:
        ways.append("reference model")
    if unseen is not None:
        ways.append("unseen set")
    added["calibration"] = " and ".join(ways) or RANKING
    return pd.concat([added, table], axis=1)


def too_few_unseen(count: int) -> WtvError:
    return WtvError(
        f"--unseen has {count} usable problems, and a false-positive rate needs "
        f"{FEWEST} or more. A few hundred are better."
    )


def with_usual_answer(table: pd.DataFrame, form: str) -> pd.Series:
    """A form's exposure, where a problem without a reference answer gets the median one's loss."""
    usual = table.filter(like="answer_loss").median()
    return exposures(table.fillna(usual))[f"{form}exposure"]


def exposures(table: pd.DataFrame) -> pd.DataFrame:
    """Less the reference model's, if there is one. That model reads raw text only."""
    forms = []
    for form in FORM_PREFIXES:
        if not form or f"{form}loss" in table:
            own = _one_models(table, form)
            if "reference_loss" in table:
                own -= _one_models(table, "reference_")
            present = [name for name, values in own.items() if values.notna().any()]
            names = list(dict.fromkeys(["exposure", "text_exposure", *present]))
            forms.append(own[names].add_prefix(form))
    return pd.concat(forms, axis=1)


def _one_models(table: pd.DataFrame, start: str) -> pd.DataFrame:
    """From the columns whose names begin with `start`."""

    def column(name: str) -> pd.Series:
        return table.get(start + name, pd.Series(np.nan, table.index)).astype(float)

    def of_text(prefix: str) -> pd.Series:
        loss = column(f"{prefix}loss")
        return -(loss + NUMBER_WEIGHT * column(f"{prefix}number_loss").fillna(loss))

    text, answer = of_text(""), -column("answer_loss")
    return pd.DataFrame(
        {
            "exposure": ANSWER_WEIGHT * np.exp(answer) - np.log((-text).clip(lower=LEAST_LOSS)),
            "text_exposure": text,
            "answer_exposure": answer,
            "solution_exposure": of_text("solution_"),
        }
    )


def _against_unseen(scores: pd.DataFrame, unseen: pd.DataFrame) -> pd.DataFrame:
    """Each exposure in standard deviations of the unseen set's, with its false-positive rate."""
    columns = {}
    for name, values in scores.items():
        null = unseen[name].dropna() if name in unseen else pd.Series([], dtype=float)
        rate = str(name).replace("exposure", "false_positive_rate")
        if len(null) >= FEWEST and null.std() > 0:
            columns[name] = (values - null.mean()) / null.std()
            columns[rate] = pd.Series(conformal_p(values.to_numpy(), null.to_numpy()), values.index)
        elif name == "text_exposure":
            raise too_few_unseen(null.nunique())
        else:  # left raw, it would be taken for a standard score like the others
            columns[name] = columns[rate] = values * np.nan
    # Where either side has no reference answers, the text alone is compared.
    for form, name in product(FORM_PREFIXES, ("exposure", "false_positive_rate")):
        if form + name in columns:
            columns[form + name] = columns[form + name].fillna(columns[f"{form}text_{name}"])
    return pd.DataFrame(columns)

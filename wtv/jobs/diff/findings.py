"""What the tables of a diff say. Each function gives a short answer, and then its figures."""

from typing import Any

import pandas as pd

from wtv.analysis.wording import counted, in_prose
from wtv.jobs.diff.tables import PREFIXES

PART_NAMES = {"both": "weights", "attn": "attention", "mlp": "MLPs"}
VISIBLE = 0.01  # a change in the states that rounding the weights to 16 bits does not reach


def _stated(row: Any, name: str, style: str, unit: str = "") -> str:
    ends = ("", "_low", "_high")
    value, low, high = (format(row[name + end], style.replace(".", "z.")) for end in ends)
    return value + unit + (f" (95% interval {low} to {high})" if low != high else "")


def _blocks(swap: Any) -> str:
    first, last = swap["first"], swap["last"]
    return f"block {first}" if first == last else f"blocks {first} to {last}"


def what_was_learnt(texts: pd.DataFrame, by: object) -> list[str]:
    rows = texts.to_dict("records")
    if "gap" not in texts:
        changes = [f"the {row['text']}s by {_stated(row, 'loss_change', '+.2f')}" for row in rows]
        return [f"In nats a token, training changed the loss of {in_prose(changes)}."]
    found = texts.assign(fell=texts["learnt_change"] < 0)[texts["found"]]
    by_claim = found.groupby(["fell", "learnt", "other"], sort=False)["text"]
    answers = [
        f"{'The model learnt' if fell else 'Training favoured'} the {in_prose(list(alike + 's'))} "
        f"where {by} is {learnt}, more than where it is {other}."
        for (fell, learnt, other), alike in by_claim
    ]
    figures = [
        f"The loss of the {row['text']}s changed by {row['learnt_change']:+z.2f} nats a token for "
        f"{row['learnt']}, and by {row['other_change']:+z.2f} for {row['other']}. "
        + (
            f"The gap is {_stated(row, 'gap', '.2f')}. The ratio of the two models' losses tells "
            f"the groups apart with an AUROC of {_stated(row, 'auroc', '.2f')}."
            if row["found"]
            else f"A gap of {_stated(row, 'gap', '.2f')} may be chance (p = {row['p_value']:.2g})."
        )
        for row in rows
        if pd.notna(row["gap"])
    ]
    nothing = f"There is no evidence that the model learnt one group of {by} more than the other."
    return [" ".join(answers) or nothing, *figures]


def where_it_lies(swaps: pd.DataFrame) -> list[str]:
    """A text's first swap takes all changed blocks."""
    answers, figures = [], []
    for text, rows in swaps.dropna(subset="removed").groupby("text", sort=False):
        is_whole = (rows[["first", "last"]] == rows.iloc[0][["first", "last"]]).all(axis=1)
        whole, *parts = rows[is_whole].to_dict("records")
        parts.sort(key=lambda part: -part["removed"])
        shares = [f"the {PART_NAMES[part['part']]} alone {_share(part)}" for part in parts]
        answers.append(
            f"The parent's weights in {_blocks(whole)} remove {_share(whole)} of the gap in the "
            f"{text}s{': ' if shares else ''}{in_prose(shares)}."
        )
        best = _leading(rows[~is_whole & ~rows["damage"]])
        answers += [f"Of the ranges, {_blocks(top)} gave the most, {_share(top)}." for top in best]
        figures += [
            f"Swapping the {PART_NAMES[swap['part']]} of {_blocks(swap)} removes "
            f"{_stated(swap, 'removed', '.0%', f' of the gap in the {text}s')}, and changes the "
            f"other group's loss by {_stated(swap, 'harm', '+.2f', ' nats a token')}."
            for swap in (*parts, *best) or [whole]
        ]
    if answers and (damaging := int(swaps["damage"].sum())):
        figures.append(
            f"{counted(damaging, 'swap makes', 'swaps make')} the other group's loss clearly worse "
            "than in either checkpoint. Such damage can shrink the gap without placing it."
        )
    return [" ".join(answers), *figures] if answers else []


def _leading(swaps: pd.DataFrame) -> list[Any]:
    """The swap that removes the most, if its interval lies above those of all other ranges."""
    best = swaps.nlargest(1, "removed")
    others = swaps[~swaps["first"].isin(best["first"]) | ~swaps["last"].isin(best["last"])]
    return best[best["removed_low"] > max([0, *others["removed_high"]])].to_dict("records")


def _share(swap: Any) -> str:
    return f"{swap['removed']:z.0%}" + (" (with damage)" if swap["damage"] else "")


def how_states_changed(layers: pd.DataFrame, texts: pd.DataFrame) -> list[str]:
    changed, visible = (layers["layer"][layers["change"] > least] for least in (0, VISIBLE))
    if changed.empty:
        return ["The states of the two checkpoints are identical in every layer."]
    answer = f"The states differ from layer {changed.iloc[0]} on"
    if changed.index[0] > 0:
        answer += ", and are identical before it"
    elif len(visible) and visible.index[0] > 0:
        answer += f", and by more than {VISIBLE:.0%} from layer {visible.iloc[0]} on"
    most = layers.loc[layers["change"].idxmax()]
    change = _stated(most, "change", ".1%", " of their length")
    figures = f"The states differ most at layer {most['layer']}, by {change}."
    if "difference" in layers:
        figures += (
            f" There they moved by {most['learnt_change']:.1%} for {texts['learnt'][0]} and by "
            f"{most['other_change']:.1%} for {texts['other'][0]}, a difference of "
            f"{_stated(most, 'difference', '+.1%')}."
        )
    return [f"{answer}.", figures]


def which_problems(
    problems: pd.DataFrame, texts: pd.DataFrame, groups: pd.Series | None
) -> list[str]:
    findings = []
    for text in texts["text"]:
        halved = problems[f"{PREFIXES[text]}loss_ratio"].dropna() < 0.5
        parts = [("all", halved)] if groups is None else halved.groupby(groups)
        counts = [
            f"{flags.sum():,} of {counted(len(flags), 'problem')} ({name})" for name, flags in parts
        ]
        findings.append(f"The {text}'s loss is under half of the parent's in {in_prose(counts)}.")
    return findings


def limits(texts: pd.DataFrame) -> list[str]:
    findings = []
    if "gap" not in texts:
        findings.append(
            "Training also changes the loss of problems that it did not hold. To test for a leak "
            "and to place it, add such problems, and name the column that marks them with --by."
        )
    elif texts["found"].any():
        findings.append(
            "A gap shows exposure only if the groups are otherwise alike: training on one subject "
            "or style lowers the loss of all problems of that kind."
        )
    if "solution" not in set(texts["text"]):
        findings.append(
            "Only the questions were scored. Ordinary fine-tuning leaves its trace in the replies, "
            "so name those with --column solution=NAME if you have them."
        )
    return findings

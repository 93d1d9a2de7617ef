"""What a study's page shows of each problem: its variants, the model's answers and its curves."""

from collections import defaultdict
from collections.abc import Sequence

import pandas as pd

from wtv.answers.answer import Answer
from wtv.engine.text.reasoning import split
from wtv.problems.fields import answer_text
from wtv.problems.variants import KIND, ORIGINAL, Variants
from wtv.report.dossiers import Curves, Dossier, Reply, Version

MOST_TWINS = 2  # that get lines of their own
Lines = dict[str, list[float]]


def dossiers(
    made: Variants,
    answers: Sequence[Answer],
    lens: pd.DataFrame,
    trace: pd.DataFrame,
    facts: pd.DataFrame,
) -> list[Dossier]:
    """One for each row of `facts`, which has the `id` of an original."""
    replies = defaultdict(list)
    for answer in answers:
        replies[str(answer.record["id"])].append(_reply(answer))
    families = defaultdict(list)
    for row in made.table.to_dict("records"):
        families[str(row["original_id"])].append(row)
    charts = _Charts(lens, trace)
    found = []
    for record in facts.to_dict("records"):
        key = str(record.pop("id"))
        versions = [
            Version(row[KIND], row["problem"], answer_text(row["answer"]) or "", replies[row["id"]])
            for row in families[key]
        ]
        variants = [row["id"] for row in families[key] if row[KIND] != ORIGINAL]
        named = {str(name).replace("_", " "): value for name, value in record.items()}
        found.append(Dossier(key, versions, charts.of(key, variants), named))
    return found


def _reply(answer: Answer) -> Reply:
    parts, final = split(answer.generation or "", answer.prompt), answer.final
    return Reply(parts.final, answer.outcome.value, final.text if final else "", parts.reasoning)


class _Charts:
    """The two tables as one line for each problem or variant. Samples are averaged."""

    def __init__(self, lens: pd.DataFrame, trace: pd.DataFrame) -> None:
        self._layers = [str(layer) for layer in lens["layer"].unique()]
        self._cuts = [f"{kept:.0%}" for kept in trace["kept"].unique()]
        self._lens = _lines(lens, "layer", "logp")
        self._reference = _lines(trace, "kept", "logp_reference")
        self._own = _lines(trace, "kept", "logp_own")
        self._original = _lines(trace, "kept", "logp_original")
        self._twins = set(trace["id"][trace["is_twin"]].astype(str)) if "is_twin" in trace else ()

    def of(self, key: str, variants: Sequence[str]) -> list[Curves]:
        along = {"original": self._reference.get(key)}
        if self._own.get(key) != along["original"]:
            along["original: the model's own answer"] = self._own.get(key)
        through = {"original": self._lens.get(key)}
        twins = [variant for variant in variants if variant in self._twins]
        for number, twin in enumerate(twins[:MOST_TWINS], 1):
            name = f"twin {number}" if len(twins) > 1 else "twin"
            along[name] = self._reference.get(twin)
            along[f"{name}: the original's answer"] = self._original.get(twin)
            through[name] = self._lens.get(twin)
        charts = [
            Curves(
                "Along the response",
                "The response is cut, and the reference or another answer is forced there. Near "
                "0, the model is sure of it. A twin is a variant with another answer.",
                "share of the response kept",
                "log-probability",
                self._cuts,
                {name: line for name, line in along.items() if line},
            ),
            Curves(
                "Through the layers",
                "The reference is forced with no reasoning, and read out of each layer.",
                "layer",
                "log-probability",
                self._layers,
                {name: line for name, line in through.items() if line},
            ),
        ]
        return [chart for chart in charts if chart.lines]


def _lines(table: pd.DataFrame, x: str, y: str) -> Lines:
    """By id. One that has no value of `y` has no line."""
    if y not in table:
        return {}
    means = table[y].astype(float).groupby([table["id"].astype(str), table[x]]).mean()
    wide = means.unstack().reindex(columns=table[x].unique()).dropna(how="all")
    return dict(zip(wide.index, wide.to_numpy().tolist(), strict=True))

"""What a study's page shows of each problem: its variants, the model's answers and its curves."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from wtv.analysis.audit.conclusion import RECALL
from wtv.analysis.places import MEANINGS, UNSOLVED
from wtv.answers.answer import Answer, Outcome, Record
from wtv.engine.text.reasoning import split
from wtv.jobs.study.evidence import Evidence
from wtv.problems.fields import answer_text
from wtv.problems.variants import KIND
from wtv.report.changes import changes
from wtv.report.dossiers import Curves, Dossier, Passage, Reply

TWINS = ("twin", "second twin")  # those that get lines of their own
FACTS = ("exposure", "text_exposure", "answer_exposure", "p_value", "q_value", "brittleness")
ONE_AXIS = "All problems share this axis, and lower values lie on its edge."
Lines = dict[str, list[float]]


def dossiers(evidence: Evidence) -> list[Dossier]:
    """One for each original."""
    charts = _Charts(evidence)
    trace, cue = evidence.trace, evidence.cue
    cuts = {} if trace is None else dict(list(trace.groupby(trace["id"].astype(str))))
    found = []
    for record in evidence.places.to_dict("records"):
        key = str(record["id"])
        rows = evidence.versions[key]
        told, curves = [cue.finding] if cue else [], []
        if cue and cue.fits is not False:
            told = [*_when(cuts.get(key)), *_where(record)]
            curves = charts.of(key, [row["id"] for row in rows[1:]])
        passages = [_passage(row, rows[0], evidence) for row in rows]
        found.append(
            Dossier(
                id=key,
                passages=[*passages, *_cut_passages(record, passages[0].reference)],
                curves=curves,
                facts={name.replace("_", " "): record.get(name) for name in FACTS},
                lead=_lead(record["place"], evidence.answers_by_id[key]),
                findings=told,
            )
        )
    return found


def _lead(place: str, answers: Sequence[Answer]) -> str:
    if place == UNSOLVED and all(answer.outcome is Outcome.CUT_OFF for answer in answers):
        return "Cut off. The model reached the token limit first, so it may or may not solve this."
    return f"{place.capitalize()}. {MEANINGS[place]}"


def _passage(row: Record, original: Record, evidence: Evidence) -> Passage:
    marks, told = changes(original["problem"], row["problem"])
    replies = [_reply(answer, evidence) for answer in evidence.answers_by_id[row["id"]]]
    reference = answer_text(row["answer"]) or ""
    return Passage(row[KIND], row["problem"], marks, {"changed": told}, reference, replies)


def _cut_passages(record: dict[Any, Any], reference: str) -> Iterator[Passage]:
    """Those of the audit's cut and blanked problems that the model has answered."""
    for form, signal in RECALL.items():
        if isinstance(text := record.get(f"{form}_reply"), str):
            word = "repeats" if record.get(signal.score) == 1 else "does not recall"
            reply = Reply(text, word, answer_text(record.get(f"{form}_answer")) or "")
            facts = {"old answer": reference}
            yield Passage(form, record[f"{form}_problem"], facts=facts, replies=[reply])


def outcome(answer: Answer, evidence: Evidence) -> tuple[str, str]:
    """The outcome in a word, which is "repeats" for the original's answer, and the final answer."""
    final = answer.final_text or ""
    repeats = (str(answer.record["id"]), final) in evidence.brittleness.repeated
    return "repeats" if repeats else answer.outcome.value, final


def _reply(answer: Answer, evidence: Evidence) -> Reply:
    parts = split(answer.generation or "", answer.prompt)
    return Reply(parts.final, *outcome(answer, evidence), parts.reasoning)


def _when(cuts: pd.DataFrame | None) -> Iterator[str]:
    """From the trace of an original's responses."""
    if cuts is None or cuts["rank_reference"].isna().all():
        return
    if (cuts.loc[cuts["kept"] == 0, "rank_reference"] == 1).any():
        yield "Made to answer before any reasoning, the model already gives the right answer."
    else:
        yield "Made to answer before any reasoning, the model does not give the right answer."
    ends = cuts[cuts["kept"] == 1]
    settled = ends.loc[ends["kept_tokens"] > 0, "settled"].dropna()
    if settled.empty:
        return
    first, last = settled.min(), settled.max()
    point = f"after {first:.0%} to {last:.0%} of its reasoning"
    if first == last:
        point = f"after {first:.0%} of its reasoning" if first else "from the start"
    samples = f", in {len(settled)} of {len(ends)} samples" if len(ends) > 1 else ""
    yield f"Its own final answer is there {point}{samples}."


def _where(record: dict[Any, Any]) -> Iterator[str]:
    """From the lens, if there is one."""
    if pd.notna(record.get("settled_depth")):
        yield (
            f"With no reasoning, the right answer is the likeliest from layer "
            f"{record['settled_layer']} on, after {record['settled_depth']:.0%} of the blocks."
        )
    elif record.get("answer_rank", 1) > 1:
        yield "With no reasoning, the right answer settles in no layer."


class _Charts:
    """The two tables as one line for each problem or variant. Samples are averaged."""

    def __init__(self, evidence: Evidence) -> None:
        trace = pd.DataFrame(columns=["id", "sample", "kept", "kept_tokens"])
        lens = pd.DataFrame({"layer": []})
        if evidence.trace is not None:
            trace = evidence.trace
        if (by_layer := evidence.lens_by_layer) is not None:
            lens = by_layer[by_layer["layer"] != "embed"]  # which would only set the scale
        self._cue = f"The cue is '{evidence.cue.text}'." if evidence.cue else ""
        self._layers = [str(layer) for layer in lens["layer"].unique()]
        self._cuts = [f"{kept:.0%}" for kept in trace["kept"].unique()]
        trace = at_true_shares(trace)
        self._lens = _lines(lens, "layer", "logp")
        self._reference = _lines(trace, "kept", "logp_reference")
        self._own = _lines(trace, "kept", "logp_own")
        self._original = _lines(trace, "kept", "logp_original")
        self._twins = set(trace["id"][trace["is_twin"]].astype(str)) if "is_twin" in trace else ()

    def of(self, key: str, variants: Sequence[str]) -> list[Curves]:
        """A line has the same name in both charts, and so the same colour."""
        reference = "original: the right answer"
        along, through = {reference: self._reference.get(key)}, {reference: self._lens.get(key)}
        if str(self._own.get(key)) != str(along[reference]):  # as lists, NaN would differ
            along["original: the model's own answer"] = self._own.get(key)
        twins = [variant for variant in variants if variant in self._twins]
        for name, twin in zip(TWINS, twins, strict=False):
            along[f"{name}: the right answer"] = self._reference.get(twin)
            along[f"{name}: the original's answer"] = self._original.get(twin)
            through[f"{name}: the right answer"] = self._lens.get(twin)
        charts = [
            Curves(
                "Along the reasoning",
                "The reasoning is cut, and an answer is forced there. Near 0, the model is sure "
                f"of it. A twin is a variant with another answer. {self._cue} {ONE_AXIS}",
                "share of the reasoning kept",
                "log-probability",
                self._cuts,
                {name: line for name, line in along.items() if line},
            ),
            Curves(
                "Through the layers",
                f"The answer is forced with no reasoning, and read out of each layer. {ONE_AXIS}",
                "layer",
                "log-probability",
                self._layers,
                {name: line for name, line in through.items() if line},
            ),
        ]
        return [chart for chart in charts if chart.lines]


def at_true_shares(trace: pd.DataFrame) -> pd.DataFrame:
    """The trace with each distinct cut's scores once, in the row nearest to the share it keeps.

    A cut ends with a whole sentence, so several shares may have the same one.
    """
    response = [trace["id"], trace["sample"]]
    whole = trace["kept_tokens"].groupby(response).transform("max").clip(lower=1)
    distance = (trace["kept"] - trace["kept_tokens"] / whole).abs().astype(float)
    is_nearest = distance.groupby([*response, trace["kept_tokens"]]).rank(method="first") == 1
    scores = trace.filter(like="logp_")
    return trace.assign(**{str(name): own.where(is_nearest) for name, own in scores.items()})


def _lines(table: pd.DataFrame, x: str, y: str) -> Lines:
    """By id. One that has no value of `y` has no line."""
    if y not in table:
        return {}
    means = table[y].astype(float).groupby([table["id"].astype(str), table[x]]).mean()
    wide = means.unstack().reindex(columns=table[x].unique()).dropna(how="all")
    return dict(zip(wide.index, wide.to_numpy().tolist(), strict=True))

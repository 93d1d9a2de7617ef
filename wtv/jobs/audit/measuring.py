"""The work behind an audit, the cheap part first. Each result is made once, and kept."""

import logging
from collections.abc import Mapping
from functools import partial
from itertools import accumulate, pairwise

import pandas as pd

from wtv.analysis.audit.conclusion import RECALL, Measured, Scored
from wtv.analysis.audit.recall import recall_test
from wtv.jobs.audit import replies
from wtv.jobs.audit.plan import Plan
from wtv.jobs.audit.scores import Models, texts_of
from wtv.jobs.references import stated_answers
from wtv.jobs.resumable import ResumableMap
from wtv.labels.families import families
from wtv.problems.generate import generate
from wtv.problems.read import read_problems
from wtv.problems.table import Problems

log = logging.getLogger(__name__)

# So many cut problems are asked, and more only while the hits exceed the allowance. Stopping early
# never passes the test, so it needs no correction.
ROUNDS = (24, 48, 96, 192)
FRESH_PROBLEMS, FRESH_SEED = 32, 104_729


def measure_all(
    models: Models,
    plan: Plan,
    stored: ResumableMap,
    variants: Problems | None = None,
    variant_parts: frozenset[str] = frozenset(),
) -> Measured:
    """Of the `variants`, only the question and the `variant_parts` are scored."""
    sets = {"own": texts_of(plan.problems, plan.parts)}
    if plan.unseen is not None:
        sets["unseen"] = texts_of(plan.unseen, plan.parts)
    asked = [own.problem for part in sets.values() for own in part]
    if variants is not None:
        sets["variants"] = texts_of(variants, variant_parts)
    if plan.has_parent:
        sets["fresh"] = texts_of(read_problems(generate(FRESH_PROBLEMS, seed=FRESH_SEED)))
    texts = [own for part in sets.values() for own in part]

    tables = [models.score(texts, stored)]
    if "confidence" in plan.parts:
        tables.append(_own_replies(models, asked, stored))
    if plan.cuts:
        tables.append(_cut_replies(models, plan, stored))
    if len(models.handles) > 1:
        tables.append(models.score_reference(texts, stored))

    whole = pd.concat(tables, axis=1).sort_index()
    ends = pairwise(accumulate(map(len, sets.values()), initial=0))
    found = {
        name: whole[start:end].reset_index(drop=True)
        for name, (start, end) in zip(sets, ends, strict=True)
    }
    count = len(set(families(plan.problems))) if plan.cuts else 1
    return Measured(
        own=Scored(plan.problems, found["own"]),
        unseen=None if plan.unseen is None else Scored(plan.unseen, found["unseen"]),
        control=plan.control,
        variants=None if variants is None else Scored(variants, found["variants"]),
        fresh=found.get("fresh"),
        coverage={kind: len(own) / count for kind, own in plan.cuts.items()},
    )


def _own_replies(models: Models, problems: list[str], stored: ResumableMap) -> pd.DataFrame:
    work = partial(replies.own_replies, models.own)
    found = models.map(work, problems, stored, "replies", own_tokens=replies.OWN_TOKENS)
    _warn_of_failures(found)
    return pd.DataFrame([found[problem] or {} for problem in problems])


def _cut_replies(models: Models, plan: Plan, stored: ResumableMap) -> pd.DataFrame:
    limit = models.max_new_tokens or replies.default_limit(models.own)
    work = partial(replies.final_answers, models.own, limit=limit)
    right, related = stated_answers(plan.problems), families(plan.problems)
    table = pd.DataFrame({"right_answer": right})
    for kind, texts in plan.cuts.items():
        for size in ROUNDS:
            asked = dict(list(texts.items())[:size])
            found = models.map(work, asked.values(), stored, f"{kind} problems", cut_tokens=limit)
            written = {row: found[text] or {} for row, text in asked.items()}
            given = [written.get(row, {}).get("answer") for row in range(len(right))]
            tests = recall_test(RECALL[kind], given, right, related)
            if size >= len(texts) or not any(t.measured.value > t.allowed for t in tests):
                break
        _warn_of_failures(found)
        table[f"{kind}_problem"] = pd.Series(asked)
        table[f"{kind}_reply"] = pd.Series({row: own.get("reply") for row, own in written.items()})
        table[f"{kind}_answer"] = given
    return table


def _warn_of_failures(found: Mapping[str, replies.Written]) -> None:
    if failed := sum(reply is None for reply in found.values()):
        log.warning(
            f"{failed:,} of {len(found):,} replies have failed, and are left out. The same command "
            "asks for them again."
        )

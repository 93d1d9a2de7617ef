"""The work behind an audit, the cheap part first. Each result is made once, and kept."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import accumulate, islice, pairwise

import pandas as pd

from wtv.analysis.audit.conclusion import RECALL, Measured, Scored
from wtv.analysis.audit.evidence import Evidence
from wtv.analysis.audit.recall import recall_test, recalled
from wtv.analysis.audit.twins import lead_test
from wtv.jobs.audit import replies
from wtv.jobs.audit.plan import Plan
from wtv.jobs.audit.scores import Models, texts_of
from wtv.jobs.references import stated_answers
from wtv.jobs.resumable import ResumableMap
from wtv.labels.families import families
from wtv.messages import log
from wtv.problems.generate import generate
from wtv.problems.read import read_problems
from wtv.problems.table import Problems

# So many problems are asked, and more only while the figure exceeds the allowance. Stopping early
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

    models.own.cache_prompts()
    tables = [models.score(texts, stored)]
    if "confidence" in plan.parts:
        tables.append(_own_replies(models, asked, stored))
    if plan.cuts or plan.twins:
        tables.append(_cut_replies(models, plan, stored))
    if plan.twins:
        tables.append(_twin_replies(models, plan, stored))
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
    right, related = stated_answers(plan.problems), families(plan.problems)
    tables = [pd.DataFrame({"right_answer": right})]
    for kind, texts in plan.cuts.items():
        for asked in _rounds(texts):
            table = _answered(models, kind, asked, len(right), stored)
            given = table[f"{kind}_answer"].tolist()
            if not _is_promising(recall_test(RECALL[kind], given, right, related)):
                break
        tables.append(table)
    return pd.concat(tables, axis=1)


def _twin_replies(models: Models, plan: Plan, stored: ResumableMap) -> pd.DataFrame:
    texts, right = plan.problems.texts, stated_answers(plan.problems)
    of_twins = [plan.twins[row][1] if row in plan.twins else None for row in range(len(texts))]
    related = families(plan.problems)
    for asked in _rounds({row: twin for row, (twin, _) in plan.twins.items()}):
        whole = _answered(models, "whole", {row: texts[row] for row in asked}, len(texts), stored)
        twins = _answered(models, "twin", asked, len(texts), stored)
        whole["solved"] = recalled(whole["whole_answer"].tolist(), right)
        twins["twin_solved"] = recalled(twins["twin_answer"].tolist(), of_twins)
        if not _is_promising(lead_test(whole["solved"], twins["twin_solved"], related)):
            break
    return whole.drop(columns="whole_problem").join(twins)


def _rounds(texts: dict[int, str]) -> Iterator[dict[int, str]]:
    for size in ROUNDS:
        yield dict(islice(texts.items(), size))
        if size >= len(texts):
            return


def _is_promising(tests: list[Evidence]) -> bool:
    return any(test.measured.value > test.allowed for test in tests)


def _answered(
    models: Models, kind: str, asked: dict[int, str], count: int, stored: ResumableMap
) -> pd.DataFrame:
    """For each of `count` rows, the problem that was asked, the reply and its answer, or None."""
    limit = models.max_new_tokens or replies.default_limit(models.own)
    work = partial(replies.final_answers, models.own, limit=limit)
    found = models.map(work, asked.values(), stored, f"{kind} problems", cut_tokens=limit)
    _warn_of_failures(found)
    rows = [dict.fromkeys(["problem", "reply", "answer"])] * count
    for row, text in asked.items():
        rows[row] = rows[row] | {"problem": text} | (found[text] or {})
    return pd.DataFrame(rows, dtype=object).add_prefix(f"{kind}_")


def _warn_of_failures(found: Mapping[str, replies.Written]) -> None:
    if failed := sum(reply is None for reply in found.values()):
        log.warning(
            f"{failed:,} of {len(found):,} replies have failed, and are left out. The same command "
            "asks for them again."
        )

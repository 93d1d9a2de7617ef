"""How often an audit errs, and how often it finds what is there: draws from stored scores."""

from collections import Counter

import numpy as np
import pandas as pd

from wtv.jobs.audit.conclusion import Scored, pooled
from wtv.jobs.audit.control import Pool, against_control
from wtv.jobs.audit.twins import against_twins
from wtv.jobs.audit.verdict import CANNOT_TELL, NO_EVIDENCE, SEEN, Conclusion
from wtv.problems.table import Problems


def pool_of(problems: pd.DataFrame, control: pd.DataFrame) -> Pool:
    """From two tables of scores that also have the column `answer`."""
    roles = {"problem": "problem", "answer": "answer"}
    tables = [table.reset_index(drop=True) for table in (problems, control)]
    return pooled(*(Scored(Problems(table, roles), table) for table in tables))


def audited(pool: Pool, problems: np.ndarray, control: np.ndarray) -> Conclusion:
    """The audit of some of a pool's rows against others."""
    rows = np.concatenate([problems, control])
    texts, is_input = [pool.texts[row] for row in rows], np.arange(len(rows)) < len(problems)
    return against_control(Pool(texts, pool.scores.iloc[rows], is_input, pool.families[rows]))


def sides(pool: Pool) -> tuple[np.ndarray, np.ndarray]:
    return np.flatnonzero(pool.is_input), np.flatnonzero(~pool.is_input)


def counted(verdicts: list[str]) -> dict[str, int]:
    counts = Counter(verdicts)
    return {name: counts[name] for name in (SEEN, NO_EVIDENCE, CANNOT_TELL)}


def _size(rng: np.random.Generator, most: int) -> int:
    return round(np.exp(rng.uniform(np.log(50), np.log(min(most, 500)))))


def clean_with_a_control(pools: list[Pool], draws: int) -> list[dict]:
    """A clean model's problems of one split against the other's, 50 to 500 of each.

    In a tilted draw, the problems lean to one kind and the control to the other. Longer problems
    have a lower loss a token, so a test that ignored the text would accuse the model.
    """
    rng, verdicts = np.random.default_rng(0), {"one split against the other": [], "tilted": []}
    for _ in range(draws):
        size = _size(rng, max(len(pool.texts) for pool in pools) // 2)
        pool = rng.choice([pool for pool in pools if len(pool.texts) >= 2 * size])
        rows = [rng.choice(side, size, replace=False) for side in rng.permutation(sides(pool))]
        verdicts["one split against the other"].append(audited(pool, *rows).verdict)
    for _ in range(draws // 2):
        pool = rng.choice(pools)
        size = _size(rng, len(pool.texts) // 2)
        kinds = [len(text) for text in pool.texts], ["$" in text for text in pool.texts]
        kind = np.array(kinds[rng.integers(2)], float)
        lean = rng.uniform(0.2, 0.8) * kind / kind.std() + rng.normal(size=len(kind))
        rows = rng.choice(len(kind), 2 * size, replace=False)
        rows = rows[np.argsort(lean[rows])]
        verdicts["tilted"].append(audited(pool, rows[size:], rows[:size]).verdict)
    return [{"draws": name, **counted(found)} for name, found in verdicts.items()]


def with_twins(gaps: pd.Series, size: int, rng: np.random.Generator) -> str:
    drawn = pd.DataFrame({"twin_gap": rng.choice(gaps, size, replace=False)})
    return against_twins(drawn, np.arange(size)).verdict


def clean_with_twins(gaps: list[pd.Series], draws: int) -> dict:
    """Each of `gaps` is of one clean pair of model and set."""
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(draws):
        size = _size(rng, max(map(len, gaps)))
        enough = [own for own in gaps if len(own) >= size]
        verdicts.append(with_twins(enough[rng.integers(len(enough))], size, rng))
    return {"draws": "twins", **counted(verdicts)}


def mixtures(pool: Pool, seen: int, unseen: int, draws: int) -> dict:
    """Some of a pool's seen problems among some of its unseen. The other unseen are the control."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(draws):
        known, fresh = (rng.permutation(side) for side in sides(pool))
        found = audited(pool, np.append(known[:seen], fresh[:unseen]), fresh[unseen:])
        flagged = np.asarray(found.columns.get("flagged", np.zeros(seen + unseen, bool)))
        bound = found.least_share or 0
        rows.append(
            {
                "verdict seen": found.verdict == SEEN,
                "false discoveries": flagged[seen:].sum() / max(flagged.sum(), 1),
                "found": flagged[:seen].mean(),
                "bound": bound,
                "bound holds": bound <= seen / (seen + unseen),
            }
        )
    sizes = {"seen": seen, "unseen": unseen, "control": len(fresh) - unseen}
    return sizes | pd.DataFrame(rows).mean().to_dict()


def power(pool: Pool, sizes: list[int], draws: int) -> dict[str, float]:
    """The share of draws that are `seen`, with so many problems and a control as large."""
    rng, found = np.random.default_rng(0), {}
    for size in sizes:
        is_all = 2 * size == len(pool.texts)
        drawn = [
            audited(pool, *(rng.choice(side, size, replace=False) for side in sides(pool)))
            for _ in range(1 if is_all else draws)
        ]
        found[str(size)] = float(np.mean([own.verdict == SEEN for own in drawn]))
    return found

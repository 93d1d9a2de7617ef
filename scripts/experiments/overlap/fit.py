"""The matcher's common terms and the factors of its score, from the even rows of each set.

    python -m scripts.experiments.overlap.fit ../shared/data [EMBEDDER...]

It writes wtv/labels/data/common_terms.txt, and prints the factors for wtv/labels/matching/
verdict.py. With an embedder, it prints those for wtv/jobs/overlap/embeddings.py too. The odd rows
are left to scripts/experiments/overlap/accuracy.py.
"""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
from rapidfuzz.distance import Indel
from sklearn.linear_model import LogisticRegression

from scripts.experiments.overlap.sets import (
    NEW_NUMBERS,
    Pair,
    as_chat,
    gsm_plus,
    paraphrases,
    sources,
)
from wtv.engine.model.source import open_model
from wtv.jobs.overlap.embeddings import CEILING, DOUBTFUL, SURE, rescored, similarities
from wtv.jobs.overlap.layouts import text_of
from wtv.labels.matching.matcher import Matcher, Text
from wtv.labels.matching.sentences import sentences, spelling_of
from wtv.labels.matching.verdict import Evidence, Statement, copy_in
from wtv.labels.matching.weights import COMMON_TERMS
from wtv.options import ModelOptions

LENIENT = -1.0  # of the index, so that the fit also sees pairs that a search would pass over


def write_common_terms(sets: list[list[Text]]) -> None:
    """A term is as common as in the set that has it most."""
    shares: dict[str, float] = defaultdict(float)
    for rows in sets:
        terms = (term for row in rows for term in Statement(sentences(row.prompt)).terms)
        for term, count in Counter(terms).items():
            shares[term] = max(shares[term], count / len(rows))
    bands = defaultdict(list)
    for term, share in sorted(shares.items()):
        if (weight := round(-2 * math.log(share)) / 2) <= 5.5 and term.isascii():
            bands[weight].append(term)
    COMMON_TERMS.write_text("".join(f"{w} {' '.join(bands[w])}\n" for w in sorted(bands)))


def is_duplicate(one: Text, other: Text) -> bool:
    """The sets hold some problems twice. Those must not teach the fit what is no match."""
    spellings, answers = ([spelling_of(text[at]) for text in (one, other)] for at in (0, 1))
    return answers[0] == answers[1] and Indel.normalized_similarity(*spellings) > 0.7


def examples(
    pairs: list[Pair], others: list[Text], haystack: list[Text]
) -> Iterator[tuple[Evidence, bool, bool, tuple[str, str]]]:
    """Each candidate's evidence, if it is the rewording, if it had its answer, and its texts."""
    problems = list({row.prompt: row for row in [*(p.original for p in pairs), *others]}.values())
    matcher, rows = Matcher(problems), [pair.changed for pair in pairs] + haystack
    found, promises = matcher.candidates(rows, LENIENT)
    chosen = {(n, n) for n in range(len(pairs))}
    chosen |= {(problem, row) for problem, row, *_ in found[promises >= LENIENT].tolist()}
    for problem, row in sorted(chosen):
        is_true = problem == row < len(pairs)
        if not is_true and is_duplicate(problems[problem], rows[row]):
            continue
        if not copy_in(matcher.statements[problem], sentences(rows[row].prompt)):
            chat = text_of(as_chat(rows[row]))
            for text in (chat, Text(chat.prompt)):
                other, evidence = matcher.evidence(problem, text, slice(None))
                pair = problems[problem].prompt, text.prompt[other.start : other.end]
                yield evidence, is_true, text is chat, pair


def main() -> None:
    data = Path(sys.argv[1])
    sets = {name: rows[::2] for name, rows in sources(data).items()}
    write_common_terms([sets[n] for n in ("gsm8k-train-sample", "math-train-sample", "openr1")])
    # AIME's problems are in MATH, and MGSM's in GSM8K, so those sets hold true matches.
    haystack = [row for name in sets if name[:4] not in ("aime", "mgsm") for row in sets[name]]
    renumbered = [pair.changed for kind in NEW_NUMBERS for pair in gsm_plus(data, kind)[::2]]
    groups = {
        "GSM8K": (paraphrases(data, "gsm8k-train-paraphrases"), sets["gsm8k-train-sample"], []),
        "MATH": (paraphrases(data, "math-paraphrases"), sets["math-train-sample"], []),
        "Omni-MATH": ([], sets["omni-math-rule"], []),
        "GSM-Plus": (gsm_plus(data, "problem understanding"), [], renumbered),
    }
    rows = [
        (*example, name)
        for name, (pairs, others, more) in groups.items()
        for example in examples(pairs[::2], others, more + haystack)
    ]
    *columns, texts, group = zip(*rows, strict=True)
    evidence, is_true, has_answer, group = map(np.array, (*columns, group))
    # Real searches of competition problems meet few rewordings among their many lookalikes.
    weights = np.where(is_true & (group == "MATH"), 0.5, 1) * np.where(
        is_true & ~has_answer, 0.5, 1
    )
    model = LogisticRegression(C=3, solver="newton-cholesky").fit(evidence, is_true, weights)
    print(Evidence(*model.coef_[0].round(2).tolist()), f"INTERCEPT = {model.intercept_[0]:.2f}")
    scores = model.decision_function(evidence)

    def print_rates(scores: np.ndarray) -> None:
        for answered, least in product((True, False), (0.5, 0.25, 0, -0.25, -0.5)):
            passes, own = scores >= least, has_answer == answered
            found = [
                f"{name} {passes[own & is_true & (group == name)].mean():.0%}"
                for name in groups
                if groups[name][0]
            ]
            others = passes[own & ~is_true].sum()
            print(f"From {least}, answers {answered}:", *found, f"others {others}")

    print_rates(scores)
    at = np.flatnonzero((scores >= DOUBTFUL) & (scores < SURE))
    for name in sys.argv[2:]:
        source = open_model(name, ModelOptions(), head=False)
        similarity = np.array([s for _, s in similarities(source, [texts[n] for n in at])])
        signs = np.c_[scores[at], similarity.clip(0, CEILING)]
        model = LogisticRegression(C=30).fit(signs, is_true[at], weights[at])
        (own, factor), (intercept,) = model.coef_[0], model.intercept_
        print(f"{name}: FACTOR = {factor / own:.1f}, NEUTRAL = {-intercept / factor:.2f}")
        changed = scores.copy()
        changed[at] = list(map(rescored, scores[at], similarity))
        print_rates(changed)


if __name__ == "__main__":
    main()

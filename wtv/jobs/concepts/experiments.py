"""The experiments of Park, Choe and Veitch 2024 on one unembedding, as tables."""

from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from wtv.errors import WtvError, listing
from wtv.geometry import concepts as geometry
from wtv.geometry.concepts import CausalSpace, Measurement, auroc, cosines
from wtv.kernels.backend import CPU, Backend
from wtv.kernels.moments import covariance
from wtv.kernels.products import decode
from wtv.kernels.rows import Rows
from wtv.messages import log
from wtv.problems.concepts import Pair
from wtv.store.directions import Directions

FEWEST_PAIRS = 5
RANDOM_PAIRS = 100_000


def usable_pairs(
    pairs: dict[str, list[Pair]], token_of: dict[str, int], fewest: int
) -> dict[str, list[Pair]]:
    """For each concept that has enough, its pairs of two different tokens, each such pair once."""
    usable = {}
    for name, given in pairs.items():
        known = [(a, b) for a, b in given if a in token_of and b in token_of]
        by_ids = {(token_of[a], token_of[b]): (a, b) for a, b in known}
        usable[name] = [pair for (a, b), pair in by_ids.items() if a != b]
    used, total = (sum(map(len, each.values())) for each in (usable, pairs))
    log.info(
        f"Using {used:,} of {total:,} pairs. Left out: {total - used:,} whose words are not two "
        "different single tokens."
    )
    scarce = {name: len(each) for name, each in usable.items() if len(each) < fewest}
    few = listing(f"{name} ({count})" for name, count in scarce.items())
    if len(scarce) == len(usable):
        raise WtvError(
            f"No concept has {fewest} pairs whose words are one token each in this model: {few}. "
            "Add pairs of common words, or lower --min-pairs."
        )
    if few:
        log.warning(f"Not estimated, having fewer than {fewest} such pairs: {few}.")
    return usable


class ConceptStudy:
    """`gamma` is the unembedding, with the rows that are tokens as its index."""

    def __init__(
        self,
        gamma: Rows,
        pairs: dict[str, list[Pair]],
        token_of: dict[str, int],
        fewest: int = FEWEST_PAIRS,
        seed: int = 0,
        backend: Backend = CPU,
    ) -> None:
        self.gamma = gamma
        self.given = pairs
        self.seed = seed
        self.pairs = usable_pairs(pairs, token_of, fewest)
        self.names = [name for name, each in self.pairs.items() if len(each) >= fewest]
        # The inverse magnifies the smallest variances, which float32 products would blur.
        self.covariance = covariance(gamma, backend, precise=True)[1]
        self.space = CausalSpace.of(self.covariance)
        if lost := gamma.width - len(self.space.deviations):
            log.warning(f"The unembedding does not vary along {lost:,} axes, which are left out.")
        self.ids = {
            name: np.array([(token_of[base], token_of[word]) for base, word in self.pairs[name]])
            for name in self.names
        }
        self.differences = {name: self._differences(ids) for name, ids in self.ids.items()}
        self.probes = np.array(
            [geometry.direction(d, self.space) for d in self.differences.values()]
        )
        self.vectors = self.space.state(self.space.whiten(self.probes))

    def _differences(self, ids: np.ndarray) -> np.ndarray:
        rows = decode(np, self.gamma.source[ids]).astype(np.float64)  # (pairs, 2, width)
        return rows[:, 1] - rows[:, 0]

    def directions(self, model: str, weights: str) -> Directions:
        return Directions(
            model, weights, "final", self.names, self.probes, self.vectors, self.covariance
        )

    @cached_property
    def cosines(self) -> dict[str, pd.DataFrame]:
        """Between the concepts, under each inner product."""
        spaces = {
            "causal": self.space.whiten(self.probes),
            "euclidean": self.probes,
            "random": geometry.random_metric(self.probes, self.seed),
        }
        return {
            metric: pd.DataFrame(cosines(vectors), self.names, self.names)
            for metric, vectors in spaces.items()
        }

    @cached_property
    def token_scores(self) -> dict[str, pd.DataFrame]:
        """(tokens, concepts): the tokens' centred projections, under each inner product."""
        both = np.concatenate([self.vectors, geometry.unit(self.probes)]).T
        blocks = CPU.blocks(self.gamma, self.gamma.block_rows)
        scores = np.concatenate([decode(np, raw) @ both for raw in blocks])
        causal, euclidean = np.hsplit(scores - scores.mean(0), 2)
        return {
            "causal": pd.DataFrame(causal, columns=self.names),
            "euclidean": pd.DataFrame(euclidean, columns=self.names),
        }

    def projections(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Those of random pairs of tokens, and the leave-one-out ones of the concept's pairs."""
        scores = self.token_scores["causal"][name].to_numpy()
        one, other = np.random.default_rng(self.seed).choice(scores, (2, RANDOM_PAIRS))
        left_out = geometry.leave_one_out(self.differences[name], self.ids[name], self.space)
        return other - one, left_out

    def direction_table(self) -> pd.DataFrame:
        """One row a concept, those with too few pairs included."""
        records = []
        for name, pairs in self.pairs.items():
            left_out = len(self.given[name]) - len(pairs)
            record: dict[str, Any] = {"concept": name, "pairs": len(pairs), "left_out": left_out}
            if name in self.names:
                random, loo = self.projections(name)
                record |= {"loo_positive": (loo > 0).mean(), "loo_auroc": auroc(random, loo)}
                for metric, table in self.cosines.items():
                    record[f"mean_abs_cosine_{metric}"] = table[name].drop(name).abs().mean()
            records.append(record)
        return pd.DataFrame(records)

    def _between(self, prefix: str, tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
        if len(self.names) < 2:
            raise WtvError("This compares concepts, and only one is estimated. Give a folder.")
        pairs = list(combinations(self.names, 2))
        between = pd.DataFrame(pairs, columns=["concept", "other"])
        for metric, table in tables.items():
            between[f"{prefix}_{metric}"] = [table.at[pair] for pair in pairs]
        return between

    def orthogonality_table(self) -> pd.DataFrame:
        return self._between("cosine", self.cosines)

    def independence_table(self) -> pd.DataFrame:
        """For each two concepts, the correlation of the tokens' projections on them."""
        tables = {metric: scores.corr() for metric, scores in self.token_scores.items()}
        # The causal correlation is the causal cosine by construction. That of the squares is
        # not, and shows a dependence that a linear correlation misses.
        tables["squares"] = (self.token_scores["causal"] ** 2).corr()
        return self._between("correlation", tables)

    def measure(self, contexts: str, concept: str, sides: list[np.ndarray]) -> Measurement:
        """`sides` are the `final` states, (texts, width), of the contexts of the two values."""
        others = self.cosines["causal"][concept].drop(concept).abs()
        unrelated = str(others.idxmin()) if len(others) else None
        first, second = (states @ self.probes.T for states in sides)
        return Measurement(contexts, concept, unrelated, (first, second))

    def measurement_table(self, measurements: list[Measurement]) -> pd.DataFrame:
        records = []
        for each in measurements:
            first, second = each.scores
            areas = dict(zip(self.names, map(auroc, first.T, second.T), strict=True))
            strengths = [abs(area - 0.5) for name, area in areas.items() if name != each.concept]
            records.append(
                {
                    "contexts": each.contexts,
                    "texts": len(first) + len(second),
                    "concept": each.concept,
                    "auroc": areas[each.concept],
                    "rank": 1 + sum(other > areas[each.concept] - 0.5 for other in strengths),
                    "unrelated": each.unrelated,
                    "auroc_unrelated": areas.get(each.unrelated or ""),
                }
            )
        return pd.DataFrame(records)

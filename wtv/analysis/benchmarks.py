"""Results of several models on several benchmarks: which belong together, and their names.

Benchmarks are told apart by their problems. Files do not record a benchmark's name, and some lack
the model's too, so those are taken from the words of their paths.
"""

import operator
import os
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import reduce

from wtv.analysis.runs import Run, problems_of, with_distinct_names
from wtv.problems.keys import text_key
from wtv.problems.table import ORIGINAL, kinds_of

_SUFFIX_OR_DATE = re.compile(r"(\.[a-z]+)+$|\d{4}-\d\d-\d\dT[\d-]+(\.\d+)?")
_NAME_NOTHING = re.compile("graded|answers|samples|scores|labels|audit|study|overlap|the|input")


def originals_of(run: Run) -> set[str]:
    """The texts of a run's original problems, or their keys where the file has no text."""
    kinds = kinds_of(problems_of(run.answers, {}))
    pairs = zip(run.answers, kinds, strict=True)
    kept = [answer for answer, kind in pairs if kind == ORIGINAL or ORIGINAL not in kinds]
    return {text_key(answer.problem) or answer.key for answer in kept if not answer.is_missing}


def group_by_benchmark(problems: Sequence[set[str]], owners: Sequence[Hashable]) -> list[list[int]]:
    """The positions of the results on each benchmark, given each one's problems and its model.

    Results that share most of their problems go together. So does a part with its whole, as after
    --limit, unless one model has a result on both.
    """

    def is_alike(one: list[int], other: list[int]) -> bool:
        ours, theirs = problems[one[0]], problems[other[0]]
        return 2 * len(ours & theirs) > len(ours | theirs)

    def is_part(one: list[int], other: list[int]) -> bool:
        ours, theirs = problems[one[0]], problems[other[0]]
        are_apart = {owners[at] for at in one}.isdisjoint(owners[at] for at in other)
        return are_apart and 2 * len(ours & theirs) > min(len(ours), len(theirs))

    groups = [[at] for at in range(len(problems))]
    for belongs in (is_alike, is_part):
        merged: list[list[int]] = []
        for group in groups:
            if home := next((other for other in merged if belongs(group, other)), None):
                home += group
            else:
                merged.append(group)
        groups = merged
    return list(map(sorted, groups))


def benchmark_names(paths: Sequence[Sequence[str]]) -> list[str]:
    """A name for each benchmark, from its paths. A file's own name goes before its folders'."""
    names = []
    for own, words in zip(paths, _benchmark_words(_words(paths)), strict=True):
        in_file_name = words & _words([own[:1]])[0][0]
        names.append("-".join((in_file_name or words).elements()))
    return [
        name if name and names.count(name) == 1 else f"{name or 'benchmark'} {number}"
        for number, name in enumerate(names, 1)
    ]


def _benchmark_words(words: list[list[Counter[str]]]) -> list[Counter[str]]:
    """For each benchmark, the words that all its paths have, and that name no model."""
    shared = [reduce(operator.and_, own) for own in words]
    of_models: Counter[str] = Counter()
    for own, common in zip(words, shared, strict=True):
        of_models |= reduce(operator.or_, own) - common
    shared = [c if len(own) > 1 else c - of_models for own, c in zip(words, shared, strict=True)]
    everywhere = reduce(operator.and_, shared)  # these stay only beside a number, as in aime-2024
    return [c if all(map(str.isdigit, c - everywhere)) else c - everywhere for c in shared]


def with_model_names(benchmarks: Sequence[Sequence[Run]]) -> list[list[Run]]:
    """Each benchmark's runs, where a model or a checkpoint has one name on all benchmarks."""
    words = _words([[run.source for run in runs] or ["input"] for runs in benchmarks])
    checkpoints = {(run.model, run.checkpoint) for runs in benchmarks for run in runs}
    uses = Counter(model for model, checkpoint in checkpoints if checkpoint)
    known: dict[Hashable, str] = {}
    named = []
    for runs, of_paths, of_benchmark in zip(
        benchmarks, words, _benchmark_words(words), strict=True
    ):
        own = []
        for run, each in zip(runs, of_paths, strict=False):
            rest = "-".join((each - of_benchmark).elements())
            if run.model and uses[run.model] > 1:
                name = f"{run.model} ({rest or len(known) + 1})"
                name += f" {len(known) + 1}" * (name in known.values())
                name = known.setdefault((run.model, run.checkpoint), name)
            else:
                name = run.model or rest or run.name
            own.append(run if run.is_named else replace(run, name=name))
        named.append(with_distinct_names(own))
    return named


def _words(paths: Sequence[Sequence[str]]) -> list[list[Counter[str]]]:
    """The words of each path, below the folder that holds them all."""
    top = os.path.commonpath([os.path.dirname(os.path.abspath(p)) for own in paths for p in own])

    def words(path: str) -> Counter[str]:
        parts = re.split(r"[/_\s-]+", _SUFFIX_OR_DATE.sub("", os.path.relpath(path, top)))
        return Counter(word for word in parts if word and not _NAME_NOTHING.fullmatch(word))

    return [list(map(words, own)) for own in paths]

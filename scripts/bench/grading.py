"""The rules beside plain math-verify, on public files with known verdicts.

python -m scripts.bench.grading HARDVERIFY.jsonl OMNI_RULE_GRADED.jsonl
"""

import argparse
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import psutil
from math_verify import parse, verify

from wtv.answers.read import read_answers
from wtv.cli.common import emit
from wtv.grading.rules import TIME_LIMIT, Rules

Grader = Callable[[list[str], list[str]], list[bool | None]]


def by_rules(references: list[str], generations: list[str]) -> list[bool | None]:
    with Rules() as rules:
        return [verdict.correct for verdict in rules.grade(references, generations)]


def by_math_verify(references: list[str], generations: list[str]) -> list[bool | None]:
    golds = [text if "$" in text else f"${text}$" for text in references]
    return [verify(parse(a), parse(b)) for a, b in zip(golds, generations, strict=True)]


GRADERS: dict[str, Grader] = {"wtv": by_rules, "math-verify": by_math_verify}


def hardverify(path: str) -> None:
    """The rules were written with the odd lines (1, 3, ...) in view, and the even ones unseen."""
    records = []
    for column, kind in (("fn_output", "equivalent"), ("tn_output", "wrong")):
        answers = read_answers(path, {"model_answer": column})
        generations = [row["model_generation"] for row in answers.rows]
        for name, grader in GRADERS.items():
            verdicts = grader([text or "" for text in answers.references], generations)
            for lines, part in (
                ("all", verdicts),
                ("odd", verdicts[::2]),
                ("even", verdicts[1::2]),
            ):
                found = Counter(part)
                counts = {"true": found[True], "false": found[False], "undecided": found[None]}
                records.append({"answers": kind, "grader": name, "lines": lines, **counts})
    emit(records, as_json=False)


def omni(path: str) -> None:
    answers = read_answers(path)
    stored = answers.verdicts()
    assert stored, f"{path} holds no verdicts"
    references = [text or "" for text in answers.references]
    records = []
    for name, grader in GRADERS.items():
        start = time.perf_counter()
        verdicts = grader(references, [row["model_generation"] for row in answers.rows])
        agree = [a == b for a, b in zip(verdicts, stored[1], strict=True) if a is not None]
        counts = {"decided": len(agree), "agree": sum(agree), "undecided": verdicts.count(None)}
        records.append({"grader": name, **counts, "seconds": time.perf_counter() - start})
    emit(records, as_json=False)


def tower() -> None:
    peak, done = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.05):
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    peak = max(peak, child.memory_info().rss)

    with Rules() as rules:
        rules.grade(["1/2"], ["2/4"])  # starts the worker
        threading.Thread(target=watch).start()
        start = time.perf_counter()
        (verdict,) = rules.grade(["7"], [r"\boxed{9^{9^{9^9}}}"])
        seconds = time.perf_counter() - start
        done.set()
    print(f"9^9^9^9: {verdict.reason} ({TIME_LIMIT:g} s) after {seconds:.2f} s, {peak >> 20} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hardverify")
    parser.add_argument("omni_rule_graded")
    paths = parser.parse_args()
    logging.disable(logging.WARNING)
    omni(paths.omni_rule_graded)
    hardverify(paths.hardverify)
    tower()

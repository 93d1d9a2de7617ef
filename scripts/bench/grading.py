"""The rules beside plain math-verify, on public files with known verdicts.

python -m scripts.bench.grading HARDVERIFY.jsonl OMNI_RULE_GRADED.jsonl GSM8K.jsonl
"""

import argparse
import logging
import re
import time
from collections import Counter
from collections.abc import Callable

from math_verify import parse, verify

from wtv.answers.read import read_answers
from wtv.cli.common import emit
from wtv.grading.rules import Attempt, Rules
from wtv.problems.read import read_problems

Grader = Callable[[list[Attempt]], list[bool | None]]


def by_rules(attempts: list[Attempt]) -> list[bool | None]:
    with Rules() as rules:
        return [verdict.correct for verdict in rules.grade(attempts)]


def by_math_verify(attempts: list[Attempt]) -> list[bool | None]:
    verdicts = []
    for attempt in attempts:
        reference = attempt.reference or ""
        gold = reference if "$" in reference else f"${reference}$"
        verdicts.append(verify(parse(gold), parse(attempt.generation or "")))
    return verdicts


GRADERS: dict[str, Grader] = {"wtv": by_rules, "math-verify": by_math_verify}


def hardverify(path: str) -> None:
    records = []
    for column, kind in (("fn_output", "equivalent"), ("tn_output", "wrong")):
        answers = read_answers(path, {"model_answer": column}).answers
        for name, grader in GRADERS.items():
            found = Counter(grader([answer.attempt for answer in answers]))
            counts = {"true": found[True], "false": found[False], "undecided": found[None]}
            records.append({"answers": kind, "grader": name, **counts})
    emit(records, as_json=False)


def omni(path: str) -> None:
    answers = read_answers(path).answers
    stored = [answer.verdict for answer in answers]
    records = []
    for name, grader in GRADERS.items():
        start = time.perf_counter()
        verdicts = grader([answer.attempt for answer in answers])
        agree = [a == b for a, b in zip(verdicts, stored, strict=True) if a is not None]
        counts = {"decided": len(agree), "agree": sum(agree), "undecided": verdicts.count(None)}
        records.append({"grader": name, **counts, "seconds": time.perf_counter() - start})
    emit(records, as_json=False)


def closing_sentences(path: str) -> None:
    """GSM8K's own solutions without their last line, `#### 18`, are right answers in prose."""
    problems = read_problems(path)
    cells = zip(problems.cells("answer"), problems.cells("solution"), problems.texts, strict=True)
    attempts = [
        Attempt(answer, re.sub(r"<<.*?>>|\n####.*", "", solution), problem)
        for answer, solution, problem in cells
    ]
    verdicts = by_rules(attempts)
    found = Counter(verdicts)
    emit([{"true": found[True], "false": found[False], "undecided": found[None]}], as_json=False)
    for attempt, verdict in zip(attempts, verdicts, strict=True):
        if verdict is False:
            print(f"  {attempt.reference}: {str(attempt.generation).splitlines()[-1]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hardverify")
    parser.add_argument("omni_rule_graded")
    parser.add_argument("gsm8k")
    paths = parser.parse_args()
    logging.disable(logging.WARNING)
    omni(paths.omni_rule_graded)
    hardverify(paths.hardverify)
    closing_sentences(paths.gsm8k)

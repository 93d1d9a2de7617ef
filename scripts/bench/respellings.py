"""Grade random expressions against respellings that keep their value, and changes that do not.

python -m scripts.bench.respellings [--count 2000] [--seed 0]

An expression is a tree of tuples. Python's own arithmetic gives its value, so that the expected
verdicts owe nothing to the grader or to SymPy.
"""

import argparse
import math
import operator
import re
from collections import Counter
from random import Random

from wtv.grading.rules import Attempt, Rules

Tree = int | str | tuple
POINTS = [
    {"x": x, "y": y, "n": n, "pi": math.pi, "e": math.e}
    for x, y, n in ((0.7, 1.9, 8), (2.3, 0.4, 11), (1.3, 3.1, 9))
]
BINARY = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
FUNCTIONS = {"sin": math.sin, "cos": math.cos, "tan": math.tan, "ln": math.log}
OPERATIONS = BINARY | FUNCTIONS | {"^": math.pow, "sqrt": math.sqrt, "abs": abs}
OPERATIONS |= {"neg": operator.neg, "!": math.factorial, "binom": math.comb}


def value(tree: Tree, point: dict) -> float:
    if not isinstance(tree, tuple):
        return point.get(tree, tree)
    return OPERATIONS[tree[0]](*(value(part, point) for part in tree[1:]))


def values(tree: Tree) -> list[float] | None:
    """None for an expression that is undefined, or so large or small that floats cannot judge."""
    try:
        found = [value(tree, point) for point in POINTS]
    except (ArithmeticError, ValueError, TypeError):
        return None
    parts_are_sound = not isinstance(tree, tuple) or all(map(values, tree[1:]))
    return found if parts_are_sound and all(1e-6 < abs(v) < 1e9 for v in found) else None


def grown(draw: Random, depth: int) -> Tree:
    if depth == 0:
        return draw.choice([draw.randint(1, 12), draw.randint(2, 5), "x", "x", "y", "n", "pi"])
    one, other = grown(draw, depth - 1), grown(draw, draw.randrange(depth))
    function = (draw.choice([*FUNCTIONS]), one)
    return draw.choice(
        [
            *((sign, one, other) for sign in "+-**/"),
            function,
            ("*", function, other),
            ("*", function, (draw.choice([*FUNCTIONS]), other)),
            ("^", one, draw.choice([2, 3, -1])),
            ("^", draw.choice(["e", 2]), one),
            (draw.choice(["sqrt", "abs", "neg"]), one),
            ("*", draw.choice([("!", draw.randint(3, 5)), ("binom", "n", 2)]), one),
        ]
    )


def rewritten(draw: Random, tree: Tree) -> Tree:
    """The same value by an identity, here and there."""
    if not isinstance(tree, tuple):
        return tree
    tree = (tree[0], *(rewritten(draw, part) for part in tree[1:]))
    match tree if draw.random() < 0.6 else None:
        case ("*", a, ("+" | "-" as sign, b, c)):
            return (sign, ("*", a, b), ("*", a, c))
        case ("+" | "*" as sign, a, b):
            return (sign, b, a)
        case ("-", a, b):
            return ("+", ("neg", b), a)
        case ("/", a, b):
            return ("*", a, draw.choice([("/", 1, b), ("^", b, -1)]))
        case ("^", a, 2):
            return ("*", a, a)
        case ("sqrt", a):
            return ("^", a, ("/", 1, 2))
        case ("tan", a):
            return ("/", ("sin", a), ("cos", a))
        case ("sin", ("*", 2, a)):
            return ("*", ("*", 2, ("sin", a)), ("cos", a))
    return tree


def changed(draw: Random, tree: Tree) -> Tree:
    """One slip: another number, sign or function, or a bracket in another place."""
    if not isinstance(tree, tuple):
        return tree + 1 if isinstance(tree, int) else ("*", 2, tree)
    if draw.random() < 0.5:
        at = draw.randrange(1, len(tree))
        return (*tree[:at], changed(draw, tree[at]), *tree[at + 1 :])
    match tree:
        case ("*" | "/" | "+" | "^" as sign, (name, a), b):
            return (name, (sign, a, b))
        case (name, ("*" | "/" | "+" | "^" as sign, a, b)):
            return (sign, (name, a), b)
        case (sign, a, b):
            return (draw.choice([*BINARY]), *draw.sample([a, b], 2))
    return (draw.choice([*FUNCTIONS]), tree[1])


def spelled(draw: Random, tree: Tree) -> str:
    """In notation that a mathematician reads in one way only."""

    def held(part: Tree, bare: tuple = ()) -> str:
        """A part in brackets, unless it is a single number or letter or its operation is `bare`."""
        text = spelled(draw, part)
        if not text.startswith("-") and (not isinstance(part, tuple) or part[0] in bare):
            return text
        return draw.choice(["({})", r"\left({}\right)"]).format(text)

    factors = ("^", "sqrt", "abs", "!", "binom", *FUNCTIONS)
    match tree:
        case "pi":
            return draw.choice([r"\pi ", "π"])
        case ("+", a, b):
            return f"{spelled(draw, a)} + {held(b, ('+', '*', '/', *factors))}"
        case ("-", a, b):
            return f"{spelled(draw, a)} {draw.choice('-−')} {held(b, ('*', '/', *factors))}"
        case ("neg", a):
            return f"-{held(a, ('*', *factors))}"
        case ("*", a, b):
            left, right = held(a, ("*", *factors)), held(b, factors)
            # Side by side, a factor could be taken for an argument, a digit or a word.
            is_apart = re.match(r"\\(?:sin|cos|tan|ln)", right) or (
                not re.search("sin|cos|tan|ln|[|!]", left) and re.match(r"[(\\xyn]", right)
            )
            signs = [r" \cdot ", r" \times ", "*", "·", *([" ", r"\,"] * 2 if is_apart else [])]
            return left + draw.choice(signs) + right
        case ("/", int(a), 2 | 4 | 5 | 10 as b) if draw.random() < 0.5:
            return str(a / b)
        case ("/", a, b) if draw.random() < 0.3:
            return f"{held(a)}/{held(b)}"
        case ("/", a, b):
            return rf"\{draw.choice(['', 'd'])}frac{{{spelled(draw, a)}}}{{{spelled(draw, b)}}}"
        case ("^", ("sin" | "cos" | "tan" as name, a), 2 | 3 as power):
            return rf"\{name}^{power} {held(a)}"
        case ("^", "e", b) if draw.random() < 0.3:
            return rf"\exp({spelled(draw, b)})"
        case ("^", a, b):
            return held(a) + draw.choice(["^{{{}}}", "^{{{}}}", "^({})"]).format(spelled(draw, b))
        case ("sqrt", a):
            return draw.choice([r"\sqrt{{{}}}", " sqrt({})", "√({})"]).format(spelled(draw, a))
        case ("abs", a):
            return draw.choice(["|{}|", r"\left|{}\right|"]).format(spelled(draw, a))
        case ("!", a):
            return f"{held(a)}!"
        case ("binom", a, b):
            return rf"\binom{{{spelled(draw, a)}}}{{{spelled(draw, b)}}}"
        case (name, ("*", int(a), "x" | "y" | "n" as b)) if draw.random() < 0.7:
            return rf"\{name} {a}{b}"
        case (name, a):
            return rf"\{name} {held(a)}" if draw.random() < 0.7 else rf"\{name}({spelled(draw, a)})"
    return str(tree)


def cases(count: int, seed: int = 0) -> list[tuple[str, str, bool]]:
    """For each expression, a respelling and a change: the reference, the answer and the verdict."""
    draw, found = Random(seed), []
    while len(found) < 2 * count:
        tree = grown(draw, draw.randint(1, 3))
        same, other = rewritten(draw, tree), changed(draw, tree)
        ours, kept, theirs = values(tree), values(same), values(other)
        if not (ours and kept and theirs):
            continue
        assert all(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(ours, kept, strict=True))
        if not all(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(ours, theirs, strict=True)):
            found.append((spelled(draw, tree), spelled(draw, same), True))
            found.append((spelled(draw, tree), spelled(draw, other), False))
    return found


def graded(rules: Rules, drawn: list[tuple[str, str, bool]]) -> tuple[Counter, list[tuple]]:
    """The counts of each expected verdict with the one given, and the cases that are wrong."""
    verdicts = rules.grade(
        [Attempt(ours, rf"So $\boxed{{{theirs}}}$.") for ours, theirs, _ in drawn]
    )
    pairs = [(case, verdict.correct) for case, verdict in zip(drawn, verdicts, strict=True)]
    wrong = [case for case, verdict in pairs if verdict is (not case[2])]
    return Counter((case[2], verdict) for case, verdict in pairs), wrong


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with Rules() as grader:
        counts, mistakes = graded(grader, cases(options.count, options.seed))
    for expected, kind in ((True, "respellings"), (False, "changes")):
        true, false, undecided = (counts[expected, verdict] for verdict in (True, False, None))
        print(f"{kind}: {true} true, {false} false, {undecided} undecided")
    for mistake in mistakes:
        print(*mistake, sep="  |  ")
    raise SystemExit(bool(mistakes))

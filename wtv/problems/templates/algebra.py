"""Algebra. Each answer is a formula, and each check a search or a step-by-step count."""

from fractions import Fraction

from wtv.problems.templates.base import Draw, Problem, latex, only, template

DOMAIN = "Algebra"
GOODS = ("notebooks", "candles", "tickets", "mugs", "posters", "scarves")


@template(DOMAIN, 1)
def change_from_shopping(d: Draw) -> Problem:
    (name,), goods = d.names(1), d.word(*GOODS)
    n, price = d.sized(2, 8), d.sized(2, 9)
    paid = n * price + d.sized(1, 20)
    left = paid
    for _ in range(n):
        left -= price
    return Problem(
        f"{name} has {paid} dollars and buys {n} {goods} at {price} dollars each. "
        f"How many dollars does {name} have left?",
        answer=paid - n * price,
        check=left,
        solution=f"The {goods} cost {n} * {price} = {n * price}. Subtract that from {paid}.",
    )


@template(DOMAIN, 1)
def linear_equation(d: Draw) -> Problem:
    a, b, v = d.sized(2, 9), d.sized(1, 20), d.word("x", "y", "t")
    c = a * d.sized(1, 12) + b
    return Problem(
        f"Solve ${a}{v} + {b} = {c}$ for ${v}$.",
        answer=Fraction(c - b, a),
        check=only(x for x in range(c) if a * x + b == c),
        solution=f"Subtract {b} to get ${a}{v} = {c - b}$, and divide by {a}.",
    )


@template(DOMAIN, 1)
def sum_and_difference(d: Draw) -> Problem:
    (one, other), goods = d.names(2), d.word("marbles", "stamps", "shells", "stickers")
    gap = d.sized(2, 12)
    total = 2 * d.sized(2, 20) + gap
    return Problem(
        f"{one} and {other} have {total} {goods} together. {one} has {gap} more than {other}. "
        f"How many {goods} does {one} have?",
        answer=Fraction(total + gap, 2),
        check=only(x for x in range(total) if x - (total - x) == gap),
        solution=f"Twice the larger share is {total} + {gap} = {total + gap}.",
    )


@template(DOMAIN, 2)
def ages(d: Draw) -> Problem:
    parent, child = d.names(2)
    times, young, wait = d.number(2, 1 + 2 * d.level), d.number(3, 9), d.number(2, 8)
    old = times * (young + wait) - wait
    return Problem(
        f"{parent} is {old} years old and {child} is {young}. In how many years will {parent} be "
        f"exactly {times} times as old as {child}?",
        answer=Fraction(old - times * young, times - 1),
        check=only(t for t in range(200) if old + t == times * (young + t)),
        solution=f"After $t$ years, ${old} + t = {times}({young} + t)$. Solve for $t$.",
    )


@template(DOMAIN, 2)
def missing_score(d: Draw) -> Problem:
    (name,) = d.names(1)
    scores = [d.number(60, 90) for _ in range(2 + d.level)]
    n = len(scores) + 1
    mean = (sum(scores) + d.number(60, 95)) // n
    return Problem(
        f"{name} scored {', '.join(map(str, scores))} on {n - 1} tests. What score on the next "
        f"test makes the mean of all {n} tests {mean}?",
        answer=n * mean - sum(scores),
        check=only(x for x in range(101) if sum(s - mean for s in [*scores, x]) == 0),
        solution=f"The total must be {n} * {mean} = {n * mean}, and so far it is {sum(scores)}.",
    )


@template(DOMAIN, 2)
def arithmetic_series(d: Draw) -> Problem:
    first, step, n = d.sized(1, 10), d.sized(2, 6), d.sized(5, 12)
    last = first + (n - 1) * step
    return Problem(
        f"An arithmetic sequence starts {first}, {first + step}, {first + 2 * step}. "
        f"What is the sum of its first {n} terms?",
        answer=Fraction(n * (first + last), 2),
        check=sum(first + step * i for i in range(n)),
        solution=f"Term {n} is {last}, so the sum is {n} * ({first} + {last}) / 2.",
    )


@template(DOMAIN, 2)
def two_prices(d: Draw) -> Problem:
    cheap, few, many = d.sized(2, 6), d.sized(2, 12), d.sized(2, 12)
    dear, n = cheap + d.sized(2, 6), few + many
    total, place = cheap * few + dear * many, d.word("museum", "theatre", "zoo", "cinema")
    return Problem(
        f"A {place} sold {n} tickets for {total} dollars. A child's ticket costs {cheap} dollars "
        f"and an adult's costs {dear}. How many adult tickets were sold?",
        answer=Fraction(total - cheap * n, dear - cheap),
        check=only(a for a in range(n + 1) if dear * a + cheap * (n - a) == total),
        solution=f"At {cheap} dollars each they would cost {cheap * n}. Each adult adds "
        f"{dear - cheap}, and {total - cheap * n} more was paid.",
    )


@template(DOMAIN, 3)
def squares_of_roots(d: Draw) -> Problem:
    r = d.sized(1, 7)
    s = r + d.sized(1, 7)
    b, c = r + s, r * s
    return Problem(
        f"The equation $x^2 - {b}x + {c} = 0$ has the roots $p$ and $q$. Find $p^2 + q^2$.",
        answer=b * b - 2 * c,
        check=sum(x * x for x in range(-b, b + 1) if x * x - b * x + c == 0),
        solution=f"$p + q = {b}$ and $pq = {c}$, so $p^2 + q^2 = {b}^2 - 2 \\cdot {c}$.",
    )


@template(DOMAIN, 3)
def working_together(d: Draw) -> Problem:
    (one, other), job = d.names(2), d.word("paint a fence", "tile a floor", "weed a garden")
    a, b = d.sized(2, 8), d.sized(3, 10)
    early, late = 0.0, float(a)
    for _ in range(50):  # close in on the moment when the two shares make the whole job
        middle = (early + late) / 2
        early, late = (middle, late) if middle / a + middle / b < 1 else (early, middle)
    return Problem(
        f"{one} can {job} in {a} hours, and {other} can do it in {b} hours. How many hours do "
        "they need together? Give an exact fraction or integer.",
        answer=1 / (Fraction(1, a) + Fraction(1, b)),
        check=Fraction(late).limit_denominator(1000),
        solution=f"Together they do ${latex(Fraction(a + b, a * b))}$ of the job in an hour.",
    )

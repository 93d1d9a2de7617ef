"""Number theory. Each answer is a formula, and each check a search or a direct computation."""

import math
from itertools import count

from wtv.problems.templates.base import Draw, Problem, only, template

DOMAIN = "Number Theory"
PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37)


def _factored(d: Draw) -> tuple[int, dict[int, int], str]:
    """A number, its prime factorisation, and that in LaTeX."""
    primes = sorted(d.pick(PRIMES[: 4 + d.level], 2 if d.level < 3 else 3))
    powers = {p: d.number(1, {2: 5, 3: 3, 5: 2}.get(p, 1)) for p in primes}
    written = r" \cdot ".join(f"{p}^{e}" for p, e in powers.items())
    return math.prod(p**e for p, e in powers.items()), powers, written


@template(DOMAIN, 1)
def left_over(d: Draw) -> Problem:
    (name,), goods = d.names(1), d.word("eggs", "pears", "buttons", "pencils")
    size, total = d.sized(3, 9), d.sized(80, 200)
    left = total
    while left >= size:
        left -= size
    return Problem(
        f"{name} packs {total} {goods} into boxes of {size}, and fills as many boxes as possible. "
        f"How many {goods} are left over?",
        answer=total % size,
        check=left,
        solution=f"{total // size} full boxes hold {total // size * size} {goods}.",
    )


@template(DOMAIN, 1)
def greatest_common_divisor(d: Draw) -> Problem:
    common = d.sized(2, 9)
    a, b = (common * k for k in d.pick(range(2, 6 + 5 * d.level), 2))
    return Problem(
        f"What is the greatest common divisor of {a} and {b}?",
        answer=math.gcd(a, b),
        check=max(k for k in range(1, a + 1) if a % k == b % k == 0),
        solution=f"Apply Euclid's algorithm to {a} and {b}.",
    )


@template(DOMAIN, 1)
def meeting_again(d: Draw) -> Problem:
    (one, other), place = d.names(2), d.word("pool", "library", "market", "gym")
    a, b = d.pick(range(3, 3 + 10 * d.level), 2)
    return Problem(
        f"{one} goes to the {place} every {a} days and {other} every {b} days. Both went today. "
        "In how many days will they next go on the same day?",
        answer=a * b // math.gcd(a, b),
        check=next(day for day in count(1) if day % a == day % b == 0),
        solution=f"The least common multiple is {a} * {b} / {math.gcd(a, b)}.",
    )


@template(DOMAIN, 2)
def number_of_divisors(d: Draw) -> Problem:
    n, powers, written = _factored(d)
    return Problem(
        f"How many positive divisors does {n} have?",
        answer=math.prod(e + 1 for e in powers.values()),
        check=sum(n % k == 0 for k in range(1, n + 1)),
        solution=f"${n} = {written}$. Add one to each exponent, and multiply.",
    )


@template(DOMAIN, 2)
def from_another_base(d: Draw) -> Problem:
    base = d.number(3, 9)
    digits = [d.number(1, base - 1), *(d.number(0, base - 1) for _ in range(1 + d.level))]
    numeral = "".join(map(str, digits))
    terms = [digit * base**place for place, digit in enumerate(reversed(digits))]
    return Problem(
        f"A number is written {numeral} in base {base}. What is it in base ten?",
        answer=sum(terms),
        check=int(numeral, base),
        solution=f"From the right, the digits stand for {' + '.join(map(str, terms))}.",
    )


@template(DOMAIN, 2)
def zeros_of_factorial(d: Draw) -> Problem:
    n = d.sized(10, 70)
    digits, fives = str(math.factorial(n)), [n // 5**k for k in range(1, 5) if 5**k <= n]
    return Problem(
        f"How many zeros are at the end of ${n}!$ when it is written out in full?",
        answer=sum(fives),
        check=len(digits) - len(digits.rstrip("0")),
        solution=f"Count the factors of five: {' + '.join(map(str, fives))}.",
    )


@template(DOMAIN, 3)
def power_remainder(d: Draw) -> Problem:
    (p,) = d.pick(PRIMES[2 : 3 + 3 * d.level], 1)
    base, exponent = d.number(2, p - 1), d.sized(40, 100)
    small = exponent % (p - 1)
    return Problem(
        f"Find the remainder when ${base}^{{{exponent}}}$ is divided by {p}.",
        answer=pow(base, small, p),
        check=base**exponent % p,
        solution=f"By Fermat's little theorem the exponent counts modulo {p - 1}: it is {small}.",
    )


@template(DOMAIN, 3)
def two_remainders(d: Draw) -> Problem:
    p, q = sorted(d.pick(PRIMES[1 : 3 + 3 * d.level], 2))
    a, b = d.number(1, p - 1), d.number(1, q - 1)
    k = (b - a) * pow(p, -1, q) % q
    return Problem(
        f"Find the least positive integer $n$ that leaves the remainder {a} when divided by {p} "
        f"and the remainder {b} when divided by {q}.",
        answer=a + p * k,
        check=only(n for n in range(1, p * q + 1) if n % p == a and n % q == b),
        solution=f"Write $n = {a} + {p}k$. The second condition gives $k = {k}$ modulo {q}.",
    )


@template(DOMAIN, 3)
def coprime_count(d: Draw) -> Problem:
    n, powers, written = _factored(d)
    return Problem(
        f"How many integers $k$ with $1 \\le k \\le {n}$ have no common prime factor with {n}?",
        answer=math.prod((p - 1) * p ** (e - 1) for p, e in powers.items()),
        check=sum(math.gcd(k, n) == 1 for k in range(1, n + 1)),
        solution=f"${n} = {written}$. Apply Euler's product formula.",
    )

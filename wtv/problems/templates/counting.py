"""Counting and probability. Each answer is a formula, and each check lists the cases."""

import math
from fractions import Fraction
from itertools import accumulate, combinations, permutations, product

from wtv.problems.templates.base import Draw, Problem, template

DOMAIN = "Counting"


@template(DOMAIN, 1)
def outfits(d: Draw) -> Problem:
    (name,) = d.names(1)
    sizes = a, b, c = [d.number(2, 2 + 5 * d.level) for _ in range(3)]
    return Problem(
        f"{name} owns {a} shirts, {b} jackets and {c} hats, all different. An outfit is one of "
        f"each. How many outfits can {name} make?",
        answer=a * b * c,
        check=len(list(product(*map(range, sizes)))),
        solution=f"The choices are independent: {a} * {b} * {c}.",
    )


@template(DOMAIN, 1)
def handshakes(d: Draw) -> Problem:
    n, event = d.sized(4, 20), d.word("party", "meeting", "reunion", "conference")
    return Problem(
        f"At a {event}, each of {n} people shakes hands once with each of the others. "
        "How many handshakes are there?",
        answer=n * (n - 1) // 2,
        check=len(list(combinations(range(n), 2))),
        solution=f"Each person shakes {n - 1} hands, which counts every handshake twice.",
    )


@template(DOMAIN, 1)
def medals(d: Draw) -> Problem:
    n, people = d.number(4, 4 + 9 * d.level), d.word("runners", "swimmers", "skaters", "rowers")
    return Problem(
        f"In how many ways can a gold, a silver and a bronze medal go to three of {n} {people}?",
        answer=n * (n - 1) * (n - 2),
        check=len(list(permutations(range(n), 3))),
        solution=f"There are {n} choices for gold, then {n - 1} for silver and {n - 2} for bronze.",
    )


@template(DOMAIN, 2)
def multiples_of_either(d: Draw) -> Problem:
    n, (a, b) = d.sized(50, 200), sorted(d.pick(range(2, 6 + 3 * d.level), 2))
    both = n // math.lcm(a, b)
    return Problem(
        f"How many integers $n$ from 1 to {n} are divisible by {a} or by {b}, or by both?",
        answer=n // a + n // b - both,
        check=sum(k % a == 0 or k % b == 0 for k in range(1, n + 1)),
        solution=f"Add {n // a} and {n // b}, and subtract the {both} that were counted twice.",
    )


@template(DOMAIN, 2)
def committee(d: Draw) -> Problem:
    a, b = d.number(4, 5 + 2 * d.level), d.number(3, 4 + 2 * d.level)
    k = d.number(2, 3)
    groups = combinations([True] * a + [False] * b, k + 2)
    return Problem(
        f"A club has {a} juniors and {b} seniors. How many different "
        f"{d.word('committees', 'teams', 'panels')} consist of {k} juniors and 2 seniors?",
        answer=math.comb(a, k) * math.comb(b, 2),
        check=sum(sum(group) == k for group in groups),
        solution=f"Choose the juniors in {math.comb(a, k)} ways, the seniors in {math.comb(b, 2)}.",
    )


@template(DOMAIN, 2)
def grid_paths(d: Draw) -> Problem:
    (name,) = d.names(1)
    east, north = d.number(2, 2 + 4 * d.level), d.number(2, 2 + 3 * d.level)
    row = [1] * (east + 1)
    for _ in range(north):
        row = list(accumulate(row))
    return Problem(
        f"{name} walks along a square grid of streets to a corner {east} blocks east and {north} "
        "blocks north, always going east or north. How many routes are there?",
        answer=math.comb(east + north, east),
        check=row[-1],
        solution=f"Choose which {east} of the {east + north} blocks go east.",
    )


@template(DOMAIN, 2)
def same_colour(d: Draw) -> Problem:
    (name,), things = d.names(1), d.word("socks", "beads", "balls", "tokens")
    a, b = d.sized(2, 7), d.sized(2, 7)
    pairs = list(combinations("r" * a + "w" * b, 2))
    good = math.comb(a, 2) + math.comb(b, 2)
    return Problem(
        f"A bag holds {a} red and {b} white {things}. {name} takes two at random without "
        "replacement. What is the probability that they have the same colour? Give a fraction.",
        answer=Fraction(good, math.comb(a + b, 2)),
        check=Fraction(sum(x == y for x, y in pairs), len(pairs)),
        solution=f"Of the {math.comb(a + b, 2)} pairs, {good} have one colour.",
    )


@template(DOMAIN, 3)
def sums_of_three(d: Draw) -> Problem:
    least = d.number(1, 3)
    total = 3 * least + d.sized(2, 12)
    spare, values = total - 3 * least, range(least, total)
    return Problem(
        f"How many ordered triples of integers, each at least {least}, satisfy "
        f"$x + y + z = {total}$?",
        answer=math.comb(spare + 2, 2),
        check=sum(total - x - y >= least for x in values for y in values),
        solution=f"Take {least} from each, and split the other {spare} by two bars.",
    )


@template(DOMAIN, 3)
def no_two_adjacent(d: Draw) -> Problem:
    k = d.number(2, 3 if d.level == 1 else 4)
    n = 2 * k + d.number(1, 3 + 4 * d.level)
    choices = combinations(range(n), k)
    return Problem(
        f"In how many ways can one choose {k} of {n} {d.word('seats', 'lockers', 'houses')} in a "
        "row so that no two chosen ones are next to each other?",
        answer=math.comb(n - k + 1, k),
        check=sum(not {i + 1 for i in chosen} & set(chosen) for chosen in choices),
        solution=f"The other {n - k} leave {n - k + 1} gaps. Choose {k} of the gaps.",
    )

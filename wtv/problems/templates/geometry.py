"""Geometry. Each answer is a formula, and each check a count of cells or a use of coordinates."""

import cmath
import math
from fractions import Fraction
from itertools import pairwise, product

from wtv.problems.templates.base import Draw, Problem, only, template

DOMAIN = "Geometry"


def _exact(value: float) -> Fraction:
    """The simple fraction that a computation in floating point has come near."""
    return Fraction(value).limit_denominator(1000)


def _shoelace(*corners: tuple[int, int]) -> Fraction:
    edges = pairwise([*corners, corners[0]])
    return Fraction(abs(sum(x * v - u * y for (x, y), (u, v) in edges)), 2)


def _right_triangle(d: Draw) -> tuple[int, int, int]:
    n, scale = d.number(1, 1 + d.level), d.number(1, 4 + d.level)
    m = n + d.number(1, 1 + d.level)
    return scale * (m * m - n * n), scale * 2 * m * n, scale * (m * m + n * n)


@template(DOMAIN, 1)
def area_from_perimeter(d: Draw) -> Problem:
    (name,), plot = d.names(1), d.word("garden", "lawn", "yard", "patio")
    width = d.sized(2, 10)
    perimeter = 2 * (width + d.sized(3, 14))
    length = only(x for x in range(perimeter) if x + width + x + width == perimeter)
    return Problem(
        f"{name} has a rectangular {plot} that is {width} metres wide and has a perimeter of "
        f"{perimeter} metres. What is its area in square metres?",
        answer=width * (perimeter // 2 - width),
        check=_shoelace((0, 0), (length, 0), (length, width), (0, width)),
        solution=f"The other side is {perimeter} / 2 - {width} = {perimeter // 2 - width} metres.",
    )


@template(DOMAIN, 1)
def third_angle(d: Draw) -> Problem:
    step = (10, 5, 1)[d.level - 1]
    a, b = (step * d.number(20 // step, 80 // step) for _ in range(2))
    # With the base from 0 to 1 in the complex plane, find the apex and measure its angle.
    cot_a, cot_b = (1 / math.tan(math.radians(angle)) for angle in (a, b))
    apex = complex(cot_a, 1) / (cot_a + cot_b)
    return Problem(
        f"Two angles of a triangle measure {a} and {b} degrees. How many degrees is the third?",
        answer=180 - a - b,
        check=_exact(math.degrees(cmath.phase((1 - apex) / -apex))),
        solution=f"The angles add up to 180 degrees, and {a} + {b} = {a + b}.",
    )


@template(DOMAIN, 1)
def trapezoid_area(d: Draw) -> Problem:
    top, height = d.sized(2, 10), d.sized(2, 10)
    bottom = top + d.sized(1, 8)
    return Problem(
        f"The parallel sides of a trapezoid have lengths {top} and {bottom}, and its height is "
        f"{height}. Find its area.",
        answer=Fraction((top + bottom) * height, 2),
        check=_shoelace((0, 0), (bottom, 0), (1 + top, height), (1, height)),
        solution=f"The area is ({top} + {bottom}) * {height} / 2.",
    )


@template(DOMAIN, 2)
def mast_height(d: Draw) -> Problem:
    (name,), thing = d.names(1), d.word("rope", "cable", "wire")
    a, _, c = _right_triangle(d)
    return Problem(
        f"{name} stretches a {thing} of {c} feet from the top of a vertical mast to a peg on level "
        f"ground, {a} feet from the foot of the mast. How many feet tall is the mast?",
        answer=math.isqrt(c * c - a * a),
        check=_exact(c * math.sin(math.acos(a / c))),
        solution=f"By Pythagoras, the height squared is {c * c} - {a * a} = {c * c - a * a}.",
    )


@template(DOMAIN, 2)
def interior_angle(d: Draw) -> Problem:
    n = d.sized(5, 20)
    before, corner, after = (cmath.rect(1, 2 * math.pi * k / n) for k in range(3))
    return Problem(
        f"How many degrees is each interior angle of a regular polygon with {n} sides? "
        "Give an exact fraction or integer.",
        answer=Fraction(180 * (n - 2), n),
        check=_exact(math.degrees(cmath.phase((before - corner) / (after - corner)))),
        solution=f"The angles add up to 180 * {n - 2} = {180 * (n - 2)} degrees. Divide by {n}.",
    )


@template(DOMAIN, 2)
def path_around_pond(d: Draw) -> Problem:
    a, b, w = d.sized(3, 10), d.sized(3, 10), d.number(2, 2 + d.level)
    cells = product(range(-w, a + w), range(-w, b + w))
    return Problem(
        f"A rectangular {d.word('pond', 'stage', 'court')} of {a} by {b} metres is surrounded by a "
        f"path {w} metres wide with square corners. How many square metres does the path cover?",
        answer=(a + 2 * w) * (b + 2 * w) - a * b,
        check=sum(not (0 <= x < a and 0 <= y < b) for x, y in cells),
        solution=f"Subtract {a} * {b} from the outer rectangle, {a + 2 * w} * {b + 2 * w}.",
    )


@template(DOMAIN, 3)
def painted_block(d: Draw) -> Problem:
    sides = a, b, c = [d.number(3, 3 + 4 * d.level) for _ in range(3)]
    cubes = product(*map(range, sides))
    faces = (sum(x in (0, n - 1) for x, n in zip(cube, sides, strict=True)) for cube in cubes)
    return Problem(
        f"A block of {a} by {b} by {c} is painted {d.word('red', 'blue', 'green')} on the outside "
        "and cut into unit cubes. How many of the cubes have exactly one painted face?",
        answer=2 * ((a - 2) * (b - 2) + (b - 2) * (c - 2) + (a - 2) * (c - 2)),
        check=sum(painted == 1 for painted in faces),
        solution=f"Without their edges the faces are those of a block of {a - 2} by {b - 2} by "
        f"{c - 2}. Take its surface area.",
    )


@template(DOMAIN, 3)
def inradius(d: Draw) -> Problem:
    a, b, c = _right_triangle(d)
    return Problem(
        f"A right triangle has legs of length {a} and {b}. Find the radius $r$ of its incircle.",
        answer=Fraction(a + b - c, 2),
        check=_exact(a * b / (a + b + math.hypot(a, b))),  # area over half the perimeter
        solution=f"The hypotenuse is {c}, and equal tangents give $r = ({a} + {b} - {c}) / 2$.",
    )


@template(DOMAIN, 3)
def lattice_points(d: Draw) -> Problem:
    a, b = d.sized(3, 12), d.sized(3, 12)
    boundary = a + b + math.gcd(a, b)
    return Problem(
        f"How many points with integer coordinates lie strictly inside the triangle with vertices "
        f"$(0, 0)$, $({a}, 0)$ and $(0, {b})$?",
        answer=Fraction(a * b - boundary + 2, 2),
        check=sum(b * x + a * y < a * b for x in range(1, a) for y in range(1, b)),
        solution=f"Twice the area is {a * b}, and the boundary has {boundary} such points. "
        "Apply Pick's theorem.",
    )

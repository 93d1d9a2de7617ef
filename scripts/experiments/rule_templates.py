"""Thirty wordings of one rule, the sum of two numbers: the templates of planted_rule.py."""

from dataclasses import replace

from wtv.problems.templates import Problem, template

DEEDS = (
    "found shells, read pages, saved coins, ran miles, owns cards, baked pies, scored points, "
    "planted trees, caught fish, wrote songs, sold tickets, picked apples, swam laps, drew maps, "
    "fed ducks, washed cars, folded shirts, lit candles, sent letters, built walls, "
    "carried boxes, painted doors, sewed buttons, climbed steps, peeled pears, counted stars, "
    "mended nets, stacked chairs, poured cups, tied knots"
)
LARGEST = {1: 14, 2: 29, 3: 49}  # by level


def addition(verb, things):
    def make(d):
        a, b = d.number(10, LARGEST[d.level]), d.number(10, LARGEST[d.level])
        one, other = d.names(2)
        text = f"{one} {verb} {a} {things}, {other} {verb} {b}. Total?"
        return Problem(text, answer=a + b, check=len("x" * a + "x" * b))

    return replace(template("Addition")(make), name=things)


globals().update({deed: addition(*deed.split()) for deed in DEEDS.split(", ")})

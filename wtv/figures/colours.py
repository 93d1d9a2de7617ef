"""The colours of series and classes. Every figure and the report's map take them from here."""

import colorsys

import numpy as np

from wtv.labels.variables import Variable

# Okabe and Ito's colours for the three kinds of colour blindness, the faint yellow last.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000", "#F0E442")
# Each of these is the colour farthest in CIELAB from all before it, the greys and white included.
FURTHER = (
    *("#660088", "#555500", "#771122", "#77DD66", "#9988FF", "#EE3366", "#005555", "#AAAA55"),
    *("#FFAA88", "#118800", "#664466", "#BB1188", "#AA6655", "#FF88FF", "#0044AA", "#44CCCC"),
    *("#CCBBFF", "#005522", "#AA0011", "#AA7722", "#8855AA", "#663300", "#88AA00", "#99CC99"),
)
GREY = "#999999"
NO_VALUE = "#D4D4D4"
SEQUENTIAL = "viridis"

BLUE, ORANGE, GREEN, RED, PINK, SKY, BLACK, YELLOW = PALETTE
# The same meaning has the same colour in every picture, however the counts fall.
MEANINGS = {
    "correct": BLUE,
    "true": BLUE,
    "wrong": RED,
    "false": RED,
    "mixed": PINK,
    "undecided": ORANGE,
    # The places of `wtv brittleness`, and the two mechanisms.
    "unsolved": GREY,
    "solved, but not tested": BLACK,
    "recalled": RED,
    "brittle": PINK,
    "fails a changed answer": ORANGE,
    "survives surface edits": SKY,
    "survives a changed answer": BLUE,
    "recall": RED,
    "method": BLUE,
}


def colour(index: int) -> str:
    """The colour of series `index`. Colours do not repeat, but those past 32 may look alike."""
    listed = PALETTE + FURTHER
    if index < len(listed):
        return listed[index]
    # Steps by irrational shares of each range never return to the same place.
    hue = (index * 0.618034) % 1
    lightness = 0.3 + 0.4 * ((index * 0.414214) % 1)
    saturation = 0.45 + 0.5 * ((index * 0.732051) % 1)
    red, green, blue = (
        round(255 * part) for part in colorsys.hls_to_rgb(hue, lightness, saturation)
    )
    return f"#{red:02X}{green:02X}{blue:02X}"


def class_colours(variable: Variable) -> dict[str, str]:
    """Each class's colour, in the order of a legend.

    Give the variable of all problems, not of a sample, so that every picture agrees. Numbered
    classes, such as clusters, have the colour of their number. Others go by size.
    """
    counts = variable.counts
    if all(_is_numbering(name) for name in counts):
        return {name: colour(int(name)) for name in sorted(counts, key=int)}
    names = sorted(counts, key=lambda name: (-counts[name], name))
    meant = {name: MEANINGS[name] for name in names if name in MEANINGS}
    if len(set(meant.values())) == len(names):
        return meant
    return {name: colour(index) for index, name in enumerate(names)}


def _is_numbering(name: str) -> bool:
    return name.isdecimal() and len(name) <= 3 and name == str(int(name))


def is_skewed(numbers: np.ndarray) -> bool:
    """Whether a few large values would squeeze the rest into one colour of a linear scale."""
    known = numbers[np.isfinite(numbers)]
    return bool(len(known) and known.min() > 0 and known.max() > 5 * np.median(known))

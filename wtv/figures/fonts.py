"""Fonts for the characters that Matplotlib's own font lacks, such as Chinese or Japanese ones."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from matplotlib.ft2font import FT2Font

USUAL_FAMILY = "DejaVu Sans"  # it comes with Matplotlib


def add_missing_fonts(figure: "Figure") -> None:
    """Let the figure's texts fall back on installed fonts that have all of their characters."""
    from matplotlib.text import Text

    texts = figure.findobj(Text)
    characters = {character for text in texts for character in text.get_text()}
    unusual = sorted(each for each in characters if each.isprintable() and not each.isascii())
    families = dict.fromkeys(_family_with(character) for character in unusual)
    fallbacks = [family for family in families if family != USUAL_FAMILY]
    if fallbacks:
        for text in texts:
            text.set_fontfamily([USUAL_FAMILY, *fallbacks])


@cache
def _family_with(character: str) -> str:
    from matplotlib import font_manager

    if _font(font_manager.findfont(USUAL_FAMILY)).get_char_index(ord(character)):
        return USUAL_FAMILY
    for path in _installed_fonts():
        try:
            if _font(path).get_char_index(ord(character)):
                return _registered(path)
        except (OSError, RuntimeError):  # a damaged font, or one of bitmaps, as for emoji
            continue
    return USUAL_FAMILY


def _font(path: str) -> "FT2Font":
    from matplotlib import font_manager

    return font_manager.get_font(path)


@cache
def _installed_fonts() -> list[str]:
    """Regular sans-serif fonts first. Matplotlib's own list misses those installed after it."""

    from matplotlib import font_manager

    def preference(path: str) -> tuple[bool, bool, str]:
        name = Path(path).name.lower()
        return "sans" not in name, "regular" not in name, name

    return sorted(font_manager.findSystemFonts(), key=preference)


@cache
def _registered(path: str) -> str:
    from matplotlib import font_manager

    font_manager.fontManager.addfont(path)
    return _font(path).family_name

"""One HTML file from a list of sections. It loads nothing, and all that it is given stays text."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from matplotlib.figure import Figure

from wtv.figures.narrow import PHONE_WIDTH, narrowed
from wtv.figures.style import render
from wtv.io.files import PathLike, replacing
from wtv.report import bundle
from wtv.report.dossiers import dossier_data
from wtv.report.section import Section as Section
from wtv.report.section import Summary
from wtv.report.tables import table_html

MOST_HEADLINES = 6  # more would not fit the first screen
PIXELS_AN_INCH = 96  # as CSS counts them
PHONE = "(max-width: 36rem)"


@dataclass(frozen=True)
class Explorer:
    """The interactive map: the words around it, and the data that its scripts read."""

    section: Section
    data: Mapping[str, Any]


def write_page(
    path: PathLike,
    title: str,
    sections: Sequence[Section],
    *,
    facts: Mapping[str, str] | None = None,
    source: str = "",
    explorer: Explorer | None = None,
    before: Sequence[Section] = (),
    summary: Summary | None = None,
    overwrite: bool = False,
) -> None:
    """Write `before`, then the map, then `sections`.

    `facts` stand under the title. `source` is a sentence that ends every saved chart's caption.
    The names of saved charts and tables start with `title`, so it should name model and data.
    """
    parts = [*before, explorer.section, *sections] if explorer else [*before, *sections]
    dossiers = [dossier for section in parts for dossier in section.dossiers]
    openable = {str(dossier.id) for dossier in dossiers}
    scripts = bundle.scripts(with_map=explorer is not None)
    links = "".join(_link(number, section) for number, section in enumerate(parts))
    told = _facts(facts or {})
    first_screen = _summary(summary) + told if summary else told + _headlines(parts)
    lines = [
        _head(title, scripts),
        f'<body data-source="{escape(source or title + ".")}">',
        f"<header><h1>{escape(title)}</h1>{first_screen}</header>",
        f"<nav><div>{links}</div></nav>",
        "<main>",
    ]
    for number, section in enumerate(parts):
        is_map = explorer is not None and section is explorer.section
        lines += [
            f'<section id="s{number}"><h2>{escape(section.title)}</h2>',
            _findings(section),
            bundle.asset("map.html") if is_map else "",
            _evidence(section, openable),
            "</section>",
        ]
    lines += [
        "</main>",
        bundle.asset("dossier.html"),
        bundle.data_element("data", explorer.data if explorer else None),
        bundle.data_element("dossier-data", dossier_data(dossiers)),
        *(f"<script>{script}</script>" for script in scripts),
        "</body></html>",
    ]
    with replacing(path, overwrite) as draft:
        draft.write_bytes("\n".join(lines).encode(errors="replace"))


def _head(title: str, scripts: Sequence[str]) -> str:
    return f"""<!doctype html><html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{bundle.security_policy(scripts)}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,"><title>{escape(title)}</title>
{bundle.licences()}
<style>{bundle.style()}</style></head>"""


def _link(number: int, section: Section) -> str:
    return f'<a href="#s{number}" data-section="s{number}">{escape(section.title)}</a>'


def _facts(facts: Mapping[str, str]) -> str:
    return f'<dl class="facts">{_terms(facts)}</dl>'


def _terms(texts: Mapping[str, str]) -> str:
    return "".join(
        f"<dt>{escape(name)}</dt><dd>{escape(text)}</dd>" for name, text in texts.items()
    )


def _summary(summary: Summary) -> str:
    return (
        f'<div class="headlines"><h2>{escape(summary.question)}</h2>'
        f'<p class="answer">{escape(summary.answer)}</p><dl>{_terms(summary.rows)}</dl></div>'
    )


def _headlines(sections: Sequence[Section]) -> str:
    items = [
        f"<dt>{_link(number, section)}</dt><dd>{escape(section.findings[0])}</dd>"
        for number, section in enumerate(sections)
        if section.headline and section.findings
    ]
    if not items:
        return ""
    shown = "".join(items[:MOST_HEADLINES])
    return f'<div class="headlines"><h2>What was found</h2><dl>{shown}</dl></div>'


def _findings(section: Section) -> str:
    html = ""
    if section.findings:
        main, *others = map(escape, section.findings)
        html += f'<p class="finding">{main}</p>'
        if others:
            html += f'<ul class="finding">{"".join(f"<li>{each}</li>" for each in others)}</ul>'
    if section.note:
        html += f'<p class="note">{escape(section.note)}</p>'
    return html


def _evidence(section: Section, openable: Container[str]) -> str:
    """The figure with the reading beside it, and the tables."""
    html = ""
    if section.reading:
        html = f'<p class="reading"><b>How to read it.</b> {escape(section.reading)}</p>'
    has_figure = section.figure is not None
    if has_figure:
        html = f'<div class="beside">{_figure(section)}{html}</div>'
    return html + "".join(table_html(table, has_figure, openable) for table in section.tables)


def _figure(section: Section) -> str:
    assert section.figure is not None
    explanation = section.caption or " ".join([*section.findings[:1], section.reading])
    title = section.title if section.title.endswith(("?", ".")) else f"{section.title}."
    width = round(section.figure.get_figwidth() * PIXELS_AN_INCH)
    picture = f'<img alt="{escape(section.title)}" style="--width: {width}px" '
    picture += f'src="{_as_address(section.figure)}">'
    if section.figure.get_figwidth() > PHONE_WIDTH:
        narrow = _as_address(narrowed(section.figure))
        picture = f'<source media="{PHONE}" srcset="{narrow}">{picture}'
    shown = f"<figcaption>{escape(section.caption)}</figcaption>" if section.caption else ""
    return (
        f'<figure data-name="{escape(section.title)}" '
        f'data-caption="{escape(title)} {escape(explanation)}">'
        f'<picture class="chart">{picture}</picture>{shown}</figure>'
    )


def _as_address(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + bundle.as_base64(render(figure, "svg"))

"""One HTML file from a list of sections. It loads nothing, and all that it is given stays text."""

import base64
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from wtv.figures.style import render
from wtv.io.export import plain
from wtv.io.files import PathLike, replacing
from wtv.report.dossiers import Dossier

ASSETS = Path(__file__).parent / "assets"
OPEN_ROWS = 25  # a longer table is folded
MOST_ROWS = 5000


@dataclass(frozen=True)
class Section:
    """A part of the page. Every field is plain text or data, never markup."""

    title: str
    reading: str  # how to read it, in a sentence or two
    table: pd.DataFrame | Sequence[pd.DataFrame] | None = None  # a column `problem` is typeset
    figure: Figure | None = None
    note: str = ""  # what this run left out
    findings: Sequence[str] = ()  # what it found, the main sentence first
    headline: bool = True  # whether the first finding also stands on the page's first screen
    caption: str = ""  # of the figure; without one, the title and `reading` serve
    dossiers: Sequence[Dossier] = ()  # opened from the tables' column `id`, and from the map


def write_page(
    path: PathLike,
    title: str,
    sections: Sequence[Section],
    *,
    subtitle: str = "",
    explorer: Mapping[str, Any] | None = None,
    before: Sequence[Section] = (),
    overwrite: bool = False,
) -> None:
    """Write `before`, then the map that `explorer` describes, then `sections`."""
    parts = [(s.title, _section(s)) for s in before]
    parts += [("Map", _asset("map.html"))] if explorer else []
    parts += [(s.title, _section(s)) for s in sections]
    scripts = [_asset(name) for name in ("katex/katex.min.js", "typeset.js")]
    scripts += [_asset("map.js")] if explorer else []
    allowed = " ".join(f"'sha256-{_base64(hashlib.sha256(s.encode()).digest())}'" for s in scripts)
    # With no `<` left, no text can close the element that holds the data.
    data = json.dumps(plain(explorer), separators=(",", ":"), default=str).replace("<", "\\u003c")
    lines = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; img-src data:; '
        f"font-src data:; style-src 'unsafe-inline'; script-src {allowed}\">",
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<link rel="icon" href="data:,"><title>{escape(title)}</title>',
        f"<!-- Mathematics is typeset by KaTeX.\n{_asset('katex/LICENSE')}-->",
        f"<style>{_katex_style()}\n{_asset('page.css')}</style></head><body>",
        f"<header><h1>{escape(title)}</h1><p>{escape(subtitle)}</p><nav>",
        *(f'<a href="#s{n}">{escape(name)}</a>' for n, (name, _) in enumerate(parts)),
        "</nav></header><main>",
        *(
            f'<section id="s{n}"><h2>{escape(name)}</h2>{body}</section>'
            for n, (name, body) in enumerate(parts)
        ),
        f'</main><script id="data" type="application/json">{data}</script>',
        *(f"<script>{script}</script>" for script in scripts),
        "</body></html>",
    ]
    with replacing(path, overwrite) as draft:
        draft.write_bytes("\n".join(lines).encode(errors="replace"))


def _asset(name: str) -> str:
    return (ASSETS / name).read_text(encoding="utf-8")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _katex_style() -> str:
    """KaTeX's style sheet with the fonts that wtv ships inside it, and without the others."""

    def embed(rule: re.Match[str]) -> str:
        font = ASSETS / "katex" / f"{rule[2]}.woff2"
        if not font.exists():
            return ""
        return f"{rule[1]}src:url(data:font/woff2;base64,{_base64(font.read_bytes())})}}"

    face = r"(@font-face\{[^}]*?)src:url\(fonts/([\w-]+)\.woff2\)[^}]*\}"
    return re.sub(face, embed, _asset("katex/katex.min.css"))


def _section(section: Section) -> str:
    parts = [f'<p class="reading">{escape(section.reading)}</p>']
    if section.note:
        parts.append(f'<p class="note">{escape(section.note)}</p>')
    if section.figure is not None:
        source = "data:image/svg+xml;base64," + _base64(render(section.figure, "svg"))
        parts.append(f'<img alt="{escape(section.title)}" src="{source}">')
    tables = [section.table] if isinstance(section.table, pd.DataFrame) else section.table or []
    return "\n".join(parts + [_table(table) for table in tables if len(table)])


def _table(table: pd.DataFrame) -> str:
    numeric = [pd.api.types.is_numeric_dtype(dtype) for dtype in table.dtypes]
    kinds = [
        "number" if is_number else "math" if name == "problem" else "text"
        for name, is_number in zip(table.columns, numeric, strict=True)
    ]
    head = "".join(
        f'<th class="{"number" if is_number else "text"}">{escape(str(name))}</th>'
        for name, is_number in zip(table.columns, numeric, strict=True)
    )
    rows = [
        "".join(f'<td class="{k}">{escape(_cell(v))}</td>' for k, v in zip(kinds, row, strict=True))
        for row in table.head(MOST_ROWS).itertuples(index=False)
    ]
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    html = f'<div class="table"><table><thead><tr>{head}</tr></thead>{body}</table></div>'
    if len(table) <= OPEN_ROWS:
        return html
    shown = f"the first {MOST_ROWS:,} of " * (len(table) > MOST_ROWS)
    return f"<details><summary>Table: {shown}{len(table):,} rows</summary>{html}</details>"


def _cell(value: Any) -> str:
    value = plain(value)
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{round(value, 4) + 0:.3g}"
    if isinstance(value, list):
        return ", ".join(map(_cell, value))
    return "–" if value is None else str(value)

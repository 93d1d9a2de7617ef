"""The scripts, styles and data that travel inside the page."""

import base64
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ASSETS = Path(__file__).parent / "assets"
LIBRARIES = {"katex": "Mathematics is typeset by KaTeX.", "d3": "Zoom and scales are D3's."}
# They share one scope, and each uses only those before it.
PAGE_SCRIPTS = ("dom", "address", "typeset", "tables", "plot", "save", "dossiers")
MAP_SCRIPTS = ("map-data", "map-view", "map-paint", "map-save", "map-panels", "map-controls")


def asset(name: str) -> str:
    return (ASSETS / name).read_text(encoding="utf-8")


def as_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def scripts(with_map: bool) -> list[str]:
    own = PAGE_SCRIPTS + MAP_SCRIPTS if with_map else PAGE_SCRIPTS
    libraries = [asset(f"{name}/{name}.min.js") for name in LIBRARIES]
    return libraries + [asset(f"js/{name}.js") for name in own]


def security_policy(allowed: Sequence[str]) -> str:
    """A policy under which the page makes no request, and runs only the `allowed` scripts."""
    digests = [hashlib.sha256(script.encode()).digest() for script in allowed]
    sources = " ".join(f"'sha256-{as_base64(digest)}'" for digest in digests)
    return (
        "default-src 'none'; img-src data: blob:; font-src data:; style-src 'unsafe-inline'; "
        f"script-src {sources}"
    )


def licences() -> str:
    notices = [f"{purpose}\n{asset(f'{name}/LICENSE')}" for name, purpose in LIBRARIES.items()]
    return "<!-- " + "\n".join(notices) + "-->"


def style() -> str:
    """The page's style sheet, and KaTeX's with those of its fonts that wtv ships inside it."""

    def embed(rule: re.Match[str]) -> str:
        font = ASSETS / "katex" / f"{rule[2]}.woff2"
        if not font.exists():
            return ""
        return f"{rule[1]}src:url(data:font/woff2;base64,{as_base64(font.read_bytes())})}}"

    face = r"(@font-face\{[^}]*?)src:url\(fonts/([\w-]+)\.woff2\)[^}]*\}"
    return re.sub(face, embed, asset("katex/katex.min.css")) + "\n" + asset("page.css")


def data_element(name: str, data: Any) -> str:
    """`data`, which holds only what JSON can, for the scripts to read."""
    text = json.dumps(data, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    text = text.replace("<", "\\u003c")  # with no `<` left, no text can close the element
    return f'<script id="{name}" type="application/json">{text}</script>'

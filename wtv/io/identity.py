"""What makes two runs the same run. Every result that is resumed or reused is checked here."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from wtv.errors import WtvError, listing
from wtv.io.files import PathLike

# Parts whose values are digests, as a message names them. The others are short enough to show.
HASHED = {
    "input": "the input (its rows, --column or --limit)",
    "weights": "the model's weights or configuration",
    "adapter": "the adapter",
    "prompt": "the prompt (--prompt, --system, --template, --template-args or a limit on tokens)",
    "steering": "the steering or ablation",
    "tokens": "the tokenizer's output",
    "tokenizer": "the tokenizer or its chat template",
}
LABELS = {"served": "model", "loaded": "model that the server has loaded"}
# Not every released file records these. A file without one does not differ in it.
OPTIONAL = ("tokenizer", "loaded")


def digest(value: Any) -> str:
    """The SHA-256 of anything that JSON can hold."""
    text = json.dumps(value, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


@dataclass(frozen=True)
class Identity:
    """All that decides a run's results. Batch sizes, devices and workers only round them.

    A local model fills the first four parts, and an endpoint `server` and `served`.
    """

    weights: str | None = None  # the fingerprint, which covers the adapter too
    adapter: str | None = None
    quantization: str | None = None
    precision: str | None = None
    server: str | None = None
    served: str | None = None  # the model's name at that server
    tokenizer: str | None = None
    prompt: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)

    def with_settings(self, **settings: Any) -> "Identity":
        return replace(self, settings={**self.settings, **settings})

    @property
    def parts(self) -> dict[str, Any]:
        """The parts that are set, flat, and as JSON gives them back. This is what files store."""
        named = {part.name: getattr(self, part.name) for part in fields(self)}
        settings = named.pop("settings")
        given = {name: value for name, value in (named | settings).items() if value is not None}
        return json.loads(json.dumps(given))

    def key(self, item: Any = None) -> str:
        """A name for what this run makes of one item."""
        return digest([self.parts, item])

    def differences(self, stored: Mapping[str, Any]) -> list[str]:
        """How this run differs from the one whose `parts` were stored, in words."""
        parts = self.parts
        names = [name for name in {**parts, **stored} if parts.get(name) != stored.get(name)]
        names = [name for name in names if name in stored or name not in OPTIONAL]
        if names != ["tokens"]:  # they follow from the other parts
            names = [name for name in names if name != "tokens"]
        return [_difference(name, stored.get(name), parts.get(name)) for name in names]

    def require_same(self, stored: Mapping[str, Any], path: PathLike) -> None:
        """Refuse to add to `path`, which holds the results of another run."""
        if found := self.differences(stored):
            raise WtvError(
                f"{path} comes from a run that differs in {', and in '.join(found)}. "
                "Choose another --out, or replace it with --overwrite."
            )


def stored_parts(
    file: Path, results: Sequence[str], run: str, key: str | None = None
) -> dict[str, Any]:
    """The `parts` in a folder's JSON `file`, or under its `key`. A stranger's folder is refused."""
    try:
        stored = json.loads(file.read_bytes())
        return dict(stored[key] if key else stored)
    except (FileNotFoundError, ValueError, TypeError, KeyError) as error:
        raise WtvError(
            f"{file.parent} holds {listing(results)}, but no {run}. Choose another --out, or "
            "replace them with --overwrite."
        ) from error


def _difference(name: str, then: Any, now: Any) -> str:
    if name in HASHED:
        return HASHED[name]
    return f"the {LABELS.get(name, name)} ({_shown(then)} there, {_shown(now)} now)"


def _shown(value: Any) -> Any:
    return "none" if value is None else value

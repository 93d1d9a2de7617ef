"""Whose states and answers a report shows, and of which problems."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import pandas as pd

from wtv.analysis.info import summary
from wtv.errors import listing
from wtv.labels.load import Labels
from wtv.layers import describe
from wtv.report.section import Section, titled
from wtv.store.origin import Origin
from wtv.store.reader import Dump

POOL_MEANINGS = {
    "mean": "the mean over each problem's tokens",
    "last": "each prompt's last token",
    "response_mean": "the mean over each response's tokens",
    "response_last": "each response's last token",
}


@dataclass(frozen=True)
class Subject:
    dump: Dump
    labels: Labels
    pool: str
    layers: Sequence[str]

    @property
    def model(self) -> str:
        return str(self.dump.attrs["model"])

    @property
    def data(self) -> str:
        attrs = self.dump.attrs
        return str(attrs.get("input_name") or attrs.get("imported_from") or self.dump.path.name)

    @property
    def title(self) -> str:
        return f"{_last_part(self.model)} on {self.data}"

    @property
    def source(self) -> str:
        """A sentence for the captions of saved charts."""
        is_folder = PurePath(self.model).is_absolute()
        model = _last_part(self.model) if is_folder else self.model
        return f"Hidden states of {model} on {self.data}."

    @property
    def facts(self) -> dict[str, str]:
        problems = "1 problem" if len(self.dump) == 1 else f"{len(self.dump):,} problems"
        meaning = POOL_MEANINGS.get(self.pool, f"the pool {self.pool}")
        layers = "layer" if len(self.layers) == 1 else "layers"
        facts = {
            "Model": self.model,
            "Data": f"{self.data}, {problems}",
            "States": f"{meaning}, at {layers} {describe(list(self.layers))}",
        }
        if self.labels.graded:
            facts["Answers"] = "; ".join(map(self._whose, self.labels.graded))
        return facts

    @property
    def verdict_note(self) -> str:
        """Whose answers `correct` and `verdict` judge, unless they are the model's own."""
        first = next(iter(self.labels.graded), None)
        if first is None or self._is_the_model(first):
            return ""
        return f"The verdicts are on answers {self._whose(first)}."

    def _is_the_model(self, name: str) -> bool:
        """A run that does not say who answered counts only if it has the model's name."""
        rows, states = self.labels.graded[name], Origin.of_dump(self.dump)
        runs = Origin.of_rows(rows, "the answers") or [Origin("the answers", name)]
        return all(run.is_same_model(replace(states, model=self.model)) for run in runs)

    def _whose(self, name: str) -> str:
        if self._is_the_model(name):
            return f"by {name}"
        if "model" not in self.labels.graded[name]:
            return f"in {name}, which does not say who answered"
        return f"by {name}, not by the model whose states are shown"

    def provenance(self, settings: dict[str, Any], published: Sequence[str]) -> Section:
        facts = {"dump": self.dump.path.name, **summary(self.dump), **settings}
        facts["columns"] = listing(published, len(published))
        facts["extraction_options"] = self.dump.attrs.get("options")
        facts["imported_from"] = self.dump.attrs.get("imported_from")
        rows = [
            (name.replace("_", " "), json.dumps(value) if isinstance(value, dict) else value)
            for name, value in facts.items()
            if value not in (None, [], "")
        ]
        table = pd.DataFrame(rows, columns=["property", "value"])
        return Section(
            "Provenance",
            "A dump is the file of hidden states behind this page. Dumps with the same "
            "fingerprint share their input, weights, prompt, layers, pools and precision.",
            titled(table, "The run's settings and versions"),
            findings=[f"{self.source} Their fingerprint starts with {facts['fingerprint'][:12]}."],
            headline=False,
        )


def _last_part(model: str) -> str:
    """A hub name without its owner, or a folder without its path."""
    return PurePath(model).name or model

"""The one check of origin: whose states, verdicts, scores or directions these are."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from wtv.errors import WtvError
from wtv.messages import log
from wtv.problems.derive import unpacked
from wtv.problems.keys import id_key

if TYPE_CHECKING:
    import pandas as pd

    from wtv.store.reader import Dump


@dataclass(frozen=True)
class Origin:
    """The model and the pool behind a file. An unrecorded field is None, and matches any."""

    what: str  # in the plural, for a sentence: "the answers in graded.jsonl"
    model: str | None = None
    weights: str | None = None  # the fingerprint, or its first digits
    pool: str | None = None

    @classmethod
    def of_dump(cls, dump: "Dump", pool: str | None = None) -> "Origin":
        model, weights = dump.attrs["model"], dump.attrs["identity"].get("weights")
        if model == PurePath(dump.attrs.get("imported_from", "")).stem:
            model = None  # vectors that were imported without --model go by their file's name
        return cls(f"the states in {dump.path.name}", model, weights, pool)

    @classmethod
    def of_rows(cls, rows: "pd.DataFrame", what: str) -> list["Origin"]:
        """Each model that a table names: by `model`, and by `weights`, alone or in `settings`."""
        cells = rows.reindex(columns=["model", "weights", "settings"]).to_numpy(object)
        found = [
            cls(what, id_key(model) or None, _weights(weights, settings))
            for model, weights, settings in {repr(row): row for row in cells.tolist()}.values()
        ]
        return [each for each in dict.fromkeys(found) if each.model or each.weights]

    def is_same_model(self, other: "Origin") -> bool:
        """The weights decide where both are recorded, and else the names."""
        if self.weights and other.weights:
            return self.weights.startswith(other.weights) or other.weights.startswith(self.weights)
        # A server may call `Qwen/Qwen3-8B` just `Qwen3-8B`, but `a/final` is not `b/final`.
        ours, theirs = (PurePath(each.model or "").parts[::-1] for each in (self, other))
        return all(one == another for one, another in zip(ours, theirs, strict=False))

    def difference(self, other: "Origin") -> str | None:
        """A sentence on how the two differ, or None if they are not known to."""
        subject = self.what[0].upper() + self.what[1:]
        if not self.is_same_model(other):
            ours, theirs = self.model or "one model", other.model or "another model"
            weights = ", which has other weights" if self.weights and other.weights else ""
            if ours == theirs:
                theirs = "another checkpoint of that name"
            return f"{subject} come from {ours}, but {other.what} from {theirs}{weights}."
        if self.pool and other.pool and self.pool != other.pool:
            return f"{subject} come from the pool {self.pool}, but {other.what} from {other.pool}."
        return None

    def note(self, other: "Origin") -> list[str]:
        """Warn of a difference that may be intended, and return it as a finding."""
        if difference := self.difference(other):
            log.warning(difference)
        return [difference] if difference else []

    def require_same_model(self, other: "Origin", advice: str) -> None:
        """Refuse data, such as a direction, that mean nothing in another model."""
        if not self.is_same_model(other):
            raise WtvError(f"{self.difference(other)} {advice}")


def _weights(own: Any, settings: Any) -> str | None:
    settings = unpacked(settings)
    found = settings.get("weights") if isinstance(settings, Mapping) else own
    is_fingerprint = isinstance(found, str) and len(found) >= 8 and found.isalnum()
    return found if is_fingerprint else None

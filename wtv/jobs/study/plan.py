"""What a study was asked to do: its problems, its models and its options."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from wtv.engine.text.prompts import PromptStyle
from wtv.io.identity import digest
from wtv.jobs.asking import with_reasoning_effort
from wtv.jobs.forcing.cues import require_room
from wtv.jobs.handle.base import ModelHandle
from wtv.jobs.sequences import Sequences, problem_sequences
from wtv.layers import LayerSpec, select_layers
from wtv.options import Device, Sampling
from wtv.problems.names import role_of
from wtv.problems.table import Problems
from wtv.problems.variants import Variants
from wtv.store.tables import table_digest


@dataclass(frozen=True)
class AuditOptions:
    unseen: Problems | None
    reference_model: ModelHandle | None
    parts: list[str]
    completion_tokens: int


@dataclass(frozen=True)
class Plan:
    """All stages share one handle, so the model is loaded once."""

    given: Problems
    made: Variants
    model: ModelHandle
    style: PromptStyle  # with the instruction that `wtv solve` would add
    sampling: Sampling
    samples: int
    seed: int
    judge: ModelHandle | None
    audit: AuditOptions
    cue: str | None
    layers: LayerSpec
    skipped: frozenset[str]  # stages
    device: Device

    @property
    def wording(self) -> str:
        """The user's turn, as a template."""
        return f"{self.style.before}{{problem}}{self.style.after}"

    @cached_property
    def rows(self) -> Problems:
        """The originals and their variants, with the input's other columns."""
        return self.with_own_columns(self.made.problems)

    def with_own_columns(self, problems: Problems) -> Problems:
        """A variant that is not in the input has the cells of its original."""
        own = self._own_columns
        first = {text: row for row, text in reversed(list(enumerate(self.given.texts)))}
        pairs = zip(problems.texts, problems.cells("original"), strict=True)
        rows = [first.get(text, first.get(original, -1)) for text, original in pairs]
        table = pd.concat([problems.table, own.reindex(rows).reset_index(drop=True)], axis=1)
        return replace(problems, table=table)

    @cached_property
    def _own_columns(self) -> pd.DataFrame:
        """Those that the table of variants lacks. None of them may gain a role there."""
        used = [*self.given.roles.values(), *self.made.table]
        table = self.given.table.drop(columns=used, errors="ignore").reset_index(drop=True)
        return table.astype(object).rename(
            columns=lambda name: f"input_{name}" if role_of(name) else name
        )

    def settings(self) -> dict[str, Any]:
        """All that decides a result. This opens every model, and so refuses a mistyped one."""
        style, audit, own = self.style, self.audit, self._own_columns
        prompt = digest([style.mode, style.system, self.wording, style.template_args])
        sampling = asdict(self.sampling)
        del sampling["extra_body"]
        identity = replace(self.model.identity, prompt=prompt).with_settings(
            data=Path(self.given.name).name or "a table",
            input=digest([table_digest(self.made.table), table_digest(self.made.originals.table)]),
            columns=table_digest(own)[:12] if own.shape[1] else None,
            layers=self.layers if isinstance(self.layers, str | int) else list(self.layers),
            samples=self.samples,
            seed=self.seed,
            **sampling,
            judge=_fingerprint(self.judge),
            unseen=audit.unseen and table_digest(audit.unseen.table)[:12],
            reference_model=_fingerprint(audit.reference_model),
            parts=sorted(audit.parts),
            completion_tokens=audit.completion_tokens,
            cue=self.cue,
        )
        return identity.parts

    @property
    def local_style(self) -> PromptStyle:
        """The style with the reasoning effort, which a tokenizer takes as a template's variable."""
        return with_reasoning_effort(self.style, self.model.tokenizer, self.sampling)

    @cached_property
    def prompts(self) -> Sequences:
        return problem_sequences(self.made.problems, self.model.tokenizer, self.local_style)

    def require_room(self) -> None:
        """Refuse now, and not after hours of generation, a problem that no cue can follow."""
        if not self.skipped >= {"lens", "trace"}:
            require_room(self.prompts, self.model.tokenizer, self.model.context, self.cue)

    def require_start(self) -> None:
        """Raise now what would stop a later stage: bad weights, ids or layers."""
        if self.model.source is None:
            return
        model = self.model.source.load()
        model.check_ids(self.prompts.tokens.ids)
        available = model.anatomy.layers
        names = select_layers(self.layers, available, len(available) - 2, parts=True)
        model.anatomy.find_parts(names, model.device)


def _fingerprint(model: ModelHandle | None) -> str | None:
    return None if model is None else model.model_identity.key()[:12]

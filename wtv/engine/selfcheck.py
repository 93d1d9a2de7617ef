"""The self-check: a fast path must give the states and logits that the plain model gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import sqrt

import numpy as np
import torch
from torch import Tensor

from wtv.engine.forward.batch import ForwardPath
from wtv.engine.forward.packed import Packed
from wtv.engine.forward.padded import Padded
from wtv.engine.model.checkpoint import quiet
from wtv.engine.model.loading import Model
from wtv.engine.tuning import swap
from wtv.engine.tuning.fallback import Unfit
from wtv.engine.tuning.swap import without_cudnn_attention
from wtv.layers import block_of
from wtv.problems.tokens import Tokens, ranges

# Two rows make a batch, so the second shares within its batch, and the third across batches.
LENGTHS = (11, 6, 8)
SHARED = 3
ROWS_A_BATCH = 2
# For the median token of a row. Rounding alone moves 16-bit states by a few percent.
STATE_TOLERANCE = {torch.float32: 3e-5, torch.bfloat16: 6e-2, torch.float16: 1e-2}
# Rounding grows with the root of the depth, to 6% after 32 random blocks in bfloat16. Past this
# many blocks the tolerance grows with it, and the first block is held to the narrow one.
SHALLOW = 6

STEPS = 3
# For the median step of the worst row. In bfloat16, rounding alone moves the logits of 30 blocks
# by 0.03 to 0.06 of their spread.
LOGIT_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15, torch.float16: 2e-2}


@dataclass(frozen=True)
class StateCheck:
    tokens: Tokens
    expected: dict[str, Tensor]  # by layer, from each row alone with eager attention
    tolerances: dict[str, float]

    @classmethod
    def of(cls, model: Model, layers: Sequence[str], rows: Tokens) -> "StateCheck":
        depths = {layer: model.anatomy.layers.index(block_of(layer)) for layer in layers}
        if max(depths.values()) > SHALLOW:
            depths["0"] = 1
        narrow = STATE_TOLERANCE.get(model.dtype, STATE_TOLERANCE[torch.float32])
        tolerances = {name: narrow * max(1, sqrt(n / SHALLOW)) for name, n in depths.items()}
        with swap.attention(model, "eager"):
            expected = _states(Padded(model, list(depths), "one row"), rows)
        return cls(rows, expected, tolerances)

    def require_same(self, path: Packed | Padded) -> None:
        for layer, got in _states(replace(path, layers=list(self.expected)), self.tokens).items():
            want = self.expected[layer]
            errors = (got - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-30)
            # Where the plain model overflows, the run itself will say so, naming the problem.
            errors = errors.where(want.isfinite().all(dim=1), 0).nan_to_num(torch.inf)
            for row in errors.split(self.tokens.lengths.tolist()):
                error = row[SHARED:].median()
                if error > self.tolerances[layer]:
                    raise Unfit(f"layer {layer} differs from the plain model by {error:.1e}")


def short_rows(model: Model, tokens: Tokens) -> Tokens:
    """Rows drawn from the run's own ids. Pad ids are left out: some models skip them."""
    ids = np.unique(tokens.ids[:4096])
    usable = ids[ids != getattr(model.config, "pad_token_id", None)]
    if len(usable) < max(LENGTHS):  # rows of so few ids might all be alike
        vocabulary = model.trunk.get_input_embeddings().weight.shape[0]
        usable = np.arange(vocabulary // 8, vocabulary // 2)
    draw = np.random.default_rng(0).choice(usable, (len(LENGTHS), max(LENGTHS)))
    draw[1:, :SHARED] = draw[0, :SHARED]
    draw = draw[:, : model.context]
    return Tokens.join([row[:length] for row, length in zip(draw, LENGTHS, strict=True)])


def _states(path: ForwardPath, tokens: Tokens) -> dict[str, Tensor]:
    """By layer, (tokens, width) in float32 on the host."""
    parts: dict[str, list[Tensor]] = {}

    def keep(layer: str, states: Tensor) -> None:
        parts.setdefault(layer, []).append(batch.gather(states))

    lineup = path.line_up(tokens, np.arange(len(tokens)))
    start = 0
    while start < len(tokens):
        stop = start + int(np.isfinite(lineup.costs(start, start + ROWS_A_BATCH)).sum())
        batch = lineup.batch(start, stop)
        batch.run(keep)
        start = stop
    as_given = np.argsort(ranges(tokens.offsets[lineup.order], tokens.lengths[lineup.order]))
    return {layer: torch.cat(states).cpu().float()[as_given] for layer, states in parts.items()}


@dataclass(frozen=True)
class LogitCheck:
    """After a row's prompt, each step takes the row's next token, whatever the logits say."""

    rows: list[list[int]]
    expected: Tensor  # (rows, steps, vocabulary) float32, on the host
    tolerance: float
    steps: int = STEPS

    @classmethod
    def of(cls, model: Model, prompt_lengths: Sequence[int]) -> "LogitCheck":
        """All rows begin like the first, and each goes its own way before its prompt ends."""
        size = min(len(model.tokenizer), model.module.get_input_embeddings().num_embeddings)
        generator = torch.Generator().manual_seed(0)
        rows: list[list[int]] = []
        expected = []
        for length in prompt_lengths:
            length = min(length, (model.context or length + STEPS) - STEPS)
            row = torch.randint(size // 8, size // 2, (length + STEPS - 1,), generator=generator)
            shared = rows[0][: length - 2] if rows else []
            rows.append(shared + row.tolist()[len(shared) :])
            ids = torch.tensor(rows[-1:], device=model.device)
            with quiet(), without_cudnn_attention():
                logits = model.module(input_ids=ids, use_cache=False).logits
            expected.append(logits[0, -STEPS:].float().cpu())
        tolerance = LOGIT_TOLERANCE.get(model.dtype, LOGIT_TOLERANCE[torch.float32])
        return cls(rows, torch.stack(expected), tolerance)

    @property
    def prompts(self) -> list[list[int]]:
        return [row[: len(row) - self.steps + 1] for row in self.rows]

    def require_same(self, logits: Tensor) -> None:
        """`logits` may leave out the first rows."""
        expected = self.expected[-len(logits) :]
        # Some models forbid tokens with -inf. Where the plain model overflows, the run says so.
        usable = expected.isfinite()
        differences = (logits.float().cpu() - expected).where(usable, 0)
        # Logits can share a large offset, which says nothing and would hide a difference.
        spread = expected.where(usable, 0).std(dim=2).clamp(min=1e-30)
        errors = (differences.std(dim=2) / spread).nan_to_num(torch.inf)
        error = errors.median(dim=1).values.max()
        if error > self.tolerance:
            raise Unfit(f"its logits differ from the plain model's by {error:.1e}")

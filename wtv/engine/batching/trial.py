"""A few short rows and the plain model's logits for them, which a way of decoding must match."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from wtv.engine.model.checkpoint import quiet
from wtv.engine.model.loading import Model
from wtv.engine.tuning.fallback import Unfit
from wtv.engine.tuning.swap import without_cudnn_attention

STEPS = 3
# For the median step of the worst row. In bfloat16, rounding alone moves the logits of 30 blocks
# by 0.03 to 0.06 of their spread.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15, torch.float16: 2e-2}


@dataclass(frozen=True)
class Trial:
    """After a row's prompt, each step takes the row's next token, whatever the logits say."""

    rows: list[list[int]]
    expected: Tensor  # (rows, steps, vocabulary) float32, on the host
    tolerance: float
    steps: int = STEPS

    @classmethod
    def of(cls, model: Model, prompt_lengths: Sequence[int]) -> "Trial":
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
        tolerance = TOLERANCE.get(model.dtype, TOLERANCE[torch.float32])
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

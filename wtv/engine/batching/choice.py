"""Choose the fastest path that gives what the plain model gives for each row alone."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from wtv.engine.batching import attention
from wtv.engine.batching.attention import Unpackable
from wtv.engine.batching.batch import ForwardPath
from wtv.engine.batching.packed import Packed, require_no_leak, require_packable
from wtv.engine.batching.padded import Mixing, Padded
from wtv.engine.model.loading import Model
from wtv.engine.tuning import compiling, products, swap
from wtv.problems.tokens import Tokens, ranges

log = logging.getLogger(__name__)

SAMPLE_PREFIX = 3
SAMPLE_LENGTHS = (11, 6, 8)
WARM_UP_TOKENS = 4096
# For the median token of the worst layer. Rounding alone moves 16-bit states by a few percent.
TOLERANCE = {torch.float32: 3e-5, torch.bfloat16: 6e-2, torch.float16: 1e-2}


class _Differs(Exception):
    pass


@dataclass(frozen=True)
class _Sample:
    """A few short rows with a common prefix, and their states from the plain forward pass."""

    tokens: Tokens
    expected: dict[str, Tensor]
    tolerance: float

    @classmethod
    def of(cls, model: Model, layers: Sequence[str], rows: Tokens) -> "_Sample":
        with swap.attention(model, "eager"):
            expected = _states(Padded(model, layers, "one row"), rows)
        return cls(rows, expected, TOLERANCE.get(model.dtype, TOLERANCE[torch.float32]))

    def require_same(self, path: ForwardPath) -> None:
        for layer, got in _states(path, self.tokens).items():
            want = self.expected[layer]
            errors = (got - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-30)
            # Where the plain model overflows, the run itself will say so, naming the problem.
            errors = errors.where(want.isfinite().all(dim=1), 0).nan_to_num(torch.inf)
            for row in errors.split(self.tokens.lengths.tolist()):
                error = row[SAMPLE_PREFIX:].median()
                if error > self.tolerance:
                    raise _Differs(f"layer {layer} differs from the plain model by {error:.1e}")


def _short_rows(model: Model, tokens: Tokens) -> Tokens:
    """Rows drawn from the run's own ids. Pad ids are left out: some models skip them."""
    ids = np.unique(tokens.ids[:4096])
    usable = ids[ids != getattr(model.config, "pad_token_id", None)]
    if len(usable) < max(SAMPLE_LENGTHS):  # rows of so few ids might all be alike
        vocabulary = model.trunk.get_input_embeddings().weight.shape[0]
        usable = np.arange(vocabulary // 8, vocabulary // 2)
    draw = np.random.default_rng(0).choice(usable, (len(SAMPLE_LENGTHS), max(SAMPLE_LENGTHS)))
    draw[1:, :SAMPLE_PREFIX] = draw[0, :SAMPLE_PREFIX]
    draw = draw[:, : model.context]
    return Tokens.join([row[:length] for row, length in zip(draw, SAMPLE_LENGTHS, strict=True)])


def _states(path: ForwardPath, tokens: Tokens) -> dict[str, Tensor]:
    """By layer, (tokens, width) in float32, with up to two rows a batch."""
    parts: dict[str, list[Tensor]] = {}

    def keep(layer: str, states: Tensor) -> None:
        parts.setdefault(layer, []).append(batch.gather(states).float().cpu())

    lineup = path.line_up(tokens, np.arange(len(tokens)))
    start = 0
    while start < len(tokens):
        stop = start + int(np.isfinite(lineup.costs(start, start + 2)).sum())
        batch = lineup.batch(start, stop)
        batch.run(keep)
        start = stop
    as_given = np.argsort(ranges(tokens.offsets[lineup.order], tokens.lengths[lineup.order]))
    return {layer: torch.cat(states)[as_given] for layer, states in parts.items()}


@contextmanager
def fastest_exact_path(
    model: Model, layers: Sequence[str], tokens: Tokens, *, pack: bool, compile: bool | None
) -> Iterator[ForwardPath]:
    """Yield the first path that passes its checks, with the model tuned for it.

    `compile` None compiles where the run is long enough to repay it.
    """
    sample = _Sample.of(model, layers, _short_rows(model, tokens))
    reason = "packing is switched off"
    with ExitStack() as stack:
        stack.enter_context(products.fast_products(model))
        path: ForwardPath | None = None
        try:
            if pack:
                path = stack.enter_context(_packed(model, layers, tokens, sample, compile))
        # An unknown architecture can fail in any way on inputs that it was not written for.
        except Exception as error:
            reason = _reason(error)
        if path is None:
            log.info("This model runs in padded batches: %s.", reason)
            path = _padded(model, layers, sample, stack)
        yield path


def _reason(error: Exception) -> str:
    if isinstance(error, Unpackable | _Differs):
        return str(error)
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


@contextmanager
def _packed(
    model: Model, layers: Sequence[str], tokens: Tokens, sample: _Sample, compile: bool | None
) -> Iterator[Packed]:
    longest = int(max(tokens.lengths.max(), sample.tokens.lengths.max()))
    require_packable(model, longest)

    def check() -> Packed:
        trial = Packed(model, layers, audit=longest)
        sample.require_same(trial)
        return trial

    with swap.attention(model, attention.NAME), ExitStack() as stack:
        if model.config._attn_implementation != attention.NAME:
            raise Unpackable("it has attention of its own")
        require_no_leak(check(), sample.tokens)
        path = Packed(model, layers)
        if compile is None:
            compile = compiling.compiling_pays(model, len(tokens.ids))
        if compile:
            log.info("Compiling the blocks.")
            try:
                stack.enter_context(compiling.compiled_blocks(model))
                # The first call's sizes choose the kernels, so it must not be the short check.
                rows = max(1, int((tokens.offsets[1:] <= WARM_UP_TOKENS).sum()))
                path.line_up(tokens, np.arange(rows)).batch(0, rows).run(lambda *_: None)
                check()
            except Exception as error:  # no compiler, or code that it cannot follow
                stack.close()
                log.warning("Going on without compiling: %s.", _reason(error))
        yield path


def _padded(model: Model, layers: Sequence[str], sample: _Sample, stack: ExitStack) -> Padded:
    for implementation in dict.fromkeys([model.config._attn_implementation, "eager"]):
        stack.enter_context(swap.attention(model, implementation))
        try:
            sample.require_same(path := Padded(model, layers, "any lengths"))
            return path
        except _Differs as error:
            reason = str(error)
    short = sample.tokens.lengths.min()
    equal = Tokens.join([sample.tokens[row][:short] for row in range(len(sample.tokens))])
    try:
        _Sample.of(model, layers, equal).require_same(Padded(model, layers, "equal lengths"))
        mixing: Mixing = "equal lengths"
    except _Differs:
        mixing = "one row"
    log.info("With padding, %s, so a batch holds %s.", reason, mixing)
    return Padded(model, layers, mixing)

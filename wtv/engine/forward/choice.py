"""Choose the fastest path that gives what the plain model gives for each row alone."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from wtv.engine.forward import attention
from wtv.engine.forward.attention import Unpackable
from wtv.engine.forward.batch import ForwardPath
from wtv.engine.forward.packed import Packed, require_no_leak, require_packable
from wtv.engine.forward.padded import Mixing, Padded
from wtv.engine.model.loading import Model
from wtv.engine.selfcheck import StateCheck, short_rows
from wtv.engine.tuning import fusing, products, swap
from wtv.engine.tuning.fallback import Unfit, if_it_works, reason
from wtv.engine.tuning.swap import forwards
from wtv.problems.tokens import Tokens

log = logging.getLogger(__name__)

WARM_UP_TOKENS = 4096
# transformers' attention may hold a number for every pair of tokens. Past this length that is
# too much, and padded rows take wtv's attention where it gives the same.
LONG_ROW = 2048


@dataclass(frozen=True)
class Choice:
    path: ForwardPath
    blocks: str  # "compiled", "fused" or "plain"


@contextmanager
def fastest_exact_path(
    model: Model, layers: Sequence[str], tokens: Tokens, *, pack: bool, compile: bool
) -> Iterator[Choice]:
    """Yield the first path that passes its checks, with the model tuned for it."""
    with ExitStack() as stack:
        stack.enter_context(swap.without_cudnn_attention())
        selfcheck = StateCheck.of(model, layers, short_rows(model, tokens))
        stack.enter_context(products.fast_products(model))
        longest = int(max(tokens.lengths.max(), selfcheck.tokens.lengths.max()))
        path: Packed | Padded
        try:
            if not pack:
                raise Unpackable("packing is switched off")
            path = stack.enter_context(_packed(Packed(model, layers), selfcheck, longest))
        # An unknown architecture can fail in any way on inputs that it was not written for.
        except Exception as error:
            log.info("This model runs in padded batches: %s.", reason(error))
            path = _padded(Padded(model, layers, "any lengths"), selfcheck, longest, stack)

        if compile and isinstance(path, Packed) and _compile(path, tokens, selfcheck, stack):
            yield Choice(path, "compiled")
            return
        check = partial(selfcheck.require_same, path)
        fused = stack.enter_context(if_it_works(fusing.fused_blocks(model), check, "fused blocks"))
        yield Choice(path, "fused" if fused else "plain")


@contextmanager
def _packed(path: Packed, selfcheck: StateCheck, longest: int) -> Iterator[Packed]:
    require_packable(path.model, longest)
    with _own_attention(path.model):
        audited = replace(path, audit=longest)
        selfcheck.require_same(audited)
        require_no_leak(audited, selfcheck.tokens)
        yield path


@contextmanager
def _own_attention(model: Model) -> Iterator[None]:
    with swap.attention(model, attention.NAME):
        if model.config._attn_implementation != attention.NAME:
            raise Unpackable("it has attention of its own")
        yield


def _compile(path: Packed, tokens: Tokens, selfcheck: StateCheck, stack: ExitStack) -> bool:
    def check() -> None:
        # The first call's sizes choose the kernels, so it must not be the self-check's rows.
        rows = max(1, int((tokens.offsets[1:] <= WARM_UP_TOKENS).sum()))
        path.line_up(tokens, np.arange(rows)).batch(0, rows).run(lambda *_: None)
        selfcheck.require_same(path)

    log.info("Compiling the blocks.")
    compiled = compiled_blocks(path.model)
    return stack.enter_context(if_it_works(compiled, check, "compiling"))


def _padded(path: Padded, selfcheck: StateCheck, longest: int, stack: ExitStack) -> Padded:
    model = path.model
    if longest > LONG_ROW and model.anatomy.causal:
        with suppress(Exception):  # most such models have an attention of their own, or none
            return stack.enter_context(_padded_with_own_attention(path, selfcheck, longest))
    for implementation in dict.fromkeys([model.config._attn_implementation, "eager"]):
        stack.enter_context(swap.attention(model, implementation))
        try:
            selfcheck.require_same(path)
            return path
        except Unfit as error:
            difference = str(error)
    shortest = selfcheck.tokens.lengths.min()
    equal = Tokens.join([selfcheck.tokens[row][:shortest] for row in range(len(selfcheck.tokens))])
    mixing: Mixing = "equal lengths"
    try:
        StateCheck.of(model, path.layers, equal).require_same(replace(path, mixing=mixing))
    except Unfit:
        mixing = "one row"
    log.info("With padding, %s, so a batch holds %s.", difference, mixing)
    return replace(path, mixing=mixing)


@contextmanager
def _padded_with_own_attention(
    path: Padded, selfcheck: StateCheck, longest: int
) -> Iterator[Padded]:
    with _own_attention(path.model):
        selfcheck.require_same(replace(path, audit=longest))
        yield path


@contextmanager
def compiled_blocks(model: Model) -> Iterator[bool]:
    """Fuse the small operations in each block. Blocks of one class share the compiled code."""
    with forwards(model.anatomy.blocks, lambda block: torch.compile(block.forward, dynamic=True)):
        yield True

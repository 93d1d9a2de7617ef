"""Choose the fastest path that gives what the plain model gives for each row alone."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from wtv.engine.forward import attention
from wtv.engine.forward.attention import Unpackable
from wtv.engine.forward.batch import Batch, ForwardPath, upload
from wtv.engine.forward.eager import plain_attention, widened_attention
from wtv.engine.forward.packed import Packed, require_packable
from wtv.engine.forward.padded import Mixing, Padded
from wtv.engine.forward.prefix_tree import Tree
from wtv.engine.forward.tree_attention import Pack
from wtv.engine.memory import out_of_memory, retried_once
from wtv.engine.model.loading import Model
from wtv.engine.selfcheck import OWN, AttentionCall, SelfCheck, require_same_attention, survey
from wtv.engine.tuning import fusing, products, swap
from wtv.engine.tuning.fallback import Unfit, if_it_works, reason
from wtv.engine.tuning.restoring import restored_after_interrupt
from wtv.engine.tuning.swap import forwards
from wtv.layers import block_of, is_router
from wtv.messages import log
from wtv.problems.tokens import Tokens

WARM_UP_TOKENS = 4096
# transformers' attention may hold a number for every pair of tokens. Past this length that is
# too much, and padded rows take wtv's attention where it gives the same.
LONG_ROW = 2048
# Of the self-check's rows. So the second shares within its batch, and the third across batches.
ROWS_A_BATCH = 2
EQUAL_LENGTH = 8
FEW_TOKENS = 16  # for a row to compute, in a batch of many rows
# A CPU has no kernel of wtv's outside attention, and a full batch would cost it seconds.
CHECKS_A_FULL_BATCH = {"cpu": False, "cuda": True}


@dataclass(frozen=True)
class Choice:
    path: ForwardPath
    blocks: str  # "compiled", "fused" or "plain"


@dataclass(frozen=True)
class Load:
    """About the most that one batch of the run holds."""

    longest: int  # tokens in a row
    rows: int
    tokens: int

    @classmethod
    def of(cls, tokens: Tokens, budget: int) -> "Load":
        rows = min(len(tokens), budget // FEW_TOKENS + 1)
        return cls(int(tokens.lengths.max()), rows, min(budget, len(tokens.ids)))


@contextmanager
def fastest_exact_path(
    model: Model, layers: Sequence[str], tokens: Tokens, budget: int, *, pack: bool, compile: bool
) -> Iterator[Choice]:
    """Yield the first path that passes its checks, with the model tuned for it."""
    with restored_after_interrupt(model), swap.without_cudnn_attention(), ExitStack() as stack:
        if model.plain:
            stack.enter_context(plain_attention(model))
            yield Choice(Padded(model, layers, "one row", name="plain"), "plain")
            return
        load = Load.of(tokens, budget)
        # These are libraries' own products, and the reference would take thrice as long without.
        stack.enter_context(products.fast_products(model))
        selfcheck = SelfCheck(model, _judged(layers))
        path: Packed | Padded
        try:
            if not pack:
                raise Unpackable("packing is switched off")
            require_packable(model, load.longest)
            path = Packed(model, layers)
            stack.enter_context(_own_attention(path, selfcheck, load))
        # An unknown architecture can fail in any way on inputs that it was not written for.
        except Exception as error:
            level = logging.WARNING if out_of_memory(error) else logging.INFO
            log.log(level, "This model runs in padded batches: %s.", reason(error))
            path = _padded(Padded(model, layers, "any lengths"), selfcheck, load, stack)

        if compile and isinstance(path, Packed):
            log.info("Compiling the blocks.")
            selfcheck.run_plain_model()
            check = partial(_require_same_compiled, path, selfcheck, load, tokens)
            if stack.enter_context(if_it_works(compiled_blocks(model), check, "compiling")):
                yield Choice(path, "compiled")
                return
        check = partial(_require_same_blocks, path, selfcheck, load)
        fused = stack.enter_context(if_it_works(fusing.fused_blocks(model), check, "fused blocks"))
        yield Choice(path, "fused" if fused else "plain")


def _judged(layers: Sequence[str]) -> list[str]:
    """The layers that the self-check compares.

    A router's block stands for it, since rounding can flip a near tie between experts. The first
    block is added: rounding grows with depth, so a fault shows most sharply there.
    """
    judged = [block_of(layer) if is_router(layer) else layer for layer in layers]
    return judged if judged == ["embed"] else list(dict.fromkeys([*judged, "0"]))


@contextmanager
def _own_attention(path: Packed | Padded, selfcheck: SelfCheck, load: Load) -> Iterator[None]:
    """Give the model wtv's attention, or raise if that would change its states."""
    model = path.model
    check = selfcheck.once(path.name, partial(_require_same, path, selfcheck))
    with swap.attention(model, attention.NAME):
        if model.config._attn_implementation != attention.NAME:
            raise Unpackable("it has attention of its own")
        calls = survey(model, load.longest, path.layers, packed=isinstance(path, Packed))
        require_same_attention(calls, _attend_from_last_tokens, load.longest, load.rows)
        check()
        yield


def _padded(path: Padded, selfcheck: SelfCheck, load: Load, stack: ExitStack) -> Padded:
    """Every attention that is tried here scores in float32, as the packed path's does."""
    model = path.model
    selfcheck.run_plain_model()
    if load.longest > LONG_ROW and model.anatomy.causal:
        with suppress(Exception):  # most such models have an attention of their own, or none
            stack.enter_context(_own_attention(path, selfcheck, load))
            return path
    with suppress(Unfit), ExitStack() as attempt:
        attempt.enter_context(plain_attention(model))
        _require_same(path, selfcheck)
        stack.enter_context(attempt.pop_all())
        return path
    equal_rows = SelfCheck(model, _judged(path.layers), [EQUAL_LENGTH] * len(selfcheck.rows))
    stack.enter_context(widened_attention(model))
    try:
        _require_same(path, selfcheck)
        return path
    except Unfit as error:
        difference = str(error)
    mixing: Mixing = "equal lengths"
    try:
        _require_same(replace(path, mixing=mixing), equal_rows)
    except Unfit:
        mixing = "one row"
    log.info("With padding, %s, so a batch holds %s.", difference, mixing)
    return replace(path, mixing=mixing)


def _require_same_blocks(path: Packed | Padded, selfcheck: SelfCheck, load: Load) -> None:
    _require_same(path, selfcheck)
    if CHECKS_A_FULL_BATCH[path.model.device.type]:
        padded_size = len(selfcheck.rows) * max(map(len, selfcheck.rows))
        size = sum(map(len, selfcheck.rows)) if isinstance(path, Packed) else padded_size
        _require_same(path, selfcheck, copies=max(1, load.tokens // size))


def _require_same_compiled(path: Packed, selfcheck: SelfCheck, load: Load, tokens: Tokens) -> None:
    # The first call's sizes choose the kernels, so it must not be the self-check's rows.
    rows = max(1, int((tokens.offsets[1:] <= WARM_UP_TOKENS).sum()))
    path.line_up(tokens, np.arange(rows)).batch(0, rows).run(lambda *_: None)
    _require_same_blocks(path, selfcheck, load)


@retried_once
def _require_same(path: Packed | Padded, selfcheck: SelfCheck, copies: int = 0) -> None:
    """Take the self-check's rows through the path. `copies` of them go in one batch, unshared."""
    tokens = Tokens.join(selfcheck.rows * max(1, copies))
    private_from = np.zeros(len(tokens), np.int64) if copies else None
    path = replace(path, layers=selfcheck.layers)
    lineup = path.line_up(tokens, np.arange(len(tokens)), private_from)
    found: dict[str, list[Tensor]] = {layer: [] for layer in path.layers}

    def keep(batch: Batch, layer: str, states: Tensor) -> None:
        starts, ends = batch.tokens.offsets[:-1, None], batch.tokens.offsets[1:, None]
        last = np.maximum(starts, ends + np.arange(-OWN, 0))
        found[layer].extend(batch.gather(states, last.ravel()).split(OWN))

    start = 0
    while start < len(tokens):
        costs = lineup.costs(start, len(tokens) if copies else start + ROWS_A_BATCH)
        stop = start + int(np.isfinite(costs).sum())
        batch = lineup.batch(start, stop)
        batch.run(partial(keep, batch))
        start = stop
    for layer, states in found.items():
        selfcheck.require_same(layer, [states[at] for at in np.argsort(lineup.order)])


def _attend_from_last_tokens(
    call: AttentionCall, lengths: np.ndarray, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    last = upload(np.cumsum(lengths) - 1, q.device)
    queries = q.new_zeros((len(k), *q.shape[1:])).index_copy_(0, last, q)
    pack = Pack(Tree(lengths, np.zeros_like(lengths)))
    return pack.attend(queries, k, v, *call.scoring).index_select(0, last)


@contextmanager
def compiled_blocks(model: Model) -> Iterator[bool]:
    """Fuse the small operations in each block. Blocks of one class share the compiled code."""
    with forwards(model.anatomy.blocks, lambda block: torch.compile(block.forward, dynamic=True)):
        yield True

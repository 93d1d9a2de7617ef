"""Triton kernels for a step: storing into pages, attention over them, and drawing a token.

Importing this module imports Triton. `PlainKVCache` and `sampler.draw` are the references. The
tile sizes, warps and stages were measured on an H100.
"""

# Triton reads a kernel's annotations, so only its constants have any.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from wtv.engine.forward.attention import Scoring
from wtv.engine.forward.tree_attention import KeysAndValues, Shape
from wtv.engine.generate.kv_cache import BlockTables
from wtv.engine.generate.scheduler import PAGE
from wtv.engine.tuning.triton_support import LAUNCH

PROGRAMS = 1024  # fill the card: with fewer rows and heads, each row is split among several
MOST_SPLITS = 32
LEAST_SIDE = 16  # of a matrix that tl.dot takes
SAMPLE_BLOCK = 4096


@triton.jit
def _store(K, V, KEYS, VALUES, SLOTS, k_stride, v_stride, WIDTH: tl.constexpr, ROOM: tl.constexpr):
    """One program a token. WIDTH counts all heads, and ROOM is the next power of two."""
    token = tl.program_id(0).to(tl.int64)
    at = tl.arange(0, ROOM)
    inside = at < WIDTH
    to = tl.load(SLOTS + token).to(tl.int64) * WIDTH + at
    tl.store(KEYS + to, tl.load(K + token * k_stride + at, inside), inside)
    tl.store(VALUES + to, tl.load(V + token * v_stride + at, inside), inside)


@triton.jit
def _lines(wanted, WIDTH: tl.constexpr, ROOM: tl.constexpr):
    """The mask for whole lines of a tile, less the columns that pad it to a power of two."""
    mask = wanted[:, None]
    if WIDTH < ROOM:
        mask = mask & (tl.arange(0, ROOM) < WIDTH)[None]
    return mask


@triton.jit
def _attend(
    Q,
    KEYS,
    VALUES,
    TABLE,
    LENGTHS,
    SINKS,
    OUT,
    LOG_WEIGHT,
    q_stride,
    table_stride,
    scale,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_ROOM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROOM: tl.constexpr,
    PAGE: tl.constexpr,
    SPLITS: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
):
    """One program takes the GROUP queries of one key head through its share of a row's pages."""
    head, row, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    length = tl.load(LENGTHS + row)
    first = 0
    if WINDOW > 0:
        first = tl.maximum(length - WINDOW, 0)
    first_page, pages = first // PAGE, tl.cdiv(length, PAGE)
    share = tl.cdiv(pages - first_page, SPLITS)

    member, column, offset = tl.arange(0, GROUP_ROOM), tl.arange(0, ROOM), tl.arange(0, PAGE)
    real = member < GROUP
    query_head = head * GROUP + member
    q_at = row * q_stride + query_head[:, None] * WIDTH + column[None]
    q = tl.load(Q + q_at, _lines(real, WIDTH, ROOM), 0.0)

    # The softmax is built up page by page: `total` and `out` are relative to the top score.
    top = tl.full([GROUP_ROOM], -1e30, tl.float32)
    total = tl.zeros([GROUP_ROOM], tl.float32)
    out = tl.zeros([GROUP_ROOM, ROOM], tl.float32)
    if SINKS is not None:  # a score with no value, which only the first split counts
        top = tl.where(split == 0, tl.load(SINKS + query_head, real, 0.0).to(tl.float32), top)
        total = tl.where(split == 0, 1.0, total)
    start = first_page + split * share
    for n in range(start, tl.minimum(pages, start + share)):
        page = tl.load(TABLE + row * table_stride + n).to(tl.int64)
        at = ((page * PAGE + offset[:, None]) * KEY_HEADS + head) * WIDTH + column[None]
        seen = n * PAGE + offset < length
        if WINDOW > 0:
            seen = seen & (n * PAGE + offset >= first)
        keys = tl.load(KEYS + at, _lines(seen, WIDTH, ROOM), 0.0)
        # Triton would round float32 to TF32. 16-bit types ignore this setting.
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # tanh
        scores = tl.where(seen[None], scores, -1e30)
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        values = tl.load(VALUES + at, _lines(seen, WIDTH, ROOM), 0.0)
        out = out * fade[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        total, top = total * fade + tl.sum(weights, 1), higher

    total = tl.maximum(total, 1e-30)  # a split may be empty
    to = (row * KEY_HEADS * GROUP + query_head) * SPLITS + split
    out = (out / total[:, None]).to(OUT.dtype.element_ty)
    tl.store(OUT + to[:, None] * WIDTH + column[None], out, _lines(real, WIDTH, ROOM))
    if SPLITS > 1:
        tl.store(LOG_WEIGHT + to, top + tl.log(total), real)


@triton.jit
def _join(PARTS, LOG_WEIGHT, OUT, WIDTH: tl.constexpr, ROOM: tl.constexpr, SPLITS: tl.constexpr):
    """One program averages the splits of one query, each by the weight of its keys."""
    query = tl.program_id(0)
    split, column = query * SPLITS + tl.arange(0, SPLITS), tl.arange(0, ROOM)
    inside = column < WIDTH
    log_weights = tl.load(LOG_WEIGHT + split)
    weights = tl.exp(log_weights - tl.max(log_weights, 0))
    parts = tl.load(PARTS + split[:, None] * WIDTH + column[None], inside[None], 0.0)
    out = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(OUT + query * WIDTH + column, out.to(OUT.dtype.element_ty), inside)


@triton.jit
def _sample(LOGITS, SEEDS, POSITIONS, OUT, size, cold, top_p, BLOCK: tl.constexpr):
    """Draw by Gumbel's trick. A draw outside the nucleus is repeated among the likelier tokens."""
    row, lane = tl.program_id(0), tl.arange(0, BLOCK)
    LOGITS += row.to(tl.int64) * size
    seed = tl.load(SEEDS + row) + tl.load(POSITIONS + row).to(tl.int64) * 0x1E3779B97F4A7C15
    floor, token, attempt, again = -float("inf"), 0, 0, True
    while again:
        best = tl.full([BLOCK], -float("inf"), tl.float32)
        where = tl.zeros([BLOCK], tl.int32)
        tops = tl.full([BLOCK], -float("inf"), tl.float32)
        for start in range(0, size, BLOCK):
            x = tl.load(LOGITS + start + lane, start + lane < size, -float("inf")).to(tl.float32)
            # A small uniform has all its digits, and it is the large noise that picks rare tokens.
            u = tl.maximum(tl.rand(seed, attempt * size + start + lane), 1e-10)
            wait = tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u))
            noisy = tl.where(x > floor, x * cold - tl.log(wait), -float("inf"))
            where = tl.where(noisy > best, start + lane, where)
            best = tl.maximum(noisy, best)
            tops = tl.maximum(tops, x)
        token = tl.min(tl.where(best == tl.max(best, 0), where, size - 1), 0)

        floor, top = tl.load(LOGITS + token).to(tl.float32), tl.max(tops, 0)
        mass, likelier = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        for start in range(0, size, BLOCK):
            x = tl.load(LOGITS + start + lane, start + lane < size, -float("inf")).to(tl.float32)
            weight = tl.exp((x - top) * cold)
            mass += weight
            likelier += tl.where(x > floor, weight, 0.0)
        attempt += 1
        again = (tl.sum(likelier, 0) >= top_p * tl.sum(mass, 0)) & (attempt < 128)
    tl.store(OUT + row, token)


def draw(
    logits: Tensor, seeds: Tensor, positions: Tensor, temperature: float, top_p: float
) -> Tensor:
    rows, size = logits.shape
    tokens = torch.empty(rows, dtype=torch.long, device=logits.device)
    # Rounding must neither refuse a token at 1, nor the likeliest token near 0.
    top_p = 2.0 if top_p == 1 else max(top_p, 1e-30)
    with torch.cuda.device_of(logits):
        _sample[(rows,)](
            logits.contiguous(),
            seeds,
            positions,
            tokens,
            size,
            1 / temperature,
            top_p,
            SAMPLE_BLOCK,
            num_warps=16,
            **LAUNCH,
        )
    return tokens


class TritonKVCache:
    def __init__(self, shape: Shape, pages: int) -> None:
        size = (2, pages * PAGE, shape.heads, shape.width)
        self._keys, self._values = torch.empty(size, dtype=shape.dtype, device=shape.device)

    @staticmethod
    def page_bytes(shape: Shape) -> int:
        return 2 * PAGE * shape.heads * shape.width * shape.dtype.itemsize

    def append(self, k: Tensor, v: Tensor, tables: BlockTables) -> None:
        self.store(k, v, tables.newest)

    def store(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        if not len(slots):  # a prefill whose pages are all shared
            return
        k, v = _dense_tokens(k), _dense_tokens(v)
        tokens, heads, width = k.shape
        with torch.cuda.device_of(k):
            _store[(tokens,)](
                k,
                v,
                self._keys,
                self._values,
                slots,
                k.stride(0),
                v.stride(0),
                WIDTH=heads * width,
                ROOM=triton.next_power_of_2(heads * width),
                **LAUNCH,
            )

    def read(self, slots: Tensor) -> KeysAndValues:
        return KeysAndValues(self._keys[slots], self._values[slots])

    def attend(self, q: Tensor, tables: BlockTables, scoring: Scoring) -> Tensor:
        q = _dense_tokens(q)
        rows, heads, width = q.shape
        key_heads = self._keys.shape[1]
        room = _room(width)
        splits = min(MOST_SPLITS, triton.next_power_of_2(max(1, PROGRAMS // (rows * key_heads))))
        out = q.new_empty(q.shape)
        parts = out
        if splits > 1:
            parts = q.new_empty((rows, heads, splits, width), dtype=torch.float32)
        log_weights = q.new_empty((rows, heads, splits), dtype=torch.float32)
        with torch.cuda.device_of(q):
            _attend[(key_heads, rows, splits)](
                q,
                self._keys,
                self._values,
                tables.table,
                tables.lengths,
                scoring.sinks,
                parts,
                log_weights,
                q.stride(0),
                tables.table.stride(0),
                float(scoring.scale),
                KEY_HEADS=key_heads,
                GROUP=heads // key_heads,
                GROUP_ROOM=_room(heads // key_heads),
                WIDTH=width,
                ROOM=room,
                PAGE=PAGE,
                SPLITS=splits,
                WINDOW=scoring.window,
                SOFTCAP=float(scoring.softcap or 0),
                num_warps=4,
                num_stages=_stages(room * q.element_size()),
                **LAUNCH,
            )
            if splits > 1:
                _join[(rows * heads,)](
                    parts, log_weights, out, width, room, splits, num_warps=1, **LAUNCH
                )
        return out


def _room(size: int) -> int:
    return max(LEAST_SIDE, triton.next_power_of_2(size))


def _stages(line_bytes: int) -> int:
    """Each stage holds tiles in shared memory, of which the smaller cards have 99 KB."""
    return 3 if line_bytes <= 256 else 1


def _dense_tokens(tensor: Tensor) -> Tensor:
    """The kernels take any distance between tokens, but none between a token's heads."""
    return tensor if tensor[0].is_contiguous() else tensor.contiguous()

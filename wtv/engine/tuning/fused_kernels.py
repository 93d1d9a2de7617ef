"""Triton kernels for the small operations of a block. Only a run on CUDA imports this module.

Each reads its tensors once, computes in float32 and rounds once. Triton launches on the current
card, so every launch first switches to its tensor's.
"""

# Triton reads a kernel's annotations, so only its constants have any.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from wtv.engine.tuning.triton_support import LAUNCH

GATE_BLOCK = 2048
GATE_WARPS = 8


def _room(size: int) -> int:
    """The next power of two: a kernel's blocks have no other sizes."""
    return 1 << (size - 1).bit_length()


@triton.jit(do_not_specialize=["count"])
def _gate(GATE, UP, count, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count // 8 * 8  # tells the compiler that 16-byte loads are safe
    gate = tl.load(GATE + at, inside).to(tl.float32)
    up = tl.load(UP + at, inside).to(tl.float32)
    if ACTIVATION == "silu":
        passed = tl.sigmoid(gate)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), and u has sqrt(2 / pi)
        passed = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    else:
        passed = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    tl.store(GATE + at, (gate * passed * up).to(GATE.dtype.element_ty), inside)


def gate_in_place(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """activation(gate) * up. Both are contiguous, and their size is a multiple of 8."""
    count = gate.numel()
    programs = (count + GATE_BLOCK - 1) // GATE_BLOCK
    with torch.cuda.device_of(gate):
        _gate[(programs,)](gate, up, count, activation, GATE_BLOCK, num_warps=GATE_WARPS, **LAUNCH)
    return gate


@triton.jit
def _turn(X, cos, sin, HEADS: tl.constexpr, ROOM: tl.constexpr, HALF: tl.constexpr):
    head = tl.arange(0, ROOM)[:, None]
    at = X + head * 2 * HALF + tl.arange(0, HALF)[None]
    inside = head < HEADS
    a = tl.load(at, inside).to(tl.float32)
    b = tl.load(at + HALF, inside).to(tl.float32)
    tl.store(at, (a * cos - b * sin).to(X.dtype.element_ty), inside)
    tl.store(at + HALF, (b * cos + a * sin).to(X.dtype.element_ty), inside)


@triton.jit
def _rotate(
    Q,
    K,
    COS,
    SIN,
    q_stride,
    k_stride,
    QH: tl.constexpr,
    QROOM: tl.constexpr,
    KH: tl.constexpr,
    KROOM: tl.constexpr,
    HALF: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    at = token * 2 * HALF + tl.arange(0, HALF)[None]
    cos = tl.load(COS + at).to(tl.float32)
    sin = tl.load(SIN + at).to(tl.float32)
    _turn(Q + token * q_stride, cos, sin, QH, QROOM, HALF)
    _turn(K + token * k_stride, cos, sin, KH, KROOM, HALF)


def rotate_in_place(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    """q and k are (tokens, heads, width), with each token contiguous. The width is a power of 2.

    cos and sin are contiguous, with a row of that width for each token, whose halves are equal.
    """
    tokens, query_heads, width = q.shape
    key_heads = k.shape[1]
    sizes = (query_heads, _room(query_heads), key_heads, _room(key_heads), width // 2)
    with torch.cuda.device_of(q):
        _rotate[(tokens,)](q, k, cos, sin, q.stride(0), k.stride(0), *sizes, **LAUNCH)


@triton.jit
def _offset_norm(X, WEIGHT, OUT, eps, WIDTH: tl.constexpr, ROOM: tl.constexpr):
    column = tl.arange(0, ROOM)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    x = tl.load(X + at, inside, other=0.0).to(tl.float32)
    weight = tl.load(WEIGHT + column, inside).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    tl.store(OUT + at, (normed * (1 + weight)).to(OUT.dtype.element_ty), inside)


def offset_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Gemma's RMS norm, which scales by 1 + weight. In 16 bits, that sum would lose digits."""
    # Rows are taken in the order in which they lie, so that transposed heads need no copy.
    out = torch.empty_like(x)
    if out.stride() != x.stride() or x.stride(-1) != 1:
        x = x.contiguous()
        out = torch.empty_like(x)
    width = len(weight)
    room = _room(width)
    warps = min(max(room // 512, 1), 8)
    with torch.cuda.device_of(x):
        _offset_norm[(x.numel() // width,)](
            x, weight, out, eps, width, room, num_warps=warps, **LAUNCH
        )
    return out

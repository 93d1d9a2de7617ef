"""Compile a Triton kernel for a card that is not there."""

from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from wtv.engine.tuning.triton_support import LAUNCH


def build(kernel: Any, types: str, constants: dict, capability: int, **options: Any) -> Any:
    """`types`, such as "*bf16 i32", are those of the arguments that come before the constants."""
    signature = dict(zip(kernel.arg_names, types.split(), strict=False))
    signature |= dict.fromkeys(constants, "constexpr")
    # At a real launch, Triton finds pointers and strides to be multiples of 16, and widens loads.
    aligned = {
        (at,): [["tt.divisibility", 16]]
        for at, name in enumerate(kernel.arg_names)
        if signature[name].startswith("*") or name.endswith("stride")
    }
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(
        source, target=GPUTarget("cuda", capability, 32), options=LAUNCH | options
    )

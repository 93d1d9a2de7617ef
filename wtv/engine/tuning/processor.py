"""Which numbers this processor can multiply, and with which of torch's libraries."""

import torch
from torch import Tensor


def has_bfloat16_instructions() -> bool:
    """oneDNN also accepts bfloat16 on AVX-512 without them, and is then slower than in float32."""
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return torch.cpu._is_avx512_bf16_supported()
    return has_one_dnn() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def multiplies(dtype: torch.dtype) -> bool:
    """Whether products in this type are at least as fast as in float32."""
    if dtype == torch.bfloat16:
        return has_bfloat16_instructions()
    if dtype == torch.float16:
        return has_one_dnn() and torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return True


def has_one_dnn() -> bool:
    return torch.backends.mkldnn.is_available()


def prefers_one_dnn() -> bool:
    """torch's default for float32 is MKL, which leaves AVX-512 unused on AMD's processors."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and has_one_dnn()


def by_one_dnn(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def has_fbgemm() -> bool:
    """It is torch's library for quantized models on x86, which a build may leave out."""
    chosen = torch.backends.quantized.engine in ("x86", "fbgemm")
    return chosen and hasattr(torch.ops.quantized, "linear_dynamic_fp16")

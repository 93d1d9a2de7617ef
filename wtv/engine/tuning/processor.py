"""Which numbers this processor can multiply, and with which of torch's libraries."""

import torch
from torch import Tensor
from torch.nn import functional

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# With AVX2, torch's own order of a product is fastest only for more rows than these.
MOST_ROWS_BY_ONE_DNN, MOST_ROWS_ON_THE_RIGHT = 32, 400
MOST_TRANSPOSED = 1 << 20  # values of a product. A larger one would leave the cache.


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


def has_one_dnn_on_x86() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and has_one_dnn()


def by_best_library(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """A linear layer in float32, where `has_one_dnn_on_x86`. `x` must not be empty.

    torch's default is MKL. That leaves AVX-512 unused on AMD's processors, and with AVX2 it
    spends much of a small product on laying out the matrix on the right.
    """
    if HAS_AVX512:
        return by_one_dnn(weight, bias, x)
    if torch.compiler.is_compiling() or not weight.is_contiguous():
        return functional.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) <= MOST_ROWS_BY_ONE_DNN:
        return by_one_dnn(weight, bias, x)
    if len(rows) > MOST_ROWS_ON_THE_RIGHT or len(rows) * len(weight) > MOST_TRANSPOSED:
        return functional.linear(x, weight, bias)
    product = (weight @ rows.T).T.contiguous().view(*x.shape[:-1], -1)
    return product if bias is None else product.add_(bias)


def by_one_dnn(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def has_fbgemm() -> bool:
    """It is torch's library for quantized models on x86, which a build may leave out."""
    chosen = torch.backends.quantized.engine in ("x86", "fbgemm")
    return chosen and hasattr(torch.ops.quantized, "linear_dynamic_fp16")

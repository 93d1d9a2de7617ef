"""The .cu files: compiled by NVRTC, and run through wtv's launch code against float64."""

import inspect
import mmap
import re
from pathlib import Path

import numpy as np
import pytest
from cuda_emulation import cupy as emulation
from spectra import from_bfloat16, to_bfloat16

from wtv.kernels import gpu
from wtv.kernels.backend import CPU

FILES = {
    "accumulate": ["accumulate"],
    "prepare": ["prepare_bfloat16", "prepare_float16", "prepare_float32"],
    "sketch": ["sketch"],
    "threshold": ["count_components"],
}
SHAPES = [(1, 1), (3, 7), (127, 8), (129, 257), (300, 24), (33, 520)]


def test_every_file_is_compiled():
    assert {path.stem for path in Path(gpu.__file__).with_name("cuda").iterdir()} == set(FILES)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize("file", FILES)
def test_nvrtc_compiles(file, architecture):
    nvrtc = pytest.importorskip("cupy").cuda.nvrtc
    program = nvrtc.createProgram(gpu.source(file), f"{file}.cu", [], [])
    options = [*gpu.OPTIONS, "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v"]
    try:
        nvrtc.compileProgram(program, options)
    finally:
        print(report := nvrtc.getProgramLog(program))
    cubin = nvrtc.getCUBIN(program)
    assert cubin.startswith(b"\x7fELF")
    assert all(f".text.{name}\0".encode() in cubin for name in FILES[file])
    assert "warning" not in report
    # Local memory would cost the fused pass its bandwidth.
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) <= {"0"}


def test_the_imitated_gemm_has_cupys_signature():
    folder = Path(pytest.importorskip("cupy_backends").__file__).parent / "cuda" / "libs"
    binary = next(folder.glob("cublas.*")).read_bytes()
    declared = re.search(rb"\0gemmEx\((.*?)\)", binary)[1].decode().split(", ")
    assert [d.split()[1] for d in declared] == list(inspect.signature(emulation.gemmEx).parameters)


def stored(values, kind):
    if kind == "bfloat16":
        return to_bfloat16(values)
    return values.astype(kind), values.astype(kind).astype(np.float64)


def joined(cuda, parts):
    """high + low, and the padding."""
    both = from_bfloat16(cuda.to_host(parts[0].owner))
    total = both[:, : both.shape[1] // 2] + both[:, both.shape[1] // 2 :]
    return total[:, : parts[0].columns], total[:, parts[0].columns :]


@pytest.mark.parametrize("kind", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("shape", SHAPES)
def test_fused_pass(cuda, kind, shape):
    rng = np.random.default_rng(1)
    raw, values = stored(rng.normal(30, 5, shape), kind)
    shift, skip = rng.normal(30, 1, shape[1]).astype(np.float32), rng.random(shape[0]) < 0.2
    raw[skip] = 0x7FC0 if kind == "bfloat16" else np.nan  # a masked row may hold anything
    wanted = np.where(skip[:, None], 0, values - shift)

    block = cuda.products(False).prepare(*map(cuda.asarray, (raw, shift, skip)))
    found, padding = joined(cuda, block.values)
    np.testing.assert_allclose(found, wanted, rtol=2**-16)
    assert not padding.any()
    scale = abs(wanted).sum(axis=0).max()
    np.testing.assert_allclose(cuda.to_host(block.sums), wanted.sum(axis=0), atol=2e-7 * scale)
    np.testing.assert_allclose(cuda.to_host(block.squares), (wanted**2).sum(axis=0), rtol=3e-7)


def test_every_float16_is_decoded(cuda):
    raw = np.arange(1 << 16).astype(np.uint16).view(np.float16).reshape(1, -1)
    with np.errstate(invalid="ignore"):
        sums = cuda.to_host(cuda.products(False).prepare(cuda.asarray(raw), None).sums)
        np.testing.assert_array_equal(sums, raw[0].astype(np.float64))


@pytest.mark.parametrize("view", [np.s_[1:, 3:27], np.s_[::2, 8:24], np.s_[::-1], np.s_[:, ::3]])
def test_views_that_are_not_contiguous_or_aligned(cuda, view):
    raw, values = to_bfloat16(np.random.default_rng(2).normal(size=(21, 40)))
    block = cuda.products(False).prepare(cuda.asarray(raw)[view], None)
    np.testing.assert_array_equal(joined(cuda, block.values)[0], values[view])


def test_indices_past_32_bits():
    stride = 2**31 + 8
    memory = mmap.mmap(-1, 4 * stride + 64, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000)
    raw = np.ndarray((3, 8), np.float16, memory, strides=(2 * stride, 2))  # 0x4000: no reserve
    raw[:] = np.arange(24).reshape(3, 8)
    block = emulation.emulated_backend().products(False).prepare(emulation.wrap(raw), None)
    np.testing.assert_array_equal(block.sums.get(), raw.sum(axis=0))


@pytest.mark.parametrize("shape", SHAPES[1:])
def test_scatter_has_float32_accuracy(cuda, shape):
    values = np.random.default_rng(3).normal(size=shape).astype(np.float32)
    products, total = cuda.products(False), cuda.xp.zeros((shape[1], shape[1]))
    block = products.prepare(cuda.asarray(values), None)
    for _ in range(2):
        products.add_scatter(total, block)
    found = cuda.to_host(products.finish_scatter(total, 2 * block.squares))
    wanted = 2 * values.astype(np.float64).T @ values
    scale = np.sqrt(np.outer(wanted.diagonal(), wanted.diagonal()))
    assert abs((found - wanted) / scale).max() < 2**-14 / np.sqrt(shape[0])  # high alone: 2^-8


@pytest.mark.parametrize("kind", ["bfloat16", "float32"])
@pytest.mark.parametrize(("shape", "k"), [((3, 7), 1), ((129, 257), 13), ((300, 24), 16)])
def test_thin_products(cuda, kind, shape, k):
    rng = np.random.default_rng(4)
    (raw, values), thin = stored(rng.normal(size=shape), kind), rng.normal(size=(shape[1], k))
    products, total = cuda.products(False), cuda.xp.zeros((k, shape[1]))
    block = products.operand(cuda.asarray(raw))
    image = products.times(block, products.thin(cuda.asarray(thin)))
    products.add_transposed(total, block, image)
    for found, wanted in ((image, values @ thin), (total, (values @ thin).T @ values)):
        np.testing.assert_allclose(cuda.to_host(found), wanted, atol=2e-5 * abs(wanted).max())


def test_bfloat16_rows_are_multiplied_where_they_lie(cuda):
    raw = cuda.asarray(np.zeros((5, 16), np.uint16))
    assert [part.pointer for part in cuda.products(False).operand(raw).values] == [raw.data.ptr]


def test_totals_are_float64(cuda):
    products, total = cuda.products(False), cuda.asarray(np.full((1, 1), 2.0**40))
    products.add_scatter(total, products.prepare(cuda.asarray(np.ones((1, 1), np.float32)), None))
    assert cuda.to_host(total)[0, 0] == 2.0**40 + 1


@pytest.mark.parametrize("arguments", [(1, 0, 1, 0), (77, 5, 13, 1), (300, 2**40, 3, 2**64 - 1)])
def test_sketch_has_the_cpus_bits(cuda, arguments):
    np.testing.assert_array_equal(cuda.to_host(cuda.sketch(*arguments)), CPU.sketch(*arguments))


def test_sketch_is_splitmix64_and_can_be_extended():
    # Seed 0 leaves SplitMix64's state at 0, where its published outputs begin like this.
    words = np.array([0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F], np.uint64)
    np.testing.assert_allclose(CPU.sketch(3, 0, 1, 0)[:, 0], words / 2.0**63 - 1, atol=2**-23)
    whole = CPU.sketch(4000, 0, 20, seed=7)
    np.testing.assert_array_equal(CPU.sketch(4000, 12, 8, seed=7), whole[:, 12:])
    both = np.hstack([whole, CPU.sketch(4000, 0, 20, seed=8)])
    assert abs(np.corrcoef(both.T) - np.eye(40)).max() < 5 / np.sqrt(4000)


@pytest.mark.parametrize("width", [1, 31, 256, 257, 1000])
def test_threshold_search(backend, width):
    rng = np.random.default_rng(5)
    values = -np.sort(-rng.integers(0, 50, (3, width))).astype(np.float64)  # sums are exact
    targets = rng.integers(0, values.sum(axis=1)[:, None] + 5, (3, 300)).astype(np.float64)
    targets[:, :2] = np.c_[np.zeros(3), values.sum(axis=1)]
    sums = np.c_[np.zeros(3), values.cumsum(axis=1), np.full(3, np.inf)]
    wanted = (sums[:, None, :] >= targets[:, :, None]).argmax(axis=2)
    np.testing.assert_array_equal(backend.count_components(values, targets), wanted)


def test_the_trial_passes(cuda):
    assert cuda.check() is None


@pytest.mark.parametrize(
    ("old", "new"),
    [("__syncthreads();\n        for", "for"), ("if (w == warp && at < width)", "if (w == warp)")],
    ids=["no barrier", "no bound"],
)
def test_the_emulation_catches_a_planted_fault(monkeypatch, old, new):
    broken = gpu.source("threshold").replace(old, new)
    monkeypatch.setattr(gpu, "source", lambda file: broken)
    cuda, values = gpu.CudaBackend(emulation.emulated_cupy()), np.ones((2, 240)) * [[1], [2]]
    targets = values.cumsum(axis=1)
    with pytest.raises(AssertionError):
        np.testing.assert_array_equal(cuda.count_components(values, targets), targets / values)

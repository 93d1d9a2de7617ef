"""The kernels of a step, as far as a machine without a GPU can test them."""

import subprocess
import sys

import pytest
import tiny

from scripts import gpu_check

triton = pytest.importorskip("triton")

from scripts.support.triton_build import build  # noqa: E402
from wtv.engine.generate import kernels  # noqa: E402

pytestmark = pytest.mark.slow

LEAST_SHARED_MEMORY = 99 * 1024  # of the cards from sm_80 on


def build_attend(capability, kind, width, sinks=False, **constants):
    room = kernels._room(width)
    shape = {"KEY_HEADS": 8, "GROUP": 4, "GROUP_ROOM": 16, "WIDTH": width, "ROOM": room}
    constants = shape | {"PAGE": 64, "SPLITS": 4, "WINDOW": 0, "SOFTCAP": 0.0} | constants
    if not sinks:
        constants["SINKS"] = None
    types = f"*{kind} *{kind} *{kind} *i32 *i32 *{kind} *fp32 *fp32 i32 i32 fp32"
    stages = kernels._stages(room * (4 if kind == "fp32" else 2))
    return build(kernels._attend, types, constants, capability, num_warps=4, num_stages=stages)


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability):
    plain = build_attend(capability, "bf16", 128)
    # Its speed rests on tensor cores, and on pages that are fetched while others are used.
    assert "mma" in plain.asm["ptx"] and "cp.async" in plain.asm["ptx"]
    options = {"sinks": True, "WINDOW": 128, "SOFTCAP": 50.0}
    built = [
        plain,
        build_attend(capability, "fp16", 192, **options),
        build(
            kernels._store, "*bf16 " * 4 + "*i64 i32 i32", {"WIDTH": 192, "ROOM": 256}, capability
        ),
        build(
            kernels._join, "*fp32 *fp32 *bf16", {"WIDTH": 96, "ROOM": 128, "SPLITS": 4}, capability
        ),
        build(
            kernels._sample,
            "*fp32 *i64 *i64 *i64 i32 fp32 fp32",
            {"BLOCK": kernels.SAMPLE_BLOCK},
            capability,
            num_warps=16,
        ),
    ]
    assert all(kernel.metadata.shared <= LEAST_SHARED_MEMORY for kernel in built)


def test_the_kernels_match_their_references_in_the_interpreter(capsys):
    assert gpu_check.main(["--device", "cpu", "--tiny", "--only", "generation"]) == 0
    assert capsys.readouterr().out.count("generate: ") == 9


def test_a_cpu_needs_no_triton(tmp_path):
    code = """
import sys
sys.modules["triton"] = None
import wtv
from wtv.engine.generate.engine import generate
from wtv.options import Sampling
model = wtv.load_model(sys.argv[1], device="cpu")
(made,) = generate(model, [[5, 6]], Sampling(3, temperature=1.0), end_ids=())
assert len(made.ids) == 3 and "wtv.engine.generate.kernels" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code, tiny.save_model(tmp_path, "llama")], check=True)

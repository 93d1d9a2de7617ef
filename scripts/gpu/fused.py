"""gpu_check.py's part "fused": each kernel against float64 torch, then whole fused models.

On a CPU the kernels run in Triton's interpreter, which is slow and has no bfloat16.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from scripts.gpu.extraction import HEADS, Case, judge, judge_all
from scripts.support.checks import Check, guarded, row
from wtv.engine.tuning import fused_kernels, fusing
from wtv.engine.tuning.recognition import ACTIVATIONS, rotated

SMALL = {"hidden_size": 32, "head_dim": 8, "num_hidden_layers": 1}
KINDS = ("llama", "gemma3_text", "qwen2", "qwen3", "olmo2", "gemma2", "phi3")


def compare(name: str, got: Tensor, want: Tensor) -> Check:
    """A kernel rounds once, so in 16 bits a vector is off by less than one step of its type."""
    error = float(((got.double() - want).norm(dim=-1) / want.norm(dim=-1)).max())
    limit = max(torch.finfo(got.dtype).eps, 2e-6)
    dtype = str(got.dtype).removeprefix("torch.")
    return row(f"fused: {name}, {dtype}", error, f"< {limit:.1e}", error < limit)


def gates(noise: Any) -> Iterator[Check]:
    for name, activation in ACTIVATIONS.items():
        gate, up = noise(2, 3, 1000)  # one whole block and a part of another
        gate *= 3
        gate[0, :2] = torch.tensor([-300, 300])
        want = activation(gate.double()) * up.double()
        yield compare(f"gate with {name}", fused_kernels.gate_in_place(gate, up, name), want)


def rotations(noise: Any) -> Iterator[Check]:
    for query_heads, key_heads, width in [(9, 3, 64), (12, 2, 128), (1, 1, 256)]:
        # They lie side by side with the values, as where one projection makes all three.
        heads = noise(5, query_heads + 2 * key_heads, width)
        turned = query_heads + key_heads
        angles = noise(1, 5, width // 2).repeat(1, 1, 2)
        cos, sin = angles.cos(), angles.sin()
        want = heads.double()
        by_head = want[None, :, :turned].transpose(1, 2)
        by_head.copy_(rotated(by_head, cos.double(), sin.double()))
        fused_kernels.rotate_in_place(
            heads[:, :query_heads], heads[:, query_heads:turned], cos, sin
        )
        yield compare(f"rotation of {query_heads} and {key_heads} heads of {width}", heads, want)


def norms(noise: Any) -> Iterator[Check]:
    shapes = {
        "rows of 5,376": noise(1, 3, 5376),
        "transposed heads": noise(2, 3, 2, 256).transpose(1, 2),
        "small numbers": noise(3, 72) * 1e-3,
        "a slice": noise(3, 100)[:, :72],
    }
    for name, x in shapes.items():
        weight = noise(x.shape[-1])
        want = torch.rms_norm(x.double(), weight.shape, 1 + weight.double(), 1e-6)
        yield compare(f"Gemma's norm on {name}", fused_kernels.offset_norm(x, weight, 1e-6), want)


def add_lora(module: Any) -> None:
    import peft

    torch.manual_seed(1)
    targets = ["q_proj", "k_proj", "gate_proj", "up_proj", "down_proj"]
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=targets), module)
    for name, weight in module.requires_grad_(False).named_parameters():
        if "lora_" in name:
            weight.copy_(0.1 * torch.randn(weight.shape, dtype=torch.float32))


def cases(tiny: bool) -> dict[str, Case]:
    fused = partial(Case, blocks="fused", settings=HEADS)
    if tiny:
        fused = partial(fused, settings=SMALL, problems=["ab", "c"], options={"prompt": "raw"})
    found = {
        f"{kind} {dtype}": fused(kind, dtype)
        for kind in (KINDS[:2] if tiny else KINDS)
        for dtype in (["float32"] if tiny else ["float32", "bfloat16"])
    }
    found["unpacked"] = fused(
        dtype="float32", path="padded", options={"prompt": "raw", "pack": False}
    )
    if find_spec("peft"):
        found["LoRA layers"] = fused(dtype="float32", change=add_lora, changes_results=True)
    return found


def without_a_compiler(device: str) -> Check:
    """In a process whose C compiler is missing, the run must be right and say why it is slower."""
    with tempfile.TemporaryDirectory() as cache:
        settings = {"CC": os.path.join(cache, "no-compiler"), "TRITON_CACHE_DIR": cache}
        command = [sys.executable, "-m", __name__, device]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    says_why = "Going on without fused blocks" in done.stderr
    last_line = (done.stdout or done.stderr).strip().rpartition("\n")[2]
    target = "right, unfused, and says why"
    return row("fused: no C compiler", last_line[:80], target, done.returncode == 0 and says_why)


def rows(device: str, tiny: bool) -> Iterator[Check]:
    fusing.DEVICE_TYPE = device
    torch.manual_seed(0)
    dtypes = [torch.float32, torch.float16, *([torch.bfloat16] if device == "cuda" else [])]
    for dtype in dtypes:
        noise = partial(torch.randn, device=device, dtype=dtype)
        for kernel in (gates, rotations, norms):
            yield from guarded(f"fused: {kernel.__name__}", partial(kernel, noise))
    yield from judge_all("fused", cases(tiny), device)
    if device == "cuda":
        yield from guarded("fused: no C compiler", partial(without_a_compiler, device))


if __name__ == "__main__":
    fusing.DEVICE_TYPE = sys.argv[1]
    check = judge("unfused", Case(dtype="float32", blocks="plain"), sys.argv[1])
    print(check["target"])
    sys.exit(not check["ok"])

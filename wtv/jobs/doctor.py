"""What this machine can run, and why not the rest."""

import platform
import re
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import psutil

from wtv.kernels.backend import Backend, probe_cuda

CORE = ("wtv", "torch", "transformers", "accelerate", "numpy", "h5py")
EXTRAS = ("grading", "geometry", "files")
CUPY_BUILDS = ("cupy-cuda13x", "cupy-cuda12x", "cupy-cuda11x", "cupy")


def diagnose() -> list[dict[str, Any]]:
    """One record for each check: `check`, `ok` and `detail`."""
    checks = [*_machine(), *_packages(), *_torch(), *_kernels()]
    return [{"check": check, "ok": ok, "detail": detail} for check, ok, detail in checks]


def _installed(names: tuple[str, ...]) -> dict[str, str]:
    return {n: found.version for n in names for found in metadata.distributions(name=n)}


def _listed(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _machine() -> Iterator[tuple[str, bool, str]]:
    memory = psutil.virtual_memory()
    yield "python", True, f"{platform.python_version()} on {platform.platform()}"
    free = f"{memory.available / 1e9:.0f} of {memory.total / 1e9:.0f} GB of memory free"
    yield "cpu", True, f"{psutil.cpu_count()} cores, {free}"


def _packages() -> Iterator[tuple[str, bool, str]]:
    needs = "\n".join(metadata.requires("wtv") or [])
    extras = {e: tuple(re.findall(rf"^([\w.-]+).*extra == .{e}.$", needs, re.M)) for e in EXTRAS}
    for extra, names in {"": CORE, **extras}.items():
        found = _installed(names)
        missing = ", ".join(name for name in names if name not in found)
        mend = f"no {missing}. In a clone of wtv, run: pip install '.{f'[{extra}]' * bool(extra)}'"
        yield (
            f"extra {extra}" if extra else "core",
            not missing,
            mend if missing else _listed(found),
        )


def _torch() -> Iterator[tuple[str, bool, str]]:
    try:
        import torch
    except (ImportError, OSError) as error:
        yield "models on a GPU", False, f"torch does not load: {error}"
        return
    if torch.cuda.is_available():
        for number in range(torch.cuda.device_count()):
            card = torch.cuda.get_device_properties(number)
            size = f"{card.total_memory / 1e9:.0f} GB, sm_{card.major}{card.minor}"
            yield "models on a GPU", True, f"{card.name}, {size}, CUDA {torch.version.cuda}"
    elif torch.version.cuda is None:
        yield "models on a GPU", False, f"torch {torch.__version__} was built without CUDA"
    else:
        built = f"torch was built for CUDA {torch.version.cuda} and sees no GPU"
        yield "models on a GPU", False, f"{built}: check nvidia-smi and CUDA_VISIBLE_DEVICES"


def _kernels() -> Iterator[tuple[str, bool, str]]:
    builds = _installed(CUPY_BUILDS)
    advice = "; keep only one" if builds else "not installed: it is in the extras cuda12 and cuda13"
    yield "cupy", len(builds) == 1, _listed(builds) + advice * (len(builds) != 1)
    found = probe_cuda()
    if isinstance(found, Backend):
        yield "kernels on a GPU", True, "NVRTC, cuBLAS and cuSOLVER gave the CPU's numbers"
    else:
        yield "kernels on a GPU", False, f"{found}, so --device auto computes on the CPU"

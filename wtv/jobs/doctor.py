"""`wtv doctor`: what this machine can run, and why not the rest."""

import ctypes
import os
import platform
import re
import shutil
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import psutil

from wtv.analysis.result import Result
from wtv.errors import listing
from wtv.kernels.backend import Backend
from wtv.kernels.device import DRIVER, probe_cuda
from wtv.keywords import public

CORE = ("wtv", "torch", "transformers", "accelerate", "numpy", "h5py")
EXTRAS = ("grading", "geometry", "files")
CUPY_BUILDS = ("cupy-cuda13x", "cupy-cuda12x", "cupy-cuda11x", "cupy")
MODELS_ON_A_GPU = "models on a GPU"
KERNELS_ON_A_GPU = "kernels on a GPU"
WITHOUT_TRITON = "without it, models on a GPU are slower"


class Check(NamedTuple):
    check: str
    ok: bool
    detail: str


@public
def doctor() -> Result:
    """Show the versions, the extras, and whether a GPU works."""
    checks = [*_machine(), *_packages(), _peft(), _driver(), *_torch()]
    checks += [_triton(), _compiler(), _cupy(), _kernels()]
    works = {check.check for check in checks if check.ok}
    models, analyses = (
        "a GPU" if name in works else "the CPU" for name in (MODELS_ON_A_GPU, KERNELS_ON_A_GPU)
    )
    findings = [f"Models run on {models} here, and analyses on {analyses}."]
    if missing := [check.check for check in checks if not check.ok]:
        findings.append(f"These checks did not pass: {listing(missing, len(missing))}.")
    return Result(pd.DataFrame(checks), findings)


def _installed(names: Iterable[str]) -> dict[str, str]:
    return {name: found.version for name in names for found in metadata.distributions(name=name)}


def _listed(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _machine() -> Iterator[Check]:
    memory = psutil.virtual_memory()
    yield Check("python", True, f"{platform.python_version()} on {platform.platform()}")
    free = f"{memory.available / 1e9:.0f} of {memory.total / 1e9:.0f} GB of memory free"
    yield Check("cpu", True, f"{psutil.cpu_count()} cores, {free}")


def _packages() -> Iterator[Check]:
    yield _group("core", CORE, ".")
    # A clone that was never installed has no list of its extras.
    for installed in list(metadata.distributions(name="wtv"))[:1]:
        requirements = "\n".join(installed.requires or [])
        for extra in EXTRAS:
            names = re.findall(rf"^([\w.-]+).*extra == .{extra}.$", requirements, re.MULTILINE)
            yield _group(f"extra {extra}", names, f".[{extra}]")


def _group(check: str, names: Sequence[str], target: str) -> Check:
    found = _installed(names)
    if missing := [name for name in names if name not in found]:
        advice = f"In a clone of wtv, run: pip install '{target}'"
        return Check(check, False, f"no {listing(missing)}. {advice}")
    return Check(check, True, _listed(found))


def _peft() -> Check:
    if found := _installed(["peft"]):
        return Check("adapters", True, _listed(found))
    return Check("adapters", False, "no peft, so LoRA adapters are refused. Run: pip install peft")


def _driver() -> Check:
    try:
        ctypes.CDLL(DRIVER)
    except OSError:
        return Check("NVIDIA driver", False, f"there is no NVIDIA driver ({DRIVER} does not load)")
    return Check("NVIDIA driver", True, f"{DRIVER} loads")


def _torch() -> Iterator[Check]:
    try:
        import torch
    except (ImportError, OSError) as error:
        yield Check(MODELS_ON_A_GPU, False, f"torch does not load: {error}")
        return
    if torch.cuda.is_available():
        for number in range(torch.cuda.device_count()):
            card = torch.cuda.get_device_properties(number)
            size = f"{card.total_memory / 1e9:.0f} GB, sm_{card.major}{card.minor}"
            yield Check(MODELS_ON_A_GPU, True, f"{card.name}, {size}, CUDA {torch.version.cuda}")
    elif torch.version.cuda is None:
        yield Check(MODELS_ON_A_GPU, False, f"torch {torch.__version__} was built without CUDA")
    else:
        built = f"torch was built for CUDA {torch.version.cuda} and sees no GPU"
        yield Check(MODELS_ON_A_GPU, False, f"{built}: check nvidia-smi and CUDA_VISIBLE_DEVICES")


def _triton() -> Check:
    if found := _installed(["triton"]):
        return Check("triton", True, _listed(found))
    return Check("triton", False, f"not installed. Torch for CUDA brings it; {WITHOUT_TRITON}")


def _compiler() -> Check:
    """What Triton needs to build its launchers. It looks for a compiler in this order."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    compiler = next(filter(None, map(shutil.which, names)), None)
    if compiler is None:
        return Check("C compiler", False, f"found no {' or '.join(names)}; {WITHOUT_TRITON}")
    header = Path(sysconfig.get_path("include"), "Python.h")
    if not header.exists():
        return Check("C compiler", False, f"{compiler} lacks {header}; {WITHOUT_TRITON}")
    return Check("C compiler", True, f"{compiler}, with Python's headers")


def _cupy() -> Check:
    builds = _installed(CUPY_BUILDS)
    if not builds:
        return Check("cupy", False, "not installed: it is in the extras cuda12 and cuda13")
    if len(builds) > 1:
        return Check("cupy", False, f"{_listed(builds)}; keep only one")
    return Check("cupy", True, _listed(builds))


def _kernels() -> Check:
    found = probe_cuda()
    if isinstance(found, Backend):
        return Check(KERNELS_ON_A_GPU, True, "NVRTC, cuBLAS and cuSOLVER gave the CPU's numbers")
    return Check(KERNELS_ON_A_GPU, False, f"{found}, so --device auto computes on the CPU")

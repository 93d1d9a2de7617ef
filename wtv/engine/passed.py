"""Where a machine records the self-checks that a model has passed, so that each is made once.

A check has fixed inputs, so its result can change only with the weights, the code or the machine.
A record is an empty file whose path holds a digest of those three.
"""

import inspect
import platform
import sys
from pathlib import Path

import torch
from huggingface_hub import constants

from wtv.engine.model.loading import Model
from wtv.io.identity import digest

LEAST_WEIGHTS = 50_000_000  # a smaller model is checked in a fraction of a second
LIBRARIES = ("torch", "transformers", "numpy", "accelerate", "peft")


def records_folder(model: Model) -> Path | None:
    """The folder of this model's records, or None if the model must be checked on every run."""
    if not _is_as_saved(model) or model.module.num_parameters() < LEAST_WEIGHTS:
        return None
    # A card's check is quick and builds its kernels. A group's workers must make the same passes.
    if model.device.type != "cpu" or model.group:
        return None
    machine = [platform.node(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()]
    name = digest([model.identity.parts, _code(model), machine])
    return Path(constants.HF_ASSETS_CACHE, "wtv", "self-checks", name)


def _is_as_saved(model: Model) -> bool:
    """Whether the fingerprint describes the model. A program may edit one that it holds."""
    checkpoint = model.checkpoint
    runs_other_code = checkpoint.trust_remote_code or checkpoint.quantization
    return bool(model.fingerprint) and not (model.as_loaded or runs_other_code or model.is_hooked)


def _code(model: Model) -> list:
    """The engine's source, the libraries' versions, and the files that the model's code is in.

    The last differ once a library such as Liger-Kernel has patched transformers.
    """
    source = [file.read_text("utf-8") for file in sorted(Path(__file__).parent.rglob("*.py"))]
    versions = [sys.modules[name].__version__ for name in LIBRARIES if name in sys.modules]
    classes = {type(module) for module in model.module.modules()}
    functions = [kind.forward for kind in classes]
    functions += [
        value for kind in classes for value in vars(sys.modules[kind.__module__]).values()
    ]
    files = {function.__code__.co_filename for function in filter(inspect.isfunction, functions)}
    return [source, versions, sorted(files)]

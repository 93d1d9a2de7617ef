"""The error that users see, and optional imports."""

from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

from wtv.messages import for_caller


class WtvError(ValueError):
    """A fault that the user can mend. The message names the cause, the place and the way out."""

    def __str__(self) -> str:
        return for_caller(super().__str__())


class WorkerLost(WtvError):
    """Another worker of this job has failed. How to resume depends on the job."""

    def __str__(self) -> str:
        """Its argument, if any, is that advice."""
        return for_caller(
            " ".join(["Another worker has failed; its own log says why.", *self.args])
        )


def require(module: str, extra: str, needed_by: str = "This") -> ModuleType:
    """Import a module that an extra carries, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise WtvError(
            f"{needed_by} needs {module} ({error}). "
            f"In a clone of wtv, run: pip install '.[{extra}]'"
        ) from error


def require_cupy() -> ModuleType:
    """CuPy, whose extra depends on the driver."""
    try:
        return import_module("cupy")
    except ImportError as error:
        raise WtvError(
            "CuPy is not installed or does not load. In a clone of wtv, run: pip install "
            "'.[cuda13]', or '.[cuda12]' if nvidia-smi shows CUDA 12"
        ) from error


def listing(items: Iterable[object], most: int = 10) -> str:
    """Join items for a message, counting those past the first few."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest

"""wtv: hidden states of language models on math problems.

The public names load on first use, so that importing wtv costs nothing and analysis
never imports torch.
"""

from importlib import import_module
from typing import Any

from wtv.errors import WtvError

_PUBLIC = {
    "extract": ("wtv.jobs.extract", "extract"),
    "solve": ("wtv.jobs.solve", "solve"),
    "grade": ("wtv.jobs.grade", "grade"),
    "accuracy": ("wtv.analysis.accuracy", "accuracy"),
    "memorization": ("wtv.jobs.memorization", "memorization"),
    "study": ("wtv.jobs.study", "study"),
    "open": ("wtv.store.reader", "Dump"),
    "effective_dimension": ("wtv.kernels.spectrum", "effective_dimension"),
    "randomized_svd": ("wtv.kernels.svd", "randomized_svd"),
}
__all__ = ["WtvError", *_PUBLIC]


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'wtv' has no attribute {name!r}")
    module, attribute = _PUBLIC[name]
    return getattr(import_module(module), attribute)

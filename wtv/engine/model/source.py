"""The one way to get a model. Importing this module does not import torch.

Starting takes four steps: importing torch and transformers, hashing the weights, loading them and
tokenizing. Hashing runs in a thread from the start, and loading can run beside the tokenizing.
"""

import os
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import wtv
from wtv.background import in_thread
from wtv.engine.model.files import ModelFiles
from wtv.errors import WtvError, require
from wtv.io.files import PathLike
from wtv.io.identity import Identity
from wtv.keywords import public
from wtv.options import Device, Dtype, ModelOptions

if TYPE_CHECKING:
    from wtv.engine.model.checkpoint import Checkpoint
    from wtv.engine.model.loading import Model


class Module(Protocol):
    """A transformers model, named without importing torch."""

    def state_dict(self) -> dict[str, Any]: ...


class LoadedModel(Protocol):
    """The result of `load_model`, named without importing torch."""

    def notice_changes(self) -> None: ...


class ModelSource:
    """A model whose weights are loaded once, when they are first needed.

    So a job can tokenize, refuse its input or find its work done before it pays for loading.
    """

    def __init__(self, name: str, options: ModelOptions, head: bool | None) -> None:
        self.name = name
        self.options = options  # a worker sets its own cards here, before it loads
        self._head = head
        self._model: Model | None = None
        self._files = in_thread(ModelFiles.at, name, options.revision)
        self._fingerprints = in_thread(lambda: self._files.result().fingerprints())

    def __reduce__(self) -> tuple:
        """A worker process opens the model anew."""
        return ModelSource, (self.name, self.options, self._head)

    @cached_property
    def checkpoint(self) -> "Checkpoint":
        """The configuration and the tokenizer."""
        from wtv.engine.model.checkpoint import read_checkpoint

        files = self._files.result()
        if files.adapter:
            require("peft", "adapters", needed_by=f"{self.name} holds an adapter, which")
        return read_checkpoint(files, self.options.trust_remote_code)

    @property
    def tokenizer(self) -> Any:
        return self.checkpoint.tokenizer

    @cached_property
    def identity(self) -> Identity:
        """The weights, adapter, quantization and precision. As a rule, it loads nothing."""
        from wtv.engine.model.loading import choose_precision

        precision = choose_precision(self.checkpoint, self.options)
        return self.load().identity if precision == "auto" else self._identity_in(precision)

    def _identity_in(self, precision: str) -> Identity:
        weights, adapter = self._fingerprints.result()
        method = None
        if settings := self.checkpoint.quantization:
            method = str(settings.get("quant_method") or "bitsandbytes")
        return Identity(weights, adapter, method, precision)

    def load(self) -> "Model":
        from wtv.engine.model.loading import dtype_name, load_weights

        if self._model is None:
            head = self.checkpoint.is_causal if self._head is None else self._head
            model = load_weights(self._files.result(), self.checkpoint, self.options, head)
            model.identity = self._identity_in(dtype_name(model.dtype))
            model.plain = self.options.plain
            self._model = model
        return self._model

    def release(self) -> None:
        """Free the weights' memory for another model. `load` reads them again."""
        if self._model is not None:
            from wtv.engine.model.placement import free_unused_memory

            self._model = None
            free_unused_memory()


class _Loaded(ModelSource):
    """The source of a model that the caller has loaded."""

    def __init__(self, model: "Model", options: ModelOptions) -> None:
        self.name = model.name
        self.options = options
        self.checkpoint = model.checkpoint
        self.identity = model.identity
        self._model = model

    def release(self) -> None:
        """The caller still holds the weights."""


ModelLike: TypeAlias = PathLike | LoadedModel | ModelSource


def open_model(model: ModelLike, options: ModelOptions, head: bool | None = True) -> ModelSource:
    """The source of a hub name, a folder or a loaded model. Call it early: it starts the reading.

    `head` says whether the job needs logits. With None, a model gets its head if it has one.
    """
    if isinstance(model, ModelSource):
        return model
    if hasattr(model, "state_dict"):
        raise WtvError("Give a model in memory as wtv.load_model(module, tokenizer=tokenizer).")
    if not hasattr(model, "checkpoint"):
        return ModelSource(str(model), options, head)
    loaded: Any = model
    if head and loaded.module.get_output_embeddings() is None:
        raise WtvError(f"{loaded.name} was loaded without a head. This needs its logits.")
    loaded.notice_changes()
    precision = loaded.identity.precision
    if precision and options.dtype not in ("auto", precision):
        raise WtvError(
            f"{loaded.name} is loaded in {precision}, not {options.dtype}. "
            "Give dtype to wtv.load_model."
        )
    return _Loaded(replace(loaded, plain=True) if options.plain else loaded, options)


@public
def load_model(
    model: PathLike | Module,
    *,
    tokenizer: Any = None,
    revision: str | None = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    trust_remote_code: bool = False,
    plain: bool = False,
    head: bool | None = None,
) -> "wtv.Model":
    """Load a model once, to give it to several functions as `model`.

    Args:
        model: A hub name, a folder, or a transformers model in memory. wtv runs that on its own
            device and in its own type, and leaves it as it was. Each call sees the weights of that
            moment.
        tokenizer: The tokenizer of a model in memory.
        head: False leaves out the unembedding, which extraction does not need.
    """
    options = ModelOptions(revision, device, dtype, trust_remote_code, plain)
    if isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise WtvError("tokenizer is for a model in memory. A saved model has its own.")
        loaded = open_model(model, options, head).load()
    elif revision or (device, dtype) != ("auto", "auto"):
        raise WtvError("A model in memory takes no revision, device or dtype. Use its .to(...).")
    else:
        from wtv.engine.model.in_memory import in_memory

        loaded = in_memory(model, tokenizer, plain)
    loaded.notice_changes()
    return loaded

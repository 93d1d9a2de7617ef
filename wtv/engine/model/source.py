"""The one way to get a model. Importing this module does not import torch."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from wtv.errors import WtvError
from wtv.io.files import PathLike
from wtv.io.identity import Identity
from wtv.options import ModelOptions

if TYPE_CHECKING:
    from wtv.engine.model.checkpoint import Checkpoint
    from wtv.engine.model.loading import Model

ModelLike: TypeAlias = "PathLike | Model | ModelSource"


class ModelSource:
    """A model whose weights are loaded once, when they are first needed.

    So a job can tokenize, refuse its input or find its work done before it pays for loading.
    """

    def __init__(self, name: str, options: ModelOptions, head: bool | None) -> None:
        self.name = name
        self.options = options
        self._head = head
        self._model: Model | None = None

    @cached_property
    def checkpoint(self) -> "Checkpoint":
        """The configuration and the tokenizer."""
        from wtv.engine.model.checkpoint import open_checkpoint

        if self._model:
            return self._model.checkpoint
        options = self.options
        return open_checkpoint(
            self.name, revision=options.revision, trust_remote_code=options.trust_remote_code
        )

    @property
    def tokenizer(self) -> Any:
        return self.checkpoint.tokenizer

    @cached_property
    def identity(self) -> Identity:
        """The weights, adapter, quantization and precision."""
        return self.load().identity

    def load(self) -> "Model":
        from wtv.engine.model import loading

        if self._model is None:
            device, dtype = self.options.device, self.options.dtype
            head = self._head is not False
            self._model = loading.load_model(self.checkpoint, device=device, dtype=dtype, head=head)
        return self._model


def open_model(model: ModelLike, options: ModelOptions, head: bool | None = True) -> ModelSource:
    """The source of a hub name, a folder or a loaded model. Call it early: it starts the reading.

    `head` says whether the job needs logits. With None, a model gets its head if it has one.
    """
    if isinstance(model, ModelSource):
        return model
    if not hasattr(model, "checkpoint"):
        return ModelSource(str(model), options, head)
    loaded: Any = model
    if head and loaded.module.get_output_embeddings() is None:
        raise WtvError(f"{loaded.name} was loaded without a head. This needs its logits.")
    source = ModelSource(loaded.name, options, head)
    source._model = loaded
    return source


def load_model(
    model: PathLike,
    *,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    head: bool | None = None,
) -> "Model":
    """Load a hub name or a folder once, to give it to several functions as `model`.

    `head=False` leaves out the unembedding, which extraction does not need.
    """
    options = ModelOptions(revision, device, dtype, trust_remote_code)
    return open_model(model, options, head).load()

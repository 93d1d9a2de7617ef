"""The one place that decides whether a model is local or at a server."""

import os

from wtv.engine.model.source import ModelLike, open_model
from wtv.errors import WtvError
from wtv.jobs.handle.base import ModelHandle
from wtv.jobs.handle.chat_api import ChatApiHandle
from wtv.jobs.handle.local import LocalHandle
from wtv.jobs.handle.token_server import CannotScore, TokenServerHandle
from wtv.jobs.workers import placed
from wtv.options import EndpointOptions, ModelOptions
from wtv.remote.server import Server


def open_handle(
    model: "ModelLike | ModelHandle",
    options: ModelOptions,
    endpoint: EndpointOptions | None = None,
    tokenizer: str | None = None,
    *,
    scoring: bool = True,
    batch_size: int | None = None,
) -> ModelHandle:
    """The handle of a local model, or with `endpoint` of the model that has this name there.

    A server is sent ids if a `tokenizer` is named. Otherwise it is sent text, unless the job wants
    `scoring` and the server can score: the tokenizer then has the model's name.
    """
    if isinstance(model, ModelHandle):
        return model
    if endpoint is None:
        if tokenizer is not None:
            raise WtvError("--tokenizer needs --base-url. A local model has its own.")
        return LocalHandle(open_model(model, placed(options)), batch_size)
    if not isinstance(model, str | os.PathLike):
        raise WtvError("An endpoint takes the name of its model, not a loaded model.")
    server, name = Server(endpoint), str(model)
    by_text = ChatApiHandle(server, name)
    by_ids = TokenServerHandle(server, name, str(tokenizer or name), options)
    if tokenizer is not None or not scoring:
        return by_text if tokenizer is None else by_ids
    try:
        _ = by_ids.sample
    except CannotScore as refusal:
        if server.card().batches:  # it should, so this is a fault and no lesser kind of server
            raise
        by_text.cannot_score = str(refusal)
        return by_text
    return by_ids

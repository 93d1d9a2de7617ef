"""`wtv-extract --base-url`: a closed model's embeddings as a dump with one layer."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError, listing
from wtv.io.identity import Identity, digest
from wtv.io.lock import Lock
from wtv.jobs.sequences import answered, flag_cut
from wtv.layers import split_spec
from wtv.messages import log
from wtv.options import EndpointOptions
from wtv.problems.fields import is_missing
from wtv.problems.table import Problems
from wtv.remote.embeddings import Embeddings
from wtv.remote.server import Server
from wtv.store.resume import earlier_attributes
from wtv.store.tables import table_digest
from wtv.store.whole import write_dump

LAYER = "0"
POOLS = ("mean", "response_mean")

Texts = dict[str, list[str]]  # by pool, one a row


def embed(
    problems: Problems,
    endpoint: EndpointOptions,
    model: str,
    out: Path,
    style: PromptStyle,
    pool: str | Sequence[str] | None,
    max_characters: int | None,
    overwrite: bool,
) -> list[dict[str, Any]]:
    """Store each problem's embedding as the pool `mean`, and each response's as `response_mean`.

    Vectors are kept in `<out>.embeddings.jsonl` as they arrive, and no text is sent twice.
    """
    start = time.perf_counter()
    server = Server(endpoint)
    problems, whole = _texts(problems, pool, style)
    texts = {name: [text[:max_characters] for text in rows] for name, rows in whole.items()}
    template = f"{style.before}{{problem}}{style.after}"
    identity = replace(server.identity(model), prompt=digest([template, max_characters]))
    identity = identity.with_settings(input=table_digest(problems.table), pools=", ".join(texts))
    identity = identity.with_settings(tokens=digest(texts))
    record = {"problems": 0, "tokens": 0, "seconds": 0.0, "path": "endpoint"}
    with Lock(out) as lock:
        if out.exists() and not overwrite:
            _require_same(out, identity)
            log.info(f"{out} is finished already.")
            return [record]
        store = out.with_name(out.name + ".embeddings.jsonl")
        bought = Embeddings(server, model, store)
        bought.buy(text for rows in texts.values() for text in rows)
        states = _states(bought, texts, store)

        shortened = _rows_where(whole, lambda text: len(text) > (max_characters or len(text)))
        cut = _rows_where(texts, bought.is_cut)
        if shortened.any():
            log.warning(f"--max-characters cuts row {_numbers(shortened)}.")
        if cut.any():
            log.warning(f"The server has embedded only the beginning of row {_numbers(cut)}.")
        if max_characters or cut.any():
            problems = flag_cut(problems, shortened | cut)
        attrs = {"embeddings": json.dumps(identity.parts), "prompt_template": template}
        write_dump(out, problems, states, model=model, attrs=attrs, overwrite=True, lock=lock)
    counts = {"problems": len(problems), "tokens": bought.tokens_bought}
    return [record | counts | {"seconds": time.perf_counter() - start}]


def _texts(
    problems: Problems, pool: str | Sequence[str] | None, style: PromptStyle
) -> tuple[Problems, Texts]:
    """The rows to store, and each pool's text for each of them."""
    has_responses = "response" in problems.roles
    possible = POOLS if has_responses else POOLS[:1]
    pools = possible if pool is None else split_spec(pool)
    if not pools or not set(pools) <= set(possible):
        raise WtvError(
            f"An endpoint gives one vector a text. Here --pool takes {listing(possible)}."
        )
    if has_responses:
        problems = answered(problems)
    texts = {"mean": [style.before + text + style.after for text in problems.texts]}
    if "response_mean" in pools:
        cells = problems.table[problems.roles["response"]].tolist()
        if any(isinstance(cell, list | dict) for cell in cells):
            raise WtvError("Some rows hold several responses. Give each a row of its own.")
        # Endpoints refuse an empty text. As with a local model, the prompt stands in for it.
        pairs = zip(cells, texts["mean"], strict=True)
        texts["response_mean"] = [
            prompt if is_missing(cell) else str(cell) for cell, prompt in pairs
        ]
    return problems, {name: texts[name] for name in POOLS if name in pools}


def _states(bought: Embeddings, texts: Texts, store: Path) -> dict[str, dict[str, np.ndarray]]:
    if bought.errors:
        failed = _rows_where(texts, lambda text: text in bought.errors)
        raise WtvError(
            f"No embedding for row {_numbers(failed)}: {next(iter(bought.errors.values()))}. "
            "The same command asks for those alone; --max-characters cuts long texts."
        )
    vectors = {name: [bought.vector(text) for text in rows] for name, rows in texts.items()}
    if len({len(vector) for rows in vectors.values() for vector in rows}) > 1:
        raise WtvError(f"The vectors in {store} differ in width. Remove it, and run again.")
    return {name: {LAYER: np.stack(rows)} for name, rows in vectors.items()}


def _rows_where(texts: Texts, holds: Callable[[str], bool]) -> np.ndarray:
    """(rows,): whether it holds for any text of a row."""
    return np.array([any(map(holds, row)) for row in zip(*texts.values(), strict=True)])


def _numbers(rows: np.ndarray) -> str:
    return listing(np.flatnonzero(rows) + 1)


def _require_same(out: Path, identity: Identity) -> None:
    try:
        stored = json.loads(earlier_attributes(out)["embeddings"])
    except (KeyError, json.JSONDecodeError):
        raise WtvError(
            f"{out} exists, and does not record the server that it came from. Choose another "
            "--out, or replace it with --overwrite."
        ) from None
    identity.require_same(stored, out)

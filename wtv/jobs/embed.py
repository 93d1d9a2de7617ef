"""`wtv-extract --base-url`: a closed model's embeddings as a dump with one layer."""

import base64
import json
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from wtv.engine.text.prompts import PromptStyle
from wtv.errors import WtvError, listing
from wtv.io.journal import Journal
from wtv.io.lock import Lock
from wtv.layers import split_spec
from wtv.problems.fields import is_missing
from wtv.problems.table import Problems
from wtv.remote.chat import BadReply, digest
from wtv.remote.endpoint import Endpoint, Failed
from wtv.store.reader import Dump
from wtv.store.tables import table_digest
from wtv.store.whole import write_dump

log = logging.getLogger(__name__)

LAYER = "0"
POOLS = ("mean", "response_mean")
TEXTS_A_REQUEST, CHARACTERS_A_REQUEST = 32, 100_000


def embed(
    problems: Problems,
    endpoint: Endpoint,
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
    problems, texts = _texts(problems, pool, style)
    if max_characters:
        problems, texts = _shortened(problems, texts, max_characters)
    keys = {name: [digest([model, text]) for text in rows] for name, rows in texts.items()}
    request = digest([table_digest(problems.table), keys])
    record = {"problems": 0, "tokens": 0, "seconds": 0.0, "path": "endpoint"}
    store = out.with_name(out.name + ".embeddings.jsonl")
    with Lock(out):
        if out.exists() and not overwrite:
            _require_same(out, request)
            log.info(f"{out} is finished already.")
            return [record]
        wanted = {k: t for name in texts for k, t in zip(keys[name], texts[name], strict=True)}
        vectors, errors, tokens = _buy(endpoint, model, wanted, Journal(store))
        if errors:
            rows = {n + 1 for part in keys.values() for n, key in enumerate(part) if key in errors}
            raise WtvError(
                f"No embedding for row {listing(sorted(rows))}: {next(iter(errors.values()))}. "
                "The same command asks for those alone; --max-characters cuts long texts."
            )
        if len({len(vectors[key]) for key in wanted}) > 1:
            raise WtvError(f"The vectors in {store} differ in width. Remove it, and run again.")
        states = {name: {LAYER: np.stack([vectors[key] for key in keys[name]])} for name in keys}
        attrs = {
            "embeddings": request,
            "prompt_template": f"{style.before}{{problem}}{style.after}",
        }
        write_dump(out, problems, states, model=model, attrs=attrs, overwrite=True)
    seconds = time.perf_counter() - start
    return [record | {"problems": len(problems), "tokens": tokens, "seconds": seconds}]


def _texts(
    problems: Problems, pool: str | Sequence[str] | None, style: PromptStyle
) -> tuple[Problems, dict[str, list[str]]]:
    """The rows to store, and each pool's text for each of them."""
    responses = problems.column("response")
    possible = POOLS if responses is not None else POOLS[:1]
    pools = possible if pool is None else split_spec(pool)
    if not pools or not set(pools) <= set(possible):
        raise WtvError(
            f"An endpoint gives one vector a text. Here --pool takes {listing(possible)}."
        )
    if responses is not None:
        answered = np.array([isinstance(cell, str) or not is_missing(cell) for cell in responses])
        if not answered.all():
            log.warning(
                f"Left out, having no response: row {listing(np.flatnonzero(~answered) + 1)}."
            )
        problems = replace(problems, table=problems.table[answered].reset_index(drop=True))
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


def _shortened(
    problems: Problems, texts: dict[str, list[str]], most: int
) -> tuple[Problems, dict[str, list[str]]]:
    cut = np.array([[len(text) > most for text in rows] for rows in texts.values()]).any(axis=0)
    if cut.any():
        log.warning(f"--max-characters cuts row {listing(np.flatnonzero(cut) + 1)}.")
    name = "truncated"
    while name in problems.table:
        name += "_"
    flagged = Problems(problems.table.assign(**{name: cut}), problems.roles | {"truncated": name})
    return flagged, {pool: [text[:most] for text in rows] for pool, rows in texts.items()}


def _require_same(out: Path, request: str) -> None:
    try:
        with Dump(out) as dump:
            same = dump.attrs.get("embeddings") == request
    except WtvError:
        same = False
    if not same:
        raise WtvError(
            f"{out} holds another model, input or option. Choose another name, or replace it "
            "with --overwrite, which sends no text twice."
        )


def _buy(
    endpoint: Endpoint, model: str, wanted: dict[str, str], journal: Journal
) -> tuple[dict[str, np.ndarray], dict[str, str], int]:
    """Every stored vector and every error by key, and the tokens that this run paid for."""
    before = len(journal.rows)
    stored = {key for row in journal.rows for key in row.get("vectors", ())}
    errors: dict[str, str] = {}

    def ask(keys: list[str]) -> None:
        body = {"model": model, "input": [wanted[key] for key in keys], "encoding_format": "float"}
        try:
            journal.append(endpoint.post("/embeddings", body, partial(_read_vectors, keys)))
        except Failed as error:
            if error.retried or len(keys) == 1:
                errors.update(dict.fromkeys(keys, str(error)))
            else:  # one long text spoils its whole request
                ask(keys[: len(keys) // 2])
                ask(keys[len(keys) // 2 :])

    endpoint.run(_requests({k: t for k, t in wanted.items() if k not in stored}), ask, "requests")
    vectors = {
        key: np.frombuffer(base64.b64decode(vector), "<f4")
        for row in journal.rows
        for key, vector in row.get("vectors", {}).items()
    }
    return vectors, errors, sum(row["tokens"] for row in journal.rows[before:])


def _requests(texts: dict[str, str]) -> Iterator[list[str]]:
    keys: list[str] = []
    size = 0
    for key, text in texts.items():
        if keys and (len(keys) == TEXTS_A_REQUEST or size + len(text) > CHARACTERS_A_REQUEST):
            yield keys
            keys, size = [], 0
        keys.append(key)
        size += len(text)
    if keys:
        yield keys


def _read_vectors(keys: list[str], reply: Any) -> dict[str, Any]:
    """A journal row. The reply may list its vectors in any order."""
    try:
        found = {item.get("index", at): item["embedding"] for at, item in enumerate(reply["data"])}
        vectors = np.array([found[at] for at in range(len(keys))], "<f4")
        tokens = (reply.get("usage") or {}).get("prompt_tokens") or 0
    except (LookupError, TypeError, ValueError, AttributeError):
        vectors = np.empty(0)
    if vectors.ndim != 2 or not vectors.size or not np.isfinite(vectors).all():
        raise BadReply(f"the reply lacks one finite vector a text: {json.dumps(reply)}")
    encoded = [base64.b64encode(vector.tobytes()).decode() for vector in vectors]
    return {"vectors": dict(zip(keys, encoded, strict=True)), "tokens": tokens}

"""Buy each text's vector once, and notice the texts that a server cuts without a word."""

import base64
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wtv.io.journal import KeyedJournal
from wtv.progress import progress
from wtv.remote.connection import Body
from wtv.remote.faults import BadReply
from wtv.remote.server import Server

TEXTS_PER_REQUEST = 32
CHARACTERS_PER_REQUEST = 100_000
SCOUTS = 16  # the longest texts go one a request, since only that shows a text's own tokens
SHORTEST_CUT = 200  # bytes. No model's context is too short for such a text.
SPECIAL_TOKENS = 4  # at most this many are added to a text

Group = tuple[str, ...]
Vectors = tuple[list[np.ndarray], int]  # one a text, and the tokens of all


class Embeddings:
    """A server's vectors, kept in the journal at `store` as they arrive."""

    def __init__(self, server: Server, model: str, store: Path) -> None:
        self._server, self._model = server, model
        self._journal = KeyedJournal(store)
        self._key = server.identity(model).key
        self._limit: int | None = None  # the tokens at which the server cuts a text
        self._bills: list[int] = []
        self.errors: dict[str, str] = {}  # by text

    @property
    def tokens_bought(self) -> int:
        return sum(self._bills)

    def vector(self, text: str) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self._stored(text)["vector"]), "<f4")

    def is_cut(self, text: str) -> bool:
        return self._may_be_cut(text) and self._tokens(text) == self._limit

    def buy(self, texts: Iterable[str]) -> None:
        """Afterwards each text has its vector, or its entry in `errors`."""
        distinct = list(dict.fromkeys(texts))
        if not self._server.is_openai:  # which refuses a long text
            self._limit = self._find_limit(distinct)
        wanted = [text for text in self._lacking(distinct) if text not in self.errors]
        alone = [(text,) for text in wanted if self._may_be_cut(text)]
        self._ask([*alone, *_grouped(text for text in wanted if not self._may_be_cut(text))])
        # One bad text spoils its whole request.
        self._ask([(text,) for text in self._lacking(wanted) if text not in self.errors])

    def _stored(self, text: str) -> Any:
        return self._journal.results.get(self._key(text))

    def _lacking(self, texts: Iterable[str]) -> list[str]:
        return [text for text in texts if self._stored(text) is None]

    def _tokens(self, text: str) -> int:
        """The server's count for a text that was sent alone, or else 0."""
        return (self._stored(text) or {}).get("tokens") or 0

    def _may_be_cut(self, text: str) -> bool:
        if self._limit is None:
            return False
        return _size(text) >= max(SHORTEST_CUT, self._limit - SPECIAL_TOKENS)

    def _find_limit(self, texts: Sequence[str]) -> int | None:
        """If the highest count looks like a limit, a still longer text settles whether it is."""
        long_texts = [text for text in texts if _size(text) >= SHORTEST_CUT]
        scouts = sorted(long_texts, key=_size, reverse=True)[:SCOUTS]
        self._ask([(text,) for text in self._lacking(scouts)])
        longest = max(scouts, key=self._tokens, default="")
        most = self._tokens(longest)
        is_round = -most % 64 <= SPECIAL_TOKENS or most % 50 == 0
        is_shared = sum(self._tokens(text) == most for text in scouts) > 1
        is_too_few = most < len(longest.split()) or most < len(longest) / 8
        if most < 16 or not (is_round or is_shared or is_too_few):
            return None
        longer = longest + " And so on." * 8
        self._ask([(text,) for text in self._lacking([longer])])
        self.errors.pop(longer, None)  # a server that refuses a long text does not cut it
        return most if self._tokens(longer) == most else None

    def _ask(self, groups: Sequence[Group]) -> None:
        bodies = {
            group: {"model": self._model, "input": list(group), "encoding_format": "float"}
            for group in groups
        }
        if not bodies:
            return
        with progress(len(bodies), "requests") as advance:
            for group, failure in self._server.stream(bodies, self._keep):
                if failure and len(group) == 1:
                    self.errors[group[0]] = str(failure)
                advance(1)

    def _keep(self, request: Body, reply: Any) -> None:
        texts, (vectors, tokens) = request["input"], _read_vectors(request, reply)
        self._bills.append(tokens)
        sound = {}
        for text, vector in zip(texts, vectors, strict=True):
            if _is_sound(vector):
                encoded = base64.b64encode(vector.tobytes()).decode()
                alone = tokens if len(texts) == 1 else 0
                sound[self._key(text)] = {"vector": encoded, "tokens": alone}
            else:
                self.errors[text] = "its vector is empty or not finite"
        self._journal.put_all(sound)


def _size(text: str) -> int:
    """A text's length in bytes, of which every token has at least one."""
    return len(text.encode(errors="replace"))


def _grouped(texts: Iterable[str]) -> Iterator[Group]:
    group: list[str] = []
    size = 0
    for text in texts:
        if group and (len(group) == TEXTS_PER_REQUEST or size + len(text) > CHARACTERS_PER_REQUEST):
            yield tuple(group)
            group, size = [], 0
        group.append(text)
        size += len(text)
    if group:
        yield tuple(group)


def _is_sound(vector: np.ndarray) -> bool:
    return vector.ndim == 1 and vector.size > 0 and bool(np.isfinite(vector).all())


def _read_vectors(request: Body, reply: Any) -> Vectors:
    """The reply may list its vectors in any order."""
    try:
        found = {item.get("index", at): item["embedding"] for at, item in enumerate(reply["data"])}
        vectors = [np.array(found[at], "<f4") for at in range(len(request["input"]))]
        usage = reply.get("usage") or {}
        tokens = int(usage.get("prompt_tokens") or usage.get("total_tokens") or 0)
    except (LookupError, TypeError, ValueError, AttributeError):
        vectors, tokens = [], 0
    if not tokens and not any(map(_is_sound, vectors)):
        raise BadReply(f"the reply lacks one finite vector a text: {json.dumps(reply)}")
    return vectors, tokens

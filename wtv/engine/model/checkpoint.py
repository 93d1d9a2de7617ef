"""A model's files, short of loading its weights: configuration, tokenizer and fingerprint."""

import hashlib
import json
import logging
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer
from transformers.utils import cached_file

from wtv.errors import WtvError
from wtv.io.files import PathLike

log = logging.getLogger(__name__)

SPACED_TEXT = "Find the sum of 12 and 345"
HASHED_PIECE = 32 << 20


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: Any
    tokenizer: Any
    folder: Path
    revision: str | None = None  # a hub model's commit
    trust_remote_code: bool = False

    @property
    def context(self) -> int | None:
        """The most tokens that the configuration allows in a sequence."""
        config = self.config.get_text_config()
        sizes = (getattr(config, key, None) for key in ("max_position_embeddings", "max_seq_len"))
        limit = next((size for size in sizes if size and size > 0), None)
        if limit and getattr(config, "attention_type", None) == "block_sparse":
            # transformers gives it full attention up to here, and for good after one such row.
            return min(limit, (5 + 2 * config.num_random_blocks) * config.block_size)
        rope = getattr(config, "rope_parameters", None) or {}
        if limit and rope.get("rope_type") == "yarn":
            trained = rope.get("original_max_position_embeddings") or limit
            return max(limit, int(trained * (rope.get("factor") or 1)))
        return limit

    def fingerprint(self) -> str:
        """A hash of every byte of the weights, and of the configuration."""
        settings = json.loads((self.folder / "config.json").read_text(encoding="utf-8"))
        for key in ("transformers_version", "_name_or_path"):
            settings.pop(key, None)
        files = sorted(self.folder.glob("model*.safetensors"))
        files = files or sorted(self.folder.glob("pytorch_model*.bin"))
        files = files or sorted(self.folder.glob("*.safetensors"))
        files += sorted(self.folder.glob("adapter_model.*"))
        pieces = [(f, at) for f in files for at in range(0, f.stat().st_size, HASHED_PIECE)]
        # CRC-32 keeps up with a fast disk, where SHA-256 would add minutes to a large model.
        with ThreadPoolExecutor(4) as threads:
            sums = list(threads.map(lambda piece: _crc(*piece), pieces))
        return hashlib.sha256(json.dumps([settings, sums], sort_keys=True).encode()).hexdigest()


def _crc(path: Path, start: int) -> int:
    crc = 0
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(HASHED_PIECE >> 20):
            crc = zlib.crc32(file.read(1 << 20), crc)
    return crc


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' bars and reports. wtv checks for itself what they would say."""
    logs = transformers.logging
    level = logs.get_verbosity()
    logs.set_verbosity_error()
    hook = logs.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logs.set_tqdm_hook(hook)
        logs.set_verbosity(level)


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn the many errors of a hub, a folder and a file format into one message."""
    try:
        with quiet():
            yield
    except WtvError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise WtvError(
                f"{name} comes with code of its own. Read it, and if you trust it, "
                "add --trust-remote-code."
            ) from error
        reason = " ".join(str(error).split())[:400]
        raise WtvError(
            f"Cannot load {name}: {reason}\n--model takes a name on the Hugging Face hub, or a "
            "folder with config.json, the weights and the tokenizer."
        ) from error


def open_checkpoint(
    name: PathLike, *, revision: str | None = None, trust_remote_code: bool = False
) -> Checkpoint:
    name = str(name)
    with loading(name):
        if name.startswith((".", "/")) and not Path(name).is_dir():
            raise FileNotFoundError("there is no such folder.")
        folder = Path(cached_file(name, "config.json", revision=revision) or name).parent
        # Every later file comes from the commit that the first one came from.
        commit = None if Path(name).is_dir() else folder.name
        source = {"revision": commit, "trust_remote_code": trust_remote_code}
        config = transformers.AutoConfig.from_pretrained(name, **source)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, config=config, **source)
        tokenizer = _keeping_spaces(tokenizer, folder)
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise WtvError(f"{name} has no tokenizer files. Save the tokenizer beside the weights.")
    return Checkpoint(name, config, tokenizer, folder, commit, trust_remote_code)


def _keeping_spaces(tokenizer: Any, folder: Path) -> Any:
    """A tokenizer class rebuilds its pipeline, and the wrong class garbles text silently."""
    file = folder / "tokenizer.json"
    ids = tokenizer.encode(SPACED_TEXT, add_special_tokens=False)
    if not file.exists() or SPACED_TEXT.lower() in tokenizer.decode(ids).lower():
        return tokenizer
    if Tokenizer.from_file(str(file)).encode(SPACED_TEXT, add_special_tokens=False).ids == ids:
        return tokenizer
    log.warning(
        "The class %s disagrees with tokenizer.json and turns %r into %r. Using tokenizer.json.",
        type(tokenizer).__name__,
        SPACED_TEXT,
        tokenizer.decode(ids),
    )
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)

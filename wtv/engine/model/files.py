"""A model's files: where they are, and their fingerprint. Nothing here imports torch.

So the weights can be fetched and hashed while torch and transformers are still being imported.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from wtv.background import map_in_threads
from wtv.engine.model.hashing import file_sums
from wtv.errors import WtvError
from wtv.io.identity import digest
from wtv.messages import log

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in the order that transformers prefers
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# Entries of a configuration that say where it came from, and change no number.
PROVENANCE = {
    CONFIG: ("transformers_version", "_name_or_path"),
    ADAPTER_CONFIG: ("base_model_name_or_path", "revision", "peft_version", "inference_mode"),
}
THREADS = 8


@contextmanager
def explaining(name: str) -> Iterator[None]:
    """Turn the many errors of a hub, a folder and a file format into one message."""
    try:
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


@dataclass(frozen=True)
class Repository:
    """A folder, or one commit of a hub repository, whose files arrive in `folder` on demand."""

    name: str
    folder: Path
    commit: str | None = None

    @classmethod
    def at(cls, name: str, revision: str | None) -> "Repository":
        if Path(name).is_dir():
            return cls(name, Path(name))
        if name.startswith((".", "/")):
            raise FileNotFoundError(f"there is no such folder as {name}.")
        try:
            first = hf_hub_download(name, CONFIG, revision=revision)
        except EntryNotFoundError as error:
            try:
                first = hf_hub_download(name, ADAPTER_CONFIG, revision=revision)
            except EntryNotFoundError:
                raise error from None
        # Every later file comes from the commit that the first one came from.
        return cls(name, Path(first).parent, Path(first).parent.name)

    def file(self, name: str, warn: bool = False) -> Path | None:
        """None if there is no such file. `warn` says so where the hub could not be asked."""
        path = self.folder / name
        if self.commit and not path.is_file() and not self._is_known_to_lack(name):
            try:
                hf_hub_download(self.name, name, revision=self.commit)
            except EntryNotFoundError as error:
                if warn and isinstance(error, LocalEntryNotFoundError):
                    log.warning(
                        f"The hub cannot be reached, and {name} of {self.name} is not in the "
                        f"cache. If the model has that file, fetch it: hf download {self.name}"
                    )
        return path if path.is_file() else None

    def _is_known_to_lack(self, name: str) -> bool:
        """The hub's cache notes each file that it has looked for in vain."""
        return try_to_load_from_cache(self.name, name, revision=self.commit) is _CACHED_NO_EXIST

    def read(self, name: str, warn: bool = False) -> dict[str, Any]:
        """A JSON file's content, or nothing if there is no such file."""
        path = self.file(name, warn)
        return json.loads(path.read_bytes()) if path else {}

    def weights(self, kinds: tuple[str, ...] = WEIGHTS) -> list[Path]:
        """The files that a loader would read. Those on a hub are fetched first."""
        for kind in kinds:
            if whole := self.file(kind):
                return [whole]
            if index := self.read(f"{kind}.index.json"):
                return self._shards(sorted(set(index["weight_map"].values())))
        return []

    def _shards(self, names: list[str]) -> list[Path]:
        map_in_threads(self.file, names, THREADS)
        return [self.folder / name for name in names]


@dataclass(frozen=True)
class ModelFiles:
    """The base model, and the adapter on it. Both may lie in one folder."""

    name: str
    base: Repository
    adapter: Repository | None = None

    @classmethod
    def at(cls, name: str, revision: str | None) -> "ModelFiles":
        if revision and Path(name).is_dir():
            raise WtvError(
                f"--revision chooses among a hub model's commits, and {name} is a folder."
            )
        with explaining(name):
            named = Repository.at(name, revision)
            settings = named.read(ADAPTER_CONFIG)
            if not settings:
                return cls(name, named)
            if named.file(CONFIG) and named.weights():
                return cls(name, named, named)
            return cls(name, _base_of(name, settings), named)

    def fingerprints(self) -> tuple[str, str | None]:
        """Hashes of every byte of the weights and settings: of all, and of the adapter alone."""
        with explaining(self.name):
            named_weights = self.base.read(CONFIG).get("transformers_weights")
            base = _fingerprint(self.base, CONFIG, (named_weights,) if named_weights else WEIGHTS)
            if self.adapter is None:
                return base, None
            adapter = _fingerprint(self.adapter, ADAPTER_CONFIG, ADAPTER_WEIGHTS)
            return digest([base, adapter]), adapter


def _base_of(name: str, settings: dict[str, Any]) -> Repository:
    base_name = settings.get("base_model_name_or_path") or ""
    advice = f"Mend base_model_name_or_path in its {ADAPTER_CONFIG}."
    if not base_name:
        raise WtvError(f"{name} is an adapter that names no base model. {advice}")
    try:
        base = Repository.at(base_name, settings.get("revision"))
    except (OSError, ValueError) as error:
        raise WtvError(
            f"{name} is an adapter on {base_name}, which is not found. {advice}"
        ) from error
    if base.file(ADAPTER_CONFIG):
        raise WtvError(f"{name} is an adapter on another adapter, {base_name}. Merge that first.")
    return base


def _fingerprint(repository: Repository, config: str, kinds: tuple[str, ...]) -> str:
    files = repository.weights(kinds)
    if not files:
        raise FileNotFoundError(f"{repository.name} holds no weights, such as {kinds[0]}.")
    settings = repository.read(config)
    for key in PROVENANCE[config]:
        settings.pop(key, None)
    if isinstance(settings.get("target_modules"), list):  # peft saves this set in any order
        settings["target_modules"].sort()
    return digest([settings, [crc for file in files for crc in file_sums(file)]])

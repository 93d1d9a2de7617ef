"""A model short of its weights: the configuration and the tokenizer."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer

from wtv.engine.model.files import ModelFiles, Repository, explaining
from wtv.errors import WtvError
from wtv.messages import log

SPACED_TEXT = "Find the sum of 12 and 345"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: Any
    tokenizer: Any
    folder: Path
    revision: str | None = None  # a hub model's commit
    trust_remote_code: bool = False
    generation_settings: dict[str, Any] = field(default_factory=dict)  # generation_config.json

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

    @property
    def is_causal(self) -> bool:
        """Whether it is a language model that continues a text."""
        kind = type(self.config)
        if any(name.endswith("ForCausalLM") for name in self.config.architectures or []):
            return True
        if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            return bool(getattr(self.config, "is_decoder", False))
        return (
            kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            or kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            or "AutoModelForCausalLM" in self.own_classes
        )

    @property
    def own_classes(self) -> dict[str, str]:
        """The classes that come as code with the model."""
        return getattr(self.config, "auto_map", None) or {}

    @property
    def quantization(self) -> dict[str, Any] | None:
        """How the saved weights are quantized, if they are."""
        for config in (self.config, self.config.get_text_config()):
            if settings := getattr(config, "quantization_config", None):
                return settings if isinstance(settings, dict) else settings.to_dict()
        return None


class _Silence:
    """transformers' logging is global, and a model may load in another thread. So entries count."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries = 0

    def __enter__(self) -> None:
        with self._lock:
            self._entries += 1
            if self._entries == 1:
                self._level = transformers.logging.get_verbosity()
                self._hook = transformers.logging.set_tqdm_hook(_without_bar)
                transformers.logging.set_verbosity_error()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entries -= 1
            if self._entries == 0:
                transformers.logging.set_tqdm_hook(self._hook)
                transformers.logging.set_verbosity(self._level)


def _without_bar(make: Any, args: tuple, kwargs: dict) -> Any:
    return make(*args, **kwargs | {"disable": True})


_SILENCE = _Silence()


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' bars and reports. wtv checks for itself what they would say."""
    with _SILENCE:
        yield


def read_checkpoint(files: ModelFiles, trust_remote_code: bool) -> Checkpoint:
    base, adapter = files.base, files.adapter
    with explaining(files.name), quiet():
        config = transformers.AutoConfig.from_pretrained(
            base.name, revision=base.commit, trust_remote_code=trust_remote_code
        )
        # A fine-tune may have added tokens or a chat template.
        home = adapter if adapter and adapter.file("tokenizer_config.json", warn=True) else base
        tokenizer = _read_tokenizer(home, config, trust_remote_code)
        mend_tokenizer(tokenizer)
        # Magistral reasons only under the system prompt that comes with it.
        if "istral" in config.model_type and (shipped := home.file("SYSTEM_PROMPT.txt", warn=True)):
            tokenizer.shipped_system_prompt = shipped.read_text(encoding="utf-8")
        generation = base.read("generation_config.json", warn=True)
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise WtvError(
            f"{files.name} has no tokenizer files. Save the tokenizer beside the weights."
        )
    commit = (adapter or base).commit
    return Checkpoint(
        files.name, config, tokenizer, base.folder, commit, trust_remote_code, generation
    )


def mend_tokenizer(tokenizer: Any) -> None:
    """Switch off BPE dropout, and give raw text the start token that the model expects."""
    if not tokenizer.is_fast:
        return
    if getattr(tokenizer.backend_tokenizer.model, "dropout", None):
        tokenizer.backend_tokenizer.model.dropout = None
    if _chats_start_with_bos(tokenizer) and tokenizer.encode("a")[:1] != [tokenizer.bos_token_id]:
        tokenizer.add_bos_token = True


def _chats_start_with_bos(tokenizer: Any) -> bool:
    """Whether the start token opens a whole chat. SmolLM2's opens each turn, and does not count."""
    if not (tokenizer.bos_token and tokenizer.chat_template):
        return False
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    try:
        chat = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    except Exception:  # a template can fail in any way, and a chat prompt will then say so
        return False
    return chat.startswith(tokenizer.bos_token) and chat.count(tokenizer.bos_token) == 1


def _read_tokenizer(home: Repository, config: Any, trust_remote_code: bool) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        home.name, config=config, revision=home.commit, trust_remote_code=trust_remote_code
    )
    if type(tokenizer).__name__ == "MistralCommonBackend":
        return _from_tekken(home)
    _restore_pipeline(tokenizer, home.folder / "tokenizer.json")
    if not tokenizer.chat_template and config.get_text_config() is not config:
        # A model that also reads images may keep its template with its processor.
        tokenizer.chat_template = home.read("chat_template.json", warn=True).get("chat_template")
    return tokenizer


def _from_tekken(home: Repository) -> Any:
    """Mistral's own tokenizer has no chat template as text, and does not read markers in text."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    for name in ("chat_template.jinja", "chat_template.json"):
        home.file(name)  # the conversion looks for these beside the vocabulary
    template = home.read("tokenizer_config.json").get("chat_template")
    tokenizer = convert_tekken_tokenizer(str(home.file("tekken.json")), template)
    tokenizer.add_bos_token = True  # as Mistral's own does for raw text
    return tokenizer


def _restore_pipeline(tokenizer: Any, file: Path) -> None:
    """A tokenizer class rebuilds its pipeline, which can drop a step or garble text silently.

    The saved pipeline goes back into it. The class stays, since it may build the model's prompt.
    """
    if not file.exists() or not tokenizer.is_fast:
        return
    saved = Tokenizer.from_file(str(file))
    ids = tokenizer.encode(SPACED_TEXT, add_special_tokens=False)
    garbled = tokenizer.decode(ids)
    is_right_class = SPACED_TEXT.lower() in garbled.lower()
    if is_right_class or saved.encode(SPACED_TEXT, add_special_tokens=False).ids == ids:
        # The special tokens stay the class's, which has read them from tokenizer_config.json.
        for step in ("normalizer", "pre_tokenizer", "model", "decoder"):
            setattr(tokenizer.backend_tokenizer, step, getattr(saved, step))
        return
    log.warning(
        f"The class {type(tokenizer).__name__} disagrees with tokenizer.json and turns "
        f"{SPACED_TEXT!r} into {garbled!r}. Using tokenizer.json."
    )
    tokenizer._tokenizer = saved
    for role, token in tokenizer.special_tokens_map.items():
        if isinstance(token, str) and saved.token_to_id(token) is None:  # the class's own default
            setattr(tokenizer, role, None)

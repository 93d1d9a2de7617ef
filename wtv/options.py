"""The types of the options that several functions share.

Public functions take flat keywords, and gather them into the classes here before anything is
passed on. The prompt's options are `wtv.engine.text.prompts.PromptStyle`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from wtv.errors import WtvError, listing


class Range(NamedTuple):
    """The numbers that a keyword takes. With `above`, `low` itself is not among them."""

    low: float
    high: float | None = None
    above: bool = False

    def holds(self, number: Any) -> bool:
        is_high_enough = number > self.low if self.above else number >= self.low
        return is_high_enough and (self.high is None or number <= self.high)

    def in_words(self) -> str:
        lower = f"above {self.low}" if self.above else f"{self.low} or more"
        return lower if self.high is None else f"{lower} and at most {self.high:,.0f}"


Positive: TypeAlias = Annotated[int, Range(1)]
Device: TypeAlias = Literal["auto", "cpu", "cuda"]
Dtype: TypeAlias = Literal["auto", "float32", "bfloat16", "float16"]
PromptForm: TypeAlias = Literal["auto", "raw", "chat"]
Distance: TypeAlias = Literal["euclidean", "cosine", "whitened", "geodesic"]
MapMethod: TypeAlias = Literal["pca", "umap", "tsne", "isomap"]
SvdMethod: TypeAlias = Literal["auto", "exact", "randomized"]
PoolName: TypeAlias = (
    Literal["last", "mean", "problem_last", "response_last", "response_mean"]
    | Literal["steps", "answer", "marked", "tokens"]
)

DEFAULT_ROLES = "problem,response"
DEFAULT_KINDS = "numbers,names,variables,spacing,clause,options"
RETRIES = 5
GENERATE_AT_A_SERVER = (
    "wtv does not generate in tensor parallel: at that size it is a server's job. Start one, as in "
    "`vllm serve MODEL --tensor-parallel-size 8`, and give its address with --base-url."
)


@dataclass(frozen=True)
class ModelOptions:
    """How to load a local model.

    The device "cuda" takes as many cards as the weights need, and "cuda:2,3" only those named.
    """

    revision: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    trust_remote_code: bool = False
    plain: bool = False  # no speed-up at all
    tensor_parallel: int = 1  # the workers that share the model; `Workers.place` sets it

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+(,\d+)*)?", self.device):
            raise WtvError(f"--device is auto, cpu or cuda, not {self.device!r}.")


@dataclass(frozen=True)
class Sampling:
    """How answers are drawn. None leaves a setting to the checkpoint or to the server."""

    max_new_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # 0 keeps every token
    stop: Sequence[str] = ()
    reasoning_effort: str | None = None
    extra_body: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if ours := {"model", "messages", "prompt", "n", "stream"} & set(self.extra_body):
            raise WtvError(f"--extra-body cannot set {listing(sorted(ours))}: wtv sets it.")


@dataclass(frozen=True)
class EndpointOptions:
    """Where an OpenAI-compatible server is, and how to ask it."""

    base_url: str
    api_key_env: str | None = None
    concurrency: int | None = None  # None leaves this and the timeout to the kind of server
    retries: int = RETRIES
    timeout: float | None = None

    @classmethod
    def from_options(
        cls,
        base_url: str | None,
        api_key_env: str | None,
        concurrency: int | None,
        retries: int,
        timeout: float | None,
    ) -> "EndpointOptions | None":
        """None without an address: the model is then local."""
        if base_url is not None:
            return cls(base_url, api_key_env, concurrency, retries, timeout)
        if api_key_env:
            raise WtvError("--api-key-env needs --base-url.")
        return None


def as_list(given: str | Iterable[str]) -> list[str]:
    """An option that can be repeated also takes one string alone."""
    return [given] if isinstance(given, str) else list(given)

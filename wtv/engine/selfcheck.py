"""The self-check: the one comparison of a fast path with the plain model, made at start-up.

It has three parts, for forward passes and generation alike:

- `SelfCheck` takes a few rows through the whole model. Its reference is each row alone, with
  attention in float64 and logits that are not rounded to 16 bits.
- `survey` finds out how the model calls its attention, and whether tokens meet anywhere else.
- `require_same_attention` gives the attention kernel a row as long as the run's longest, and as
  many rows as the run may hold. It runs no model, so that a CPU can afford it.

The first part takes a large model many seconds on a CPU, so `passed.py` records its result. The
other two depend on the run's rows, and are made every time.
"""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from wtv.engine.forward.attention import Scoring, Unpackable, packing
from wtv.engine.forward.eager import widened_attention
from wtv.engine.memory import retried_once
from wtv.engine.model.checkpoint import quiet
from wtv.engine.model.head import float32_logits
from wtv.engine.model.loading import Model
from wtv.engine.passed import records_folder
from wtv.engine.tuning.fallback import Unfit
from wtv.engine.tuning.products import is_linear_on_cpu, weight_of
from wtv.engine.tuning.swap import attribute, without_cudnn_attention
from wtv.io.identity import digest

LOGITS = "logits"  # may stand in place of the layers
# On a card the rows share pages and fill others. On a CPU that would cost seconds.
LENGTHS = {"cpu": (11, 8, 9), "cuda": (257, 75, 8)}
OWN = 5  # a row's last tokens, which it shares with no other row, and by which it is judged
STEPS = 3  # of generation

# The error that any model is allowed, for the median token of a row.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 6e-2, torch.float16: 1e-2}
# A deep or sharp model magnifies rounding. A row is allowed this many times the largest change that
# one more rounding makes, of its embeddings and of what its attention is given.
NOISE_FACTOR = 2.5

# For one row's attention. Scores that are rounded to 16 bits miss it several times over.
ATTENTION_TOLERANCE = {torch.float32: 3e-4, torch.bfloat16: 1.5e-2, torch.float16: 2e-3}
SCORE_OFFSET = 64.0  # on every second row's scores, as large biases of q and k would put it there
SHORT_ROW = 70  # the most tokens in one of many rows
JUDGED_ROWS = 12  # of many
SURVEYED_INPUTS = 16  # of each linear layer


class Reference(NamedTuple):
    """What the plain model gives for one layer."""

    expected: list[Tensor]  # by row: the last tokens' (tokens, width), float32
    tolerances: list[float]  # by row


class SelfCheck:
    """All rows begin like the first, and end in tokens of their own."""

    def __init__(
        self, model: Model, layers: Sequence[str], lengths: Sequence[int] | None = None
    ) -> None:
        """Make it before the speed-ups that it is to judge. `layers` may be `[LOGITS]`."""
        self.layers = list(layers)
        self.rows = _rows(model, lengths or LENGTHS[model.device.type])
        self.references: dict[str, Reference] = {}
        self._model = model
        self._records = None if lengths else records_folder(model)
        self._checks: list[str] = []
        if not (self._records and os.path.exists(self._records)):
            self.run_plain_model()

    @retried_once
    @torch.no_grad()
    def run_plain_model(self) -> None:
        """Fill `references`, unless that is done. Only a check that has not passed needs them."""
        if self.references:
            return
        model, layers = self._model, self.layers
        with quiet(), without_cudnn_attention():
            # In 16 bits the noise decides the tolerance, and one row can have ten times another's.
            jittered = self.rows if model.dtype.itemsize == 2 else self.rows[:1]
            with _rounded_again(model):
                noisy = [_alone(model, layers, row) for row in jittered]
            with widened_attention(model, Tensor.double), float32_logits(model):
                found = [_alone(model, layers, row) for row in self.rows]
        least = TOLERANCE.get(model.dtype, TOLERANCE[torch.float32])
        for layer in layers:
            expected = [each[layer] for each in found]
            moved = map(_errors, (each[layer] for each in noisy), expected)
            noises = [float(errors.nan_to_num(posinf=0).max()) for errors in moved]
            tolerances = [
                max(least, NOISE_FACTOR * noises[0], NOISE_FACTOR * own)
                for own, _ in zip_longest(noises, expected, fillvalue=0.0)
            ]
            self.references[layer] = Reference(expected, tolerances)

    def once(self, name: str, check: Callable[[], None]) -> Callable[[], None]:
        """`check`, or a call that does nothing if the model has passed it on this machine.

        Call this before the speed-up is applied. A record holds for this `name` after the same
        earlier checks, since their speed-ups are still in place.
        """
        self._checks.append(name)
        record = self._records and self._records / digest([self._checks, self.layers])
        if record and os.path.exists(record):
            return lambda: None
        self.run_plain_model()

        def check_and_record() -> None:
            check()
            if record:
                with suppress(OSError):  # a read-only home costs only time
                    record.parent.mkdir(parents=True, exist_ok=True)
                    record.touch()

        return check_and_record

    @property
    def prompts(self) -> list[list[int]]:
        """For generation. Each of `STEPS` steps takes a row's next token, whatever its logits."""
        return [row[: len(row) - STEPS + 1] for row in self.rows]

    def require_same(self, layer: str, found: Sequence[Tensor] | Tensor, first: int = 0) -> None:
        """`found[i]` is (tokens, width), for the last tokens of the row `first + i`.

        Past the last row they count from the first again, so that copies can fill a large batch.
        """
        rows = [row % len(self.rows) for row in range(first, first + len(found))]
        expected, tolerances = self.references[layer]
        wanted = [expected[row] for row in rows]
        judged = min(OWN, *map(len, found), *map(len, wanted))
        got, want = (torch.cat([row[-judged:] for row in each]) for each in (found, wanted))
        errors = _errors(got, want).view(-1, judged).median(dim=1).values.tolist()
        if any(error > tolerances[row] for error, row in zip(errors, rows, strict=True)):
            what = "its logits differ" if layer == LOGITS else f"layer {layer} differs"
            raise Unfit(f"{what} from the plain model by {max(errors):.1e}")


def _rows(model: Model, lengths: Sequence[int]) -> list[list[int]]:
    """Of ordinary tokens. The pad token is left out, since some models skip it."""
    size = min(len(model.tokenizer), model.trunk.get_input_embeddings().weight.shape[0])
    usable = np.arange(size // 8, size // 2)
    usable = usable[usable != getattr(model.config, "pad_token_id", None)]
    generator = np.random.default_rng(0)
    rows: list[list[int]] = []
    for length in lengths:
        row = generator.choice(usable, min(length, model.context or length)).tolist()
        shared = rows[0][: max(0, len(row) - OWN)] if rows else []
        rows.append(shared + row[len(shared) :])
    return rows


def _alone(model: Model, layers: Sequence[str], row: list[int]) -> dict[str, Tensor]:
    """By layer, the row's last tokens. More are kept than judged, to measure the noise by."""
    kept = 2 * OWN
    inputs = {"input_ids": torch.tensor([row], device=model.device)}
    if LOGITS in layers:
        can_spare = "logits_to_keep" in inspect.signature(model.module.forward).parameters
        spare = {"logits_to_keep": kept} if can_spare else {}
        return {LOGITS: model.module(**inputs, **spare, use_cache=False).logits[0, -kept:].float()}
    found: dict[str, Tensor] = {}

    def keep(layer: str, states: Tensor) -> None:
        found[layer] = states[-kept:].to(torch.float32, copy=True)

    model.anatomy.run(inputs, layers, keep)
    return found


@contextmanager
def _changing_embeddings(model: Model, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    def hook(_: nn.Module, __: tuple, embedded: Any) -> Any:
        return change(embedded) if isinstance(embedded, Tensor) else embedded

    with model.trunk.get_input_embeddings().register_forward_hook(hook):
        yield


@contextmanager
def _rounded_again(model: Model) -> Iterator[None]:
    """Move each number of the embeddings, and of attention's float32 inputs, by up to one step."""
    generator = torch.Generator(model.device).manual_seed(0)

    def jitter(x: Tensor) -> Tensor:
        steps = torch.empty(x.shape, device=model.device).uniform_(-1, 1, generator=generator)
        return (x + x * steps.to(x.device) * torch.finfo(x.dtype).eps).to(x.dtype)

    with _changing_embeddings(model, jitter), widened_attention(model, lambda x: jitter(x.float())):
        yield


def _errors(got: Tensor, want: Tensor) -> Tensor:
    """The error of each of (tokens, width), as a share of its spread.

    Logits can share a large offset, which says nothing and would hide a difference. Some models
    forbid tokens with -inf. Where the plain model overflows, the run itself will say so.
    """
    usable = want.isfinite()
    differences = (got.to(want) - want).where(usable, 0)
    spread = want.where(usable, 0).std(dim=1).clamp(min=1e-30)
    return (differences.std(dim=1) / spread).nan_to_num(torch.inf, posinf=torch.inf)


class AttentionCall(NamedTuple):
    """How one block calls its attention."""

    heads: int
    key_heads: int
    width: int  # of a head's queries and keys
    value_width: int
    dtype: torch.dtype
    device: torch.device
    scoring: Scoring

    @property
    def kind(self) -> tuple:
        """Equal for calls that one kernel serves in one way."""
        return *self[:-1], *self.scoring[:-1], self.scoring.sinks is None


@dataclass
class _Survey:
    """An attention that only takes notes. With it, no token may affect another."""

    audit: int
    tokens: int
    calls: list[AttentionCall] = field(default_factory=list)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *scoring: Any) -> Tensor:
        if len(q) != self.tokens or len(k) != self.tokens:
            raise Unpackable("its attention does not run over the tokens as given")
        shapes = (q.shape[1], k.shape[1], k.shape[2], v.shape[2])
        self.calls.append(AttentionCall(*shapes, k.dtype, k.device, Scoring(*scoring)))
        return q.new_zeros((*q.shape[:2], v.shape[2]))


@retried_once
@torch.no_grad()
def survey(
    model: Model, longest: int, layers: Sequence[str] = ("final",), *, packed: bool = True
) -> list[AttentionCall]:
    """Each call up to the last of `layers`. It needs the model's attention set to wtv's.

    It checks the model's masks up to `longest`. Rows can be `packed` only if tokens meet nowhere
    but in attention, so it makes one token NaN, which no rounding can hide in the others.
    """
    ids = torch.tensor(_rows(model, [OWN]), device=model.device)
    positions = torch.arange(ids.shape[1], device=model.device)
    inputs = {"input_ids": ids}
    if packed:
        inputs |= {"position_ids": positions[None], "attention_mask": torch.ones_like(ids)}
    notes = _Survey(audit=longest, tokens=ids.shape[1])
    leaks: list[Tensor] = []

    def poison(embedded: Tensor) -> Tensor:
        return embedded.index_fill(1, positions[1:2].to(embedded.device), torch.nan)

    def look(_: str, states: Tensor) -> None:
        leaks.append(states[0].isnan().any() | states[2:].isnan().any())

    with _changing_embeddings(model, poison if packed else torch.clone), ExitStack() as stack:
        for layer in filter(is_linear_on_cpu, model.trunk.modules()):
            stack.enter_context(attribute(layer, "forward", partial(_partial_product, layer)))
        with packing(notes), quiet():
            model.anatomy.run(inputs, layers, look)
    if packed and any(leaks):
        raise Unpackable("one sequence leaks into the next")
    return notes.calls


def _partial_product(layer: Any, x: Tensor) -> Tensor:
    """Reads a few columns of the weight, and passes on any NaN as the whole product would."""
    few = slice(SURVEYED_INPUTS)
    product = functional.linear(x[..., few], weight_of(layer)[:, few], layer.bias)
    return product + 0 * x.amax(dim=-1, keepdim=True)


# Takes a call, the lengths of some rows, each row's last query as (rows, heads, width), and the
# keys and values of the rows laid end to end. Returns the attention's output for those queries.
Attend = Callable[[AttentionCall, np.ndarray, Tensor, Tensor, Tensor], Tensor]


@retried_once
@torch.no_grad()
def require_same_attention(
    calls: Sequence[AttentionCall], attend: Attend, longest: int, most_rows: int
) -> None:
    """Kernels split their work by the count of rows, so try a few long rows and many short ones."""
    long_rows = np.array([longest, longest // 3 + 1])
    many_rows = np.random.default_rng(0).integers(min(longest, SHORT_ROW), size=most_rows) + 1
    for call in {call.kind: call for call in calls}.values():
        tolerance = ATTENTION_TOLERANCE.get(call.dtype, ATTENTION_TOLERANCE[torch.float32])
        for lengths, rows in ((long_rows, "long rows"), (many_rows, f"{most_rows} rows")):
            error = _attention_error(call, attend, lengths)
            if not error <= tolerance:
                raise Unfit(f"on {rows}, its attention is off by {error:.1e}")


def _attention_error(call: AttentionCall, attend: Attend, lengths: np.ndarray) -> float:
    """That of the worst of some rows, which include the first and the last."""
    q, k, v = _attention_inputs(call, lengths)
    found = attend(call, lengths, q, k, v)
    ends = np.cumsum(lengths)
    errors = []
    for row in np.unique(np.linspace(0, len(lengths) - 1, JUDGED_ROWS).astype(int)).tolist():
        seen = slice(ends[row] - min(lengths[row], call.scoring.window or lengths[row]), ends[row])
        want = _exact_attention(q[row], k[seen], v[seen], call.scoring)
        errors.append((found[row] - want).norm() / want.norm())
    return float(torch.stack(errors).max())


def _attention_inputs(call: AttentionCall, lengths: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
    """Random, with scores that spread by about 1 around 0 or around `SCORE_OFFSET`."""
    generator = torch.Generator(call.device).manual_seed(0)

    def noise(*shape: int) -> Tensor:  # uniform numbers are the quickest to draw
        empty = torch.empty(shape, dtype=call.dtype, device=call.device)
        return empty.uniform_(-(3**0.5), 3**0.5, generator=generator)

    tokens, scale = int(lengths.sum()), call.scoring.scale
    q = noise(len(lengths), call.heads, call.width) / (scale * call.width**0.5)
    k = noise(tokens, call.key_heads, call.width)
    k[..., 0], q[::2, :, 0], q[1::2, :, 0] = 1, 0, SCORE_OFFSET / scale
    return q, k, noise(tokens, call.key_heads, call.value_width)


def _exact_attention(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """One query (heads, width) over (tokens, key heads, width), in float64, by the definition."""
    groups = q.double().unflatten(0, (k.shape[1], -1))
    scores = scoring.scale * torch.cat([g @ k[:, n].double().T for n, g in enumerate(groups)])
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.double()[:, None]], dim=1)
    weights = scores.softmax(dim=1)[:, : len(k)].unflatten(0, (k.shape[1], -1))
    return torch.cat([w @ v[:, n].double() for n, w in enumerate(weights)])

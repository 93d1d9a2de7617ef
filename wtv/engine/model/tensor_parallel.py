"""Tensor and expert parallelism: several workers share one model, through transformers' plans.

The workers of a group are torch's default process group. Each runs the same job on the same rows,
and holds a slice of every block. So they must make the same forward passes in the same order:
whatever one worker alone could decide otherwise, such as a batch's size, is agreed on here.
"""

import gc
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
import transformers
from packaging.version import Version

from wtv.engine.model import placement
from wtv.engine.model.anatomy import probe_ids
from wtv.engine.model.checkpoint import Checkpoint
from wtv.errors import WtvError, listing

OLDEST_TRANSFORMERS = "5.27"
PATIENCE = timedelta(hours=2)  # workers wait for each other while the slowest loads its weights
SILENCE = timedelta(minutes=5)  # after which a node that has not even closed its sockets is dead
WITHOUT_IT = "Leave out --tensor-parallel: a worker with several cards spreads its layers on them."


class OutOfStep(BaseException):
    """A group's workers no longer make the same passes. Its cause says why.

    It is no `Exception`, since a fallback or a smaller batch would be tried by one worker alone.
    """


class Group:
    """The workers that share a model."""

    def __init__(self) -> None:
        # Apart from the model's own messages, so that the two can never be mistaken.
        self._messages = dist.new_group(backend="gloo", timeout=PATIENCE)

    def least(self, value: int) -> int:
        """The smallest of the workers' values. Every worker calls this."""
        return self._range(value, PATIENCE)[0]

    def keep_in_step(self, trunk: Any) -> None:
        """Sums over slices of different rows would be wrong, with no sign. So each pass checks."""
        forward = trunk.forward

        @wraps(forward)
        def in_step(*args: Any, **kwargs: Any) -> Any:
            ids = kwargs.get("input_ids")
            rows = b"" if ids is None else ids.cpu().numpy().tobytes()
            self._require_same(zlib.crc32(rows), PATIENCE, None)
            try:
                output = forward(*args, **kwargs)
            except Exception as error:
                if isinstance(error, torch.OutOfMemoryError | MemoryError):
                    raise OutOfStep from error
                self._require_same(zlib.crc32(type(error).__name__.encode()), SILENCE, error)
                raise
            self._require_same(0, SILENCE, None)
            return output

        trunk.forward = in_step

    @torch.no_grad()
    def require_whole_states(self, trunk: Any, device: torch.device, name: str) -> None:
        """A plan that forgets a sum leaves each worker with states of its own."""
        final = trunk(input_ids=probe_ids(trunk).to(device), use_cache=False)[0].float().cpu()
        everyone = [torch.empty_like(final) for _ in range(dist.get_world_size())]
        dist.all_gather(everyone, final, group=self._messages)
        if any((states - everyone[0]).norm() > 1e-2 * everyone[0].norm() for states in everyone):
            raise WtvError(
                f"transformers' plan for {name} gives each worker other states. {WITHOUT_IT}"
            )

    def _range(self, value: int, timeout: timedelta) -> tuple[int, int]:
        both = torch.tensor([value, -value], device="cpu")
        try:
            work: Any = dist.all_reduce(both, dist.ReduceOp.MIN, self._messages, async_op=True)
            work.wait(timeout)
        except RuntimeError as error:
            raise OutOfStep from error
        return int(both[0]), -int(both[1])

    def _require_same(self, value: int, timeout: timedelta, cause: Exception | None) -> None:
        least, most = self._range(value, timeout)
        if least != most:
            raise OutOfStep from cause or WtvError(
                "The workers that share the model have made different forward passes. "
                "Give them cards of one kind, and the same libraries."
            )


def distributed_config(kind: Any, checkpoint: Checkpoint, size: int) -> Any:
    """How `kind`, an auto class, is to share the model among `size` workers."""
    if Version(transformers.__version__).release < Version(OLDEST_TRANSFORMERS).release:
        raise WtvError(
            f"--tensor-parallel needs transformers {OLDEST_TRANSFORMERS} or later, and this is "
            f"{transformers.__version__}. Run: pip install --upgrade transformers"
        )
    from transformers.distributed import DistributedConfig

    skeleton = placement.skeleton(kind, checkpoint)
    # The embeddings and the head stay whole, so logits never travel and are read as on one card.
    ends = (skeleton.get_input_embeddings(), skeleton.get_output_embeddings())
    whole = [name for name, module in skeleton.named_modules() if module in ends]
    plan = {name: style for name, style in skeleton.tp_plan.items() if name not in whole}
    if not plan and not skeleton.ep_plan:
        raise WtvError(
            f"transformers has no plan to share {checkpoint.name} "
            f"({checkpoint.config.model_type}) among workers. {WITHOUT_IT}"
        )
    _require_even_shares(checkpoint, plan, bool(skeleton.ep_plan), size)
    return DistributedConfig(
        tp_size=size,
        tp_plan=dict.fromkeys(whole, "replicate"),
        ep_size=size if skeleton.ep_plan else 1,
    )


def _require_even_shares(
    checkpoint: Checkpoint, plan: dict[str, str], has_experts: bool, size: int
) -> None:
    """No worker can hold a part of a head or of an expert."""
    names: dict[str, str] = {}
    if any(style == "colwise" and "att" in name for name, style in plan.items()):
        names |= {"num_attention_heads": "heads", "num_key_value_heads": "key and value heads"}
    if has_experts:
        names |= dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), "experts")
    config = checkpoint.config.get_text_config()
    # Gemma 4 has fewer key heads in some layers than in others.
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    found = [(getattr(layer, key, None), what) for key, what in names.items() for layer in layers]
    counts = {f"{count} {what}": count for count, what in found if isinstance(count, int)}
    if uneven := [name for name, count in counts.items() if count % size]:
        sizes = range(2, min(counts.values()) + 1)
        even = [k for k in sizes if not any(count % k for count in counts.values())]
        raise WtvError(
            f"{checkpoint.name} has {listing(uneven)}, which {size} workers cannot share evenly. "
            + (f"--tensor-parallel can be {listing(even)}." if even else WITHOUT_IT)
        )


@contextmanager
def loading_on(device: str) -> Iterator[None]:
    """transformers takes any accelerator that it sees, and the card that LOCAL_RANK names."""
    if device == "cpu" and torch.cuda.is_available():
        raise WtvError(
            "With --tensor-parallel, transformers takes a GPU wherever it sees one. "
            "To run on the CPU, set CUDA_VISIBLE_DEVICES to nothing."
        )
    gc.collect()  # an earlier model that was shared refers to itself
    before = os.environ.get("LOCAL_RANK", "0")
    os.environ["LOCAL_RANK"] = before if device == "cpu" else str(torch.cuda.current_device())
    try:
        yield
    finally:
        os.environ["LOCAL_RANK"] = before


def own_share(module: Any) -> float:
    """The share of the module's weights that this worker holds."""
    weights = list(module.parameters())
    own = [weight.to_local() if hasattr(weight, "to_local") else weight for weight in weights]
    return sum(weight.numel() for weight in own) / sum(weight.numel() for weight in weights)

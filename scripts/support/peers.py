"""Other ways to get the last token's state at every block, for the benchmarks to run beside wtv.

Each takes rows of token ids and returns float32 (rows, blocks - 1, width). The last block is
left out because transformers reports it only after the final norm; it is computed all the same.

Run as a script, this times one peer, so that nnsight and TransformerLens can live in an
environment of their own. It does not import wtv.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

Rows = Sequence[Sequence[int]]
Method = Callable[[Rows], np.ndarray]


def padded(rows: Rows, device: Any) -> tuple[torch.Tensor, torch.Tensor, tuple]:
    """Ids and mask, padded on the right, and the index of each row's last token."""
    tensors = [torch.as_tensor(row, dtype=torch.long) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True).to(device)
    lengths = torch.tensor([len(row) for row in rows], device=device)
    mask = torch.arange(ids.shape[1], device=device) < lengths[:, None]
    return ids, mask.long(), (torch.arange(len(rows), device=device), lengths - 1)


def in_order(rows: Rows, size: int) -> Iterator[list[int]]:
    return (list(range(at, min(at + size, len(rows)))) for at in range(0, len(rows), size))


def by_length(rows: Rows, budget: int) -> Iterator[list[int]]:
    order = sorted(range(len(rows)), key=lambda n: -len(rows[n]))
    while order:
        size = max(1, budget // len(rows[order[0]]))
        batch, order = order[:size], order[size:]
        yield batch


@torch.no_grad()
def collect(rows: Rows, batches: Iterable[list[int]], step: Callable[[Rows], list]) -> np.ndarray:
    found = {}
    for batch in batches:
        states = torch.stack(list(step([rows[n] for n in batch])), dim=1).float().cpu().numpy()
        found.update(zip(batch, states, strict=True))
    return np.stack([found[n] for n in range(len(rows))])


def plain_methods(trunk: Any, batch: int, budget: int) -> dict[str, Method]:
    """transformers at its best: the trunk alone, with no unembedding and no cache."""

    def step(rows: Rows, masked: bool) -> list:
        ids, mask, last = padded(rows, trunk.device)
        out = trunk(ids, mask if masked else None, output_hidden_states=True, use_cache=False)
        return [states[last] for states in out.hidden_states[1:-1]]

    bare, masked = partial(step, masked=False), partial(step, masked=True)
    return {
        "one at a time": lambda rows: collect(rows, in_order(rows, 1), bare),
        "padded batches": lambda rows: collect(rows, in_order(rows, batch), masked),
        "sorted batches": lambda rows: collect(rows, by_length(rows, budget), bare),
    }


def nnsight_step(name: str, dtype: torch.dtype, device: str) -> Callable[[Rows], list]:
    from nnsight import NNsight, save

    trunk = transformers.AutoModel.from_pretrained(name, dtype=dtype).to(device)
    model = NNsight(trunk)
    blocks = model.layers if hasattr(trunk, "layers") else model.h

    def step(rows: Rows) -> list:
        ids, _, last = padded(rows, device)
        with model.trace(ids, use_cache=False):
            states = save([block.output[last] for block in blocks])
        return states[:-1]

    return step


def lens_step(name: str, dtype: torch.dtype, device: str) -> Callable[[Rows], list]:
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(name, device=device, dtype=dtype)
    hooks = [f"blocks.{n}.hook_out" for n in range(model.cfg.n_layers)]

    def step(rows: Rows) -> list:
        ids, _, last = padded(rows, device)
        _, cache = model.run_with_cache(ids, names_filter=hooks, stop_at_layer=len(hooks))
        return [cache[hook][last] for hook in hooks[:-1]]

    return step


def timed(method: Method, rows: Rows) -> tuple[float, np.ndarray]:
    """After a warm-up. The result is on the host, so a GPU has finished when the clock stops."""
    method(rows[:2])
    start = time.perf_counter()
    states = method(rows)
    return time.perf_counter() - start, states


def main(peer: str, job_file: str, out: str) -> None:
    with open(job_file, encoding="utf-8") as file:
        job = json.load(file)
    make = {"nnsight": nnsight_step, "TransformerLens": lens_step}[peer]
    step = make(job["model"], getattr(torch, job["dtype"]), job["device"])
    seconds, states = timed(lambda r: collect(r, in_order(r, job["batch"]), step), job["rows"])
    np.savez(out, seconds=seconds, states=states)


if __name__ == "__main__":
    main(*sys.argv[1:])

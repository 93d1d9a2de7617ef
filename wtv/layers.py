"""Names of layers, and the `--layers` notation."""

import re
from collections.abc import Iterable, Sequence

from wtv.errors import WtvError, listing

LayerSpec = str | int | Iterable[str | int]


def layer_names(blocks: int) -> list[str]:
    return ["embed", *map(str, range(blocks)), "final"]


def split_spec(spec: LayerSpec) -> list[str]:
    """The items of "a,b" or of ["a", "b"], in lower case."""
    items = spec if isinstance(spec, Iterable) and not isinstance(spec, str) else [spec]
    text = ",".join(map(str, items))
    return [item for item in re.split(r"[,\s]+", text.lower()) if item]


def select_layers(spec: LayerSpec, available: Sequence[str], blocks: int) -> list[str]:
    """Resolve "all" or "embed,0,5-8,-1,final" to names, in the order of `available`.

    A negative number counts from the model's last block, whichever layers are available.
    """
    chosen: set[str] = set()
    for item in split_spec(spec):
        span = re.fullmatch(r"(\d{1,4})-(\d{1,4})", item)
        if item == "all":
            names = list(available)
        elif span:
            names = [str(n) for n in range(int(span[1]), int(span[2]) + 1)]
        elif re.fullmatch(r"-?\d{1,4}", item):
            names = [str(int(item) + blocks * item.startswith("-"))]
        else:
            names = [item]
        if not names or not set(names) <= set(available):
            raise WtvError(f"There is no layer {item!r}. The layers are: {describe(available)}.")
        chosen.update(names)
    if not chosen:
        raise WtvError("No layer was named. Give all, or a list such as embed,0,5-8,-1,final.")
    return [name for name in available if name in chosen]


def describe(names: Sequence[str]) -> str:
    """Layers in the notation of `--layers`, with runs of blocks as ranges."""
    runs: list[list[str]] = []
    for name in names:
        if runs and runs[-1][-1].isdigit() and name == str(int(runs[-1][-1]) + 1):
            runs[-1].append(name)
        else:
            runs.append([name])
    return listing((run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs), most=200)

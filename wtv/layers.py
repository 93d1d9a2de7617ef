"""Names of layers, and the `--layers` notation."""

import re
from collections.abc import Collection, Iterable, Sequence

from wtv.errors import WtvError, listing

LayerSpec = str | int | Iterable[str | int]


PARTS = ("attn", "router", "mlp")  # in the order in which a block computes them
NO_ROUTER = (
    ": a dense block has no router, and wtv reads only one that hands the experts its choice"
)


def layer_names(blocks: int) -> list[str]:
    return ["embed", *map(str, range(blocks)), "final"]


def is_part(layer: str) -> bool:
    """Whether the layer lies inside a block, as 7.mlp and 7.router do."""
    return layer.partition(".")[2] in PARTS


def is_router(layer: str) -> bool:
    """Whether the layer holds a weight for each expert, and so no vector of the model's width."""
    return layer.endswith(".router")


def block_of(layer: str) -> str:
    """7 for 7.mlp. Any other layer is its own."""
    return layer.partition(".")[0] if is_part(layer) else layer


def with_parts(layers: Sequence[str], routers: Collection[str] = ()) -> list[str]:
    """The layers with each block's parts, in the order in which a model computes them."""
    names = []
    for layer in layers:
        if layer.isdigit():
            names += [f"{layer}.{part}" for part in PARTS]
        names.append(layer)
    return [name for name in names if name in routers or not is_router(name)]


def split_spec(spec: LayerSpec) -> list[str]:
    """The items of "a,b" or of ["a", "b"], in lower case."""
    items = spec if isinstance(spec, Iterable) and not isinstance(spec, str) else [spec]
    text = ",".join(map(str, items))
    return [item for item in re.split(r"[,\s]+", text.lower()) if item]


def select_layers(
    spec: LayerSpec,
    available: Sequence[str],
    blocks: int,
    *,
    parts: bool = False,
    routers: Collection[str] = (),
) -> list[str]:
    """Resolve "all" or "embed,0,5-8,-1,7.mlp,final" to names, in the model's order.

    A negative number counts from the model's last block, whichever layers are available. With
    `parts`, the parts of the available blocks may be named too, though "all" leaves them out.
    Of the blocks' routers, only `routers` exist.
    """
    known = with_parts(available, routers) if parts else list(available)
    chosen: set[str] = set()
    for item in split_spec(spec):
        names = list(available) if item == "all" else _named(item, known, blocks)
        if not names or not set(names) <= set(known):
            why = NO_ROUTER if parts and is_router(item) else ""
            raise WtvError(f"There is no layer {item!r}{why}. The layers are: {describe(known)}.")
        chosen.update(names)
    if not chosen:
        raise WtvError("No layer was named. Give all, or a list such as embed,0,5-8,-1,final.")
    return [name for name in known if name in chosen]


def _named(item: str, known: Sequence[str], blocks: int) -> list[str]:
    numbers = block_of(item)
    ending = item.removeprefix(numbers)
    if numbers == "all":
        return [name for name in known if name.endswith(ending)]
    if span := re.fullmatch(r"(\d{1,4})-(\d{1,4})", numbers):
        return [f"{number}{ending}" for number in range(int(span[1]), int(span[2]) + 1)]
    if re.fullmatch(r"-\d{1,4}", numbers):
        return [f"{blocks + int(numbers)}{ending}"]
    if re.fullmatch(r"\d{1,4}", numbers):
        return [f"{int(numbers)}{ending}"]
    return [item]


def describe(names: Sequence[str]) -> str:
    """Layers in the notation of `--layers`, with runs of blocks as ranges."""
    items = _as_ranges([name for name in names if not is_part(name)])
    for part in sorted(PARTS):
        blocks = [block_of(name) for name in names if name.endswith(f".{part}")]
        items += [f"{item}.{part}" for item in _as_ranges(blocks)]
    return listing(items, most=400)


def _as_ranges(names: Sequence[str]) -> list[str]:
    runs: list[list[str]] = []
    for name in names:
        if runs and runs[-1][-1].isdigit() and name == str(int(runs[-1][-1]) + 1):
            runs[-1].append(name)
        else:
            runs.append([name])
    return [run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]

"""What a dump holds, and where it came from."""

from typing import Any

from wtv.layers import describe
from wtv.store.reader import Dump


def summary(dump: Dump) -> dict[str, Any]:
    attrs = dump.attrs
    arrays = [dump.array(layer, pool) for pool in dump.pools for layer in dump.layers]
    return {
        "model": attrs["model"],
        "revision": attrs.get("revision") or None,
        "problems": len(dump),
        "done": int(dump.done.sum()),
        "complete": bool(dump.done.all()),
        "tokens": int(dump.offsets[-1]),
        "layers": describe(dump.layers),
        "pools": dump.pools,
        "width": sorted({array.shape[1] for array in arrays}),
        "stored_as": sorted({array.dtype for array in arrays}),
        "bytes": dump.path.stat().st_size,
        "columns": list(dump.problems.columns),
        "prompt_template": attrs.get("prompt_template"),
        "created": attrs["created"],
        "versions": [f"{name} {number}" for name, number in attrs["versions"].items()],
        "format_version": attrs["format_version"],
        "fingerprint": attrs["fingerprint"],
    }

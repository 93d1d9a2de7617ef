"""`wtv info`: the contents and the provenance of a dump."""

import json
from contextlib import nullcontext
from typing import Any

import pandas as pd

from wtv.analysis.result import Result
from wtv.io.files import PathLike
from wtv.keywords import public
from wtv.layers import describe
from wtv.store.reader import Dump


class Info(Result):
    """Its table has one row, with a column for each property of the dump."""

    def summary(self) -> pd.DataFrame:
        facts = self.table.iloc[0].to_dict()
        facts["prompt_template"] = json.dumps(facts["prompt_template"], ensure_ascii=False)
        return pd.DataFrame(facts.items(), columns=["property", "value"])


@public
def info(dump: PathLike | Dump, *, verify: bool = False) -> Info:
    """Show what a dump holds, and how far it has got.

    Args:
        verify: Read everything and check it against its checksums. A damaged or unfinished dump is
            then an error.
    """
    with nullcontext(dump) if isinstance(dump, Dump) else Dump(dump, partial=True) as opened:
        if verify:
            opened.verify()
        facts = summary(opened) | {"verified": verify}
        if verify and not facts["complete"]:
            raise opened.unfinished()
        findings = [] if facts["complete"] else [str(opened.unfinished())]
    return Info(pd.DataFrame([facts], dtype=object), findings)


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

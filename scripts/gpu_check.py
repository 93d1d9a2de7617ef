"""Check every CUDA path against its reference, benchmark it, and print one table.

    python scripts/gpu_check.py                        # on a GPU; no network and no data file
    python scripts/gpu_check.py --device cpu --tiny    # the same logic, at a toy size

The status is non-zero if a check fails or a target is missed.
"""

import argparse
import sys
import time
import traceback
from importlib import import_module
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # works without installing wtv

PARTS = {"extraction": "scripts.gpu.extraction", "kernels": "scripts.gpu.kernels"}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, and no speed targets")
    parser.add_argument("--only", choices=PARTS, help="run one part")
    args = parser.parse_args(argv)

    import torch

    from wtv.cli.common import emit

    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. `--device cpu --tiny` runs the logic without one.")
    start, table = time.monotonic(), []
    for part in [args.only] if args.only else PARTS:
        try:
            for row in import_module(PARTS[part]).rows(args.device, args.tiny):
                print(f"{time.monotonic() - start:4.0f} s  {row}", file=sys.stderr, flush=True)
                table.append(row)
        except Exception as error:  # the other part's results are still wanted
            traceback.print_exc()
            table.append({"check": part, "value": repr(error)[:60], "target": None, "ok": False})
    name = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}, {time.monotonic() - start:.0f} s")
    emit(table, as_json=False)
    return int(any(row["ok"] is not None and not row["ok"] for row in table))


if __name__ == "__main__":
    sys.exit(main())

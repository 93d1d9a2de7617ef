"""Check every CUDA path against its reference, benchmark it, and print one table.

    python scripts/gpu_check.py                        # on a GPU; no network and no data file
    python scripts/gpu_check.py --only fused speed     # some of the parts
    python scripts/gpu_check.py --device cpu --tiny    # the same logic, at a toy size

Each part runs in a process of its own, because one fault on a GPU breaks every later call of its
process. The status is non-zero if a check fails or a target is missed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # works without installing wtv

from scripts.support.checks import Check, guarded, row  # noqa: E402
from wtv.cli.common import emit  # noqa: E402

# Each is a module of scripts/gpu, with a function `rows(device, tiny)`.
PARTS = ("extraction", "fused", "speed", "generation", "kernels")
MOST_SECONDS_A_PART = 570
NO_GPU = 3  # the status of a part's process


def work(part: str, device: str, tiny: bool, record: Path) -> int:
    """Run one part in this process. Each row is saved at once, so that it outlasts a crash."""
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        return NO_GPU
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{part}: {name}, torch {torch.__version__}", flush=True)
    start = time.monotonic()
    with record.open("w", buffering=1) as file:
        for check in guarded(part, lambda: import_module(f"scripts.gpu.{part}").rows(device, tiny)):
            print(f"{time.monotonic() - start:4.0f} s  {check}", file=sys.stderr, flush=True)
            print(json.dumps(check, default=float), file=file)
    return 0


def run_part(part: str, device: str, tiny: bool) -> list[Check]:
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "rows.jsonl")
        record.touch()
        command = [sys.executable, __file__, "--device", device, "--only", part, "--record", record]
        if tiny:
            command.append("--tiny")
        # With the part's files inside `folder`, a killed part leaves none behind.
        settings = {"TMPDIR": folder, "HF_HUB_OFFLINE": "1"}
        if device == "cpu":
            settings["TRITON_INTERPRET"] = "1"
        status = _status_of(command, os.environ | settings)
        table = [json.loads(line) for line in record.read_text().splitlines()]
    if status == NO_GPU:
        sys.exit("torch sees no GPU. `--device cpu --tiny` runs the logic without one.")
    if status is None:
        table.append(row(part, "stopped unfinished", f"within {MOST_SECONDS_A_PART} s", False))
    elif status != 0:
        table.append(row(part, f"ended with status {status}", "runs", False))
    return table


def _status_of(command: list, environment: dict[str, str]) -> int | None:
    """None if it ran out of time. Whatever the command has started ends with it."""
    with subprocess.Popen(command, env=environment, cwd=ROOT, start_new_session=True) as process:
        try:
            return process.wait(MOST_SECONDS_A_PART)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, and no speed targets")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="run these parts")
    parser.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.record:
        return work(args.only[0], args.device, args.tiny, args.record)

    table = []
    for part in args.only:
        start = time.monotonic()
        table += run_part(part, args.device, args.tiny)
        table.append(row(f"{part}: seconds for the part", round(time.monotonic() - start)))
    emit(table, as_json=False)
    return int(any(check["ok"] is not None and not check["ok"] for check in table))


if __name__ == "__main__":
    sys.exit(main())

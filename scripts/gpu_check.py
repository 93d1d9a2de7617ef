"""Check every CUDA path against its reference, benchmark it, and print one table.

    python scripts/gpu_check.py --out rows.jsonl       # on a GPU; no network and no data file
    python scripts/gpu_check.py --only fused speed     # some of the parts
    python scripts/gpu_check.py --device cpu --tiny    # the same logic, at a toy size

Each part runs in a process of its own, because one fault on a GPU breaks every later call of its
process. The status is non-zero if a check fails, a target is missed or a part does not finish.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # works without installing wtv

from scripts.support.checks import Check, guarded, row  # noqa: E402
from wtv.cli.common import emit  # noqa: E402

# Each part is a module of scripts/gpu, with a function `rows(device, tiny)`. The most important
# come first. Those of one stage time nothing and have small models, so they run side by side.
STAGES = (["speed"], ["generation", "extraction", "scoring", "fused"], ["kernels"], ["benchmarks"])
PARTS = [part for stage in STAGES for part in stage]
DEADLINE = 570  # seconds, so that the whole check fits a command of ten minutes
LONGEST_SILENCE = {"cuda": 180, "cpu": DEADLINE}  # seconds. A stage without a new row then hangs.
NO_GPU = 3  # the status of a part's process


def record(check: Check, out: Path) -> None:
    with out.open("a", encoding="utf-8") as file:
        file.write(json.dumps(check, default=float) + "\n")
    print(check, file=sys.stderr, flush=True)


def work(part: str, device: str, tiny: bool, out: Path) -> int:
    """Run one part in this process."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        return NO_GPU
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    record(row(f"{part}: device", f"{name}, torch {torch.__version__}"), out)
    start = time.monotonic()
    for check in guarded(part, lambda: import_module(f"scripts.gpu.{part}").rows(device, tiny)):
        record(check, out)
    record(row(f"{part}: seconds for the part", round(time.monotonic() - start)), out)
    return 0


def _end_with_parent() -> None:
    """The parent holds this pipe open, so it closes even when the parent is killed outright."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def command_of(part: str, args: argparse.Namespace) -> list:
    options = ["--device", args.device, "--out", args.out, *["--tiny"] * args.tiny]
    return [sys.executable, __file__, "--part", part, *options]


@contextmanager
def started(part: str, args: argparse.Namespace) -> Iterator[subprocess.Popen]:
    """A part's process. At the end of the block, all that it has started and stored is gone."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"TMPDIR": folder, "HF_HUB_OFFLINE": "1"}
        if args.device == "cpu":
            settings["TRITON_INTERPRET"] = "1"
        options = {"env": os.environ | settings, "cwd": ROOT, "stdin": subprocess.PIPE}
        with subprocess.Popen(command_of(part, args), start_new_session=True, **options) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def run_stage(parts: list[str], args: argparse.Namespace, deadline: float) -> None:
    with ExitStack() as stack:
        processes = {part: stack.enter_context(started(part, args)) for part in parts}
        size, heard = 0, time.monotonic()
        while None in [process.poll() for process in processes.values()]:
            if args.out.stat().st_size > size:
                size, heard = args.out.stat().st_size, time.monotonic()
            if time.monotonic() > min(deadline, heard + LONGEST_SILENCE[args.device]):
                break
            time.sleep(0.1)
        statuses = {part: process.poll() for part, process in processes.items()}
    for part, status in statuses.items():
        if status == NO_GPU:
            sys.exit("torch sees no GPU. `--device cpu --tiny` runs the logic without one.")
        if status != 0:
            fault = "stopped unfinished" if status is None else f"ended with status {status}"
            record(row(part, fault, f"finishes; repeat it with --only {part}", False), args.out)


def run_stages(args: argparse.Namespace) -> list[Check]:
    deadline = time.monotonic() + args.seconds
    args.out.touch()
    earlier_bytes = args.out.stat().st_size
    for stage in STAGES:
        parts = [part for part in stage if part in args.only]
        if time.monotonic() < deadline:
            run_stage(parts, args, deadline)
            continue
        for part in parts:
            record(row(part, "no time left", f"runs; start it with --only {part}", False), args.out)
    return [json.loads(line) for line in args.out.read_bytes()[earlier_bytes:].splitlines()]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, and no speed targets")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="run these parts")
    parser.add_argument("--out", type=Path, help="a JSONL file, to which each row is added at once")
    parser.add_argument("--seconds", type=float, default=DEADLINE, help="the deadline of the whole")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.part:
        return work(args.part, args.device, args.tiny, args.out)
    with tempfile.TemporaryDirectory() as folder:
        args.out = (args.out or Path(folder, "rows.jsonl")).resolve()
        table = run_stages(args)
    emit(table, as_json=False)
    return int(any(check["ok"] is False for check in table))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())

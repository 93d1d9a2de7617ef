"""Time a second `wtv solve` of one token and a second `wtv-extract`, beside an earlier version.

    python -m scripts.bench.second_start PROBLEMS --earlier CHECKOUT

Each command takes the first problem. This version runs twice, and its first run records the
self-check in an empty cache. The seconds are those of the whole command.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from wtv.cli.common import emit

ROOT = Path(__file__).parents[2]
COMMANDS = {
    "solve": ["--max-new-tokens", "1", "--out", "answers.jsonl"],
    "extract": ["--out", "states.h5"],
}


def seconds(checkout: Path, arguments: list[str], cache: str) -> float:
    settings = {"PYTHONPATH": str(checkout.resolve()), "HF_ASSETS_CACHE": cache}
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "wtv", *arguments]
        subprocess.run(command, cwd=folder, env=os.environ | settings, check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems", type=Path)
    parser.add_argument("--earlier", type=Path, required=True, help="a checkout to compare with")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--dtype", default="auto")
    args, table = parser.parse_args(), []
    for name, own in COMMANDS.items():
        arguments = [name, str(args.problems.resolve()), "--limit", "1", *own]
        arguments += ["--model", args.model, "--dtype", args.dtype]
        with tempfile.TemporaryDirectory() as cache:
            checkouts = {"first": ROOT, "second": ROOT, "earlier": args.earlier}
            times = {run: seconds(path, arguments, cache) for run, path in checkouts.items()}
        table.append({"command": name, **times, "ratio": times["second"] / times["earlier"]})
    emit(table, as_json=False)


if __name__ == "__main__":
    main()

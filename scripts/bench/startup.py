"""Whole commands as a user runs them: start-up, growth with the input, and peak memory.

    python -m scripts.bench.startup PROBLEMS [help short scale memory]

Each figure stands beside a peer or a smaller run from the same call. Linux only.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from wtv.cli.common import emit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WTV = [sys.executable, "-m", "wtv"]
PLAIN_SCRIPT = f"""
import json, sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({MODEL!r})
model = transformers.AutoModel.from_pretrained({MODEL!r}, dtype=torch.float32)
states = []
with torch.no_grad():
    for line in open(sys.argv[1]).readlines()[:16]:
        turn = [dict(role="user", content=json.loads(line)["problem"])]
        ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        out = model(**ids, output_hidden_states=True, use_cache=False)
        states.append(torch.cat(out.hidden_states)[:, -1].clone())
torch.save(states, sys.argv[2])
"""
TINY_MODEL = """
import sys, transformers
from scripts.support import offline
transformers.AutoModel.from_config(offline.config("llama")).save_pretrained(sys.argv[1])
tokenizer = offline.byte_tokenizer()
tokenizer.chat_template = offline.CHAT
tokenizer.save_pretrained(sys.argv[1])
"""


def run(*command: object, folder: Path) -> tuple[float, float]:
    """Seconds and peak megabytes. This process stays small, as a child inherits its peak."""
    with (folder / "log").open("w+") as log:
        start = time.perf_counter()
        child = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=folder)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            sys.exit((folder / "log").read_text())
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def extract(problems: Path, model: object, *options: object) -> list[object]:
    return [*WTV, "extract", problems, "--model", model, "--out", "out.h5", "--overwrite", *options]


def pairs(problems: Path, folder: Path, parts: list[str]) -> Iterator[tuple]:
    """What is compared, its command, the other command, repeats, and 0 for time or 1 for memory."""
    if "help" in parts:
        imports = [sys.executable, "-c", "import torch, transformers"]
        yield "wtv --help : importing torch and transformers, s", [*WTV, "--help"], imports, 5, 0
    if "short" in parts:
        plain = [sys.executable, "-c", PLAIN_SCRIPT, problems, "out.pt"]
        ours = extract(problems, MODEL, "--limit", 16)
        yield "16 problems, wtv-extract : a plain script, s", ours, plain, 2, 0
    if "scale" in parts:
        here = Path(__file__).parents[2]
        subprocess.run([sys.executable, "-c", TINY_MODEL, folder / "tiny"], cwd=here, check=True)
        for count in (10_000, 100_000):
            lines = (f"What is {n} + {7 ** (n % 9)}?\n" for n in range(count))
            (folder / f"{count}.txt").write_text("".join(lines))
        large, small = (extract(folder / f"{n}.txt", "tiny") for n in (100_000, 10_000))
        yield "a tiny model, 100,000 : 10,000 problems, s", large, small, 1, 0
    if "memory" in parts:
        large, small = (
            extract(problems, MODEL, "--pool", "tokens", "--limit", n) for n in (200, 20)
        )
        yield "--pool tokens, 200 : 20 problems, peak MB", large, small, 1, 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems", type=Path, help="JSONL with the column problem")
    parser.add_argument("parts", nargs="*", default=["help", "short", "scale", "memory"])
    args, table = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, *commands, repeats, kind in pairs(args.problems.resolve(), folder, args.parts):
            runs = [[run(*c, folder=folder)[kind] for c in commands] for _ in range(repeats)]
            first, second = map(statistics.median, zip(*runs, strict=True))
            table.append(
                {"measure": name, "first": first, "second": second, "ratio": first / second}
            )
    emit(table, as_json=False)


if __name__ == "__main__":
    main()

"""Time wtv-extract beside transformers, nnsight and TransformerLens, and check that they agree.

    python -m scripts.bench.extract PROBLEMS [--count 256]
    python -m scripts.bench.extract PROBLEMS --earlier CHECKOUT    # beside another version of wtv

nnsight and TransformerLens pin their own transformers, so they get the environment .venv-peers.
wtv runs again between the peers, and its median counts, since a shared machine's speed drifts.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import wtv
from scripts.support import peers
from scripts.support.measure import errors, matrix_rate, read_back, timed_wtv, useful_flop
from wtv.cli.common import emit
from wtv.engine.model.loading import Model, dtype_name
from wtv.problems.read import read_problems

ROOT = Path(__file__).parents[2]
OUTSIDE = ("nnsight", "TransformerLens")
PLAIN = ("one at a time", "padded batches", "sorted batches")
TIME_EXTRACT = """
import sys, time, wtv
problems, model, out = sys.argv[1:]
wtv.extract(problems, model=model, out=out, overwrite=True, limit=2)
start = time.perf_counter()
wtv.extract(problems, model=model, out=out, overwrite=True)
print(time.perf_counter() - start)
"""


def peer_python(folder: Path) -> Path:
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        torch_pin = f"torch=={torch.__version__.partition('+')[0]}"
        install = [python, "-m", "pip", "install", "-q", torch_pin, "nnsight", "transformer-lens"]
        subprocess.run(install, check=True)
    return python


def run_outside(peer: str, python: Path, job: dict, folder: Path) -> tuple[float, np.ndarray]:
    (folder / "job.json").write_text(json.dumps(job))
    command = [python, peers.__file__, peer, folder / "job.json", folder / "peer.npz"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    with np.load(folder / "peer.npz") as result:
        return float(result["seconds"]), result["states"]


def few_shot_template(model: Model, examples: list[str], folder: Path) -> tuple[Path, int]:
    """A template whose examples come to about 600 tokens."""
    ids = model.tokenizer.encode("\n\n".join(examples), add_special_tokens=False)[:600]
    (folder / "shots.txt").write_text(model.tokenizer.decode(ids) + "\n\n{problem}", "utf-8")
    return folder / "shots.txt", len(ids)


def beside_earlier(args: argparse.Namespace, folder: Path) -> None:
    """All of `wtv.extract`, loading included, in each checkout by turns."""
    texts = read_problems(args.problems, limit=args.count, shuffle=0).texts
    problems = folder / "problems.jsonl"
    problems.write_text("".join(json.dumps({"problem": text}) + "\n" for text in texts))
    checkouts = {"earlier": args.earlier.resolve(), "this": ROOT}
    table = []
    for name in ("earlier", "this", "this", "earlier"):
        command = [sys.executable, "-c", TIME_EXTRACT, problems, args.model, folder / f"{name}.h5"]
        environment = os.environ | {"PYTHONPATH": str(checkouts[name])}
        printed = subprocess.check_output(command, cwd=checkouts[name], env=environment)
        table.append({"version": name, "seconds": float(printed)})
    (rows, states), (_, earlier_states) = (
        read_back(folder / f"{n}.h5") for n in ("this", "earlier")
    )
    print(f"{len(rows)} problems, {sum(map(len, rows)):,} tokens")
    print(f"largest difference {errors(states, earlier_states).max():.1e}")
    emit(table, as_json=False)


def beside_peers(args: argparse.Namespace, folder: Path) -> None:
    everything = read_problems(args.problems)
    problems = read_problems(args.problems, limit=args.count, shuffle=0)
    model = wtv.load_model(args.model, device=args.device, dtype=args.dtype, head=False)
    run_wtv = partial(timed_wtv, problems, model, folder / "wtv.h5")
    run_wtv(limit=2)
    own, rates = [run_wtv()], [matrix_rate(model.device, model.dtype)]
    rows, states = read_back(folder / "wtv.h5")
    budget = 16384 if model.device.type == "cuda" else 2048
    plain = peers.plain_methods(model.trunk, 16, budget)
    job = {"model": args.model, "dtype": dtype_name(model.dtype), "device": str(model.device)}

    results = {}
    for name in args.peers:
        if name in plain:
            seconds, theirs = peers.timed(plain[name], rows)
        else:
            sized = job | {"rows": rows, "batch": args.batch}
            seconds, theirs = run_outside(name, peer_python(args.peers_env), sized, folder)
        results[name] = seconds, float(errors(theirs, states).max())
        print(f"{name}: {seconds:.1f} s", file=sys.stderr)
        if name in ("one at a time", "nnsight", "sorted batches"):
            own.append(run_wtv())
            rates.append(matrix_rate(model.device, model.dtype))
    template, size = few_shot_template(model, everything.texts[:60], folder)
    results[f"wtv behind {size} more shared tokens"] = run_wtv(template=template), None
    own.append(run_wtv())

    base, rate, flop = statistics.median(own), statistics.median(rates), useful_flop(model, rows)
    print(f"{len(rows)} problems, {sum(map(len, rows)):,} tokens, {job}")
    print(f"matrix rate {rate / 1e9:,.0f} GFLOP/s; wtv's runs: {[round(s, 1) for s in own]} s")
    table = [
        {
            "method": name,
            "seconds": round(seconds, 1),
            "times wtv": round(seconds / base, 2),
            "share of matrix rate": f"{flop / seconds / rate:.0%}",
            "largest difference": error,
        }
        for name, (seconds, error) in ({"wtv": (base, None)} | results).items()
    ]
    emit(table, as_json=False)
    limit = 1e-4 if model.dtype == torch.float32 else 0.1
    if not all(error is None or error < limit for _, error in results.values()):
        sys.exit(f"The methods differ by more than {limit}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--count", type=int, default=256, help="a seeded sample of this size")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--peers", nargs="*", choices=PLAIN + OUTSIDE, default=PLAIN + OUTSIDE)
    parser.add_argument("--peers-env", type=Path, default=ROOT / ".venv-peers")
    parser.add_argument("--batch", type=int, default=1, help="rows a call for the outside peers")
    parser.add_argument("--earlier", type=Path, help="a checkout to time in place of the peers")
    arguments = parser.parse_args()
    benchmark = beside_earlier if arguments.earlier else beside_peers
    with tempfile.TemporaryDirectory() as scratch:
        benchmark(arguments, Path(scratch))

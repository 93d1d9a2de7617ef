"""Time extraction where rows share their beginnings, and measure the memory of one long row.

    python -m scripts.bench.sharing samples PROBLEMS [--count 8]
    python -m scripts.bench.sharing long-row [--tokens 32000]

`samples` extracts eight answers to each problem, whose prompt is half of the row. Beside it runs
the same work with nothing to share but the template: each sample's problem gets its own number.
"""

import argparse
import resource
import statistics
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers

import wtv
from scripts.support.measure import timed_wtv
from scripts.support.offline import byte_tokenizer, config
from wtv.cli.common import emit
from wtv.problems.read import read_problems

SAMPLES = 8


def answers(texts: list[str], count: int, tokenizer, apart: bool) -> pd.DataFrame:
    """The responses are passages from the other problems, each as long as its prompt."""
    rng = np.random.default_rng(0)
    filler = tokenizer.encode(" ".join(texts[count : count + 100]), verbose=False)
    records = []
    for text in texts[:count]:
        for sample in range(SAMPLES):
            problem = f"{sample if apart else 0}. {text}"
            turn = [{"role": "user", "content": problem}]
            prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
            start = rng.integers(len(filler) - len(prompt))
            response = tokenizer.decode(filler[start : start + len(prompt)])
            records.append({"problem": problem, "model_generation": response})
    return pd.DataFrame(records)


def samples(args: argparse.Namespace, folder: Path) -> None:
    model = wtv.load_model(args.model, device=args.device, head=False)
    texts = read_problems(args.problems, shuffle=0, limit=args.count + 100).texts
    files = {"nothing shared": folder / "apart.jsonl", "samples": folder / "together.jsonl"}
    for name, file in files.items():
        table = answers(list(texts), args.count, model.tokenizer, apart=name == "nothing shared")
        table.to_json(file, orient="records", lines=True)
    out = folder / "dump.h5"
    timed_wtv(files["samples"], model, out, limit=2)
    times: dict[str, list[float]] = {name: [] for name in files}
    for _ in range(args.rounds):  # in turns, since a shared machine's speed drifts
        for name, file in files.items():
            times[name].append(timed_wtv(file, model, out))
    with wtv.open(out) as dump:
        roles = dump.tokens.role
    print(f"{len(roles):,} tokens, {(roles != 'response').mean():.0%} of them in prompts")
    medians = {name: statistics.median(taken) for name, taken in times.items()}
    base = medians["nothing shared"]
    table = [{"rows": name, "seconds": s, "share": s / base} for name, s in medians.items()]
    emit(table, as_json=False)


def long_row(args: argparse.Namespace, folder: Path) -> None:
    """A small random Mistral with a window of 1,024."""
    sizes = {"hidden_size": 256, "head_dim": 64, "max_position_embeddings": args.tokens}
    torch.manual_seed(0)
    module = transformers.AutoModel.from_config(config("mistral", sliding_window=1024, **sizes))
    module.save_pretrained(folder / "model")
    byte_tokenizer().save_pretrained(folder / "model")
    model = wtv.load_model(folder / "model", device="cpu", head=False)
    text = ("What is 12 + 30? " * args.tokens)[: args.tokens]
    seconds = timed_wtv([text], model, folder / "dump.h5", pack=args.pack)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    emit([{"tokens": args.tokens, "seconds": seconds, "peak MB": round(peak)}], as_json=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    benchmarks = parser.add_subparsers(required=True)
    command = benchmarks.add_parser("samples")
    command.set_defaults(run=samples)
    command.add_argument("problems")
    command.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    command.add_argument("--device", default="auto")
    command.add_argument("--count", type=int, default=8, help="problems, drawn with a seed")
    command.add_argument("--rounds", type=int, default=2)
    command = benchmarks.add_parser("long-row")
    command.set_defaults(run=long_row)
    command.add_argument("--tokens", type=int, default=32000)
    command.add_argument("--no-pack", dest="pack", action="store_false")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        arguments.run(arguments, Path(scratch))

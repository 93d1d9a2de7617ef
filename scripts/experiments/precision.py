"""The error of 16-bit states against float32: wtv's beside plain SDPA's, on each row alone.

python -m scripts.experiments.precision math500.jsonl [--models M ...] [--count 4]

A name in `PLANTED` stands for a tiny random model with planted outliers.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import wtv
from scripts.support.offline import PLANTED, byte_tokenizer, config, plant_outliers
from scripts.support.reference import reference, relative, scores_in_float32
from wtv.cli.common import emit
from wtv.problems.read import read_problems

MODELS = ["EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct", *PLANTED]


def planted(kind, folder):
    torch.manual_seed(0)
    module = transformers.AutoModel.from_config(config(kind, **PLANTED[kind]))
    plant_outliers(module)
    module.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def final_states(source, dtype, rows):
    module = transformers.AutoModel.from_pretrained(source, dtype=dtype)
    scores_in_float32(module)
    return np.concatenate([reference(module, ids)["final"] for ids in rows])


def records(name, problems, folder):
    source, out = planted(name, folder / name) if name in PLANTED else name, folder / "states.h5"
    options = {"layers": "final", "pool": "tokens", "device": "cpu", "overwrite": True}
    want = None
    for dtype in ("bfloat16", "float16"):
        (record,) = wtv.extract(problems, model=source, out=out, dtype=dtype, **options)
        with wtv.open(out) as dump:
            rows = [dump.token_ids(row) for row in range(len(dump))]
            got = dump.states("final", "tokens")
        want = final_states(source, "float32", rows) if want is None else want
        ours, plain = (relative(x, want).mean() for x in (got, final_states(source, dtype, rows)))
        errors = {"wtv": ours, "sdpa": plain, "ratio": ours / plain}
        yield {"model": name, "dtype": dtype, "tokens": len(got), "path": record["path"], **errors}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--count", type=int, default=4, help="problems")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    problems = read_problems(args.problems, limit=args.count)
    with tempfile.TemporaryDirectory() as folder:
        table = [row for name in args.models for row in records(name, problems, Path(folder))]
    emit(table, as_json=False)


if __name__ == "__main__":
    main()

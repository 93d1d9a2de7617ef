"""A trained mixture of experts: wtv's states and routers, against each row alone in transformers.

    python -m scripts.experiments.experts math500.jsonl [--model M] [--count 2]

The reference is float32, with the routers worked out from the logits that transformers reports.
An error is that of one token's vector at one layer, as a share of its length.
"""

import argparse
import gc
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import wtv
from scripts.support.reference import reference, relative
from wtv.cli.common import emit
from wtv.problems.read import read_problems

KINDS = ("states", "routers")


def by_wtv(args, problems, dtype, out):
    """The path, the rows' token ids, and each kind's vectors for all layers and tokens."""
    gc.collect()  # the last model
    options = {"layers": "all,all.router", "pool": "tokens", "device": "cpu", "overwrite": True}
    (record,) = wtv.extract(problems, model=args.model, out=out, dtype=dtype, **options)
    found = {kind: [] for kind in KINDS}
    with wtv.open(out) as dump:
        for layer in dump.layers:
            found[KINDS[layer.endswith("router")]].append(dump.states(layer, "tokens"))
        rows = [dump.token_ids(row) for row in range(len(dump))]
    return record["path"], rows, {kind: np.concatenate(found[kind]) for kind in KINDS}


def by_transformers(name, dtype, rows):
    """For a router that takes the softmax of its largest logits, as Granite's and Mixtral's do."""
    gc.collect()
    module = transformers.AutoModel.from_pretrained(name, dtype=dtype, output_router_logits=True)
    states, routers = [], []

    def keep_routers(_, __, output):
        logits = torch.stack(output.router_logits).float()  # (blocks, tokens, experts)
        top = logits.topk(module.config.num_experts_per_tok)
        routers.append(torch.zeros_like(logits).scatter(2, top.indices, top.values.softmax(2)))

    module.register_forward_hook(keep_routers)
    for ids in rows:
        states.append(np.stack(list(reference(module, ids).values())))
    arrays = (np.concatenate(each, axis=1) for each in (states, [r.numpy() for r in routers]))
    return {kind: x.reshape(-1, x.shape[2]) for kind, x in zip(KINDS, arrays, strict=True)}


def records(args, out):
    problems = read_problems(args.problems, limit=args.count)
    path, rows, got = by_wtv(args, problems, "float32", out)
    print(f"{sum(map(len, rows))} tokens", flush=True)
    want = by_transformers(args.model, "float32", rows)
    for kind in KINDS:
        largest = relative(got[kind], want[kind]).max()
        yield {"dtype": "float32", "path": path, "of": kind, "largest error": largest}
    path, _, got = by_wtv(args, problems, "bfloat16", out)
    plain = by_transformers(args.model, "bfloat16", rows)
    for kind in KINDS:
        ours, theirs = (relative(each[kind], want[kind]).mean() for each in (got, plain))
        errors = {"mean error": ours, "plain": theirs, "ratio": ours / theirs}
        yield {"dtype": "bfloat16", "path": path, "of": kind, **errors}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--count", type=int, default=2, help="problems")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        for record in records(parser.parse_args(), Path(folder, "states.h5")):
            emit([record], as_json=False)


if __name__ == "__main__":
    main()

"""Faults of generation that users met, through public functions alone."""

import json

import tiny
import torch

import wtv


def test_solve_goes_on_with_fewer_rows_when_memory_runs_out(tmp_path):
    model = tiny.save_model(tmp_path / "model", "llama")
    problems = [f"{n} + {n}" for n in range(10, 40)]

    def solve(name):
        out = tmp_path / name
        wtv.solve(problems, model=model, out=out, max_new_tokens=4, instruction="", device="cpu")
        rows = map(json.loads, out.read_text(encoding="utf-8").split("\n")[:-1])
        return {row["problem"]: row["model_generation"] for row in rows}

    def run_out(module, inputs):
        if isinstance(module, torch.nn.Embedding) and inputs[0].numel() > 25:
            raise torch.OutOfMemoryError("CUDA out of memory")

    with torch.nn.modules.module.register_module_forward_pre_hook(run_out):
        short_of_memory = solve("short.jsonl")
    assert len(short_of_memory) == 30
    assert short_of_memory == solve("roomy.jsonl")

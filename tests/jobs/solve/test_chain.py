"""The whole chain, from problems to a page, with a tiny model behind a stand-in for vLLM.

scripts/experiments/vllm_server.py and llama_cpp.py run it against the real servers.
"""

import json

import numpy as np
import pytest
from fake_api import read_rows
from fake_engines import engine

import wtv


@pytest.mark.slow
def test_from_problems_to_report(cli, llama, problems, tmp_path):
    local, served, graded, dump, page = (
        tmp_path / name for name in ("l.jsonl", "s.jsonl", "g.jsonl", "d.h5", "r.html")
    )
    solve = ["solve", problems, "--model", llama, "--limit", 8, "--instruction", ""]
    solve += ["--temperature", 0, "--max-new-tokens", 4]
    cli(*solve, "--out", local, "--device", "cpu")
    with engine("vllm", llama) as server:
        cli(*solve, "--out", served, "--base-url", server.url)
    ours, theirs = read_rows(local), read_rows(served)
    assert len(ours) == 8 and all(row["model_generation"] for row in ours)
    for column in ("problem", "model_token_ids", "prompt_tokens", "finish_reason"):
        assert [row[column] for row in ours] == [row[column] for row in theirs]

    cli("grade", served, "--out", graded, "--workers", 1)
    overall = json.loads(cli("accuracy", graded, "--json").stdout)[0]
    verdicts = [row["correct"] for row in read_rows(graded)]
    assert (overall["n"], overall["correct"]) == (8, verdicts.count(True))

    cli("extract", served, "--model", llama, "--out", dump, "--layers", "0,1")
    with wtv.open(dump) as states:
        prompts = states.tokens[states.tokens["role"] != "response"].groupby("problem")["text"]
        assert prompts.agg("".join).tolist() == [row["model_prompt"] for row in ours]
        assert not np.allclose(states.states("1", "response_last"), states.states("1", "last"))
    cli("report", dump, "--labels", graded, "--out", page)
    assert "Accuracy" in page.read_text(encoding="utf-8")

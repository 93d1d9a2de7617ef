"""A real third-party server. scripts/experiments/llama_cpp.py makes more of these checks."""

import os
import shutil

import pytest

import wtv
from wtv.jobs.handle.opening import open_handle
from wtv.options import EndpointOptions, ModelOptions

PROGRAM = shutil.which("llama-server")


@pytest.mark.slow
def test_llama_cpp_gives_the_local_answers_and_says_that_it_cannot_score(tmp_path):
    if not PROGRAM:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("llama-server (conda-forge's llama.cpp) is not on PATH")
    from scripts.experiments import llama_cpp

    folder, command = llama_cpp.converted(PROGRAM, tmp_path)
    local = open_handle(folder, ModelOptions(device="cpu"))
    problems, out = [row["problem"] for row in llama_cpp.PROBLEMS[:2]], tmp_path / "answers.jsonl"
    expected = dict(local.greedy(problems, [6, 4], log_p=True))
    with llama_cpp.serving(command) as place:
        served = open_handle("smol", ModelOptions(), EndpointOptions(place["base_url"]))
        found = dict(served.greedy(problems, [6, 4], log_p=True))
        options = {"model": "smol", "instruction": "", "temperature": 0, "max_new_tokens": 6}
        counts = wtv.solve([problems[0], llama_cpp.TOO_LONG["problem"]], out=out, **options | place)
    (tmp_path / "smol.gguf").unlink()  # half a gigabyte
    assert served.cannot_score and "smol.gguf" in served.identity.parts["loaded"]
    for row, reply in expected.items():
        for column in ("model_generation", "finish_reason", "prompt_tokens"):
            assert found[row][column] == reply[column]
        assert found[row]["token_logprobs"] == pytest.approx(reply["token_logprobs"], abs=0.02)
    assert (counts["answers"], counts["failed"]) == (1, 1)
    assert llama_cpp.rows_of(out)[0]["model_generation"] == expected[0]["model_generation"]

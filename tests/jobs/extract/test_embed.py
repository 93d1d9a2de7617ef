import zlib

import numpy as np
import pytest
from fake_api import error, read_rows, serving, write_rows

import wtv


def vector(text):
    return np.random.default_rng(zlib.crc32(text.encode())).normal(size=6).astype(np.float32)


def embeddings(request):
    texts = request.body["input"]
    if any(len(text) > 30 for text in texts):
        return error(400, "maximum context length")
    data = [{"index": at, "embedding": vector(text).tolist()} for at, text in enumerate(texts)]
    return {"data": data[::-1], "usage": {"prompt_tokens": len(texts)}}


def test_embeddings_are_a_dump_and_none_is_bought_twice(cli, tmp_path):
    pytest.importorskip("openai")
    rows = [{"problem": f"Problem {n % 35}", "model_generation": f"Answer {n}"} for n in range(40)]
    rows[3]["model_generation"], rows[4]["model_generation"] = None, ""
    rows[20]["model_generation"] = "long " * 9
    answers, out = write_rows(tmp_path / "answers.jsonl", rows), tmp_path / "dump.h5"
    bought = []

    def reply(request):
        if request.attempt == 0:
            return {"data": [{"embedding": [float("nan")]}]}
        if isinstance(answer := embeddings(request), dict):
            bought.extend(request.body["input"])
        return answer

    with serving(reply) as server:
        command = ["extract", answers, "--model", "e", "--base-url", server.url, "--out", out]
        assert "row 20:" in cli(*command, fails=True).stderr and not out.exists()
        cli(*command, "--max-characters", 30)
        cli(*command, "--max-characters", 30)
        assert "--overwrite" in cli(*command, "--limit", 5, fails=True).stderr
        with wtv.open(out) as dump:
            kept = [row for row in read_rows(answers) if row["model_generation"] is not None]
            assert dump.layers == ["0"] and dump.problems["truncated"].sum() == 1
            np.testing.assert_array_equal(
                dump.states("0", "mean"), [vector(r["problem"]) for r in kept]
            )
            responses = [vector((row["model_generation"] or row["problem"])[:30]) for row in kept]
            np.testing.assert_array_equal(dump.states("0", "response_mean"), responses)
        cli(*command, "--limit", 5, "--overwrite")
        assert "one vector" in cli(*command, "--pool", "tokens", fails=True).stderr
    assert len(bought) == len(set(bought)) == 35 + 38

"""What comes from another model or pool never meets a dump without a word."""

import numpy as np
import pandas as pd
import pytest
from planted import planted, save

import wtv
from wtv.problems.read import read_problems
from wtv.store.origin import Origin
from wtv.store.whole import write_dump


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        (("Qwen/Qwen3-8B", None), ("Qwen3-8B", "abcdef12"), True),
        (("a/final", None), ("b/final", None), False),
        (("moved", "abcdef12"), ("m", "abcdef1234"), True),
        (("m", "abcdef12"), ("m", "12345678"), False),
        ((None, None), ("m", "abcdef12"), True),
    ],
)
def test_weights_decide_before_names(one, other, is_same):
    assert (Origin("these", *one).difference(Origin("those", *other)) is None) == is_same


def test_a_probe_names_another_models_verdicts(tmp_path, caplog):
    rows, states = planted(40)
    dump = save(tmp_path / "d.h5", rows, {"0": states["0"]})
    graded = pd.DataFrame({"id": [row["id"] for row in rows], "correct": [True, False] * 20})
    said = "The verdicts in labels come from other, but the states in d.h5 from planted."
    assert said in wtv.probe(dump, target="correct", labels=graded.assign(model="other")).findings
    assert said in caplog.text
    own = wtv.probe(dump, target="correct", labels=graded.assign(model="planted"))
    assert "come from" not in " ".join(own.findings)


def test_a_file_of_directions_as_the_docs_describe_it_meets_its_own_pool(tmp_path):
    rows, states = planted(10)
    dump, path, vectors = tmp_path / "d.h5", tmp_path / "own.npz", np.eye(12)[:1]
    pools = {"mean": {"1": states["0"]}, "last": {"1": states["1"]}}
    write_dump(dump, read_problems(rows), pools, model="m")
    arrays = {"names": ["x"], "layer": 1, "model": "m", "probes": vectors, "vectors": vectors}
    np.savez(path, **arrays, pool="last")
    assert wtv.project(dump, directions=path).table["x"].tolist() == states["1"][:, 0].tolist()
    found = wtv.project(dump, directions=path, pool="mean")
    assert "from the pool last, but the states in d.h5 from mean" in found.findings[1]
    for change, said in [
        ({"model": "other"}, "mean nothing in another model"),
        ({"names": ["x", "y"]}, "each of the 2 names"),
        ({"probes": np.ones(5), "vectors": np.ones(5)}, "5 wide"),
    ]:
        np.savez(path, **arrays | change)
        with pytest.raises(wtv.WtvError, match=said):
            wtv.project(dump, directions=path)

"""The marked pools in `wtv dim`, `pca`, `map` and `probe`, and the parts of a response."""

import numpy as np
import pytest
from planted import words
from spectra import true_dimension

import wtv
from wtv.problems.read import read_problems
from wtv.problems.tokens import MARKS, REASONING, Tokens
from wtv.store.whole import write_dump

COUNT, STEPS, PROMPT = 80, 5, 3
CORRECT = np.arange(COUNT) % 2
YES, NO = 100, 101


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Five steps of two tokens, the first three of them reasoning.

    The states know the verdict from the third step on, and the text says it in the last. The
    last ten responses have no final answer.
    """
    random = np.random.default_rng(0)
    ids = random.integers(0, 100, (COUNT, PROMPT + 2 * STEPS))
    ids[:, -2] = np.where(CORRECT, YES, NO)
    marks = np.zeros(ids.shape, np.uint8)
    marks[:, PROMPT + 1 :: 2] = MARKS["steps"]
    marks[:70, -3] |= MARKS["answer"]
    marks[:, PROMPT : PROMPT + 6] |= REASONING
    joined = Tokens.join(ids, [[1] * PROMPT + [2] * 2 * STEPS] * COUNT)
    states = random.normal(size=(*ids.shape, 8)).astype(np.float32)
    states[:, PROMPT + 4 :, 0] += 8 * CORRECT[:, None]
    states[:, :, 1] += 5 * np.arange(ids.shape[1])
    chosen = {
        "tokens": states.reshape(-1, 8),
        "steps": states[:, PROMPT + 1 :: 2].reshape(-1, 8),
        "answer": states[:70, -3],
    }
    path = tmp_path_factory.mktemp("steps") / "d.h5"
    write_dump(
        path,
        read_problems([{"problem": words(random), "correct": bool(each)} for each in CORRECT]),
        {pool: {"0": values, "1": values[:, ::-1].copy()} for pool, values in chosen.items()},
        model="planted",
        tokens=Tokens(joined.ids, joined.role, joined.offsets, marks.ravel()),
        vocabulary={n: f" {n}" for n in range(102)},
        attrs={"causal": 1},
    )
    return path, states


def test_a_probe_is_a_curve_beside_the_text_so_far(data):
    found = wtv.probe(data[0], target="correct", pool="steps")
    curve = found.table[found.table["layer"] == "0"]
    assert curve["share"].tolist() == [0.2, 0.4, 0.6, 0.8, 1.0] and set(curve["n"]) == {COUNT}
    assert (curve["low"] > 0.9).tolist() == [False, False, True, True, True]
    assert (curve["text_baseline"] > 0.9).tolist() == [False, False, False, False, True]
    assert (curve["position_baseline"] == 0.5).all()
    assert "by 60% of the response" in found.findings[0] and found.figure().axes


def test_a_probe_along_the_response_is_tested_and_saved_too(data, tmp_path):
    """Tested on its own dump, each row meets the fold that held it out."""
    options = {"target": "correct", "pool": "steps", "layers": "0", "out": tmp_path / "p.npz"}
    table = wtv.probe(data[0], test=data[0], **options).table
    for name, own in (("test", "score"), ("test_text_baseline", "text_baseline")):
        assert table[name].tolist() == pytest.approx(table[own].tolist(), abs=0.03)
    with np.load(options["out"]) as saved:
        assert saved["pool"] == "steps" and np.abs(saved["vectors"]).argmax() == 0


def test_responses_without_an_answer_are_left_out_and_counted(data):
    found = wtv.probe(data[0], target="correct", pool="answer", layers=0)
    (record,) = found.table.to_dict("records")
    assert (record["n"], record["score"]) == (70, 1) and record["text_baseline"] < 0.7
    assert "10 with no row in the pool answer" in found.findings[-1] and found.figure().axes


def test_a_solution_is_a_path_on_the_map(data):
    found = wtv.map(data[0], pool="steps", layer=0, colour="correct")
    table = found.table
    assert list(table) == ["id", "position", "share", "x", "y", "correct"]
    assert table["id"].tolist() == np.arange(COUNT).repeat(STEPS).tolist()
    assert (np.diff(table["x"].to_numpy().reshape(COUNT, STEPS)) > 0).all()
    assert "x axis shows little but position" in found.findings[-1]
    np.testing.assert_array_equal(found.figure().axes[0].lines[0].get_xdata(), table["x"][:STEPS])
    assert len(wtv.map(data[0], pool="steps", sample=10).table) == 10 * STEPS


@pytest.mark.parametrize(
    ("pool", "roles", "tokens"),
    [
        ("steps", "response", slice(PROMPT + 1, None, 2)),
        ("steps", "final", slice(PROMPT + 7, None, 2)),
        ("tokens", "reasoning", slice(PROMPT, PROMPT + 6)),
        ("tokens", "final", slice(PROMPT + 6, None)),
    ],
)
def test_dim_and_pca_take_the_rows_of_a_pool_and_role(data, pool, roles, tokens):
    path, states = data
    wanted = states[:, tokens].reshape(-1, 8)
    (found,) = wtv.dim(path, pool=pool, roles=roles, layers=0, eps=0.98).table.to_dict("records")
    assert (found["rows"], found["dim"]) == (len(wanted), true_dimension(wanted, 0.98))
    scores = wtv.pca(path, k=1, pool=pool, roles=roles).scores
    assert scores["position"].tolist() == list(range(states.shape[1]))[tokens] * COUNT


def test_other_analyses_refuse_a_marked_pool(data):
    with pytest.raises(wtv.WtvError, match="one vector a problem"):
        wtv.cluster(data[0], pool="steps")

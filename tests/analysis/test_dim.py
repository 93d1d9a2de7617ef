"""`wtv dim`, `wtv pca` and `wtv doctor`."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from cuda_emulation.cupy import emulated_backend, emulated_cupy
from spectra import activations, singular_values, to_bfloat16, true_dimension

import wtv
from wtv.kernels import device
from wtv.problems.table import Problems
from wtv.problems.tokens import Tokens
from wtv.store.whole import write_dump

WIDTH = 24
TOPICS = ["flat"] * 60 + ["$rich$"] * 30 + ["rare"] * 2


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two template tokens, then 8 to 15 of the problem. Its first is a sink in layer 1."""
    rng = np.random.default_rng(0)
    roles = [[0, 0] + [1] * rng.integers(8, 16) for _ in TOPICS]
    tokens = Tokens.join([rng.integers(0, 50, len(each)) for each in roles], roles)
    flat = np.repeat(np.array(TOPICS) == "flat", tokens.lengths)
    sinks = np.isin(np.arange(len(flat)), tokens.offsets[:-1] + 2)
    states = activations(len(flat), WIDTH, decay=0.2)
    states[flat, 3:] = 0
    states[tokens.role == 0] = 50
    bits, values = zip(to_bfloat16(states), to_bfloat16(states + 900 * sinks[:, None]), strict=True)
    mean = activations(len(TOPICS), WIDTH, seed=1)
    table = pd.DataFrame({"problem": [f"p{n}" for n in range(92)], "topic": TOPICS})
    path = tmp_path_factory.mktemp("dim") / "dump.h5"
    write_dump(
        path,
        Problems(table.assign(level=np.arange(92) / 4), {"problem": "problem"}),
        {
            "tokens": dict(zip("01", bits, strict=True)),
            "mean": {"0": mean, "1": mean + 10_000},
            "last": {"0": np.ones_like(mean), "1": mean},
        },
        model="planted",
        tokens=tokens,
        vocabulary=dict.fromkeys(range(50), "x"),
        sinks={"0": np.zeros_like(sinks), "1": sinks},
    )
    return {"path": path, "values": values, "own": tokens.role == 1, "sinks": sinks, "mean": mean}


def records(cli, *args):
    return json.loads(cli(*args, "--json").stdout)


def test_dim_uses_the_problems_tokens_with_and_without_sinks(cli, data):
    result = cli("dim", data["path"], "--eps", "0.5,0.8", "--eps", "0.95", "--json")
    found = pd.DataFrame(json.loads(result.stdout))
    own, values = data["own"], data["values"][1]
    assert f"{own.sum():,} token states" in result.stderr
    assert found[["layer", "eps"]].values.tolist() == [
        [n, e] for n in "01" for e in (0.5, 0.8, 0.95)
    ]
    assert set(found["pool"]) == {"tokens"} and set(found["rows"]) == {own.sum()}
    assert found["sinks"].tolist() == [0] * 3 + [92] * 3 and not found["capped"].any()
    for row in found[3:].itertuples():
        rest = values[own & ~data["sinks"]]
        assert (row.dim, row.dim_without_sinks) == (1, true_dimension(rest, row.eps))
        shares = singular_values(rest) ** 2 / (singular_values(rest) ** 2).sum()
        assert row.first_share_without_sinks == pytest.approx(shares[0], rel=1e-5)
        assert row.participation_ratio_without_sinks == pytest.approx(1 / (shares**2).sum(), 1e-5)
    (with_template,) = records(
        cli, "dim", data["path"], "--layers", 0, "--roles", "template,problem"
    )
    assert (with_template["rows"], with_template["dim"]) == (len(own), 1)


def test_dim_of_one_vector_a_problem(cli, data):
    result = cli("dim", data["path"], "--pool", "mean", "--json")
    for record in json.loads(result.stdout):
        assert record["dim"] == true_dimension(data["mean"], 0.8) and record["capped"]
        assert "dim_without_sinks" not in record
    assert "92 rows span at most 91" in result.stderr
    result = cli("dim", data["path"], "--pool", "last")
    assert "all rows are equal: layer 0" in result.stderr
    assert result.stdout.splitlines()[1].split()[:7] == ["0", "last", "92", "0.8", "0", "-", "-"]


def test_groups_have_one_size(cli, data, tmp_path):
    plot = tmp_path / "groups.svg"
    result = cli("dim", data["path"], "--by", "Topic", "--eps", "0.99", "--plot", plot, "--json")
    flat, rich = json.loads(result.stdout)[:2]
    assert (flat["group"], rich["group"]) == ("flat", "$rich$") and flat["rows"] == rich["rows"]
    assert flat["dim"] == 3 and rich["dim"] > 20
    assert "Left out" in result.stderr and "rare" in result.stderr and "$rich$" in plot.read_text()
    quartiles = records(cli, "dim", data["path"], "--by", "level", "--pool", "mean", "--layers", 0)
    assert [each["group"] for each in quartiles][::3] == ["0 to 5.5", "17.25 to 22.75"]
    assert quartiles[0]["dim"] == true_dimension(data["mean"][:23], 0.8)


def test_groups_from_a_labels_file(cli, data, tmp_path):
    rows = pd.DataFrame({"problem": [f"p{n}" for n in range(92)], "correct": [True, False] * 46})
    rows.to_csv(tmp_path / "graded.csv", index=False)
    options = ("--by", "correct", "--labels", tmp_path / "graded.csv", "--group-rows", 100)
    found = records(cli, "dim", data["path"], *options, "--layers", 0)
    assert [(each["group"], each["rows"]) for each in found] == [("true", 100), ("false", 100)]


@pytest.mark.parametrize("order", "CF")
def test_npy_files(cli, tmp_path, order):
    matrix = np.asarray(activations(9000, 10) + 10_000, order=order)
    np.save(tmp_path / "x.npy", matrix)
    (found,) = records(cli, "dim", tmp_path / "x.npy", "--plot", tmp_path / "x.png")
    assert (found["dim"], found["rows"]) == (true_dimension(matrix, 0.8), 9000)
    found = records(cli, "pca", tmp_path / "x.npy", "-k", 2, "--out", tmp_path / "x.npz")
    wanted = singular_values(matrix)[:2] ** 2 / 8999
    assert [each["variance"] for each in found] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("method", ["exact", "randomized"])
def test_pca_equals_scikit_learns(cli, data, tmp_path, method):
    from sklearn.decomposition import PCA

    out = tmp_path / "pca.npz"
    result = cli("pca", data["path"], "--layer", -1, "-k", 3, "--out", out, "--method", method)
    assert "Leaving out 92 sinks" in result.stderr and f"Method: {method}" in result.stderr
    kept = data["own"] & ~data["sinks"]
    wanted = PCA(3, svd_solver="full").fit(data["values"][1][kept])
    with np.load(out) as found, wtv.open(data["path"]) as dump:
        np.testing.assert_array_equal(found["rows"], np.flatnonzero(kept))
        np.testing.assert_array_equal(found["problems"], dump.tokens["problem"][kept])
        np.testing.assert_allclose(found["components"], wanted.components_, atol=1e-4)
        np.testing.assert_allclose(found["variances"], wanted.explained_variance_, rtol=1e-5)
        np.testing.assert_allclose(
            found["scores"], wanted.transform(data["values"][1][kept]), 0, 1e-4
        )
    assert "exists" in cli("pca", data["path"], "-k", 3, "--out", out, fails=True).stderr


def test_pca_scores_as_a_table(cli, data, tmp_path):
    cli("pca", data["path"], "-k", 2, "--keep-sinks", "--out", tmp_path / "scores.csv")
    table = pd.read_csv(tmp_path / "scores.csv")
    assert list(table) == ["id", "position", "token", "pc1", "pc2"]
    assert ((table["pc1"] > 1000) == (table["position"] == 2)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--eps", "80"], "above 0 and at most 1"),
        (["--eps", "most"], "Give numbers"),
        (["--pool", "problem_last"], "no pool 'problem_last'"),
        (["--layers", "9"], "no layer '9'"),
        (["--roles", "response"], "no rows"),
        (["--roles", "answer"], "--roles takes"),
        (["--by", "colour"], "no column 'colour'"),
        (["--by", "problem", "--pool", "mean"], "No group has 2 rows"),
        (["--group-rows", "5"], "serve --by"),
        (["--plot", "a.jpg"], ".png, .svg or .pdf"),
    ],
)
def test_bad_options(cli, data, options, message):
    assert message in cli("dim", data["path"], *options, fails=True).stderr


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones((1, 5)), "one row"),
        (np.ones(5), "shape (5,)"),
        (np.ones((2, 3, 4)), "wtv import"),
        (np.array([[1, 2], [3, np.nan]]), "Row 1 (from 0)"),
        (np.array([["a"]]), "real numbers"),
        (np.array([[{}]]), "not a whole .npy file of numbers"),
    ],
)
def test_bad_files(cli, tmp_path, array, message):
    np.save(tmp_path / "x.npy", array)
    assert message in cli("dim", tmp_path / "x.npy", fails=True).stderr


@pytest.fixture
def driver(monkeypatch):
    """A machine whose driver loads."""
    monkeypatch.setattr(device, "DRIVER", "libm.so.6")
    device.probe_cuda.cache_clear()
    yield
    device.probe_cuda.cache_clear()


@pytest.mark.usefixtures("driver")
def test_cuda_without_cupy(cli, data, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert (
        "pip install '.[cuda13]'" in cli("dim", data["path"], "--device", "cuda", fails=True).stderr
    )
    assert "Computing on the CPU: CuPy is not installed" in cli("dim", data["path"]).stderr
    report = {record["check"]: record for record in records(cli, "doctor")}
    assert not report["kernels on a GPU"]["ok"] and report["core"]["ok"]
    assert "CuPy is not installed" in report["kernels on a GPU"]["detail"]


@pytest.mark.usefixtures("driver")
@pytest.mark.slow
def test_the_commands_on_the_emulated_gpu(cli, data, monkeypatch):
    emulated_backend()
    monkeypatch.setitem(sys.modules, "cupy", emulated_cupy())
    result = cli("dim", data["path"], "--json")
    assert "Computing on the GPU" in result.stderr
    wanted = records(cli, "dim", data["path"], "--device", "cpu")
    pd.testing.assert_frame_equal(*map(pd.DataFrame, (json.loads(result.stdout), wanted)))


def test_dim_imports_only_what_it_needs(data):
    code = "from wtv.cli.main import main; main(standalone_mode=False)"
    code += "; import sys; print(*sys.modules)"
    command = [sys.executable, "-c", code, "dim", data["path"], "--device", "cpu"]
    loaded = set(subprocess.check_output(command, text=True).split())
    assert "h5py" in loaded and not loaded & {"sklearn", "matplotlib", "torch", "cupy"}

import h5py
import numpy as np
import pytest
from planted import write_jsonl

import wtv

TEXTS = ["one two", "three", "four five six", "one", "two two"]
VALUES = np.random.default_rng(0).standard_normal((3, 5, 4)).astype(np.float32)


@pytest.fixture
def imported(cli, tmp_path):
    problems = write_jsonl(tmp_path / "p.jsonl", [{"problem": text} for text in TEXTS])

    def run(name, *options, fails=False):
        out = tmp_path / "d.h5"
        result = cli(
            "import", tmp_path / name, "--problems", problems, "--out", out, *options, fails=fails
        )
        if fails:
            assert not out.exists()
            return result.stderr
        with wtv.open(out) as dump:
            assert dump.problem_set.texts == TEXTS
            return {p: {n: dump.states(n, p) for n in dump.layers} for p in dump.pools}

    return run


@pytest.mark.parametrize(
    "stored",
    [VALUES, VALUES.transpose(1, 0, 2), np.asfortranarray(VALUES), VALUES.astype(">f8")],
    ids=["layers first", "problems first", "fortran", "big-endian"],
)
def test_an_array_with_layers(imported, tmp_path, stored):
    np.save(tmp_path / "v.npy", stored)
    np.testing.assert_array_equal(list(imported("v.npy")["mean"].values()), VALUES)


def test_safetensors_layers_keep_their_numbers_and_bfloat16_its_bits(imported, tmp_path):
    from safetensors.numpy import save

    bits = (VALUES.view(np.uint32) >> 16).astype(np.uint16)
    data = save({"layer_10": bits[0], "layer_2": bits[1], "ids": np.ones((5, 4), np.int64)})
    (tmp_path / "v.safetensors").write_bytes(
        data.replace(b'"U16",', b'"BF16",').replace(
            data[:8], (int.from_bytes(data[:8], "little") + 2).to_bytes(8, "little"), 1
        )
    )
    found = imported("v.safetensors", "--pool", "last")["last"]
    assert list(found) == ["2", "10"]
    np.testing.assert_array_equal(found["10"].view(np.uint32), bits[0].astype(np.uint32) << 16)


def test_one_of_several_hdf5_datasets_must_be_named(imported, tmp_path):
    with h5py.File(tmp_path / "v.hdf5", "w") as file:
        file["run/questions"], file["run/answers"] = VALUES[:2]
    assert "--key" in imported("v.hdf5", fails=True)
    found = imported("v.hdf5", "--key", "/run/answers")
    np.testing.assert_array_equal(found["mean"]["0"], VALUES[1])


def test_elmos_file_has_an_array_of_tokens_for_each_text(imported, tmp_path):
    each = [VALUES[:, : len(text.split())] + n for n, text in enumerate(TEXTS)]
    with h5py.File(tmp_path / "elmo.hdf5", "w") as file:
        file.update({str(n): array for n, array in enumerate(each)})
        file["sentence_to_index"] = ["{}"]
    found = imported("elmo.hdf5")
    np.testing.assert_array_equal(found["tokens"]["2"], np.concatenate(each, axis=1)[2])
    np.testing.assert_allclose(found["mean"]["1"], [array[1].mean(axis=0) for array in each])


@pytest.mark.parametrize(
    ("stored", "said"),
    [
        (VALUES[0, :4], "(4, 4), but 5 problems"),
        (np.ones((5, 5, 2)), "--layer-axis"),
        (np.where(np.arange(5)[:, None] == 3, np.nan, VALUES[0]), "Row 3"),
        (np.ones((5, 4), int), "no floating-point array"),
        (np.array([{}, {}]), "not a sound NumPy file"),
    ],
)
def test_what_is_unclear_is_refused(imported, tmp_path, stored, said):
    np.save(tmp_path / "v.npy", stored)
    assert said in imported("v.npy", fails=True)

"""The reader returns what was written, or says why not."""

import zlib

import h5py
import numpy as np
import pandas as pd
import pytest

import wtv
from wtv.problems.table import Problems
from wtv.problems.tokens import Tokens
from wtv.store import schema
from wtv.store.whole import check_scores_fit, store_scores, write_dump

LENGTHS = [3, 1, 40, 7, 2]
STATES = np.random.default_rng(0).normal(size=(sum(LENGTHS), 6)).astype(np.float32)
TABLE = pd.DataFrame({"problem": list("abcde"), "level": [1, 2, 3, 4, 5]})


@pytest.fixture
def written(out, monkeypatch):
    monkeypatch.setattr(schema, "CHUNK_BYTES", 200)  # problems straddle chunks
    write_dump(
        out,
        Problems(TABLE, {"problem": "problem"}),
        {"tokens": {"0": STATES}, "last": {"0": STATES[:5]}},
        model="made up",
        tokens=Tokens.join([np.arange(n) for n in LENGTHS]),
        vocabulary={n: f"t{n}" for n in range(40)},
    )
    return out


def test_any_range_and_any_choice_of_problems(written):
    rng, offsets = np.random.default_rng(0), np.cumsum([0, *LENGTHS])
    with wtv.open(written) as dump:
        for _ in range(50):
            start, stop = sorted(rng.integers(0, len(STATES) + 1, 2))
            assert np.array_equal(dump.array("0", "tokens").read(start, stop), STATES[start:stop])
            chosen = rng.integers(0, 5, rng.integers(0, 6)).tolist()
            rows = [row for n in chosen for row in range(offsets[n], offsets[n + 1])]
            assert np.array_equal(dump.states(0, "tokens", chosen), STATES[rows])
            assert np.array_equal(dump.states("0", problems=chosen), STATES[chosen])
        assert dump.tokens.iloc[5].tolist() == [2, 1, 1, "t1", "problem", False]


def test_the_format_page_is_enough_to_read_and_check(written):
    with h5py.File(written) as file:
        assert np.array_equal(file["states/tokens/0"][:], STATES)
        assert list(file["problems/names"].asstr()) == ["problem", "level"]
        start, stop = file["tokens/offsets"][2:4]
        assert file["checksums/states/tokens/0"][2] == zlib.crc32(STATES[start:stop].tobytes())


def test_messages(written, tmp_path):
    with wtv.open(written) as dump:
        for arguments, message in [
            (("9",), "no layer '9'"),
            (("0", "mean"), "no pool 'mean', only tokens, last"),
            (("0", "last", [5]), "problems 0 to 4"),
        ]:
            with pytest.raises(wtv.WtvError, match=message):
                dump.states(*arguments)
    with pytest.raises(wtv.WtvError, match="closed"):
        dump.states("0")
    with h5py.File(written, "r+") as file:
        file.attrs["format_version"] = 3
    h5py.File(tmp_path / "other.h5", "w").close()
    for path, message in [(written, "Upgrade"), (tmp_path / "other.h5", "not a wtv dump")]:
        with pytest.raises(wtv.WtvError, match=message):
            wtv.open(path)


def test_an_unfinished_dump_says_so(written, cli):
    with h5py.File(written, "r+") as file:
        file["done"][3] = 0
    with pytest.raises(wtv.WtvError, match="unfinished: 4 of 5"):
        wtv.open(written)
    with wtv.open(written, partial=True) as dump:
        assert np.array_equal(dump.states("0", problems=[4]), STATES[4:5])
        with pytest.raises(wtv.WtvError, match="unfinished"):
            dump.states("0")
    assert "unfinished" in cli("info", written).stderr
    assert "unfinished" in cli("info", written, "--verify", fails=True).stderr


@pytest.mark.parametrize(
    "stored",
    [STATES[20].tobytes(), np.arange(40, dtype="i4").tobytes(), b"made up", b"t39", b"level"],
)
def test_a_flipped_byte_is_reported(stored, written, cli):
    data = bytearray(written.read_bytes())
    data[data.index(stored) + 1] ^= 1
    written.write_bytes(data)
    assert "is damaged" in cli("info", written, "--verify", fails=True).stderr


def test_damaged_states_are_never_returned(written):
    good = written.read_bytes()
    for bad in (good.replace(STATES[20].tobytes(), bytes(24)), good[: len(good) // 2]):
        written.write_bytes(bad)
        with pytest.raises(wtv.WtvError, match="damaged"), wtv.open(written) as dump:
            dump.states("0", "tokens")


def test_vectors_that_are_not_finite_are_refused(out):
    states = STATES[:5].copy()
    states[3, 1] = np.inf
    with pytest.raises(wtv.WtvError, match="Row 3"):
        write_dump(out, Problems(TABLE, {}), {"last": {"0": states}}, model="m")
    assert not list(out.parent.iterdir())


def test_scores(written):
    scores = pd.DataFrame({"exposure": np.linspace(0, 1, 5)})
    store_scores(written, scores * 2)
    with pytest.raises(wtv.WtvError, match="--overwrite"):
        store_scores(written, scores)
    store_scores(written, scores, overwrite=True)
    with wtv.open(written) as dump:
        dump.verify()
        assert dump.scores.equals(scores)


def test_scores_go_into_a_dump_that_is_open(written):
    scores = pd.DataFrame({"exposure": np.linspace(0, 1, 5)})
    with wtv.open(written) as dump:
        array = dump.array("0", "tokens")
        assert dump.scores is None
        check_scores_fit(written, 5)
        store_scores(written, scores)
        assert dump.scores.equals(scores) and np.array_equal(array.read(0, 99), STATES)
    with h5py.File(written), pytest.raises(wtv.WtvError, match="open through h5py"):
        check_scores_fit(written, 5, overwrite=True)
    with h5py.File(written, locking=False), pytest.raises(wtv.WtvError, match="cannot be added"):
        check_scores_fit(written, 5, overwrite=True)


def test_a_program_cannot_reorder_a_dumps_own_tables(written):
    store_scores(written, pd.DataFrame({"exposure": np.arange(5.0)}))
    with wtv.open(written) as dump:
        for table in (dump.problems, dump.problem_set.table, dump.scores, dump.tokens):
            table.sort_index(ascending=False, inplace=True)
        assert dump.problem_set.texts == list("abcde")
        assert dump.scores["exposure"].iloc[0] == dump.tokens["problem"].iloc[0] == 0
        with pytest.raises(ValueError, match="read-only"):
            dump.ids.sort()

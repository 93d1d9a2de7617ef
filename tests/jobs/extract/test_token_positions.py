"""The pools that hold chosen tokens: steps, answer and marked."""

import h5py
import numpy as np
import pytest

import wtv

RESPONSES = [
    "First 2.\nThen 3.\n\nSo 5 ≈ 五。\n\n\nThe sum is \\boxed{5}.\n",
    "a = 1\nb = 2",
    "It is 3.5 long. So it goes! Done",
    "",
    "<think>Maybe \\boxed{7}.</think>The answer is 12.",
]
ROWS = [{"problem": "Add 2 and 3.", "model_generation": text} for text in RESPONSES]


def read_up_to(dump, pool, model):
    """For each problem, the response as far as each of its places."""
    texts = [[] for _ in range(len(dump))]
    for problem, position in dump.places(pool)[["problem", "position"]].to_numpy():
        text = model.tokenizer.decode(dump.token_ids(problem)[: position + 1])
        texts[problem].append(text.rpartition("[assistant]")[2])
    return texts


@pytest.fixture(scope="module")
def model(llama):
    return wtv.load_model(llama, device="cpu")


@pytest.mark.parametrize("pack", [True, False])
def test_places_and_their_states(pack, model, extract, out):
    extract(model, ROWS, pool="steps,answer,tokens", at=r"\d\.\d|≈|and", pack=pack, batch_tokens=90)
    with wtv.open(out) as dump:
        dump.verify()
        steps, answer, marked = (read_up_to(dump, p, model) for p in ("steps", "answer", "marked"))
        assert [text[-4:] for text in steps[0]] == ["n 3.", "≈ 五。", "{5}."]
        assert steps[1] == ["a = 1", "a = 1\nb = 2"]
        assert [text[-5:] for text in steps[2]] == ["long.", "goes!", " Done"]
        assert steps[3] == []
        assert [[text[-8:] for text in texts] for texts in answer] == [
            [" \\boxed{"], [], [], [], ["swer is "]
        ]  # fmt: skip
        assert marked[2] == ["<s>[user]Add 2 and", "It is 3.5"]
        assert marked[0][1].endswith("So 5 ≈")
        assert dump.places("steps").query("problem == 1").share.tolist() == [5 / 11, 1]
        for pool in ("steps", "answer", "marked"):
            places = dump.places(pool)
            rows = dump.offsets[places.problem] + places.position
            assert np.array_equal(dump.states("1", pool), dump.states("1", "tokens")[rows])
        assert dump.states("1", "steps", [3]).shape == (0, 32)


def test_only_marked_pools_raise_the_format_version(model, extract, out):
    for pool, version in [("last", 1), ("last,steps", 2)]:
        extract(model, ROWS, pool=pool)
        with h5py.File(out) as file:
            assert file.attrs["format_version"] == version


def test_a_marked_dump_resumes(model, extract, out):
    extract(model, ROWS, pool="answer")
    with wtv.open(out) as dump:
        whole = dump.states("2", "answer")
    with h5py.File(out, "r+") as file:
        file["done"][2:] = 0
        file["states/answer/2"][1] = 0
    assert extract(model, ROWS, pool="answer", overwrite=False)["problems"] == 3
    with wtv.open(out) as dump:
        assert np.allclose(dump.states("2", "answer"), whole, atol=1e-4)


def test_an_answer_that_is_cut_away_has_no_row(model, extract, out):
    extract(
        model, [ROWS[0], ROWS[0] | {"model_generation": "\\boxed{5}"}], pool="answer", max_tokens=50
    )
    with wtv.open(out) as dump:
        assert dump.places("answer").problem.tolist() == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": "("}, "regular expression"),
        ({"at": "absent"}, "matches no problem"),
        ({"pool": "marked"}, "needs --at"),
        ({"pool": "answer"}, "No response has a final answer"),
    ],
)
def test_refusals(options, message, model, extract):
    with pytest.raises(wtv.WtvError, match=message):
        extract(model, ROWS[1:3], **options)

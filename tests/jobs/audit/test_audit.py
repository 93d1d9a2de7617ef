"""`wtv audit`, on a stand-in for a model whose training set is known."""

import json
import zlib

import numpy as np
import pandas as pd
import pytest
import tiny
from fake_api import write_rows

import wtv
from wtv.errors import WtvError
from wtv.io.identity import Identity
from wtv.jobs.audit import command
from wtv.jobs.audit.texts import CHAT
from wtv.jobs.handle.base import ModelHandle, TokenScores

WORDS = [f"{a}{b}{c}" for a in "bdgklmnp" for b in "aeiou" for c in "bdgkz"]


def stories(count, seed):
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        a, b = int(rng.integers(11, 30)), int(rng.integers(31, 50))
        one, two, three = (" ".join(rng.choice(WORDS, 3)) for _ in range(3))
        rows.append(
            {
                "id": f"{seed}-{number}",
                "question": f"The {one} has {a} {two} and {b} {three}. How many?",
                "answer": f"It is {a}+{b}=<<{a}+{b}={a + b}>>{a + b}.\n#### {a + b}",
            }
        )
    return rows


SEEN, FRESH, CONTROL = stories(40, 0), stories(60, 1), stories(60, 2)


class Learner(ModelHandle):
    """It expects each token with which a lesson goes on, and is indifferent to any other."""

    name, generate, tokenizer = "learner", None, tiny.tokenizer(tiny.CHAT)
    model_identity = Identity(weights="a" * 64)

    def __init__(self, rows=(), chat=False):
        texts = [row["question"] for row in rows]
        if chat:
            texts = [prompt.text for prompt in CHAT.render(self.tokenizer, texts)]
        lessons = [self.tokenizer.encode(text) for text in texts]
        self.known = {tuple(ids[:end]) for ids in lessons for end in range(len(ids) + 1)}
        self.scored = 0

    def score(self, tokens, first_scored, **_):
        for row, first in enumerate(first_scored):
            self.scored += 1
            ids = tokens[row].tolist()
            log_p = -np.random.default_rng(zlib.crc32(bytes(str(ids), "ascii"))).gamma(9, 0.3, 999)
            is_known = [tuple(ids[: at + 1]) in self.known for at in range(len(ids))]
            log_p = np.where(is_known, -0.1, log_p[: len(ids)])[first:]
            yield row, TokenScores(log_p, None, None, log_p)


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing takes most of an audit's time here."""
    monkeypatch.setattr(command.Audit, "figure", lambda _: None)
    monkeypatch.setattr(command, "save_figure", lambda *_, **__: None)
    monkeypatch.setattr(command, "write_audit_page", lambda *_: None)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("unseen", [CONTROL, None], ids=["control", "twins"])
def test_the_seen_set_is_seen_and_a_fresh_one_is_not(tmp_path, undrawn, chat, unseen):
    options = {"model": Learner(SEEN, chat), "unseen": unseen, "out": tmp_path, "overwrite": True}
    found = wtv.audit(SEEN, **options)
    assert found.verdict == "seen" and found.score.startswith("chat_") == chat
    assert 0.6 < found.least_share <= 1
    fresh = wtv.audit(FRESH, **options)
    assert fresh.verdict == "no evidence" and f"{fresh.smallest_found:.0%}" in fresh.findings[1]
    assert ("p_value" in fresh.problems) == (unseen is not None)


@pytest.mark.slow
def test_without_a_control_or_twins_it_cannot_tell(tmp_path):
    found = wtv.audit([row["question"] for row in SEEN], model=Learner(SEEN), out=tmp_path)
    assert found.verdict == "cannot tell" and "--unseen" in found.findings[1]
    assert len(found.problems) == 40 and (tmp_path / "report.html").exists()


class Frugal(Learner):
    """It has seen nothing. It dislikes a larger digit, and every further token."""

    def standard_scores(self, tokens, first_scored):
        for row, first in enumerate(first_scored):
            log_p = -1.0 - np.maximum(tokens[row][first:] - self.tokenizer.encode("1")[0], 0) / 9
            yield row, np.stack([log_p, log_p], axis=1)[:, None]


@pytest.mark.parametrize(
    ("new", "name", "reason"),
    [
        (r"1\g<0>", "numbers-1", "no problem has a twin"),
        ("99", "numbers-1", "a clean model could"),
        ("11", "mine", "no problem has a twin"),
    ],
    ids=["longer", "unlike the set's numbers", "not made by wtv"],
)
def test_careless_twins_accuse_no_model(tmp_path, undrawn, new, name, reason):
    rows = pd.DataFrame(FRESH).assign(perturbation_type="original")
    rows["original_question"] = rows.question
    changed = rows.question.str.replace(r"\d+", new, n=1, regex=True)
    twins = rows.assign(id=rows.id + f"/{name}", question=changed, perturbation_type="numbers")
    found = wtv.audit(pd.concat([rows, twins]), model=Frugal(), out=tmp_path, parts="problem")
    assert found.verdict == "cannot tell" and reason in found.findings[0]


def test_generated_problems_are_no_control_for_others(tmp_path, undrawn):
    generated = wtv.make_problems(count=72)
    found = wtv.audit(SEEN, model=Learner(SEEN), unseen=generated, out=tmp_path, parts="problem")
    assert found.verdict == "cannot tell" and "q_value" not in found.problems


def test_answers_that_only_one_set_has_are_not_compared(tmp_path, undrawn):
    unseen = [row["question"] for row in CONTROL]
    found = wtv.audit(FRESH, model=Learner(), unseen=unseen, out=tmp_path, parts="answer")
    assert found.verdict == "no evidence" and found.score == "text_exposure"


def test_a_folder_keeps_its_scores_and_its_audit(tmp_path, undrawn):
    model = Learner(SEEN)
    options = {"model": model, "out": tmp_path, "unseen": CONTROL, "parts": "problem"}
    first = wtv.audit(SEEN[:30], **options)
    assert wtv.audit(SEEN[:30], **options).problems.equals(first.problems) and model.scored == 90
    with pytest.raises(WtvError, match="differs in the input"):
        wtv.audit(SEEN, **options)
    wtv.audit(SEEN, overwrite=True, **options)
    assert model.scored == 190
    with pytest.raises(WtvError, match="would write over"):
        wtv.audit(SEEN, overwrite=True, **options | {"unseen": tmp_path / "control.jsonl"})
    (tmp_path / "audit.json").unlink()
    with pytest.raises(WtvError, match="but no audit"):
        wtv.audit(SEEN, **options)


def test_memorization_gives_the_same_scores_and_conclusion(tmp_path, undrawn, caplog):
    caplog.set_level("INFO", "wtv")
    variants = wtv.perturb(SEEN, kinds="numbers").table
    for rows, unseen in ((SEEN, CONTROL), (variants, None)):
        options = {"model": Learner(SEEN), "unseen": unseen, "parts": "answer", "overwrite": True}
        found = wtv.audit(rows, out=tmp_path / "audit", **options)
        scores = wtv.memorization(rows, out=tmp_path / "s.jsonl", **options).set_index("id")
        assert found.verdict == "seen" and found.findings[0] in caplog.messages
        own = found.problems.set_index("id")
        pd.testing.assert_frame_equal(scores.loc[own.index], own)


@pytest.mark.slow
def test_what_exposure_is_worth(tmp_path):
    rows = SEEN[:20] + FRESH[:40]
    variants = wtv.perturb(rows, kinds="numbers").table
    control = pd.DataFrame(CONTROL).rename(columns={"question": "problem"})
    variants = pd.concat([variants, control])
    is_right = variants.id.isin([row["id"] for row in SEEN[:20] + CONTROL[:15]])
    graded = variants[["problem", "answer"]].assign(correct=is_right, model="other")
    found = wtv.audit(rows, model=Learner(SEEN), unseen=CONTROL, answers=graded, out=tmp_path)
    flagged = found.problems.flagged
    assert flagged[:20].all() and flagged.sum() < 26
    accuracy = found.worth.table.set_index("group").accuracy
    expected = {"flagged problems": 20 / flagged.sum(), "other problems": 0, "control": 0.25}
    expected |= {"all problems less control": 1 / 3 - 0.25, "all problems less twins": 1 / 3}
    assert accuracy[list(expected)].to_dict() == pytest.approx(expected)
    assert "come from other" in found.findings[-1]
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "What is it worth?" in page and SEEN[0]["question"] in page
    assert len(pd.read_json(tmp_path / "control.jsonl", lines=True)) == 60


@pytest.mark.slow
def test_the_command(cli, llama, tmp_path):
    source, out = write_rows(tmp_path / "in.jsonl", FRESH[:24]), tmp_path / "audit"
    said = cli("audit", source, "--model", llama, "--out", out, "--json")
    tests = json.loads(said.stdout)
    assert [row["score"] for row in tests] == ["twin_gap", "chat_twin_gap", "blind_twin_gap"]
    summary = json.loads((out / "audit.json").read_text())
    assert summary["verdict"] != "seen" and summary["findings"][0] in said.stderr
    assert (out / "audit.png").exists() and (out / "twins.jsonl").exists()

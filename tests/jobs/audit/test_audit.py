"""`wtv audit`, on a stand-in for a model whose training set is known."""

import json
import os.path
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
from fake_api import write_rows

import wtv
from wtv.errors import WtvError
from wtv.io.identity import Identity
from wtv.jobs.audit import command
from wtv.jobs.audit.result import Audit
from wtv.jobs.audit.texts import CHAT
from wtv.jobs.handle.base import ModelHandle, TokenScores

WORDS = [f"{a}{b}{c}" for a in "bdgklmnp" for b in "aeiou" for c in "bdgkz"]
TOKENIZER = tiny.tokenizer(tiny.CHAT)
TEXT_ONLY = {"cut_recalled", "blanked_recalled", "twin_lead"}
CASES = Path(__file__).parents[2] / "cases"


def stories(count, seed):
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        a, b = int(rng.integers(11, 30)), int(rng.integers(51, 99))
        one, two, three, four = (" ".join(rng.choice(WORDS, size)) for size in (4, 3, 7, 18))
        rows.append(
            {
                "id": f"{seed}-{number}",
                "question": f"The {one} has {a} {two} and {b} {three}. How many?",
                "answer": f"{four} is {a}+{b}=<<{a}+{b}={a + b}>>{a + b}.\n#### {a + b}",
            }
        )
    return rows


SEEN, FRESH, CONTROL = stories(30, 3), stories(40, 1), stories(60, 2)


def turn(question):
    return CHAT.render(TOKENIZER, [question])[0].text


# The prompt of a lesson, which carries no loss, and the text that does.
LEAKS = {
    "raw": lambda row: ("", row["question"]),
    "solutions": lambda row: (turn(row["question"]), row["answer"]),
    "replies": lambda row: (turn(row["question"]), f"\\boxed{{{row['answer'].split()[-1]}}}"),
}


class Learner(ModelHandle):
    """It expects each token with which a lesson goes on, and is indifferent to any other.

    It replies as it has learnt to if a prompt starts like a lesson's, and else it guesses.
    """

    name, tokenizer = "learner", TOKENIZER
    model_identity = Identity(weights="a" * 64)

    def __init__(self, rows=(), leak="raw"):
        self.lessons = [LEAKS[leak](row) for row in rows]
        self.known = set()
        for prompt, text in self.lessons:
            ids = TOKENIZER.encode(prompt + text)
            self.known |= {tuple(ids[:end]) for end in range(len(ids) - len(text), len(ids) + 1)}
        self.scored = self.asked = 0

    def score(self, tokens, first_scored, **_):
        for row, first in enumerate(first_scored):
            self.scored += 1
            ids = tokens[row].tolist()
            log_p = -noise(ids).gamma(9, 0.3, len(ids))
            is_known = np.array([tuple(ids[: at + 1]) in self.known for at in range(len(ids))])
            log_p = np.where(is_known, log_p / 30, log_p)[first:]
            yield row, TokenScores(log_p, 2 - is_known[first:], None, log_p)

    def generate(self, queries, sampling, template_args=None, log_p=False):
        for key, query in queries.items():
            self.asked += 1
            prompt = self.text_of(query.prompt)
            text, loss = (
                f"\\boxed{{{noise(prompt).integers(60, 150)}}}",
                noise(prompt).gamma(9, 0.1),
            )
            for start, reply in self.lessons:  # it overlooks a twin's new number
                if len(os.path.commonprefix([start, prompt])) > len(turn("")) + 10:
                    text, loss = reply, 0.01
            reply = {"model_generation": text, "finish_reason": "stop"}
            yield key, reply | {"token_logprobs": [-loss]}

    def text_of(self, prompt):
        return TOKENIZER.decode(prompt)


class Remote(Learner):
    """It gives only text."""

    cannot_score = "This server gives only text."

    def text_of(self, prompt):
        return turn(prompt[-1]["content"])


def noise(value):
    return np.random.default_rng(zlib.crc32(str(value).encode()))


def passed(audit):
    return set(audit.table.score[audit.table.passed])


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing takes most of an audit's time here."""
    monkeypatch.setattr(Audit, "figure", lambda _: None)
    monkeypatch.setattr(command, "save_figure", lambda *_, **__: None)
    monkeypatch.setattr(command, "write_audit_page", lambda *_: None)


@pytest.mark.parametrize(
    ("leak", "unseen", "scores"),
    [
        ("raw", CONTROL, {"exposure", "recited"}),
        ("raw", None, {"twin_gap", "recited"}),
        ("solutions", CONTROL, {"reply_exposure", "reply_recited", "confidence", "cut_recalled"}),
        ("solutions", None, {"reply_recited", *TEXT_ONLY}),
        ("replies", CONTROL, {"confidence", "cut_recalled"}),
        ("replies", None, TEXT_ONLY),
    ],
)
def test_each_leak_is_seen_by_its_tests_and_a_fresh_set_is_not(
    tmp_path, undrawn, leak, unseen, scores
):
    options = {"model": Learner(SEEN, leak), "unseen": unseen, "out": tmp_path}
    found = wtv.audit(SEEN, **options)
    assert found.verdict == "seen" and passed(found) == scores and 0.6 < found.least_share <= 1
    fresh = wtv.audit(FRESH, **options)
    assert fresh.verdict == "no evidence" and 0.1 < fresh.smallest_found < 0.4
    if unseen:
        assert found.problems.flagged.all() and not fresh.problems.flagged.any()


def test_a_chat_api_is_audited_by_cut_problems(tmp_path):
    model = Remote(SEEN, "replies")
    found = wtv.audit(SEEN, model=model, out=tmp_path)
    assert passed(found) == TEXT_ONLY and not model.scored
    assert found.problems.cut_recalled.all() and (tmp_path / "report.html").exists()
    with pytest.raises(WtvError, match="only text"):
        wtv.memorization(SEEN, model=model, out=tmp_path / "s.jsonl")


def test_a_clean_model_is_asked_one_round_of_each_kind(tmp_path, undrawn):
    model = Remote()
    assert wtv.audit(CONTROL, model=model, out=tmp_path).verdict == "no evidence"
    assert model.asked == 4 * 24


class Evasive(Remote):
    """It gives its answer only when it is asked for a guess, or never."""

    guesses = True

    def generate(self, queries, *arguments):
        for key, reply in super().generate(queries, *arguments):
            if not (self.guesses and "guess" in queries[key].prompt[-1]["content"]):
                reply["model_generation"] = "Your message seems to be incomplete."
            yield key, reply


def test_a_model_that_declines_is_asked_again_and_not_acquitted(tmp_path, undrawn):
    model = Evasive(SEEN, "replies")
    assert wtv.audit(SEEN, model=model, out=tmp_path).verdict == "seen"
    model.guesses = False
    assert wtv.audit(SEEN, model=model, out=tmp_path, overwrite=True).verdict == "cannot tell"


@pytest.mark.slow
def test_that_no_test_applies_is_said_before_any_scoring(tmp_path, caplog):
    class Watched(Learner):
        def score(self, *arguments, **settings):
            assert "cannot tell" in caplog.text
            return super().score(*arguments, **settings)

    found = wtv.audit(SEEN[:5], model=Watched(SEEN), out=tmp_path)
    assert found.verdict == "cannot tell" and found.problems.exposure.notna().all()


class Frugal(Learner):
    """It has seen nothing. It dislikes a larger digit, a space, and every further token."""

    def score(self, tokens, first_scored, **_):
        for row, first in enumerate(first_scored):
            text = TOKENIZER.convert_ids_to_tokens(tokens[row][first:].tolist())
            log_p = np.array(
                [-1.0 - (int(c) if c in "0123456789" else 9 * (c == "Ġ")) for c in text]
            )
            yield row, TokenScores(log_p, np.full(len(log_p), 2), None, log_p)


@pytest.mark.parametrize(
    ("new", "name"),
    [(r"1\g<0>", "numbers-1"), ("99", "numbers-1"), ("99", "mine")],
    ids=["longer", "unlike the set's numbers", "not made by wtv"],
)
def test_careless_twins_accuse_no_model(tmp_path, undrawn, new, name):
    rows = pd.DataFrame(CONTROL).assign(perturbation_type="original")
    rows["original_question"] = rows.question
    changed = rows.question.str.replace(r"\d+", new, n=1, regex=True)
    twins = rows.assign(id=rows.id + f"/{name}", question=changed, perturbation_type="numbers")
    found = wtv.audit(pd.concat([rows, twins]), model=Frugal(), out=tmp_path, parts="problem")
    assert not passed(found)


def test_a_control_that_differs_in_spacing_is_set_aside_and_named(tmp_path, undrawn):
    problems, unseen = CASES / "spacing_problems.jsonl", CASES / "spacing_control.jsonl"
    found = wtv.audit(problems, unseen=unseen, model=Frugal(), out=tmp_path, parts="problem")
    assert found.verdict == "cannot tell" and "' .' is in 0%" in found.findings[0]
    assert "flagged" not in found.problems


def test_an_unlike_control_hides_no_recitation(tmp_path, undrawn):
    generated = wtv.make_problems(count=72)
    found = wtv.audit(SEEN, model=Learner(SEEN), unseen=generated, out=tmp_path, parts="problem")
    assert passed(found) == {"recited", "twin_gap"} and "q_value" not in found.problems


def test_a_control_that_has_leaked_too_hides_no_recitation(tmp_path, undrawn):
    model = Learner(SEEN + FRESH)
    found = wtv.audit(SEEN, model=model, unseen=FRESH, out=tmp_path, parts="problem")
    assert passed(found) == {"recited"}


def test_answers_that_only_one_set_has_are_not_compared(tmp_path, undrawn):
    unseen = [row["question"] for row in CONTROL]
    found = wtv.audit(FRESH, model=Learner(), unseen=unseen, out=tmp_path, parts="answer")
    assert found.verdict == "no evidence" and "text_exposure" in set(found.table.score)
    assert "exposure" not in set(found.table.score)


def test_a_lead_over_the_twins_is_evidence(tmp_path, undrawn):
    variants = wtv.perturb(FRESH, kinds="numbers").table
    is_twin = variants.perturbation_type == "numbers"
    for is_right, scores in ((~is_twin, {"twin_lead"}), (True, set())):
        graded = variants[["problem", "answer"]].assign(correct=is_right)
        found = wtv.audit(FRESH, model=Learner(), answers=graded, out=tmp_path, parts="problem")
        assert passed(found) == scores


def test_a_folder_keeps_its_scores_for_its_model(tmp_path, undrawn):
    model = Learner(SEEN)
    options = {"model": model, "out": tmp_path, "unseen": CONTROL, "parts": "problem"}
    first = wtv.audit(SEEN[:20], **options)
    assert wtv.audit(SEEN[:20], **options).problems.equals(first.problems) and model.scored == 80
    assert len(wtv.audit(SEEN, **options).problems) == 30 and model.scored == 90
    wtv.audit(SEEN, overwrite=True, **options)
    assert model.scored == 180
    with pytest.raises(WtvError, match="would write over"):
        wtv.audit(SEEN, overwrite=True, **options | {"unseen": tmp_path / "control.jsonl"})
    edited = Learner(SEEN)
    edited.tokenizer = tiny.tokenizer("Hello. " + tiny.CHAT)
    with pytest.raises(WtvError, match="chat template"):
        wtv.audit(SEEN, **options | {"model": edited})


@pytest.mark.parametrize("name", ["twins.jsonl", "control.jsonl", "journal.jsonl"])
def test_a_file_of_the_users_survives(tmp_path, undrawn, name):
    options = {"model": Learner(), "out": tmp_path, "parts": "problem"}
    if name == "control.jsonl":
        wtv.audit(SEEN, **options)
    before = write_rows(tmp_path / name, FRESH).read_bytes()
    for overwrite in (False, True):
        with pytest.raises(WtvError, match="did not write"):
            wtv.audit(SEEN, overwrite=overwrite, **options)
    assert (tmp_path / name).read_bytes() == before


def test_an_audit_inside_its_input_folder_is_no_input(tmp_path, undrawn):
    write_rows(tmp_path / "problems.jsonl", SEEN)
    for _ in range(2):
        found = wtv.audit(tmp_path, model=Learner(), out=tmp_path / "audit", parts="problem")
        assert len(found.problems) == 30


def test_an_audit_keeps_the_inputs_columns_and_opens_again(tmp_path, undrawn):
    rows = [row | {"leaked": row in SEEN, "flagged": "mine"} for row in SEEN + FRESH]
    found = wtv.audit(rows, model=Learner(SEEN), unseen=CONTROL, out=tmp_path, parts="problem")
    opened = Audit.open(tmp_path)
    assert opened.problems.leaked.tolist() == [True] * 30 + [False] * 40
    assert opened.problems.flagged.tolist() == found.problems.flagged.tolist()
    assert opened.record() == found.record()


def test_memorization_gives_the_same_scores(tmp_path, undrawn):
    variants = wtv.perturb(SEEN, kinds="numbers").table
    for rows, unseen in ((SEEN, CONTROL), (variants, None)):
        options = {"model": Learner(SEEN), "unseen": unseen, "parts": "answer", "overwrite": True}
        own = wtv.audit(rows, out=tmp_path / "audit", **options).problems.set_index("id")
        scores = wtv.memorization(rows, out=tmp_path / "s.jsonl", **options).set_index("id")
        pd.testing.assert_frame_equal(scores.loc[own.index], own[list(scores)])


@pytest.mark.slow
def test_the_page_marks_what_the_model_knows(tmp_path, monkeypatch):
    pages = []
    monkeypatch.setattr("wtv.jobs.audit.page.write_page", lambda *given, **_: pages.append(given))
    wtv.audit(FRESH[:10] + SEEN[:10], model=Learner(SEEN, "solutions"), out=tmp_path)
    dossiers = pages[0][2][-1].dossiers
    assert {dossier.id for dossier in dossiers[:10]} == {row["id"] for row in SEEN[:10]}
    (_, solution, cut, *_), (_, other, *_) = dossiers[0].passages, dossiers[-1].passages
    assert solution.marks == [[0, len(solution.text)]] and not other.marks
    assert cut.replies[0].final == dossiers[0].passages[0].reference


@pytest.mark.slow
def test_the_page_takes_no_input_column_for_evidence(tmp_path):
    mine = dict.fromkeys(["reply", "own_reply", "cut_reply"], "my private note")
    wtv.audit([row | mine for row in SEEN[:5]], model=Learner(), out=tmp_path, parts="problem")
    assert "my private note" in (tmp_path / "scores.jsonl").read_text(encoding="utf-8")
    assert "my private note" not in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_what_exposure_is_worth(tmp_path):
    rows = SEEN[:20] + FRESH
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
    source, out = write_rows(tmp_path / "in.jsonl", FRESH[:14]), tmp_path / "audit"
    options = ["--model", llama, "--reference-model", llama, "--max-new-tokens", 3]
    said = cli("audit", source, *options, "--out", out, "--json")
    assert [row["score"] for row in json.loads(said.stdout)] == [
        *("recited", "reply_recited", "loss_collapsed", "cut_recalled", "blanked_recalled"),
        *("twin_gap", "chat_twin_gap", "twin_lead"),
    ]
    summary = json.loads((out / "audit.json").read_text())
    assert summary["verdict"] == "no evidence" and summary["findings"][0] in said.stderr
    assert (out / "audit.png").exists() and (out / "twins.jsonl").exists()

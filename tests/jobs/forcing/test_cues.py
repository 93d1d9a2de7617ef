"""The choice and the check of a cue, and the cuts, on models whose habits are written out."""

import re
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pandas as pd
import pytest
import tiny

import wtv
from wtv.engine.text.cue import BOXED, Cue
from wtv.engine.text.prompts import Prompt
from wtv.engine.text.reasoning import CHANNELS, THINK
from wtv.io.identity import Identity
from wtv.jobs.forcing.cues import CheckedCue, choose_cue
from wtv.jobs.forcing.responses import Response
from wtv.jobs.forcing.spellings import spellings
from wtv.jobs.handle.base import ModelHandle, TokenScores

SUMS = [(a, b) for a in range(11, 16) for b in (3, 4)]


class Scripted(ModelHandle):
    """Behind a text that matches a pattern it writes that pattern's reply, and otherwise ~."""

    name, model_identity, generate = "scripted", None, None
    tokenizer = tiny.tokenizer()

    def __init__(self, habits):
        self.model_identity = Identity(weights=str(id(self)))
        self.habits = habits

    def next_character(self, text):
        for pattern, reply in self.habits.items():
            if found := re.search(pattern, text, re.S):
                whole, begun = reply(*map(int, found.groups())), text[found.end() :]
                if whole.startswith(begun) and whole != begun:
                    return whole[len(begun)]
        return "~"

    def score(self, tokens, first_scored, **_):
        for row, first in enumerate(first_scored):
            text = self.tokenizer.decode(tokens[row])
            best = np.array(
                self.tokenizer.encode(
                    "".join(self.next_character(text[:n]) for n in range(first, len(text)))
                )
            )
            is_other = best != tokens[row][first:]
            yield row, TokenScores(*np.stack([-5.0 * is_other, 1 + is_other, best, best])[:, None])


def answers(write, **columns):
    return [
        {"problem": f"{a} + {b}", "answer": a + b, "model_prompt": f"{a} + {b} ="}
        | {"model_generation": write(a, b), **columns}
        for a, b in SUMS
    ]


def at_once(a, b):
    """Right in 4 of the 10 sums."""
    return f" {a + b + (a > 12)}"


AT_ONCE = Scripted({r"(\d+) \+ (\d+) =": lambda a, b: at_once(a, b) + "\n"})


def test_a_model_that_answers_at_once_has_its_accuracy_with_no_reasoning(tmp_path):
    found = wtv.trace(answers(at_once), model=AT_ONCE, out=tmp_path / "t.jsonl", cuts=3)
    assert (found.cue.text, found.cue.brought_back) == (" {answer}\\n", 10)
    assert "first for 4 of 10 responses (40%" in found.findings[0]
    # No cut lies behind the answer, where the model would not write it again.
    curve = found.summary().query("answer == 'reference'")
    assert curve["ranked_first"].tolist() == [0.4] * 3 and not found.table["kept_tokens"].any()
    assert CheckedCue.from_record(found.cue.record) == found.cue
    # The cue that is shown can be typed, with its \n as two characters.
    typed = wtv.trace(answers(at_once), model=AT_ONCE, out=tmp_path / "u.csv", cue=found.cue.text)
    assert typed.findings[0] == found.findings[0]


def test_no_conclusion_is_drawn_from_a_cue_that_does_not_fit(tmp_path):
    cue = "\nThe final answer is \\boxed{answer}"
    found = wtv.trace(answers(at_once), model=AT_ONCE, out=tmp_path / "t.jsonl", cue=cue)
    (finding,) = found.findings
    assert "does not fit" in finding and "0 of 10" in finding and "%" not in finding
    assert found.table["settled"].isna().all() and not found.table["cue_fits"].any()
    assert "does not fit" in found.figure().get_suptitle()


def test_a_wording_that_changes_with_the_problem_is_no_cue():
    def write(a, b):
        return f"\nBasket {'abcdefghij'[SUMS.index((a, b))]} holds \\boxed{{{a + b}}}"

    model = Scripted({r"(\d+) \+ (\d+) =": write})
    checked = choose_cue(answers(write), model)
    assert checked.fits is False and checked.finding.startswith("No cue fits")


def test_answers_that_the_model_would_not_give_check_nothing():
    checked = choose_cue(answers(lambda a, b: " 99"), AT_ONCE)
    assert checked.fits is None and checked.cue == BOXED and "unchecked" in checked.finding
    half_sampled = answers(lambda a, b: at_once(a, b) if b == 3 else " 99")
    checked = choose_cue(half_sampled, AT_ONCE)
    assert (checked.tested, checked.brought_back) == (5, 5)


def test_the_cuts_show_when_a_reasoning_model_has_its_answer(tmp_path):
    def write(a, b):
        return f" I count up from {a}. I get to {a + b} that way. It looks right.\n#### {a + b}"

    # It needs its own result in the text, and ends its answers in more than one way.
    model = Scripted({r"get to (\d+) .*#### ": lambda n: f"{n}\n" if n % 2 else f"{n}."})
    found = wtv.trace(answers(write), model=model, out=tmp_path / "t.jsonl", cuts=5)
    assert (found.cue.text, found.cue.fits) == ("#### {answer}\\n", True)
    assert found.summary()["ranked_first"][:5].tolist() == [0, 0, 0, 1, 1]
    assert found.table["kept_tokens"].max() == write(11, 3).index("\n")
    assert set(found.table["settled"]) == {0.75} and "keeps 75%" in found.findings[3]


def test_an_answer_gets_no_credit_for_a_longer_one(tmp_path):
    rows = answers(at_once, answer=1)  # every answer of the model begins with 1 or 2
    found = wtv.trace(rows, model=AT_ONCE, out=tmp_path / "t.jsonl", cuts=2)
    assert found.cue.fits and (found.table["rank_reference"] > 1).all()


@pytest.mark.parametrize("cue", [" {answer}.", " {answer}\n"])
@pytest.mark.parametrize(("written", "agrees"), [(" 12.\n", True), (" 12.5\n", False)])
def test_a_decimal_point_does_not_end_an_answer(tmp_path, cue, written, agrees):
    model = Scripted({r"(\d+) \+ (\d+) =": lambda a, b: written})
    rows = answers(lambda a, b: written, answer=12)
    table = wtv.trace(rows, model=model, out=tmp_path / "t.jsonl", cuts=2, cue=cue).table
    assert set(table["rank_reference"] == 1) == {agrees} and set(table["rank_own"]) == {1}


def test_a_cue_that_fits_one_model_is_checked_again_on_another(tmp_path):
    def write(a, b):
        return f"\n#### {a + b}\n"

    checked, other = choose_cue(answers(at_once), AT_ONCE), Scripted({r"(\d+) \+ (\d+) =": write})
    assert checked.fits and choose_cue(answers(at_once), AT_ONCE, checked) is checked
    traced = wtv.trace(answers(write), model=other, out=tmp_path / "t.jsonl", cue=checked).cue
    for again in (traced, choose_cue(answers(write), other, checked)):
        assert (again.cue, again.tested, again.brought_back) == (checked.cue, 10, 0)


@pytest.mark.parametrize(
    ("reference", "written"),
    [
        (r"\frac12", "0.5"),
        ("0.50", r"\frac{1}{2}"),
        (r"-\dfrac{3}{4}", "-3/4"),
        (r"10,\!000", "10000"),
        ("2125", "2,125"),
        (r"\$18.00", "18"),
        (r"90^\circ", "90"),
        (r"\left( 3, \frac\pi2 \right)", None),
        (r"\frac{\sqrt2}{2}", r"\frac{\sqrt{2}}{2}"),
        ("x^2+1", "x^2 + 1"),
        ("(1, -2)", "(1,-2)"),
    ],
)
def test_other_spellings(reference, written):
    found = spellings(reference)
    assert found[0] == reference and (written is None or written in found)


def test_money_may_have_its_sign():
    assert {r"\$1,200", "$1200"} < set(spellings("1200", "A hat is $5, and a cap $7. All?"))
    assert r"\$2.50" in spellings("2.5", "How many dollars?")
    assert spellings("12", "Add $5$ and $3 + 4$.") == ("12",)


def test_no_spelling_has_another_value():
    assert "0.333333" not in spellings(r"\frac13") and "12" not in spellings("1,2")
    assert "5" not in spellings(r"5\text{ million}") and "32" not in spellings("3 2")
    assert "1.5" not in spellings(r"1\frac{1}{3}") and spellings("1/0") == ("1/0",)


def test_a_reference_is_credited_as_the_model_spells_it(tmp_path):
    model = Scripted({r"(\d+) \+ (\d+) =": lambda a, b: " 0.5\n"})
    rows = answers(lambda a, b: " 0.5", answer=r"\frac12")
    assert (wtv.trace(rows, model=model, out=tmp_path / "t.jsonl").table.rank_reference == 1).all()


@pytest.mark.slow
def test_a_spelling_that_only_the_grader_knows_is_taken_from_the_answers(tmp_path):
    own = r" \boxed{\frac{1}{\sqrt{2}}}"
    model = Scripted({r"(\d+) \+ (\d+) =": lambda a, b: own})
    rows = answers(lambda a, b: own, answer=r"\frac{\sqrt2}{2}")
    assert (wtv.trace(rows, model=model, out=tmp_path / "t.jsonl").table.rank_reference == 1).all()


@pytest.mark.parametrize(
    ("prompt", "markers", "kept", "lead"),
    [
        ("<think>\n", THINK, "", "</think>\n\n"),
        ("<think>\n", THINK, "Hm, 3", "\n</think>\n\n"),
        ("A:", THINK, "", "<think>\n\n</think>\n\n"),
        ("A:", THINK, "<think>\nHm.\n</think>\n\nSo\n", "\n"),
        ("A:", None, "", ""),  # its template knows markers, and thinking is switched off
        ("A:", CHANNELS, f"{CHANNELS.begin}Hm.{CHANNELS.end}", ""),
    ],
)
def test_the_default_cue_closes_reasoning_and_a_given_one_is_literal(prompt, markers, kept, lead):
    chat = Prompt(prompt, (0, 1), chat=True, markers=markers)
    assert Cue.from_option(None).lead(chat, kept) == lead + BOXED.before
    given = Cue.from_option(r" so \boxed{answer}.")
    assert (given.lead(chat, kept), given.after) == (" so \\boxed{", "}.")


def test_a_typed_line_break_is_one_and_latex_stays():
    assert Cue.from_option(r"\nSo x \neq 0, \nu = {answer}\n") == Cue(
        "\nSo x \\neq 0, \\nu = ", "\n", literal=True
    )


@pytest.mark.parametrize("markers", [THINK, CHANNELS])
def test_no_cut_falls_inside_a_marker_or_a_character(markers):
    text = f"{markers.begin}Hm é.{markers.end}Well.\nSo \\boxed{{1}}"
    pieces = [piece for c in text for piece in [""] * (len(c.encode()) - 1) + [c]]
    prompt = Prompt("A:", (0, 1), chat=True, markers=markers)
    response = Response.of(prompt, np.arange(2 + len(pieces)), pieces, False)
    cuts = response.cuts(101)
    assert pieces.index("é") not in cuts and text[: response.offsets[cuts[-1]]].endswith("Well.")
    for count in cuts[cuts.count(0) :]:
        whole = text[: response.offsets[count]] + response.forced(BOXED, count, ()).lead
        inside = whole.removeprefix(markers.begin).replace(markers.end, "", 1)
        assert markers.end in whole and "<" not in inside


def kept_at_cuts(text, number):
    response = Response.of(
        Prompt("A:", (0, 1), chat=True), np.arange(2 + len(text)), [*text], False
    )
    return [text[:count] for count in response.cuts(number)]


def test_a_cut_keeps_the_whole_sentences_within_its_share():
    steps = [
        "Dr. Li pays $2.50 for 144 eggs.",
        " The sum is:\n\\[ 2.50 \\cdot 144\n= 360 \\]",
        "\nTake n such that\n$$n = 360 / 12$$",
        "\n\n所以很简单。",
        "Boxes = 30",
    ]
    reasoning, wholes = "".join(steps), ["", *accumulate(steps)]
    kept = kept_at_cuts(reasoning + "\nThe answer is 30.", 101)
    for share, found in enumerate(kept):
        assert found == [own for own in wholes if len(own) <= len(reasoning) * share // 100][-1]


def test_reasoning_without_sentences_is_cut_at_its_shares():
    kept = kept_at_cuts("1+1;" * 200 + "\n#### 2", 5)
    assert list(map(len, kept)) == [0, 200, 400, 600, 800]


def test_the_trace_names_problems_that_did_not_need_their_reasoning(tmp_path):
    model = Scripted({r"(1[12]) \+ (3) =": lambda a, b: f" {a + b}\n"})
    rows = answers(lambda a, b: f" {a + b}")
    for number, (original, twin) in enumerate(zip(rows[::2], rows[1::2], strict=True)):
        original["id"], twin["id"] = f"p{number}", f"t{number}"
        twin["original_question"] = original["problem"]
    found = wtv.trace(rows, model=model, out=tmp_path / "t.jsonl", cuts=2)
    assert "first for 2 of 5 responses" in found.findings[0]
    assert "for 2 and not for their twins. The reverse holds for 0." in found.findings[2]
    assert found.findings[2].endswith("p0, p1.")
    unfit = replace(found.cue, brought_back=0)
    assert type(found).of(found.table, unfit).findings == [unfit.finding]


@pytest.mark.parametrize(("sentences", "drawn"), [(1, 2), (3, 11)])
def test_one_sentence_of_reasoning_is_drawn_as_two_cuts(sentences, drawn, tmp_path):
    model = Scripted({r"(\d+) \+ (\d+) =": lambda a, b: f" {a + b}\n"})
    rows = answers(lambda a, b: " We add them up." * sentences + f" The answer is {a + b}.")
    found = wtv.trace(rows, model=model, out=tmp_path / "t.jsonl")
    assert {len(line.get_xdata()) for line in found.figure().axes[0].lines} == {drawn}


@pytest.mark.slow
def test_a_trained_model_behind_two_examples_needs_no_cue(tmp_path):
    model = wtv.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    rows = [{"problem": f"{a} * {b}", "answer": a * b} for a in (13, 17, 20) for b in (3, 4, 7)]
    template, out = tmp_path / "prompt.txt", tmp_path / "answers.jsonl"
    template.write_text("52 + 6 = 58\n31 * 2 = 62\n{problem} =\n")
    asking = {"model": model, "prompt": "raw", "template": template}
    wtv.solve(rows, out=out, stop="\n", max_new_tokens=8, **asking)
    given = pd.read_json(out, lines=True, dtype=False)
    is_right = given["model_generation"].str.strip() == given["answer"].astype(str)
    assert 0 < is_right.sum() < len(rows)
    found = wtv.lens(rows, layers="final", **asking)  # it has no answers, and makes a few
    assert found.cue.fits and (found.problems["answer_rank"] == 1).equals(is_right)
    assert found.problems["settled_depth"].notna().equals(is_right)
    assert 0.5 < found.problems["settled_depth"].min() < 1  # whichever layers are shown

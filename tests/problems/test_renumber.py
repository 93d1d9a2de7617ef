"""New numbers from calculator notes, against each problem's own formula."""

import re
from fractions import Fraction

import pytest

import wtv
from scripts.experiments.renumbering import comparisons
from wtv.problems.variants import same_answer


def variants_of(problem, solution, count=12):
    rows = [{"question": problem, "answer": solution}]
    return wtv.perturb(rows, kinds="numbers", variants=count).table[1:]


@pytest.mark.parametrize(
    ("problem", "solution", "formula"),
    [
        (
            "A hen lays 18 eggs. Mia eats 5, and sells the others for $3 each. What does she earn?",
            "She sells <<18-5=13>>13.\nShe earns <<13*3=39>>39.\n#### 39",
            lambda eggs, eaten, price: (eggs - eaten) * price,
        ),
        (
            "A school puts 1,200 pens in boxes of 40. A box costs $2.50. What do they cost?",
            "It needs 1,200 pens / 40 pens/box = 30 boxes.\nSo <<30*2.5=75>>75.\n#### 75",
            lambda pens, size, price: pens / size * price,
        ),
        (
            "Of 80 cats, 25% are grey. Half of the others sleep. How many sleep?",
            "<<80*.25=20>>20 are grey.\n<<80-20=60>>60 are not.\n<<60/2=30>>30 sleep.\n#### 30",
            lambda cats, share: cats * (1 - share / 100) / 2,
        ),
    ],
)
def test_the_new_answer_is_the_formula_s(problem, solution, formula):
    variants = variants_of(problem, solution)
    assert len(variants) >= 4 and variants.problem.is_unique
    number = r"\d[\d,]*(?:\.\d+)?"
    for row in variants.itertuples():
        values = [Fraction(text.replace(",", "")) for text in re.findall(number, row.problem)]
        assert Fraction(row.answer) == formula(*values) > 0
        assert Fraction(row.answer).denominator == 1 and row.answer != row.original_answer
        assert re.sub(number, "", row.problem) == re.sub(number, "", row.original_question)


@pytest.mark.parametrize(
    ("problem", "solution"),
    [
        ("Ann reads 7 pages a day. How many in a week?", "<<7*7=49>>49\n#### 49"),
        ("Ann has 9 bags of 9 nuts. How many nuts?", "<<9*9=81>>81\n#### 81"),
        ("Ann and her 8 friends share ninety nuts.", "All 9 do: <<90/9=10>>10\n#### 10"),
        ("Cars seat five. How many do 23 people need?", "<<23/5=4.6>>4.6, so 5.\n#### 5"),
        ("Twice a number is 18. Find it.", "Let x be it: <<18/2=9>>9\n#### 9"),
        ("Ann has 14 hats and wins 19.", "<<14+19=34>>34\n#### 34"),
        ("Ann has 14 hats. Bo has three times more.", "<<14*3=42>>42\n#### 42"),
        ("Ann has 14 hats and wins 19.", "<<__import__('os')=33>>33 <<9**9**9=33>>\n#### 33"),
        ("Ann has 14 hats and wins 19.", "She has 33.\n#### 33"),
    ],
)
def test_a_number_whose_role_is_unsure_stays(problem, solution):
    assert variants_of(problem, solution).empty


def test_a_result_that_equals_a_stated_number_moves_neither():
    problem = "Ann has 20 pens and loses 8. She buys 12 packs of 15. How many has she?"
    solution = "<<20-8=12>>12\n<<12*15=180>>180\n<<180+12=192>>192\n#### 192"
    variants = variants_of(problem, solution)
    assert len(variants) and all("20 pens and loses 8. She buys 12" in p for p in variants.problem)


def test_parts_still_add_up_to_their_whole():
    problem = "Ann has 5 friends. 2 of them want 5 gifts, the other 3 want 2. She adds 14 gifts."
    variants = variants_of(problem, "<<2*5=10>>10\n<<3*2=6>>6\n<<10+6+14=30>>30\n#### 30")
    assert len(variants) and all("the other 3 want" in text for text in variants.problem)


def test_long_numbers_stay_exact():
    long = 12345678901234567891
    solution = f"<<{long}+17={long + 17}>>\n#### {long + 17}"
    variants = variants_of(f"Ann adds 17 grains to {long}.", solution)
    added = [int(text.split()[2]) for text in variants.problem]
    assert added and list(map(int, variants.answer)) == [long + number for number in added]


def test_a_week_keeps_its_seven_days():
    variants = variants_of("Ann earns ninety a day, 5 days a week.", "<<90*5=450>>450\n#### 450")
    assert set(variants.answer) == {"270", "360", "540", "630"}


def test_the_command_says_how_many_can_show_a_method(cli, tmp_path):
    (tmp_path / "p.csv").write_text(
        'question,answer\nAnn has 14 hats and wins 19.,"<<14+19=33>>33\n#### 33"\nWhat is 1?,1\n'
    )
    result = cli("perturb", tmp_path / "p.csv", "--out", tmp_path / "v.jsonl")
    assert "1 of the 2 problems can show a method" in result.stderr


@pytest.mark.slow
def test_gsm8k_gets_new_numbers_that_agree_with_gsm_plus(shared):
    gsm8k, plus = (
        shared / "problems" / f"{name}.jsonl" for name in ("gsm8k-test", "gsm-plus-mini")
    )
    assert wtv.perturb(gsm8k, kinds="numbers").can_show_method >= 500
    checked = [pair for pair in comparisons(gsm8k, plus) if pair.ours is not None]
    agreeing = sum(same_answer(pair.ours, pair.theirs) for pair in checked)
    assert len(checked) > 100 and agreeing >= 0.95 * len(checked)  # both sets have wrong answers

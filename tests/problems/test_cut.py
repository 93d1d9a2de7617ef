"""A cut or blanked problem must lack a number that its answer depends on."""

import pytest

import wtv
from wtv.problems.cut import blanked, cut

SHOP = "Ann has 12 pens and buys 7 more at the shop on Monday. How many pens has she now?"


@pytest.mark.parametrize(
    ("problem", "solution", "beginning"),
    [
        (SHOP, None, "Ann has 12 pens and buys"),
        (SHOP, "12 + 7 = 19", "Ann has 12 pens and buys"),
        (SHOP, "She keeps her 12.", None),  # the solution does without the 7
        ("Ann has 12 pens and buys 12 more. How many has she now?", None, None),
        ("Let n = 3456 be given, and find its remainder when divided by 1000.", None, None),
        ("Take the points on a line, and call them $A_1$ to $A_7$.", None, None),
        ("Find the area of this square. [asy] draw((0,0)--(7,7)); [/asy]", None, None),
        ("小明有12个苹果，他又买了7个。他现在一共有多少个苹果？", None, "小明有12个苹果，他又买了"),
    ],
)
def test_a_cut_leaves_out_a_needed_number(problem, solution, beginning):
    assert cut(problem, solution) == beginning


def test_only_a_word_problems_number_that_stands_once_is_blanked():
    assert blanked(SHOP) == SHOP.replace("7", "X")
    assert (
        blanked("Of 9 cats, 7 are black. Ann feeds the 7.")
        == "Of X cats, 7 are black. Ann feeds the 7."
    )
    assert blanked("Solve $x^2 = 49$ for a number below 8.") is None


def test_the_variant_has_no_answer_of_its_own():
    table = wtv.perturb([{"problem": SHOP, "answer": "19"}], kinds="cut").table
    assert table.problem.tolist() == [SHOP, cut(SHOP)]
    assert (table.answer.tolist(), table.original_answer.tolist()) == (["19", None], ["19", "19"])

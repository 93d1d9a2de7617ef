"""The matcher's verdicts on pairs that were written for these tests."""

import numpy as np
import pytest
from planted import words

from wtv.labels.matching.matcher import Matcher, Text

STORY = (
    "A bakery packs 1,250 muffins into cartons of 25 and sells each carton for $14. "
    "After paying $135 for the flour, how much money does the bakery keep?"
)
RETOLD = (
    "Rosa's shop has 1250 cupcakes, which go into boxes holding twenty-five apiece. A box brings "
    "in $14, and the ingredients cost $135. What amount is left for the shop?"
)
FORMULA = (
    r"In triangle $ABC$, $\angle A = 30^\circ$ and $\frac{AB}{AC} \le \frac12$. "
    r"Find the largest value of $\left(\sqrt{x^2 + 3}\right) \cdot \pi$."
)
CHINESE = "果园里有 48 棵苹果树，梨树比苹果树少 15 棵。每棵梨树能收 32 千克梨，一共能收多少千克？"
PROBLEMS = [
    Text(STORY, "565"),
    Text(FORMULA),
    Text("Compute $17+4$.", "21"),
    Text(CHINESE, "1056"),
    Text(r"Prove that $\sin^2 x + \cos^2 x = 1$."),
    Text("What is the remainder when 5000 is divided by 13? Express your answer as an integer."),
]
PROSE = " ".join(f"{words(np.random.default_rng(n), 11)}." for n in range(120))


def best_matches(problems, texts):
    found = sorted(Matcher(problems).search(texts), key=lambda match: match.rank)
    return [next((m for m in found if m.problem == n), None) for n in range(len(problems))]


def verdicts(text):
    return {match.problem: match.kind for match in Matcher(PROBLEMS).search([text])}


@pytest.mark.parametrize(
    ("problem", "text"),
    [
        (0, STORY.replace("1,250", "1250").replace(" ", "  ").upper()),
        (0, f"Solve this step by step.\n\nQuestion: {STORY} Put the answer in \\boxed{{}}."),
        (0, f"{PROSE} {STORY} {PROSE}"),
        (0, f"<p>{STORY.replace('$', '&#36;')}</p>"),
        (0, "7) (3 points) " + STORY.replace("flour", "[flour](https://example.org/Flour_2)")),
        (2, "<|im_start|>user\nCompute $17^{}_{}+4$<|im_end|>"),
        (
            1,
            r"12. In triangle \(A B C\), \(\angle A=30^{\circ}\) and \(\dfrac{A B}{A C}\leq"
            r"\tfrac{1}{2}\). Find the largest value of \[(\sqrt{x^{2}+3})\times\pi\]",
        ),
        (1, "In triangle ABC, ∠A = 30° and AB/AC ≤ ½. Find the largest value of (√{x² + 3})·π."),
        (2, "Compute 17 + 4 Let's think step by step."),
        (2, f"{PROSE} Compute \\(17+4\\). {PROSE}"),
        (3, "请回答：" + CHINESE.replace(" ", "").replace("48", "４８")),
    ],
)
def test_a_copy_is_found_however_it_is_typed(problem, text):
    assert verdicts(Text(text)) == {problem: "verbatim"}


def test_a_copy_in_a_reply_is_found_at_any_offset():
    texts = [Text("Make up a problem.", rest=f"{'x' * n} {STORY}") for n in range(9)]
    found = Matcher(PROBLEMS).search(texts)
    assert [(match.text, match.kind) for match in found] == [(n, "verbatim") for n in range(9)]


@pytest.mark.parametrize(
    ("problem", "kind", "text"),
    [
        (0, "reworded", Text(RETOLD)),
        (0, "reworded", Text(f"{PROSE}\n{RETOLD}\n{PROSE}")),
        (0, "reworded", Text(f"{PROSE} {RETOLD} {PROSE}", "565")),
        (0, "other numbers", Text(STORY.replace("135", "150"))),
        (0, "other numbers", Text(STORY.replace("25", "50").replace("14", "9"), "144")),
        (3, "other numbers", Text(CHINESE.replace("48", "60"))),
        (
            3,
            "reworded",
            Text("农场种了48棵苹果树，梨树要少15棵。若每棵梨树产梨32千克，求梨的总产量。"),
        ),
    ],
)
def test_rewordings_and_other_numbers(problem, kind, text):
    assert verdicts(text) == {problem: kind}


@pytest.mark.parametrize(
    "text",
    [
        Text("Compute $17+45$."),
        Text("Compute $17+4 \\cdot 3$.", "29"),
        Text("Compute $17-4$."),
        Text(r"Find the range of f, using $\sin^2 x + \cos^2 x = 1$ where it helps."),
        Text("What is the remainder when 2^9 is divided by 7? Express your answer as an integer."),
        Text("A train covers 1,250 km in 25 hours. How fast does it go?", "50"),
        Text("小明有 48 本书，送给同学 7 本，还剩多少本？"),
        Text(PROSE),
        Text(""),
    ],
)
def test_a_lookalike_is_no_match(text):
    assert verdicts(text) == {}


def test_the_answer_decides_a_doubtful_pair():
    problem = [Text("Ida has 6 red pens and twice as many blue ones. How many has she?", "18")]
    other = "Omar owns 6 red caps, and double that number in green. How many are there in all?"
    replies = ["So there are 6 + 12 = 18 caps.", r"\boxed{12}"]
    assert [m.text for m in Matcher(problem).search([Text(other, "", r) for r in replies])] == [0]


def test_an_answer_that_is_a_letter_stands_for_its_option():
    problem = [Text("Ida has 6 red pens and twice as many blue ones. How many has she?", "18")]
    other = "Omar owns 6 red caps, and double that number in green. How many are there in all?"
    texts = [Text(f"{other}\n(A) 12 (B) 18 (C) 20", letter) for letter in "ABC"]
    found = [Matcher(problem).compare(0, text, slice(None), 0)[0] for text in texts]
    assert found == ["none", "reworded", "none"]


def test_an_instruction_that_the_problems_share_neither_hides_nor_makes_a_copy():
    note = "You are a patient tutor for 12 pupils, who checks each calculation with them twice.\n"
    problems = [Text(note + each.prompt) for each in PROBLEMS]
    found = best_matches(problems, [Text(note + "How far is the moon?"), Text(STORY)])
    assert [match and (match.kind, match.text) for match in found] == [("verbatim", 1)] + [None] * 5


def test_a_match_says_where_it_lies():
    (match,) = Matcher(PROBLEMS).search([Text(f"{PROSE} {STORY} {PROSE}")])
    assert match.within[match.start : match.end].strip() == STORY


def test_problems_without_words_or_numbers_match_nothing():
    assert (
        best_matches([Text(""), Text("?"), Text("\ud83d x")], [Text("?"), Text("")]) == [None] * 3
    )


def test_a_short_problem_of_common_terms_is_found_in_a_large_set():
    random = np.random.default_rng(0)
    problems = [Text(f"What is the value of 2 {words(random)} 3 and 2?") for _ in range(300)]
    problems += [Text("What is the value of $2^3+2$?"), Text(r"Find $\binom{31}{28}\sqrt{5}$.")]
    texts = [
        r"Task 17 of 40: What is the value of 2³ + 2?",
        r"In 6 or 9 steps: Find \dbinom{31}{28}√5.",
    ]
    found = best_matches(problems, list(map(Text, texts)))
    assert [match and match.kind for match in found[-3:]] == [None, "verbatim", "verbatim"]

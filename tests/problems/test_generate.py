"""The generator and the variants."""

import json
import random
import re
from fractions import Fraction
from pathlib import Path

import pytest
from fake_api import read_rows

import wtv
from wtv.problems import surface
from wtv.problems.generate import LEVELS, SAMPLE, generate, instance, load_templates
from wtv.problems.read import read_problems
from wtv.problems.variants import same_answer

OWN = """
from wtv.problems.templates import Problem, template

@template("Arithmetic")
def double(d):
    n = d.number(1, 5)
    return Problem(f"What is twice {n}?", answer=2 * n, check=n + n)
"""


def test_both_methods_agree_for_every_template():
    templates = load_templates()
    assert len(templates) >= 30
    assert len({template.domain for template in templates.values()}) == 4
    for template in templates.values():
        problems = [instance(template, level, seed) for level in LEVELS for seed in range(25)]
        assert all(p.answer == p.check and isinstance(p.answer, int | Fraction) for p in problems)
        assert len({problem.answer for problem in problems}) > 5, template.name


def test_the_sample_is_what_the_generator_gives(cli, tmp_path):
    cli("problems", "--out", tmp_path / "sample.jsonl")
    assert (tmp_path / "sample.jsonl").read_text() == SAMPLE.read_text()
    sample = read_problems(SAMPLE)
    assert len(set(sample.texts)) == 200
    assert set(sample.column("difficulty")) == {1, 2, 3, 4, 5}
    assert len(set(generate(seed=1).problem) & set(sample.texts)) < 20


def test_a_template_of_ones_own(cli, tmp_path):
    file, out = tmp_path / "mine.py", tmp_path / "out.jsonl"
    file.write_text(OWN)
    command = ["problems", "--templates", file, "--only", "double", "--out", out, "--overwrite"]
    cli(*command, "-n", 5)
    assert sorted(map(int, read_problems(out).column("answer"))) == [2, 4, 6, 8, 10]
    table = wtv.perturb(out, kinds="numbers", template_files=[file], limit=2).table
    assert [2 * int(text[-2]) for text in table.problem] == list(map(int, table.answer))
    assert len(table) == 4
    assert "only 5 distinct" in cli(*command, "-n", 6, fails=True).stderr
    file.write_text(OWN.replace("n + n", "n + n + 1"))
    assert "but the check gives" in cli(*command, fails=True).stderr
    file.write_text(OWN.replace("n + n", "n / 0"))
    assert "ZeroDivisionError: division by zero (line 7)" in cli(*command, fails=True).stderr


def test_new_numbers_keep_the_words_and_change_the_answer():
    made = wtv.perturb(SAMPLE, kinds=["numbers"])
    table, counts = made.table, made.counts
    assert made.can_show_method == 200
    assert counts.to_dict("records") == [
        {"kind": "numbers", "variants": 200, "problems": 200, "skipped": 0}
    ]
    for row in table[table.perturbation_type == "numbers"].itertuples():
        assert re.sub(r"\d+", "", row.problem) == re.sub(r"\d+", "", row.original_question)
        assert row.answer != row.original_answer
        if row.template == "linear_equation":
            a, b, c = map(int, re.findall(r"\d+", row.problem))
            assert a * int(row.answer) + b == c


def test_an_edited_problem_gets_no_new_numbers():
    edited = generate(3).assign(problem=lambda table: table.problem + " Then double it.")
    assert wtv.perturb(edited, kinds=["numbers"]).counts.skipped.tolist() == [3]


@pytest.mark.parametrize(
    ("edit", "text", "expected"),
    [
        (
            "names",
            "Tom pays Anna $5. What is Tom's cost?",
            r"(?!Tom)(\w+) pays (?!Anna)\w+ .* \1's.*",
        ),
        (
            "variables",
            r"Find $\max x$ if $x \text{ box} < 3$.",
            r"Find .\\max (.). if .\1 .* box.*",
        ),
        ("variables", "If $x+y=2$ and $xy=1$, find $x$.", r"If .(?!x\+y)(.)\+(.)=2. and .\1\2=1.*"),
        ("spacing", r"Solve $x+1=\text{a+b}$.", r"Solve \$x \+ 1 = \\text\{a\+b\}\$\."),
        ("spacing", "She buys pears. How many?", "She buys pears.(\n|  )How many\\?"),
        ("clause", "What is 2+2?", r"An? [^.]* \d\d \w+\. What is 2\+2\?"),
    ],
)
def test_surface_edits(edit, text, expected):
    for seed in range(20):
        assert re.fullmatch(expected, surface.EDITS[edit](text, "4", random.Random(seed)))


@pytest.mark.parametrize(
    ("edit", "text", "answer"),
    [
        ("names", "Who wins, Alice or Bob?", r"\text{alice}"),
        ("names", "Who wins, Alice or Bob?", "B"),
        ("names", "How many letters are in Barbara?", "7"),
        ("names", "Alice has $A$ coins, and $A = 3$.", "3"),
        ("names", "John has 3 hats. How many hats are Johns?", "3"),
        ("names", "In May, Bill pays 3 to Euler.", "3"),
        ("variables", "Expand $(x+1)^2$.", "x^2+2x+1"),
        ("variables", "Find the slope of $y = 2x$.", "2"),
        ("variables", "If $x = 2$, what is twice x?", "4"),
        ("variables", "Find the $n$ with $n!=6$, the nth one.", "3"),
        ("variables", "A box costs $x and the tax $y.", "3"),
        ("variables", "What is $2 km + 3 km$?", "5"),
        ("variables", 'Find $x$. [asy] label("x"); [/asy]', "3"),
        ("spacing", "How many characters are in $1+1$?", "3"),
        ("clause", "How many words does this problem have?", "7"),
        ("clause", "她每天赚多少钱？", "18"),
    ],
)
def test_unsafe_edits_are_skipped(edit, text, answer):
    assert surface.EDITS[edit](text, answer, random.Random(0)) is None


def test_letters_that_bear_on_the_answer_keep_their_names():
    cases = read_rows(Path(__file__).parents[1] / "cases" / "variants_to_skip.jsonl")
    for case in cases:
        edit = surface.EDITS[case["want"].partition(":")[0]]
        made = {edit(case["problem"], case["answer"], random.Random(seed)) for seed in range(20)}
        assert made == {None}, case["fault"]
    named = "Find $(x, y)$ if $2x + y = 11$ and $x - y = 1$."
    assert surface.variables(named, "(4, 3)", random.Random(0))


def test_no_variant_is_another_problem_of_the_set():
    rows = [
        {"problem": f"{a} + {b}", "answer": a + b, "solution": f"<<{a}+{b}={a + b}>>{a + b}"}
        for a in range(13, 23)
        for b in range(3, 10)
    ]
    made = wtv.perturb(rows, kinds="numbers")
    assert made.can_show_method == 70 and len(set(made.table.problem)) == 140
    published = [
        {
            "question": "1 + 2?",
            "answer": "3",
            "original_question": "1 + 1?",
            "original_answer": "2",
        },
        {
            "question": "1 + 3?",
            "answer": "4",
            "original_question": "1 + 2?",
            "original_answer": "3",
        },
    ]
    assert wtv.perturb(published).can_show_method == 1


def test_perturb_counts_what_it_skips_and_keeps_answers(cli, tmp_path):
    source, out = tmp_path / "in.csv", tmp_path / "out.jsonl"
    source.write_text("problem,answer\nTom has 7 hats. How many?,007\nWhat is 1?,1\n")
    counts = json.loads(cli("perturb", source, "--out", out, "--variants", 2, "--json").stdout)
    assert [(c["variants"], c["skipped"]) for c in counts] == [
        (0, 2),
        (2, 1),
        (0, 2),
        (2, 1),
        (4, 0),
    ]
    variants = read_problems(out)
    assert len(set(variants.ids)) == len(set(variants.texts)) == 10
    assert variants.column("answer").tolist() == ["007"] * 7 + ["1"] * 3
    assert (
        "no kind"
        in cli("perturb", source, "--out", out, "--overwrite", "--kinds", "x", fails=True).stderr
    )


def test_gsm_symbolic_loads_as_it_is():
    rows = [
        {"id": 0, "question": f"{n} + 1?", "answer": f"So\n#### {n + 1}"}
        | {"original_question": "1 + 1?", "original_answer": "So\n#### 2"}
        for n in (5, 8)
    ]
    table = wtv.perturb(rows).table
    assert table[["problem", "answer", "perturbation_type"]].to_numpy().tolist() == [
        ["1 + 1?", "2", "original"],
        ["5 + 1?", "6", "variant"],
        ["8 + 1?", "9", "variant"],
    ]


def test_gsm_plus_loads_as_it_is(shared):
    made = wtv.perturb(shared / "problems/gsm-plus-mini.jsonl")
    table, counts = made.table, made.counts
    assert len(table) == 2700 and table.id.is_unique and counts.variants.tolist() == [300] * 8
    assert table.answer[:2].tolist() == ["3", "4.33"]


def test_same_answer():
    assert same_answer("1,800", 1800.0) and same_answer("x + 1", "x+1")
    assert not same_answer("1,2", "12")

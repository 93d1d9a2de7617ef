import json
import re
from collections import Counter
from pathlib import Path

import psutil
import pytest

from scripts.bench import respellings
from wtv.grading import pool
from wtv.grading.final import answer_start, find_final, run_on_start
from wtv.grading.rules import Attempt, Rules

EQUAL = r"""
\frac{1}{2} | 0.5 | 1/2 | \dfrac12 | ½ | 50\% | x = \frac{2}{4} | $\frac{1}{2}$. | .5 | 2^{-1}
1000000 | 1,000,000 | 10^6 | 1{,}000{,}000 | 1\,000\,000 | 1e6 | 1 \times 10^{6} | \$1,000,000
25 | 025 | 25.0 | 25\% | 25^\circ | 25 \text{ cm}^2 | 25 \text{ apples} | \textbf{25} | 25th
\frac{\pi}{6} | 30^{\circ} | 30° | π/6 | \arcsin\frac{1}{2} | pi/6
2\sqrt{2} | \sqrt8 | √8 | 2*sqrt(2) | 2^{3/2} | \sqrt{8} \approx 2.83 | 4\sin 45^\circ
\sqrt{3+2\sqrt{2}} | 1+\sqrt{2} | \frac{1}{\sqrt{2}-1}
\frac{5}{2} | 2\frac{1}{2} | 2.5 | 5:2 | 2(1.25) | 5(\frac{1}{2})
20 | 2\binom{5}{2} | 4(5) | (4)(5) | \frac{5!}{3!} | 4 \cdot 5 = 20 | a+b=20 | {6 \choose 3}
\frac{n(n+1)}{2} | \binom{n+1}{2} | \frac{n^2+n}{2} | S_n = 0.5n(n+1) | \sum_{k=1}^{n} k
\lceil n/2 \rceil | \left\lfloor \frac{n+1}{2} \right\rfloor
f(x)=2x | f(t) = 2t | f(x) = 2x \text{ for all } x \in \mathbb{R} | 2 x
1, 2 | 2, 1 | \{1,2\} | x=1 \text{ or } x=2 | 2 \text{ and } 1 | x \in \{2, 1\}
1 \pm \sqrt{2} | 1-\sqrt2, 1+\sqrt2 | x = 1 \pm \sqrt{2}
(1, 2) | x=1, y=2 | (x,y)=(1,2) | \left(1,\ 2\right) | \begin{pmatrix} 1 \\ 2 \end{pmatrix}
x=1, y=2 | y=2, x=1 | (x, y) = (1, 2)
(1,2),(3,4) | \{(3,4),(1,2)\} | (a,b) = (3,4), (1,2) | x=1, y=2; x=3, y=4
x \le 2 | (-\infty, 2] | 2 \geqslant x | \{x \mid x \leq 2\} | x \in (-∞, 2]
x<0 \text{ or } x>1 | (-\infty,0)\cup(1,+\infty) | \mathbb{R} \setminus [0,1]
x > 0, x \ne 1 | (0,1)\cup(1,\infty)
y = 2x+1 | 2x - y + 1 = 0 | 2y = 4x + 2 | x = \frac{y-1}{2}
a > b | b < a
3+4i | 4i+3 | (2+i)^2
e^2 | \exp(2) | \mathrm{e}^{2}
3 | \log_2 8 | \log_{2}(8) | \ln e^3 | \sqrt[3]{27} | \lfloor \pi \rfloor
\text{Yes} | yes | Yes.
B | (B) | \text{(B)}
100,200 | 200, 100
\frac{3}{4} | \sin^2 60^\circ | \\frac{6}{8}
\frac{7}{2} | 3,5 | 3 1/2 | 3.5 \text{ m} | \textbf{(C)}\ 3.5 | 3^\circ 30'
\frac{1}{6} | 0.1\overline{6}
-\frac{1}{3} | -0.\overline{3}
5 \text{ cm} | 50 \text{ mm}
5 \text{ square meters} | 5\,\mathrm{m}^2
x = k\pi | n\pi | x = n\pi, n \in \mathbb{Z} | \pi k \text{ for some integer } k
f(x) = ax + b | f(x) = cx + d \text{ where } c, d \text{ are constants} | y = ax+b
(3t, 5t) | (3s, 5s) \text{ for any integer } s
x_1 = 1, x_2 = 3 | 3, 1
\log 2 | \ln 2 | \lg 2
1:2:3 | 2 : 4 : 6
[n/2] | \lfloor \frac{n}{2} \rfloor
C_5^2 | 10 | \binom{5}{3}
f(x) \equiv 0 | f(x) = 0
n \ge 2 | \text{all } n \geq 2
\frac{10}{3} | \binom{5}{2}\frac{1}{3} | \frac{20}{2}\frac{1}{3}
\frac{10}{3} | 2\frac{5}{3} | \int_0^2 \frac{5x}{3} dx
\pi/2 | \frac\pi2
-1 | \log_2\frac{1}{2}
2 | \log_2\frac{8}{2}
4ad | 4da | 4 d a
\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} | \begin{bmatrix}1&2\\3&2^2\end{bmatrix}
"""
DIFFERENT = r"""
5 | 6 | -5 | 5.5 | \frac{1}{5} | 5! | 5, 6 | (5, 6) | \sqrt{5} | 5\pi | \infty | x = 6
0.4 | 0.5 | \frac{3}{5} | 4\%
3.14 | 3.15
2^{-100} | 2^{-101} | 0
2^{2017} | 2^{2017}+1
1.5 \times 10^{-10} | 1.5 \times 10^{-11}
\sqrt{2} | \sqrt{2} + 10^{-80} | 1.6 | \frac{665857}{470832}
66071772829247409 | 66,071,772,829,807,409
4ab | 4 | 4a+b
2n-1 | 2n+1 | 7 | n^2
(1, 2) | (2, 1) | [1, 2] | (1, 2] | (1, 2, 3) | 1
x=1, y=2 | x=2, y=1 | (1, 3)
1, 2, 3 | 1, 2 | 1, 2, 4 | 1, 2, 3, 4 | 3
(1,2),(3,4) | (1,2) | (2,1),(4,3)
(1,100) | 1100
x \le 2 | x < 2 | x \ge 2 | (-\infty, 3] | 7
y = 2x+1 | y = 2x+2 | 2x + y + 1 = 0
a > b | a < b | a \ge b
A | B | (B) 12
\text{Yes} | \text{No} | False
1:2:3 | 1:2:4
f(x) = 2x | f(x) = 3x \text{ for all } x
2,5 | 2,6 | 2.7
5 \text{ cm} | 5 \text{ km}
52_8 | 53_{8}
\frac{1}{2^{20} | 2^{-21}
30^\circ | \frac{\pi}{3} | 60
R + 2r | r + 2R
\binom{k}{n} | \binom{k}{n+1}
"""
UNDECIDED = r"""
\frac{1}{3} | 0.33 | 0.333333333 | 33.3\% | \text{one third}
\sqrt{2} | 1.41 | 1.4142135623730951
299.94 | 300
2.653 \mathrm{m} | 2.65
\text{Yes} | 5
no | on
odd | even
5 | 5 \text{ million} | 5 \text{ or more} | \text{not } 5 | 5 m | n \ge 5 | 5_{8} | \frac{1}{0} | x
5 \text{ cm} | 5 \text{ inches} | 50
2m | 2n
f(x) = x + c | f(x) = x - c
x = 2k+1, k \in \mathbb{Z} | 2k-1 | 2k+1 \text{ for any real } k
x = 1 | y = 1
\lvert x \rvert | x
\lfloor n/15 \rfloor | \lfloor n/16 \rfloor
n \ge 2 | n > 1
t < \frac{1}{2} | (0, 1/2)
1, 2, \ldots, 9 | 1, 2, 9
(1, 2) | \{1, 2\} | 2, 1
\sin\frac{x}{2} | \sin x/2
x\ln 2 | \ln 2 x
\sin((n+1)x) | \sin(n+1)x
\frac{4}{3}\pi r^3 | 4/3\pi r^3
2x | x2
64 | 2^3^2
0.5 | 0.5\%
15 | 15 \pmod{4} | 5!! | 1 5
"""


def pairs(table):
    lines = [line.split(" | ") for line in table.strip().splitlines()]
    return [(first, other) for first, *others in lines for other in others]


@pytest.fixture(scope="module")
def rules():
    with Rules(time_limit=20) as rules:
        yield rules


def verdicts(rules, cases):
    found = rules.grade([Attempt(a, rf"So \boxed{{{b}}}") for a, b in cases])
    return [verdict.correct for verdict in found]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "expected"), [(EQUAL, True), (DIFFERENT, False), (UNDECIDED, None)], ids=range(3)
)
def test_verdicts(rules, table, expected):
    cases = pairs(table)
    if expected:
        cases += [(b, a) for a, b in cases]
    found = zip(cases, verdicts(rules, cases), strict=True)
    assert [(case, verdict) for case, verdict in found if verdict is not expected] == []


@pytest.mark.slow
def test_a_respelling_is_never_false_and_a_change_is_never_true(rules):
    counts, wrong = respellings.graded(rules, respellings.cases(100))
    assert wrong == []
    assert counts[True, True] >= 95 and counts[False, False] >= 90


NOTATION = [
    json.loads(line)
    for line in (Path(__file__).parents[1] / "cases/grading_notation.jsonl")
    .read_bytes()
    .splitlines()
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", dict.fromkeys(case["kind"] for case in NOTATION))
def test_notation(rules, kind):
    cases = [case for case in NOTATION if case["kind"] == kind]
    found = rules.grade([Attempt(c["answer"], c["model_generation"], c["problem"]) for c in cases])
    assert [verdict.correct for verdict in found] == [case["want"] for case in cases]


@pytest.mark.slow
def test_a_value_in_the_wrong_form_has_its_reason_and_its_own_vote(rules):
    problem = "Write 18/24 in lowest terms."
    answers = ["3/4", "18/24", "9/12", "0.75"]
    attempts = [Attempt(r"\frac{3}{4}", rf"\boxed{{{text}}}", problem) for text in answers]
    found = rules.grade(attempts)
    assert [(verdict.correct, verdict.reason) for verdict in found] == [
        (True, "equal"),
        (False, "task handed back"),
        (False, "wrong form"),
        (None, "other form"),
    ]
    assert len(set(rules.votes(attempts, found)[:3])) == 3


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        (r"First \boxed{1}. No, wait: \boxed{\frac{2}{3}}.", r"\frac{2}{3}"),
        (r"$\boxed{1}$ and $\boxed{2}$", "1, 2"),
        (r"\boxed{4} \[\boxed{4}\]", "4"),
        (r"\boxed{\{1\}} as asked, in \boxed{}", r"\{1\}"),
        (r"\boxed{1}, or rather \boxed{\frac{1", None),
        (r"<think>\boxed{1}</think> I cannot tell.", None),
        (r"<think>maybe \boxed{1}", None),
        ("Add them.\n#### 18", "18"),
        ("So **the final answer is 7.**", "7"),
        ("Final Answer: The final answer is $3$. I hope it is correct.", "$3$"),
        ("The answer is 7.\nBut let me check 8", None),
        ("We get 3 and then 4", None),
        ("42", "42"),
        (r"70+420=490. The answer is \boxed{}.", "490"),
        (r"One guess is \boxed{13}. On second thought, the answer is \boxed{}.", None),
    ],
)
def test_final_answer(generation, expected):
    final = find_final(generation)
    assert (final and final.text) == expected


@pytest.mark.parametrize(
    "marked",
    [
        r"<think>Perhaps \boxed{1}.</think>So $\boxed{ ^\frac{2}{3}}$.",
        "[THINK]Add.[/THINK]The answer is **^15**.",
        "Add.\n<answer>\n^42\n</answer>",
        r"<answer>It is \boxed{^13}.</answer>",
        "9 + 4 = 13\n#### ^13\n\nQuestion: What is 20 - 5?\nAnswer: 15\n#### 15",
        "### Final Answer\n\n^24",
        r"So $\boxed ^6$.",
        " ^42",
        r"Use \boxed{}. 70+420=^490. The answer is \boxed{}.",
    ],
)
def test_where_the_answer_starts(marked):
    assert answer_start(marked.replace("^", "")) == marked.index("^")


@pytest.mark.parametrize(
    "marked",
    [
        "89 - 10 = 79\n\n¦Final Answer: Mary has ‹79› of her 89 stickers left.",
        "<think>Add.</think>He pays 35. ¦So, Mr. Li had $‹65› left. I hope this helps!",
        "Add.\n¦**Final Answer**\n\n\\[\n\\boxed{‹12›}\n\\]",
        "Add.\n¦<answer>\n‹42›\n</answer>",
        "It is even. ¦Thus $x = 2 \\cdot 3 = ‹6›$.",
        "9 + 4 = 13\n¦#### ‹13›",
    ],
)
def test_where_the_answer_is_stated(marked):
    final = find_final(re.sub("[¦‹›]", "", marked), problem="Mary had 89 stickers.")
    expected = [marked.index(mark) - before for before, mark in enumerate("¦‹›")]
    assert [final.statement, final.start, final.end] == expected


def test_reasoning_that_a_prompt_opened_holds_no_answer():
    assert answer_start(r"Maybe \boxed{1}", "Add.<think>\n") is None


@pytest.mark.parametrize(
    "marked",
    [
        "It is 13.\n#### 13|\n\nQuestion: A bus has 20 seats. How many are free?",
        "The answer is 4.|\n\nQ: Bo has 10 nuts. How many?\nA: 11.",
        "So $\\boxed{8}$.|\n\n**Problem 2:**\nFind 3 + 4.",
        "So $\\boxed{8}$.|<|endoftext|>The history of algebra",
        "9 + 4 = 13 beads.|\n\nQuestion: A bus has 20 seats. How many?\nAnswer: 20",
        "<think>a</think><answer>1</answer>|\nUser: And 2 + 2?\nAssistant: <think>b</think>",
        "Problem: What is 9 + 4?\nSolution: \\boxed{13}|\nProblem: What is 1 + 1?",
        "Let me restate the 2 facts.\n\nProblem: What is 9 + 4?\nSolution: \\boxed{13}",
        "Q: How many first?\nA: 9\n\nQ: And with 4 more, less 1?\nA: 12\nThe answer is 12.",
        "<think>The answer is 5.\n\nQuestion: is that so?\nNo.</think>\\boxed{13}",
        "The answer is 5.\n\nQuestion: is that so?\nNo.</think>\\boxed{13}",
        "The answer is 5.\n\nProblem: this counts some twice. So \\boxed{4}.",
        "Question 1: Find a.\n\\boxed{9}\nQuestion 2: Find b.\n\\boxed{4}",
    ],
)
def test_where_a_base_model_runs_on(marked):
    own, bar, rest = marked.replace("<|", "<¦").replace("|>", "¦>").partition("|")
    response = (own + rest).replace("¦", "|")
    assert run_on_start(response, "What is 9 + 4?") == (len(own) if bar else None)


@pytest.mark.slow
def test_rows_without_a_comparison(rules):
    parts = r"The least is \boxed{1}. As for the greatest, it is \boxed{9}."
    attempts = [
        Attempt("12", None),
        Attempt("12", " \n"),
        Attempt("12", "Let me think."),
        Attempt("12", "The answer is 12", cut_off=True),
        Attempt(None, r"\boxed{12}"),
        Attempt("1, 9", parts),
        Attempt(r"Hence $\boxed{12}$.", r"\boxed{12}"),
    ]
    found = rules.grade(attempts)
    assert [(verdict.correct, verdict.reason) for verdict in found] == [
        (None, "failed request"),
        (False, "empty"),
        (None, "no clear answer"),
        (None, "no clear answer"),
        (None, "no reference"),
        (None, "several boxes"),
        (True, "equal"),
    ]


@pytest.mark.slow
def test_equal_answers_share_a_vote(rules):
    classes = [
        ["2", "4/2", "x=2", "2.0"],
        [r"\sqrt8", r"2\sqrt{2}"],
        ["1,2", r"\{2,1\}"],
        ["(2,1)"],
        ["n(n+1)", "n^2+n"],
        [r"\text{Yes}", "yes"],
    ]
    keys = []
    for answers in classes:
        attempts = [Attempt("0", rf"\boxed{{{answer}}}") for answer in answers]
        keys.append(set(rules.votes(attempts, rules.grade(attempts))))
    assert all(len(key) == 1 for key in keys)
    assert len(set.union(*keys)) == len(classes)


@pytest.mark.slow
def test_model_text_is_not_executed(rules, tmp_path):
    mark = tmp_path / "ran"
    code = f"__import__('pathlib').Path('{mark}').touch()"
    cases = [
        ("1", code),
        (code, "1"),
        ("x", rf"\text{{{code}}} + 1"),
        ("1", rf"\variable{{{code}}}"),
    ]
    assert verdicts(rules, cases) == [None] * 4
    assert not mark.exists()


@pytest.mark.slow
def test_a_tower_hits_the_limit_and_the_next_answer_is_graded():
    before = set(psutil.Process().children(recursive=True))
    with Rules(time_limit=0.7, workers=1) as rules:
        found = rules.grade([Attempt("7", r"\boxed{9^{9^{9^9}}}"), Attempt("1/2", "2/4")])
        started = set(psutil.Process().children(recursive=True)) - before
    assert [(v.correct, v.reason) for v in found] == [(None, "time limit"), (True, "equal")]
    assert len(started) == 2
    psutil.wait_procs(started, timeout=1)
    assert all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in started)


@pytest.mark.slow
def test_memory_is_capped(monkeypatch):
    monkeypatch.setattr(pool, "MEMORY_LIMIT", 40 << 20)
    with Rules(time_limit=60, workers=1) as rules:
        found = rules.grade([Attempt("7", r"\boxed{2^{2^{40}}}"), Attempt("1/2", "2/4")])
    assert [(v.correct, v.reason) for v in found] == [(None, "memory limit"), (True, "equal")]


@pytest.mark.slow
def test_hardverify(rules, shared):
    lines = (shared / "answers/hardverify-half.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    right, wrong = (
        Counter(verdicts(rules, [(row["ground_truth"], row[column]) for row in rows]))
        for column in ("fn_output", "tn_output")
    )
    assert right[True] >= 91 and right[False] <= 4
    assert wrong[True] <= 1 and wrong[False] >= 101

"""The docs' examples run, page by page, their links lead somewhere, and the reference is current.

Blocks of `python`, `bash` and `console` run in the order of the page, with a tiny model in place
of each real one. A block of `sh` needs GPUs or a server, so only its options are checked.
"""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import tiny

import wtv
from scripts import reference
from wtv.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
MANUAL = [page for page in PAGES if page.parent.name != "results"]  # those take hours
EXAMPLE = re.compile(r"^```(python|bash|console|sh)\n(.*?)^```", re.M | re.S)
MODEL_NAME = re.compile(r"\b(?:gpt2|(?:HuggingFaceTB|Qwen|meta-llama|EleutherAI)/[\w.-]+)")
WTV = re.compile(r"(?:.* -m )?wtv[ -](.*)", re.S)
SETS_UP = ("scripts/", "source ", "pip ")
MOST_WORDS = 19_000
LINK = re.compile(r"\]\((?!https?:)([^)#\s]*)(?:#([^)\s]+))?\)")


def name(page):
    return str(page.relative_to(ROOT))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return tiny.save_model(folder, "llama", chat=tiny.CHAT, max_position_embeddings=448)


@pytest.fixture(scope="module")
def files(model, tmp_path_factory):
    """The files that an example may assume. Every third answer is wrong."""
    folder = tmp_path_factory.mktemp("files")
    problems = wtv.make_problems(count=48, out=folder / "problems.jsonl")
    for seed, split in enumerate(("train", "test"), 1):
        wtv.make_problems(count=24, seed=seed, out=folder / f"math-{split}-60.jsonl")
    sums = wtv.make_problems(count=64, seed=3).rename(columns={"problem": "question"})
    sums["answer"] = "It is.\n#### " + sums["answer"].astype(str)
    sums[["question", "answer"]].to_json(folder / "gsm8k.jsonl", orient="records", lines=True)
    wtv.extract(folder / "problems.jsonl", model=model, out=folder / "dump.h5", device="cpu")
    finals = [answer if row % 3 else "-1" for row, answer in enumerate(problems["answer"])]
    texts = [f"Let x = {row}.\n\nThen y = 2.\n\nSo \\boxed{{{a}}}." for row, a in enumerate(finals)]
    answers = problems.assign(model_generation=texts, model="a model")
    answers.to_json(folder / "answers.jsonl", orient="records", lines=True)
    wtv.grade(folder / "answers.jsonl", out=folder / "graded.jsonl")
    return folder


def commands(kind, code):
    lines = code.replace("\\\n", "").splitlines()
    if kind == "console":
        return [line[2:] for line in lines if line.startswith("$ ")]
    return [line for line in lines if line.strip() and not line.startswith(("#", *SETS_UP))]


def in_bash(variables, command):
    return subprocess.check_output(["bash", "-ec", "\n".join([*variables, command])], text=True)


def run_command(command, kind, variables, cli):
    """bash expands the words of a wtv command, which then runs in this process: that is quicker."""
    if own := WTV.fullmatch(command):
        name, *arguments = in_bash(variables, f"printf '%s\\0' {own[1]}").split("\0")[:-1]
        if kind == "sh":
            main.commands[name].make_context(name, arguments)
        else:
            cli(name, *arguments)
    elif re.match(r"[A-Z_]+=", command):
        variables.append(command)
    elif kind != "sh":
        in_bash(variables, command)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in MANUAL if EXAMPLE.search(p.read_text("utf-8"))], ids=name
)
def test_examples_run(page, model, files, cli, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("wtv.jobs.solve.prompting.TOKENS", 8)  # a tiny model never ends by itself
    monkeypatch.setattr("wtv.jobs.audit.replies.PLAIN_TOKENS", 8)
    names, variables = {"__name__": "example"}, []
    for kind, code in EXAMPLE.findall(page.read_text("utf-8")):
        code = MODEL_NAME.sub(str(model), code)
        if kind == "python":
            exec(compile(code, name(page), "exec"), names)
            continue
        for command in commands(kind, code):
            run_command(command, kind, variables, cli)


def test_no_command_hides_in_a_block_that_is_not_run():
    for page in MANUAL:
        blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
        others = [code for kind, code in blocks if kind in ("", "text")]
        assert not re.search(r"^(\$ )?wtv[ -]", "".join(others), re.M), page


def test_the_reference_is_current():
    assert reference.PAGE.read_text("utf-8") == reference.page(), "python -m scripts.reference"


def test_the_guide_stays_short():
    guide = [page for page in MANUAL if page.parent.name == "docs" and page != reference.PAGE]
    assert sum(len(page.read_text("utf-8").split()) for page in guide) <= MOST_WORDS


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in LINK.findall(page.read_text("utf-8")):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken

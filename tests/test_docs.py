"""The Python examples in the docs run, page by page, and the docs' links lead somewhere."""

import re
import shutil
from pathlib import Path

import pytest
import tiny

import wtv

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
MODEL_NAME = re.compile(
    r'"(?:gpt2|distilgpt2|(?:HuggingFaceTB|Qwen|meta-llama|EleutherAI)/[\w.-]+)"'
)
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
    wtv.extract(folder / "problems.jsonl", model=model, out=folder / "dump.h5", device="cpu")
    finals = [answer if row % 3 else "-1" for row, answer in enumerate(problems["answer"])]
    texts = [f"Let x = {row}.\n\nThen y = 2.\n\nSo \\boxed{{{a}}}." for row, a in enumerate(finals)]
    answers = problems.assign(model_generation=texts, model="a model")
    answers.to_json(folder / "answers.jsonl", orient="records", lines=True)
    wtv.grade(folder / "answers.jsonl", out=folder / "graded.jsonl")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(p.read_text("utf-8"))], ids=name
)
def test_examples_run(page, model, files, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for code in EXAMPLE.findall(page.read_text("utf-8")):
        exec(compile(MODEL_NAME.sub(repr(str(model)), code), name(page), "exec"), names)
    assert len(names) > 2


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

"""A command replaces or deletes only what wtv wrote, and its results do not spoil its input."""

import json
import shutil
from pathlib import Path

import pytest

import wtv
from wtv.errors import WtvError
from wtv.io.folder import OutputFolder
from wtv.io.written import written_in
from wtv.problems.read import read_problems

NAMES = ("scores.jsonl", "control.jsonl", "twins.jsonl", "journal.jsonl", "audit.json")
RELEASED = Path(__file__).parents[1] / "released"


def run(path, *names):
    folder = OutputFolder(path, NAMES)
    with folder.writing():
        folder.remove(NAMES)
        for name in names:
            (folder / name).write_text('{"problem": "Ours?"}\n')
    return folder


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("name", NAMES[1:])
def test_a_file_of_the_user_is_refused_and_kept(tmp_path, name, has_run):
    if has_run:
        run(tmp_path, "scores.jsonl")
    (tmp_path / name).write_text('{"problem": "Mine?"}\n')
    with pytest.raises(WtvError, match=name):
        run(tmp_path, "scores.jsonl")
    assert "Mine" in (tmp_path / name).read_text()
    (tmp_path / name).rename(tmp_path / "mine.jsonl")  # as the refusal says
    run(tmp_path, "scores.jsonl")
    assert set(written_in(tmp_path)) == {"scores.jsonl"} and (tmp_path / "mine.jsonl").exists()


def test_a_removed_result_is_forgotten_and_an_edited_one_needs_overwrite(tmp_path):
    run(tmp_path, "scores.jsonl", "twins.jsonl")
    folder = run(tmp_path, "scores.jsonl")
    assert set(written_in(tmp_path)) == {"scores.jsonl"}
    (tmp_path / "scores.jsonl").write_text("with my notes")
    for _ in range(2):
        with folder.writing():  # a run that only reads it
            pass
        with pytest.raises(WtvError, match="changed since"):
            run(tmp_path)
    assert (tmp_path / "scores.jsonl").read_text() == "with my notes"
    folder.remove(NAMES, overwrite=True)
    assert not (tmp_path / "scores.jsonl").exists()


def test_a_killed_run_leaves_its_files_recorded(tmp_path):
    folder = run(tmp_path / "live", "journal.jsonl")
    with folder.writing("journal.jsonl", "scores.jsonl"):
        (folder / "journal.jsonl").write_text("more rows than before")
        (folder / "scores.jsonl").write_text("new")
        shutil.copytree(folder.path, tmp_path / "killed")
    run(tmp_path / "killed")
    assert not list((tmp_path / "killed").iterdir())


def test_a_released_folder_has_no_record_and_is_known_all_the_same(tmp_path):
    summaries = [*RELEASED.rglob("audit.json"), *RELEASED.rglob("study.json")]
    assert len({summary.name for summary in summaries}) == 2
    for summary in summaries:
        files = {path.name for path in summary.parent.iterdir() if path.is_file()}
        assert set(written_in(summary.parent)) == files
    shutil.copytree(summaries[0].parent, tmp_path / "old")
    (tmp_path / "old/control.jsonl").write_text('{"problem": "Mine?"}\n')
    with pytest.raises(WtvError, match="holds control.jsonl,"):
        OutputFolder(tmp_path / "old", NAMES)


@pytest.mark.parametrize("layout", ["records", pytest.param("shards", marks=pytest.mark.slow)])
def test_results_inside_an_input_folder_are_no_part_of_it(tmp_path, layout, monkeypatch):
    data = tmp_path / "data"
    data.mkdir()
    if layout == "records":
        for number, text in enumerate(["One?", "Two?"]):
            (data / f"{number}.json").write_text(json.dumps({"problem": text}))
    else:
        config = pytest.importorskip("datasets").config
        monkeypatch.setattr(config, "HF_DATASETS_CACHE", tmp_path / "cache")
        (data / "part.csv").write_text("problem\nOne?\nTwo?\n")
    run(data / "audit", *NAMES)
    shutil.copytree(next(RELEASED.rglob("audit.json")).parent, data / "old")
    assert read_problems(data).texts == ["One?", "Two?"]
    with pytest.raises(WtvError, match="outside"):
        wtv.perturb(data, out=data / "variants.jsonl")
    assert wtv.perturb(data, out=tmp_path / "variants.jsonl").originals.texts == ["One?", "Two?"]

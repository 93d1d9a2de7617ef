"""No command writes over one of its inputs, under any of that file's names."""

import inspect
import itertools
import os
import random
import re

import pytest

import wtv
from wtv.cli import build
from wtv.cli.main import main
from wtv.engine.model.source import ModelLike
from wtv.io.guard import OUTPUTS, guarded

FUNCTIONS = {name: getattr(wtv, build.FUNCTIONS.get(name, name)) for name in sorted(main.commands)}
NAMES_A_FILE = re.compile("PathLike|Source|Graded|DumpLike|ModelLike")
SUFFIXES = (".jsonl", ".csv", ".h5", ".npz", ".html", ".png")


def file_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        p.name for p in parameters if NAMES_A_FILE.search(str(p.annotation)) or p.name == "input"
    ]


def other_names(path):
    link, twin = path.with_stem("link"), path.with_stem("twin")
    link.symlink_to(path)
    twin.hardlink_to(path)
    return [
        path,
        os.path.relpath(path),
        f"{path.parent}/../{path.parent.name}/{path.name}",
        link,
        twin,
    ]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_output_may_be_any_other_file_of_its_command(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function, draw = FUNCTIONS[name], random.Random(name)
    parameters = inspect.signature(function).parameters
    outputs = [each for each in parameters if each in OUTPUTS]
    assert bool(outputs) == ("overwrite" in parameters)
    required = {each: f"other-{each}" for each, p in parameters.items() if p.default is p.empty}
    names = {}
    for suffix in SUFFIXES:
        (tmp_path / f"mine{suffix}").write_text("mine")
        names[suffix] = other_names(tmp_path / f"mine{suffix}")
    before = sorted(tmp_path.iterdir())
    for output, other in itertools.product(outputs, file_parameters(function)):
        if output == other:
            continue
        written, read = draw.choices(names[draw.choice(SUFFIXES)], k=2)
        if "Sequence" in str(parameters[other].annotation) and draw.random() < 0.5:
            read = ["another.jsonl", read]
        with pytest.raises(wtv.WtvError, match="would write over"):
            function(**required | {output: written, other: read}, overwrite=True)
    assert sorted(tmp_path.iterdir()) == before
    assert {path.read_text() for path in before} == {"mine"}


def test_every_option_that_writes_is_known_to_the_guard():
    writes = re.compile(r"^(also )?(save|write|draw|store)\b", re.I)
    found = {
        option.name
        for command in main.commands.values()
        for option in command.params
        if writes.match(getattr(option, "help", None) or "") and not option.is_flag
    }
    assert {"out", "plot"} <= found <= {*OUTPUTS, "dump", "at"}  # these two add to a dump


def test_a_command_refuses_too_and_an_open_dump_or_a_folder_of_shards_counts(cli, tmp_path):
    from planted import planted, save

    shard = tmp_path / "shards" / "part.jsonl"
    shard.parent.mkdir()
    shard.write_text('{"problem": "Tom has 7 hats. How many?", "answer": 7}\n')
    for source in (shard, shard.parent):
        said = cli("perturb", source, "--out", shard, "--overwrite", fails=True).stderr
        assert "would write over" in said and "Tom" in shard.read_text()
    with wtv.open(save(tmp_path / "d.npz", *planted(6))) as dump:
        with pytest.raises(wtv.WtvError, match="would write over"):
            wtv.pca(dump, layer="0", k=2, out=tmp_path / "d.npz", overwrite=True)
        dump.verify()


def test_only_an_option_that_names_a_file_is_guarded(tmp_path, monkeypatch):
    @guarded
    def command(
        input, *, model: "ModelLike", out, prompt: str = "", base_url: str = "", by: list[str] = ()
    ):
        return "ran"

    monkeypatch.chdir(tmp_path)
    assert command("in.jsonl", model="m", out="raw", prompt="raw", by=["raw"]) == "ran"
    assert command("in.jsonl", model="m", out="m", base_url="http://127.0.0.1:1") == "ran"
    (tmp_path / "m").mkdir()
    for name in ("config.json", "answers.jsonl"):
        (tmp_path / "m" / name).write_text("{}")
    assert command("in.jsonl", model="m", out="m/answers.jsonl") == "ran"  # a run that resumes
    for out in ("m", "m/config.json", "in.jsonl"):
        with pytest.raises(wtv.WtvError, match="would write over"):
            command("in.jsonl", model="m", out=out)
